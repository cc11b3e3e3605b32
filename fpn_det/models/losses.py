"""The loss terms. Each is a sum over the sampled boxes of a batch, divided by their number."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.ops.boxes import box_area
from fpn_det.ops.sampling import Sample

EPSILON = 1e-7  # padding has no area


def objectness_loss(logits: Tensor, sample: Sample) -> Tensor:
    """[B, S] logits of object against background."""
    terms = F.binary_cross_entropy_with_logits(logits, sample.positive.to(logits.dtype), reduction="none")
    return _average(terms, sample.valid, sample)


def class_loss(logits: Tensor, labels: Tensor, sample: Sample) -> Tensor:
    """[B, S, K + 1] logits and the [B, S] labels of the matched objects. Background is the last class."""
    classes = torch.where(sample.positive, labels, logits.shape[-1] - 1)
    terms = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
    return _average(terms.view_as(classes), sample.valid, sample)


def box_loss(deltas: Tensor, wanted: Tensor, sample: Sample, beta: float) -> Tensor:
    """[B, S, 4] predicted and true deltas. Only positives count."""
    # The deltas of padding are not finite, and would poison the gradient even when masked afterwards.
    wanted = torch.where(sample.positive[..., None], wanted, 0)
    terms = F.smooth_l1_loss(deltas, wanted, beta=beta, reduction="none").sum(-1)
    return _average(terms, sample.positive, sample)


def giou_loss(boxes: Tensor, objects: Tensor, sample: Sample) -> Tensor:
    """[B, S, 4] predicted and true boxes (Rezatofighi et al., 2019). Only positives count."""
    low, high = torch.minimum(boxes, objects), torch.maximum(boxes, objects)
    shared = (low[..., 2:] - high[..., :2]).clamp(min=0)
    hull = high[..., 2:] - low[..., :2]
    shared, hull = (sides[..., 0] * sides[..., 1] for sides in (shared, hull))
    union = box_area(boxes) + box_area(objects) - shared
    return _average(2 - shared / (union + EPSILON) - union / (hull + EPSILON), sample.positive, sample)


def _average(terms: Tensor, counted: Tensor, sample: Sample) -> Tensor:
    return (terms * counted).sum() / sample.valid.sum().clamp(min=1)
