"""The cascade against values that are worked out with plain numbers, one RoI at a time."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fpn_det.config.settings import Overrides, compose
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.models.cascade import CascadeRoIHead
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.schema.roi import RoISettings
from fpn_det.structures import Batch, Images, Proposals, Targets
from tests.models.small import lively_model, losses_and_gradients, random_batch, small_settings, with_masks

IOUS = [0.5, 0.6, 0.7]
IMAGES = Images(torch.zeros(1, 128, 224, 3, dtype=torch.uint8), torch.tensor([[128, 200]]))
MAPS = [torch.zeros(1, 1, 32, 56)]
OBJECT = [50.0, 10.0, 150.0, 110.0]  # of class 1
# Squares of the object's size, this far to its right. At a distance d, the IoU is (100 - d) / (100 + d).
OFFSETS = [-42.0, -30.0, 10.0, 27.0]
SLIVER = [197.0, 0.0, 200.0, 100.0]  # at the image's edge, far from the object
PROBABILITIES = [[0.2, 0.5, 0.3], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]]  # by stage: class 0, class 1, background


class Fixed(nn.Module):
    """Gives every RoI the same scores, and each class's box the same shift to the right."""

    def __init__(self, probabilities, shifts):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(probabilities).log())
        self.deltas = torch.tensor([[shift, 0.0, 0.0, 0.0] for shift in shifts])

    def forward(self, pooled):
        return self.logits.expand(*pooled.shape[:2], -1), self.deltas.expand(*pooled.shape[:2], -1, -1)


def fixed_cascade(first_shifts=(1.0, 1.0), **keys):
    """Under coder weights of 10, 20 and 30, the stages move a box by 10%, -5% and 2% of its width."""
    heads = list(map(Fixed, PROBABILITIES, [first_shifts, (-1.0, -1.0), (0.6, 0.6)]))
    return CascadeRoIHead(PyramidRoIAlign(2, 2, True, 224, 2), heads, RoISettings(cascade_ious=IOUS, **keys))


def squares(offsets):
    return [[50 + offset, 10.0, 150 + offset, 110.0] for offset in offsets]


def proposals(boxes):
    """With one row of padding."""
    valid = torch.tensor([[True] * len(boxes) + [False]])
    return Proposals(torch.tensor([[*boxes, [0.0] * 4]]), torch.zeros(valid.shape), valid)


@pytest.mark.parametrize("weights", [None, [1, 0.5, 0.25]])
def test_each_stage_has_the_losses_that_are_worked_out_by_hand(weights):
    head = fixed_cascade(class_agnostic=True, cascade_loss_weights=weights)
    targets = Targets(torch.tensor([[OBJECT]]), torch.tensor([[1]]), torch.tensor([[True]]))
    batch = Batch(IMAGES, targets, torch.tensor([0]))
    losses = head(MAPS, head.sample(proposals([*squares(OFFSETS), SLIVER]), batch), batch)
    log = math.log
    expected = {
        # The object joins the RoIs, at 0. IoU 0.5 allows 33 px, so only -42 and the sliver are negative.
        "roi_class": -(4 * log(0.5) + 2 * log(0.3)) / 6,
        "roi_box": (abs(1 - 3) + abs(1 + 1) + abs(1 + 2.7) + abs(1 - 0)) / 6,
        # The squares go on at -32, -20, 20, 37 and 10. IoU 0.6 allows 25 px.
        "roi_class_2": -(3 * log(0.7) + 3 * log(0.2)) / 6,
        "roi_box_2": (abs(-1 - 4) + abs(-1 + 4) + abs(-1 + 2)) / 6,
        # Then at -37, -25, 15, 32 and 5. IoU 0.7 allows 17 px.
        "roi_class_3": -(2 * log(0.1) + 4 * log(0.6)) / 6,
        "roi_box_3": (abs(0.6 + 4.5) + abs(0.6 + 1.5)) / 6,
    }
    scales = [weight for weight in weights or [1, 1, 1] for _ in range(2)]
    expected = {name: scale * loss for (name, loss), scale in zip(expected.items(), scales, strict=True)}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-5)


def test_a_roi_that_leaves_the_image_takes_no_further_part():
    head = fixed_cascade(first_shifts=(20.0, 20.0), class_agnostic=True)  # by twice its width
    no_objects = Targets(torch.zeros(1, 1, 4), torch.tensor([[0]]), torch.tensor([[False]]))
    batch = Batch(IMAGES, no_objects, torch.tensor([0]))
    losses = head(MAPS, head.sample(proposals([SLIVER]), batch), batch)
    assert [loss.item() for loss in losses.values()] == pytest.approx([-math.log(0.3), 0, 0, 0, 0, 0])
    found = head.candidates(MAPS, proposals([SLIVER, [0.0, 0.0, 9.0, 9.0]]), IMAGES)
    assert found.valid.tolist() == [[False, False, True, True, False, False]]


@pytest.mark.parametrize("average", ["scores", "logits"])
def test_candidates_have_the_last_boxes_and_the_mean_scores(average):
    # Class 1 scores best in the first stage, so its box is the one that goes on.
    found = fixed_cascade(first_shifts=(-3.0, 1.0), cascade_average=average).candidates(
        MAPS, proposals(squares([-30.0])), IMAGES
    )
    by_class = list(zip(*PROBABILITIES, strict=True))
    means = [sum(own) / 3 if average == "scores" else math.prod(own) ** (1 / 3) for own in by_class]
    assert found.scores[found.valid].tolist() == pytest.approx([mean / sum(means) for mean in means[:2]])
    assert_close(found.boxes[found.valid], torch.tensor(squares([-30 + 10 - 5 + 2] * 2)))
    assert found.labels[found.valid].tolist() == [0, 1]


def cascade_model(kind="faster_rcnn", loss_weights=None):
    settings = small_settings("test_resnet", kind)
    settings.roi.cascade_ious = IOUS
    settings.roi.cascade_loss_weights = loss_weights
    settings.roi.samples = 16
    settings.mask.convs = 1
    settings.detect.max_detections = 10
    return lively_model(settings)


def test_without_loss_weights_the_pyramid_gets_a_third_of_the_gradient_and_the_heads_all():
    def gradients(model):
        total = sum(loss for name, loss in model(random_batch()).items() if name.startswith("roi_"))
        return torch.autograd.grad(total, [model.neck.outputs[0].weight, model.roi_head.later[1].head.fc1.weight])

    pyramid, head = gradients(cascade_model())
    whole_pyramid, whole_head = gradients(cascade_model(loss_weights=[1, 1, 1]))
    assert pyramid.norm() > 0.01
    assert_close((3 * pyramid, head), (whole_pyramid, whole_head))


def test_a_stage_gets_no_gradient_from_the_next():
    model = cascade_model()
    losses = model(random_batch())
    (losses["roi_class_2"] + losses["roi_box_2"]).backward()
    trained = [stage.head.deltas.weight.grad is not None for stage in model.roi_head.stages]
    assert trained == [False, True, False]


@pytest.mark.long
def test_the_fast_path_has_the_plain_losses_gradients_and_detections():
    plain = cascade_model("mask_rcnn")
    fast = accelerate(copy.deepcopy(plain))
    batch, _ = with_masks(random_batch())
    losses, gradients = losses_and_gradients(plain, batch)
    assert losses["mask"] > 0 and losses["roi_box_3"] > 0
    assert_close(losses_and_gradients(fast, batch), (losses, gradients))
    assert_close(fast.eval().detect(batch.images), plain.eval().detect(batch.images))


@pytest.mark.parametrize("key", ["cascade_ious=[0.5]", "cascade_ious=[0.7,0.5]", "cascade_loss_weights=[1,0.5]"])
def test_lists_that_make_no_cascade_are_refused(key):
    with pytest.raises(UserError, match=f"{key.partition('=')[0]} needs"):
        compose("cascade_r50_fpn_1x", Overrides.read([f"model.roi.{key}"]))
