import shutil
from types import SimpleNamespace
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.read import archive
from fpn_det.data.read.layout import locate_images
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings, SplitSettings
from tests.data.exports import BOTH, TRAIN, VAL, WRITERS, coco, contents, load, write_coco, write_images


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def pack(file, members, method=ZIP_DEFLATED):
    file.parent.mkdir(exist_ok=True)
    with ZipFile(file, "w", method) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return file


def files_in(folder, separator="/"):
    return {separator.join(path.relative_to(folder).parts): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize("format", WRITERS)
def test_a_zip_reads_as_its_folder_and_nothing_is_written_beside_it(tmp_path, format, separator):
    file = pack(tmp_path / "mine/pets.ZIP", files_in(WRITERS[format](tmp_path / "data"), separator))
    before = files_in(file.parent)
    dataset = load(file)
    assert (dataset.name, contents(dataset), dataset.problems) == ("pets", BOTH, [])
    assert files_in(file.parent) == before


def test_a_report_finds_the_images_in_a_zip(tmp_path):
    settings = DataSettings(root=str(pack(tmp_path / "pets.zip", files_in(write_coco(tmp_path / "data")))))
    split = locate_images(open_dataset(settings, ["val"], need_images=False).splits["val"], settings)
    assert [record.path.is_file() for record in split] == [True, True]


def test_it_is_unpacked_once_and_again_when_it_changes(tmp_path):
    file = pack(tmp_path / "a.zip", {"a.txt": "old"})
    (archive.unpack(file) / "seen").touch()
    assert (archive.unpack(file) / "seen").exists()
    assert (archive.unpack(pack(file, {"a.txt": "new"})) / "a.txt").read_text() == "new"


def test_explicit_paths_may_be_zips(tmp_path):
    write_images(tmp_path / "photos", VAL)
    labels = pack(tmp_path / "labels.zip", {"annotations/default.json": str(coco(VAL)).replace("'", '"')})
    val = SplitSettings(str(labels), str(pack(tmp_path / "photos.zip", files_in(tmp_path / "photos"))))
    assert contents(load(write_coco(tmp_path / "data", {"train": TRAIN}), val=val)) == BOTH


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_a_name_that_leads_outside_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=r"a\.zip.*would be unpacked outside"):
        load(pack(tmp_path / "a.zip", {name.format(tmp_path): "x"}))
    assert [path.name for path in tmp_path.rglob("*")] == ["a.zip"]


def test_what_is_past_the_limits_or_damaged_leaves_nothing_behind(tmp_path, cache, monkeypatch):
    file = tmp_path / "a.zip"
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED", 2**20)
    with pytest.raises(UserError, match="200 times its packed size"):
        load(pack(file, {"a.txt": bytes(2**21)}))
    with pytest.raises(UserError, match="32 levels"):
        load(pack(file, {"a/" * 40 + "a.txt": "x"}))
    with pytest.raises(UserError, match="a method other than"):
        load(pack(file, {"a.txt": "x"}, ZIP_BZIP2))
    # It states a size of 1 byte for a file of 1,000.
    data = pack(file, {"a.txt": bytes(1000)}).read_bytes()
    file.write_bytes(data.replace((1000).to_bytes(4, "little"), (1).to_bytes(4, "little")))
    with pytest.raises(UserError, match=r"damaged.*CRC"):
        load(file)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(UserError, match="MB free"):
        load(pack(file, {"a.txt": "x"}))
    assert not [path for path in (cache / "archives").iterdir() if path.suffix != ".lock"]
