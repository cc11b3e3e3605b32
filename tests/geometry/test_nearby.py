import numpy as np
import pytest
import torch

from fpn_det.evaluation.analysis import tracing
from fpn_det.geometry import nearby
from fpn_det.geometry.pairs import overlapping
from fpn_det.ops.nms import NMS


def scatter(rng, count):
    """On whole pixels, so that IoUs fall exactly on thresholds. A few are huge, and some lie outside."""
    corners = rng.integers(-20, 400, (count, 2))
    sides = rng.integers(8, 13, (count, 2)) * np.where(rng.random((count, 1)) < 0.01, 30, 1)
    return np.hstack([corners, corners + sides]).astype(float), rng.integers(2, size=count)


@pytest.mark.parametrize("least", [0.1, 0.5, 0.7])
@pytest.mark.parametrize("seed", range(3))
def test_the_grid_gives_the_same_pairs_from_a_tenth_of_the_comparisons(seed, least, monkeypatch):
    rng = np.random.default_rng(seed)
    given = *scatter(rng, 1500), *scatter(rng, 1200), least
    comparisons = []

    def counting(*arguments):
        comparisons.append(nearby._count_pairs(arguments[1], arguments[3]))
        return overlapping(*arguments)

    monkeypatch.setattr(nearby, "overlapping", counting)
    wanted = sorted(zip(*overlapping(*given), strict=True))
    assert wanted
    assert list(zip(*nearby.overlapping_nearby(*given), strict=True)) == wanted
    assert sum(comparisons) < nearby._count_pairs(given[1], given[3]) / 10


@pytest.mark.parametrize("replayed", [10_000, 50])
def test_places_behind_a_cap_are_those_of_a_whole_nms_or_bound_them(replayed, monkeypatch):
    monkeypatch.setattr(tracing, "REPLAYED", replayed)
    rng = np.random.default_rng(0)
    boxes, groups = scatter(rng, 3000)
    boxes = boxes.clip(0)
    nms = NMS(0.3)
    given = [torch.from_numpy(column)[None] for column in (boxes, rng.random(3000), groups, rng.random(3000) < 0.9)]
    [capped] = tracing._nms_calls(nms, (*given, 500), nms(*given, 500))
    [whole] = tracing._nms_calls(nms, (*given, 3000), nms(*given, 3000))
    _, places = capped.fitting(boxes[::5], groups[::5])
    _, wanted = whole.fitting(boxes[::5], groups[::5])
    assert (wanted >= 550).any() and (wanted == tracing.SUPPRESSED).any()
    if replayed > len(boxes):
        assert places.tolist() == wanted.tolist()
    else:
        assert (places > wanted).any()
        assert (places >= wanted)[places != tracing.SUPPRESSED].all()
