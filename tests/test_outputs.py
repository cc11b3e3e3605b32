import json

import pytest

from fpn_det.outputs import Job, Occupied, OutputFolder, claim_output


def run(path, names, subject="a"):
    with OutputFolder(path, Job("check", subject, names)) as folder:
        for name in names:
            folder.write(name, b"ours")
        folder.remove_stale()


def test_what_a_job_no_longer_writes_is_removed_and_the_users_files_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    run(tmp_path, ["one", "two"])
    run(tmp_path, ["one"])
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["notes", "one"]


def test_a_stale_file_that_the_user_changed_stops_the_job(tmp_path):
    run(tmp_path, ["one", "two"])
    (tmp_path / "two").write_text("corrected")
    with pytest.raises(Occupied, match="two would be overwritten, and may be"):
        run(tmp_path, ["one"])


def test_another_job_may_have_the_folder_once_the_results_are_gone(tmp_path):
    run(tmp_path, ["one"])
    with pytest.raises(Occupied, match="another job"):
        run(tmp_path, ["two"], "b")
    (tmp_path / "one").unlink()
    run(tmp_path, ["two"], "b")


def test_jobs_that_run_side_by_side_get_default_folders_of_their_own(tmp_path):
    jobs = Job("eval", "a", []), Job("eval", "b", [])
    with claim_output(jobs[0], None, tmp_path / "x") as first, claim_output(jobs[1], None, tmp_path / "x") as second:
        assert (first.path.name, second.path.name) == ("x", "x-2")


def test_a_journal_removes_nothing_outside_its_folder(tmp_path):
    outside = tmp_path / "mine"
    outside.write_text("mine")
    (tmp_path / "out").mkdir()
    lines = [json.dumps([name, 4, outside.stat().st_mtime_ns, "a"]) for name in ("../mine", str(outside))]
    (tmp_path / "out/.checked").write_text("\n".join([*lines, ""]))
    run(tmp_path / "out", ["one"])
    assert outside.exists()
