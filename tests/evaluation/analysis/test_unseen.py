from pathlib import Path

import numpy as np
import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.generated import write_shapes
from fpn_det.evaluation.analysis.report import Evaluation, analyse, with_unseen_score
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.inference.instances import SplitInstances
from fpn_det.schema import Settings
from fpn_det.schema.data import DataSettings

LEARNED = np.arange(20) < 12


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    root = write_shapes(tmp_path_factory.mktemp("data") / "shapes", {"train": 1, "val": len(LEARNED)})
    return open_dataset(DataSettings(root=str(root)), ["val"]).splits["val"]


def finding(split, images):
    """A model that finds every object of these images, and nothing in the others."""
    rows = images[split.owners]
    found = SplitInstances(
        split.objects.boxes[rows], np.ones(rows.sum()), split.objects.labels[rows], images=split.owners[rows]
    )
    return Evaluation(score(split, found, Settings().eval), found)


@pytest.mark.parametrize(("found", "wanted"), [(LEARNED, 0), (~LEARNED, 1)])
def test_the_score_on_the_other_images_stands_beside_the_whole(split, found, wanted):
    metrics = with_unseen_score(finding(split, found), split, LEARNED).metrics
    assert 0.2 < metrics["AP"] < 0.8
    assert metrics["unseen"] == {"images": 8, "AP": pytest.approx(wanted)}


def test_a_model_that_only_knows_its_own_images_does_not_win(split):
    parrot, honest = finding(split, LEARNED), finding(split, ~LEARNED)
    assert parrot.metrics["AP"] > honest.metrics["AP"]
    parrot = with_unseen_score(parrot, split, LEARNED)
    comparison = analyse(Path("parrot.pt"), split, parrot, Settings(), other=honest).comparison
    assert comparison.gains.overall.value == pytest.approx(-1)
    assert "leaves out 12 images" in comparison.verdict and "The other detector is better" in comparison.verdict
