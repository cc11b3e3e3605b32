import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings
from tests.data import tool_files as tools
from tests.data.exports import BOTH, TRAIN, VAL, coco, contents, load, problems, write, write_coco, write_images

MORE = {"f": [("fox", 1, 2, 9, 9), ("cat", 20, 20, 40, 40)]}


@pytest.mark.parametrize("need_images", [True, False])
def test_coco_files_with_clashing_ids_are_joined_by_name(tmp_path, need_images):
    write(write_coco(tmp_path) / "annotations/more_train.json", coco(MORE, ["fox", "cat"]))
    write_images(tmp_path / "train", MORE)
    dataset = open_dataset(DataSettings(root=str(tmp_path)), need_images=need_images)
    assert contents(dataset) == {"train": TRAIN | MORE, "val": VAL}
    assert (dataset.classes.names, dataset.classes.ids) == (("cat", "dog", "fox"), (1, 2, 3))
    assert dataset.splits["train"].ids.tolist() == ["1:1", "1:2", "1:3", "2:1"]
    assert ["'fox'" in problem.what for problem in problems(dataset, "class_not_in_file")] == [True, False]


def test_batches_keep_their_own_images_masks_and_distinct_ids(tmp_path):
    for number, (_, x1, y1, x2, y2) in enumerate(TRAIN["a"]):
        content = coco({"same": [TRAIN["a"][number]]}, first_id=10 * number)
        content["annotations"][0]["segmentation"] = [[x1, y1, x2, y1, x2, y2]]
        write(tmp_path / f"batch{number}/result.json", content)
        write_images(tmp_path / f"batch{number}/images", ["same"])
    split = open_dataset(DataSettings(root=str(tmp_path)), ["train"], masks=True).splits["train"]
    assert [(record.id, record.path.parts[-3]) for record in split] == [(0, "batch0"), (10, "batch1")]
    assert (split.objects.labels.tolist(), split.mask_count) == ([0, 1], 2)


def test_the_exports_of_several_jobs_are_one_split_unless_they_share_an_image(tmp_path):
    tools.write_cvat(tmp_path / "job1", tools.as_drawn(TRAIN))
    tools.write_cvat(tmp_path / "job2", tools.as_drawn(MORE))
    tools.write_cvat(tmp_path / "val", tools.as_drawn(VAL))
    assert contents(load(tmp_path)) == BOTH | {"train": TRAIN | MORE}
    write(tmp_path / "job2/old.xml", tools.cvat(tools.cvat_images({"f": []})))
    with pytest.raises(UserError, match=r"annotations\.xml or .*old\.xml, which both label f\.jpg"):
        load(tmp_path)
