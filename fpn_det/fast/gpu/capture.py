"""What a model and its batches must be like for a CUDA graph to stand in for them."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn

from fpn_det.fast.accelerate import is_accelerated
from fpn_det.fast.gpu import support
from fpn_det.fast.guard import is_unedited, is_watched
from fpn_det.fast.modules.heads import FastRoIAlign
from fpn_det.fast.modules.masks import FastMaskRCNN
from fpn_det.fast.originals import any_edited
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.structures import Batch, Masks, Targets

log = logging.getLogger(__name__)

KNOWN = "fpn_det.", "torch.nn.", "timm."
FEWEST_OBJECTS, GROWTH = 128, 4  # the objects of a batch are padded to 128, 512, 2048 and so on


def can_capture(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or not is_accelerated(model) or not support.verdict_on(device, dtype).graphs:
        return False
    if reason := obstacle(model):
        log.info(f"Running without CUDA graphs: {reason}.")
    return not reason


def obstacle(model: nn.Module) -> str | None:
    """A graph repeats the kernels of one call. It would skip any Python that decides something anew at each call."""
    if name := any_edited():
        return f"a graph could skip the Python code of `{name}`, which has been edited"
    for module in model.modules():
        kind = type(module)
        if not kind.__module__.startswith(KNOWN):
            return f"a graph could skip the Python code of {kind.__name__}"
        if is_watched(module):
            return f"a graph would skip the hook on a {kind.__name__}"
        if isinstance(module, PyramidRoIAlign) and not module.sampling_ratio:
            return "model.roi.sampling_ratio=0 waits for the host"
        if isinstance(module, nn.SyncBatchNorm):
            return "BatchNorm takes its statistics over several processes"
        if isinstance(module, FastMaskRCNN) and not module.can_pad_rois():
            return "the mask head's BatchNorm must not see padding"
    return None


def pools_by_torchvision(model: nn.Module) -> bool:
    """Its RoIAlign adds gradients in no fixed order. Asked for one, it would start torch's compiler."""
    pools = (module for module in model.modules() if isinstance(module, PyramidRoIAlign))
    return not all(
        type(pool) is FastRoIAlign and pool.sampling_ratio and is_unedited(pool, PyramidRoIAlign, "forward")
        for pool in pools
    )


def with_room(batch: Batch) -> Batch:
    """Pad the objects and their masks to one of a few sizes, so that they seldom make a new shape."""
    boxes, labels, valid, masks, unlabelled = batch.targets
    spare = _room(valid.shape[1], FEWEST_OBJECTS) - valid.shape[1]
    if masks is not None:
        length = masks.pixels.shape[1]
        area = batch.images.pixels[0, :, :, 0].numel()
        pixels = F.pad(masks.pixels, (0, _room(length, GROWTH * area) - length))
        masks = Masks(pixels, F.pad(masks.windows, (0, 0, 0, spare)))
    padded = F.pad(boxes, (0, 0, 0, spare)), F.pad(labels, (0, spare)), F.pad(valid, (0, spare))
    return batch._replace(targets=Targets(*padded, masks, unlabelled))


def _room(needed: int, least: int) -> int:
    return least if needed <= least else _room(needed, GROWTH * least)


@contextmanager
def repeatable() -> Iterator[None]:
    """Have torch and cuDNN choose algorithms that add in one order, and never by timing."""
    cudnn = torch.backends.cudnn
    memory = cast(Any, torch.utils.deterministic)
    mode = torch.get_deterministic_debug_mode()
    timing = cudnn.benchmark
    filling = memory.fill_uninitialized_memory
    warnings.filterwarnings("ignore", "Deterministic behavior was enabled.*CuBLAS")  # each stream has its own workspace
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark = timing
        memory.fill_uninitialized_memory = filling
