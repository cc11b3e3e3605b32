"""The loss terms."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.ops.boxes import box_area, full_precision
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.sampling import Sample

EPSILON = 1e-7  # padding has no area
IMPOSSIBLE = -1e4  # a logit whose probability is exactly 0, and which half precision holds


def sample_mean(terms: Tensor, sample: Sample) -> Tensor:
    """Of [B, S] terms, over the sampled boxes of the whole batch."""
    return (terms * sample.valid).sum() / sample.valid.sum().clamp(min=1)


def objectness_loss(logits: Tensor, sample: Sample) -> Tensor:
    """[B, S] logits of object against background."""
    terms = F.binary_cross_entropy_with_logits(logits, sample.positive.to(logits.dtype), reduction="none")
    return sample_mean(terms, sample)


def class_loss(logits: Tensor, labels: Tensor, sample: Sample, unlabelled: Tensor | None = None) -> Tensor:
    """[B, S, K + 1] logits and the [B, S] labels of the matched objects. Background is the last class.

    A negative is background or of one of its image's [B, K] `unlabelled` classes, so their probabilities add up.
    """
    classes = torch.where(sample.positive, labels, logits.shape[-1] - 1)
    terms = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
    terms = terms.view_as(classes)
    if unlabelled is not None:
        log_scores = full_precision(logits).log_softmax(-1)
        possible = F.pad(unlabelled, (0, 1), value=True)[:, None]
        terms = torch.where(sample.positive, terms, -log_scores.masked_fill(~possible, -torch.inf).logsumexp(-1))
    return sample_mean(terms, sample)


def without_unlabelled(logits: Tensor, positive: Tensor, unlabelled: Tensor | None) -> Tensor:
    """[B, A, K] logits for a sigmoid loss, in which a negative costs nothing in the [B, K] `unlabelled` classes."""
    if unlabelled is None:
        return logits
    return logits.masked_fill(unlabelled[:, None] & ~positive[..., None], IMPOSSIBLE)


def mask_loss(logits: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
    """The mean over the pixels of those [R, side, side] masks that are valid, and 0 when there are none."""
    terms = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean((1, 2))
    return (terms * valid).sum() / valid.sum().clamp(min=1)


class FocalLoss(nn.Module):
    """-alpha (1 - p) ** gamma log p, where p is the score of the right answer (RetinaNet paper, eq. 5)."""

    def __init__(self, alpha: float, gamma: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum over [..., K] logits. The label of background is -1."""
        logits = full_precision(logits)
        # Every logit counts as background first. Then an object's own class changes sides.
        own = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        change = self.alpha * self.cost(-own) - (1 - self.alpha) * self.cost(own)
        return (weights * ((1 - self.alpha) * self.cost(logits).sum(-1) + (labels >= 0) * change)).sum()

    def cost(self, logits: Tensor) -> Tensor:
        """Of scores that should be 0."""
        return logits.sigmoid() ** self.gamma * F.softplus(logits)


@dataclass(frozen=True)
class BoxLoss:
    """L1 on the deltas, quadratic below `beta`, or the generalised IoU of the boxes."""

    coder: BoxCoder
    weight: float
    kind: Literal["l1", "giou"]
    beta: float

    def __call__(self, deltas: Tensor, references: Tensor, objects: Tensor, positive: Tensor) -> Tensor:
        """[B, S, 4] deltas from anchors or RoIs to their objects -> [B, S] terms, which are 0 but for positives."""
        if self.kind == "giou":
            return self.weight * (positive * (1 - generalised_iou(self.coder.decode(deltas, references), objects)))
        # The deltas of padding are not finite, and would poison the gradient even when masked afterwards.
        wanted = torch.where(positive[..., None], self.coder.encode(objects, references), 0)
        return self.weight * (positive * F.smooth_l1_loss(deltas, wanted, beta=self.beta, reduction="none").sum(-1))


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU, less the share of the pair's hull that neither box covers (Rezatofighi et al., 2019)."""
    low = torch.minimum(first, second)
    high = torch.maximum(first, second)
    shared = (low[..., 2:] - high[..., :2]).clamp(min=0)
    hull = high[..., 2:] - low[..., :2]
    shared, hull = (sides[..., 0] * sides[..., 1] for sides in (shared, hull))
    union = box_area(first) + box_area(second) - shared
    return shared / (union + EPSILON) - (hull - union) / (hull + EPSILON)
