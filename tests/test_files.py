import pytest

from fpn_det.errors import UserError
from fpn_det.files import atomic_write


def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path):
    path, old = tmp_path / "new" / "file", tmp_path / "old"
    with atomic_write(path, keep_old_as=old) as file:
        file.write(b"first")
    with pytest.raises(KeyboardInterrupt), atomic_write(path, keep_old_as=old) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(found.name, found.read_bytes()) for found in path.parent.iterdir()] == [("file", b"first")]
    with atomic_write(path, keep_old_as=old) as file:
        file.write(b"second")
    assert (old.read_bytes(), path.read_bytes()) == (b"first", b"second")


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UserError, match=r"Cannot write .*taken"), atomic_write(tmp_path / "taken" / "file"):
        pass
