import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.evaluation.metrics.proposals import ProposalRecall
from tests.evaluation.metrics.cases import make_split, random_case, thing

SMALL, LARGE = (0, 0, 10, 10), (100, 100, 300, 300)


def recall(proposals, things):
    tally = ProposalRecall()
    tally.add(np.array(proposals, float).reshape(-1, 4), make_split(things, names="ab")[0].objects)
    return tally.figures()


def test_recall_is_averaged_over_ten_thresholds_and_split_by_size():
    figures = recall([(0, 0, 10, 7), LARGE], [thing(SMALL), thing(LARGE, 1)])  # IoU 0.7 passes five of them
    assert [figures[f"AR1000{size}"] for size in ("", "s", "m", "l")] == [0.75, 0.5, None, 1]


def test_only_the_best_proposals_count():
    misses = [(500, 500, 600, 600)]
    figures = recall(misses * 100 + [SMALL] + misses * 899 + [LARGE], [thing(SMALL), thing(LARGE)])
    assert (figures["AR100"], figures["AR1000"]) == (0, 0.5)


def test_one_proposal_covers_one_object():
    assert recall([LARGE], [thing(LARGE), thing(LARGE)])["AR100"] == 0.5


def test_crowds_and_difficult_objects_are_not_asked_for():
    assert recall([SMALL], [thing(SMALL), thing(LARGE, crowd=True), thing(LARGE, difficult=True)])["AR100"] == 1


def test_no_proposals_recall_nothing():
    assert recall([], [thing(SMALL)])["AR100"] == 0


@given(st.integers(0, 10**6))
def test_tallies_of_shards_add_up(seed):
    split, found = random_case(seed)
    whole, shards = ProposalRecall(), [ProposalRecall(), ProposalRecall()]
    for index, record in enumerate(split):
        for tally in (whole, shards[index % 2]):
            tally.add(found.boxes[found.images == index], record.objects)
    assert (shards[0] + shards[1]).figures() == whole.figures()
