"""The download scripts, against a server on loopback. Nothing here contacts the real hosts."""

import hashlib
import importlib
import io
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from filelock import FileLock

from fpn_det.errors import UserError

SCRIPTS = Path(__file__).parents[2] / "datasets"
FILES = {"images/a.jpg": b"a" * 3000, "images/b.jpg": b"b" * 3000}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append(asked)
        body = server.files.get(self.path[1:])
        start = int(asked[len("bytes=") : -1]) if asked and server.ranges else 0
        if body is None or start >= len(body):
            self.send_error(416 if body else 404)
            return
        self.send_response(206 if start else 200)
        if server.lengths:
            self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[start : server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.files, http.requests, http.cut, http.ranges, http.lengths = {}, [], None, True, True
        http.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield http
        http.shutdown()


@pytest.fixture
def fetching(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("fetching")


@pytest.fixture
def offer(server, fetching):
    def offer(name, files, checksum=True):
        server.files[name] = pack(name, files)
        md5 = hashlib.md5(server.files[name]).hexdigest() if checksum else None
        return fetching.Archive(f"{server.url}/{name}", md5)

    return offer


def pack(name, files):
    """An archive of the files. In a tar, a str in place of the bytes makes a link."""
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path, content in files.items():
                member = tarfile.TarInfo(path)
                if isinstance(content, str):
                    member.type, member.linkname = tarfile.SYMTYPE, content
                    archive.addfile(member)
                else:
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".fetching" not in path.parts)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["coco", "voc", "bccd"])
def test_each_script_fills_its_folder_from_a_mirror(name, fetching, offer, server, tmp_path, monkeypatch, capsys):
    archives, expected = [], {}
    for archive in importlib.import_module(f"get_{name}").ARCHIVES:
        expected[f"data/{archive.name}.txt"] = b"x"
        served = offer(archive.name, {f"{archive.folder or '.'}/data/{archive.name}.txt": b"x"})
        archives.append(replace(archive, url=f"{server.url}/absent/{archive.name}", md5=served.md5))
    monkeypatch.setattr(sys, "argv", ["get", str(tmp_path), "--mirror", server.url + "/"])
    fetching.main(name, "", archives)
    assert contents(tmp_path) == expected
    assert f"data.root={tmp_path}" in capsys.readouterr().out


def test_a_second_run_downloads_nothing_and_no_archive_is_kept(fetching, offer, server, tmp_path):
    archives = [offer("a.zip", FILES)]
    fetching.fetch(archives, tmp_path)
    fetching.fetch(archives, tmp_path)
    assert len(server.requests) == 1
    assert not list(tmp_path.rglob("*.zip"))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("checksum", [True, False])
def test_an_interrupted_download_is_not_unpacked_and_continues(ranges, checksum, fetching, offer, server, tmp_path):
    archives = [offer("a.tar", FILES, checksum)]
    server.cut, server.ranges = 3584, ranges  # between two members, where a tar looks complete
    with pytest.raises(UserError, match="Run again to continue"):
        fetching.fetch(archives, tmp_path)
    assert contents(tmp_path) == {}
    server.cut = None
    fetching.fetch(archives, tmp_path)
    assert server.requests == [None, "bytes=3583-"]
    assert contents(tmp_path) == FILES


def test_a_cut_zip_without_length_or_checksum_is_still_noticed(fetching, offer, server, tmp_path):
    server.cut, server.lengths = 4000, False
    with pytest.raises(UserError, match="cannot be unpacked"):
        fetching.fetch([offer("a.zip", FILES, checksum=False)], tmp_path)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("checksum", [True, False])
def test_a_damaged_archive_is_refused_and_fetched_afresh(checksum, fetching, offer, server, tmp_path):
    archives = [offer("a.zip", FILES, checksum)]
    whole = server.files["a.zip"]
    server.files["a.zip"] = whole.replace(b"bbbb", b"bbbc", 1)
    with pytest.raises(UserError, match="checksum" if checksum else "CRC"):
        fetching.fetch(archives, tmp_path)
    assert contents(tmp_path) == {}
    server.files["a.zip"] = whole
    fetching.fetch(archives, tmp_path)
    assert contents(tmp_path) == FILES


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize("path", ["../../../out.txt", "..\\..\\..\\out.txt", "{tmp}/out.txt"])
def test_a_member_outside_the_folder_is_refused(name, path, fetching, offer, tmp_path):
    with pytest.raises(UserError, match="outside the folder"):
        fetching.fetch([offer(name, {**FILES, path.format(tmp=tmp_path): b"x"})], tmp_path / "root")
    assert contents(tmp_path) == {}


def test_links_are_not_made(fetching, offer, tmp_path):
    fetching.fetch([offer("a.tar", {"link": str(tmp_path), "link/out.txt": b"x"})], tmp_path / "root")
    assert contents(tmp_path) == {"root/link/out.txt": b"x"}


def test_existing_files_are_left_alone(fetching, offer, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").write_bytes(b"mine")
    fetching.fetch([offer("a.zip", FILES)], tmp_path)
    assert contents(tmp_path) == {**FILES, "images/a.jpg": b"mine"}


def test_an_archive_saved_by_other_means_is_used(fetching, offer, server, tmp_path):
    archives = [offer("a.zip", FILES)]
    (tmp_path / ".fetching").mkdir()
    (tmp_path / ".fetching/a.zip").write_bytes(server.files["a.zip"])
    fetching.fetch(archives, tmp_path)
    assert (contents(tmp_path), server.requests) == (FILES, [])


def test_two_downloads_do_not_share_a_folder(fetching, offer, tmp_path):
    with FileLock(tmp_path / ".fetching/lock"), pytest.raises(UserError, match="Another download"):
        fetching.fetch([offer("a.zip", FILES)], tmp_path)


def test_a_missing_archive_ends_with_status_2(fetching, server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["get", str(tmp_path)])
    with pytest.raises(SystemExit) as stop:
        fetching.main("x", "", [fetching.Archive(f"{server.url}/gone.zip", None)])
    assert stop.value.code == 2
    assert "gone.zip: HTTP Error 404" in capsys.readouterr().err
