"""A split is for life: no group is on both sides, and adding images moves none."""

import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.split.history import History
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings
from tests.data.exports import HEIGHT, WIDTH, load, problems, voc, write, write_image


def scene(key, cells=12, width=2 * WIDTH, height=2 * HEIGHT):
    blobs = np.random.default_rng(zlib.crc32(str(key).encode())).integers(30, 220, (cells, cells), np.uint8)
    return cv2.resize(blobs, (width, height), interpolation=cv2.INTER_LINEAR)


def add(root, name, pixels, label="cat"):
    write_image(root / f"{name}.jpg", pixels)
    write(root / f"{name}.xml", voc([(label, 4, 4, 20, 20)], size=pixels.shape[::-1]))


def add_scenes(root, label, count):
    for n in range(count):
        add(root, f"{label}{n}", scene((label, n)), label)


def frames(key, count):
    """A camera that pans by 2% of its width from frame to frame."""
    wide = scene(key, 12, 2 * WIDTH + 3 * count)
    return [wide[:, 3 * n :][:, : 2 * WIDTH] for n in range(count)]


def fixed_camera(key):
    x, y = np.random.default_rng(key).integers(10, 85, 2).tolist()
    return cv2.circle(scene("room"), (x, y), 9, 255, -1)


def sides(dataset, root):
    dataset.raise_if_unusable()
    return {
        record.path.relative_to(root).with_suffix("").as_posix(): name
        for name, split in dataset.splits.items()
        for record in split
    }


def share(found):
    return np.mean([side == "val" for side in found.values()])


def assert_whole(groups, found):
    assert all(len({found[name] for name in group}) == 1 for group in groups)
    assert set(found.values()) == {"train", "val"}


def history_of(dataset, remembers=True):
    return History(dataset.classes, dataset.held_out, dataset.seen if remembers else None)


def follow(root, history, **more):
    return open_dataset(DataSettings(root=str(root)), history=history, **more)


def members(kind, key):
    """The names and pictures of one group, the original first."""
    original = scene(key)
    if kind == "copies":
        larger = cv2.resize(original, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        copies = {"": original, " copy": original, " mirror": original[:, ::-1], " turned": np.rot90(larger)}
        return {f"{key}x{ending}": pixels for ending, pixels in copies.items()}
    if kind == "versions":
        return {f"{key}_jpg.rf.{version}": scene((key, version)) for version in "cab"}
    if kind == "named clip":
        return {f"{key}_frame_{n}": scene((key, n)) for n in range(8, 12)}
    return {f"{key}-{n}": pixels for n, pixels in enumerate(frames(key, 6), 7)}


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides_and_adding_images_moves_none(tmp_path, seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["copies", "versions", "named clip", "clip"], 60)
    groups = [members(kind, rng.bytes(4).hex()) for kind in kinds]
    written, before = {}, {}
    for group_count, member_count in (40, 3), (50, 4), (60, 6):
        for group in groups[:group_count]:
            for name in list(group)[:member_count]:
                if name not in written:
                    written[name] = add(tmp_path, name, group[name])
        found = sides(load(tmp_path), tmp_path)
        assert_whole([group.keys() & written for group in groups[:group_count]], found)
        assert before.items() <= found.items()
        before = found


def test_the_side_follows_from_what_a_picture_shows(tmp_path):
    for n in range(100):
        pixels = scene(n, width=320, height=240)
        add(tmp_path / "first", f"a{n}", pixels)
        add(tmp_path / "renamed", f"b{99 - n}", pixels)
        add(tmp_path / "mirrored", f"c{n}", cv2.imread(str(tmp_path / f"first/a{n}.jpg"), 0)[:, ::-1])
    first, renamed, mirrored = (sides(load(tmp_path / f), tmp_path / f) for f in ("first", "renamed", "mirrored"))
    assert all(first[f"a{n}"] == renamed[f"b{99 - n}"] for n in range(100))
    assert sum(first[f"a{n}"] == mirrored[f"c{n}"] for n in range(100)) >= 95  # 68 by chance


@pytest.mark.parametrize("name", ["clip{clip}_{frame}", "take{clip}/{frame:04}", "{count:05}", "{hash}z"])
def test_a_clip_stays_on_one_side_however_its_frames_are_named(tmp_path, name):
    clips = []
    for clip in range(10):
        counts = range(10 * clip, 10 * clip + 10)
        clips.append([name.format(clip=clip, frame=n % 10, count=n, hash=hex(zlib.crc32(bytes(n)))) for n in counts])
        for stem, pixels in zip(clips[-1], frames(clip, 10), strict=True):
            add(tmp_path, stem, pixels)
    assert_whole(clips, sides(load(tmp_path), tmp_path))


def test_a_single_clip_is_divided_in_stretches(tmp_path):
    for n, pixels in enumerate(frames(0, 200)):
        add(tmp_path, f"frame_{n}", pixels + np.uint8(n % 2 * 20))  # it flickers, so no two frames are copies
    stretches = [[f"frame_{n}" for n in range(start, start + 20)] for start in range(0, 200, 20)]
    assert_whole(stretches, sides(load(tmp_path), tmp_path))


@pytest.mark.parametrize("names", [["p{}_jpg.rf.a", "p{}_jpg.rf.b", "p{}_jpg.rf.c"], ["p{}", "p{} (copy)"]])
def test_a_fixed_camera_is_divided_but_not_its_versions(tmp_path, names):
    for n in range(80):
        for version, name in enumerate(names):
            add(tmp_path, name.format(n), fixed_camera(n)[:, :: (-1) ** version])
    found = sides(load(tmp_path), tmp_path)
    assert_whole([[name.format(n) for name in names] for n in range(80)], found)
    assert 0.1 < share(found) < 0.35


def test_a_large_class_from_one_camera_is_validated(tmp_path):
    add_scenes(tmp_path, "cat", 60)
    for n in range(163):
        add(tmp_path, f"dog{n}", fixed_camera(n), "dog")
    found = sides(load(tmp_path), tmp_path)
    assert 0.1 < share({name: side for name, side in found.items() if "dog" in name}) < 0.35


def test_users_name_groups_of_their_own(tmp_path):
    patients = [[f"day{day}/patient{n}_left" for day in range(4)] for n in range(10)]
    for name in np.ravel(patients):
        add(tmp_path, name, scene(name))
    loose = load(tmp_path)
    assert any(len({sides(loose, tmp_path)[name] for name in names}) == 2 for names in patients)
    assert_whole(patients, sides(load(tmp_path, group_by=r"patient\d+"), tmp_path))
    assert_whole(np.transpose(patients), sides(load(tmp_path, group_by=r"(day\d)/patient\d"), tmp_path))
    for pattern, words in (r"patient[0-8]", "patient9_left.jpg: .* matches nothing"), ("left", "the one group 'left'"):
        with pytest.raises(UserError, match=words):
            load(tmp_path, group_by=pattern).raise_if_unusable()
    with pytest.raises(ValueError, match="not a regular expression"):
        DataSettings(group_by="*")


@pytest.mark.parametrize("remembers", [True, False])
def test_old_images_keep_their_side_and_a_fifth_of_a_new_class_joins_val(tmp_path, remembers):
    add_scenes(tmp_path, "raccoon", 40)
    first = load(tmp_path, val_fraction=0.5)
    add_scenes(tmp_path, "kangaroo", 163)
    grown = follow(tmp_path, history_of(first, remembers))
    before, found = sides(first, tmp_path), sides(grown, tmp_path)
    assert before.items() <= found.items()
    assert 0.12 < share({name: side for name, side in found.items() if name not in before}) < 0.28
    assert grown.classes.names == ("raccoon", "kangaroo")


def test_a_checkpoint_knows_its_pictures_when_they_are_saved_again(tmp_path):
    add_scenes(tmp_path, "cat", 40)
    first = load(tmp_path, val_fraction=0.5)
    for path in tmp_path.glob("*.jpg"):
        cv2.imwrite(str(path), cv2.imread(str(path))[:, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])
    for more in {}, {"held_out": first.held_out}:
        again = follow(tmp_path, history_of(first), **more)
        assert not set(again.held_out) & set(first.held_out)
        assert sides(again, tmp_path) == sides(first, tmp_path)


@pytest.mark.parametrize("remembers", [True, False])
def test_the_images_that_another_model_learned_are_known(tmp_path, remembers):
    add_scenes(tmp_path, "cat", 40)
    ours, theirs = load(tmp_path, ["val"], val_fraction=0.6), load(tmp_path)
    expected = [sides(theirs, tmp_path)[record.path.stem] == "train" for record in ours.splits["val"]]
    assert 0 < sum(expected) < len(expected)
    assert ours.trained_on(history_of(theirs, remembers), "val").tolist() == expected


def test_twins_in_given_splits_are_named(tmp_path):
    for n in range(4):
        add(tmp_path, f"train/site{n}_jpg.rf.a", scene(n))
    valid = {"site0_jpg.rf.b": scene("cropped"), "site9": scene(1)[::-1], "site2_b": scene("b"), "site8": scene("c")}
    for name, pixels in valid.items():
        add(tmp_path, f"valid/{name}", pixels)

    def named(dataset):
        found = {Path(problem.file).stem for problem in problems(dataset, "duplicate_across_splits")}
        assert dataset.twins["val"].tolist() == [record.path.stem in found for record in dataset.splits["val"]]
        return found

    dataset = load(tmp_path)
    assert named(dataset) == {"site0_jpg.rf.b", "site9"}
    assert named(load(tmp_path, group_by=r"site\d")) == {"site0_jpg.rf.b", "site9", "site2_b"}
    assert load(tmp_path, ["val"]).trained_on(history_of(dataset), "val").tolist() == dataset.twins["val"].tolist()


@pytest.mark.parametrize(
    "folders",
    [
        ["beaker", "flask", "test_tube"],
        ["beaker", "TestStrip", "test tube"],
        ["bus", "car", "train"],
        ["airport", "train_station"],
        ["pump", "eval_board"],
    ],
)
def test_a_word_in_a_folders_name_is_no_split_where_its_siblings_name_none(tmp_path, folders):
    for folder in folders:
        add_scenes(tmp_path / folder, folder, 3)
    dataset = load(tmp_path)
    assert (set(dataset.classes.names), list(dataset.splits)) == (set(folders), ["train", "val"])
    assert len(sides(dataset, tmp_path)) == 3 * len(folders)
    assert dataset.held_out


@pytest.mark.parametrize("folders", [("cells", "cells_val"), ("day", "val_images"), ("my_train", "night_valid")])
def test_a_word_in_a_folders_name_still_says_its_split(tmp_path, folders):
    for folder in folders:
        add(tmp_path, f"{folder}/a", scene(folder))
    assert sides(load(tmp_path), tmp_path) == {f"{folders[0]}/a": "train", f"{folders[1]}/a": "val"}
    assert not load(tmp_path).held_out
