"""The kernels and a captured step against the plain model: python -m fpn_det.fast.gpu.trial cuda:0 bfloat16

Each line of output is a verdict, and the last one holds.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import msgspec
import torch
from torch import Tensor, nn

from fpn_det.errors import in_brief
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.gpu import support
from fpn_det.fast.gpu.capture import repeatable, with_room
from fpn_det.fast.gpu.graphs import Graphs
from fpn_det.fast.kernels import TORCH
from fpn_det.models.build import build_model
from fpn_det.models.convnext import ConvNeXtBlock, LayerNorm2d
from fpn_det.models.drop_path import DropPath
from fpn_det.models.layers import FrozenBatchNorm2d
from fpn_det.models.losses import FocalLoss
from fpn_det.models.resnet import ResNetLayers, resnet_layers
from fpn_det.ops.matching import Matcher
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.schema.anchors import RPNSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import NeckSettings
from fpn_det.schema.roi import RoISettings
from fpn_det.structures import Batch, Images, Masks, Targets, tensors_of

CLASSES, OBJECTS = 3, 5
FLOAT32_ERROR = 1e-4


class Mismatch(Exception):
    pass


class Trial:
    def __init__(self, device: torch.device, dtype: torch.dtype, side: int = 256, boxes: int = 2000) -> None:
        self.device = device
        self.dtype = dtype
        self.side = side
        self.count = boxes
        self.rounding = max(2 * torch.finfo(dtype).eps, FLOAT32_ERROR)
        torch.manual_seed(0)
        self.plain: Any = _small_mask_rcnn().to(device)
        self.fast: Any = accelerate(copy.deepcopy(self.plain))

    def check_kernels(self) -> None:
        self.check_boxes()
        self.check_losses()
        self.check_pooling()
        self.check_pyramid()
        self.check_convnext()

    def check_pyramid(self) -> None:
        images = self.batch().images

        def run(model: Any, cast: bool) -> list[Tensor]:
            with self.autocast(cast):
                maps = _joined(model.pyramid(images))
            weights = [w for part in (model.backbone, model.neck) for w in part.parameters() if w.requires_grad]
            return [maps, _joined(torch.autograd.grad(maps.square().sum() / self.side**2, weights))]

        _compare_layers("the pyramid", run, self.fast, self.plain)

    def check_convnext(self) -> None:
        plain = small_convnext_block(3 * self.side // 8).to(self.device)
        x = torch.randn(2, len(plain.gamma), self.side // 8 - 1, self.side // 8 + 3, device=self.device)
        x.requires_grad_()

        def run(block: Any, cast: bool) -> list[Tensor]:
            with self.autocast(cast):
                y = block(x)
            return [y, _joined(torch.autograd.grad(y.square().mean((2, 3)).sum(), [x, *block.parameters()]))]

        _compare_layers("ConvNeXt's block", run, accelerate(copy.deepcopy(plain)), plain)

    def check_pooling(self) -> None:
        shapes = [(2, NeckSettings.channels, *[self.side // stride] * 2) for stride in self.plain.backbone.strides]
        maps = [torch.randn(shape, device=self.device).to(self.dtype).requires_grad_() for shape in shapes]
        rois = self.boxes(self.count // 10)
        for place in range(len(_parts(self.plain, PyramidRoIAlign))):
            self.compare("RoIAlign", lambda model, place=place: _parts(model, PyramidRoIAlign)[place](maps, rois), maps)

    def check_boxes(self) -> None:
        boxes = self.boxes(self.count // 4).repeat(1, 4, 1)
        targets = self.batch().targets
        boxes[..., 2:] += torch.randint(3, boxes[..., 2:].shape, device=self.device)  # near copies, to be suppressed
        scores = torch.rand(boxes.shape[:2], device=self.device)
        groups = torch.randint(CLASSES, scores.shape, device=self.device)
        with self.autocast():
            for name, work in {
                "matching": lambda model: _parts(model, Matcher)[0](boxes, targets),
                "NMS": lambda model: model.first_stage(boxes, scores, groups, scores > 0.1, self.count // 4),
            }.items():
                _require(name, _joined(work(self.fast)), _joined(work(self.plain)), 0)

    def check_losses(self) -> None:
        logits = torch.randn(2, self.count, CLASSES, device=self.device).to(self.dtype).requires_grad_()
        labels = torch.randint(-1, CLASSES, logits.shape[:2], device=self.device)
        weights = torch.rand(labels.shape, device=self.device)
        losses = {self.plain: FocalLoss(0.25, 2), self.fast: accelerate(FocalLoss(0.25, 2))}
        self.compare("the focal loss", lambda model: losses[model](logits, labels, weights), [logits])

        batch = self.batch()
        blocks = torch.randn(3, 64, 1152, device=self.device)
        masks = cast(Masks, batch.targets.masks)
        rois = self.boxes(OBJECTS).flatten(0, 1)
        owners = batch.targets.valid.new_ones(2, OBJECTS).nonzero()
        with self.autocast():
            both = kernels_for(rois), TORCH
        crops = (kernels.crop_masks(masks, batch.images.sizes, owners, rois, 28, True) for kernels in both)
        _require("a mask's crop", next(crops), next(crops), FLOAT32_ERROR)
        products = (kernels.product(kernels.product(blocks, blocks.mT), blocks) for kernels in both)
        _require("a matrix product", next(products), next(products), FLOAT32_ERROR)

    def check_graphs(self) -> None:
        """A replay must give the bits of an ordinary call, on other data than it was captured with."""
        weights = [weight for weight in self.fast.parameters() if weight.requires_grad]

        def step(batch: Batch) -> tuple[Tensor, ...]:
            with self.autocast():
                losses = torch.stack(list(self.fast(batch).values()))
            return losses.detach(), *torch.autograd.grad(losses.sum(), weights)

        graphs: Graphs[tuple[Tensor, ...]] = Graphs(self.device, enabled=True)
        with repeatable():
            for _ in range(3):
                batch = with_room(self.batch())
                _require("a captured step", _joined(graphs(step, batch)), _joined(step(batch)), 0)
        if not graphs.graphs:
            raise RuntimeError("a step could not be captured")

    def compare(self, name: str, work: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        with self.autocast():
            ours = work(self.fast)
        theirs = work(self.plain)
        _require(name, ours, theirs, self.rounding)
        slope = torch.randn_like(theirs).to(ours.dtype)
        gradients = (_joined(torch.autograd.grad(y, inputs, slope.to(y.dtype))) for y in (ours, theirs))
        _require(f"the gradient of {name}", next(gradients), next(gradients), self.rounding)

    def autocast(self, cast: bool = True) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, cast and self.dtype != torch.float32, cache_enabled=False)

    def boxes(self, count: int) -> Tensor:
        """[2, count, 4] in whole pixels, so that no IoU lies within rounding of a threshold without equalling it."""
        corners = torch.randint(self.side - 8, (2, count, 2))
        ends = corners + 2 + (torch.rand(2, count, 2) ** 2 * self.side).long()
        return torch.cat([corners, ends.clamp(max=self.side - 4)], 2).to(self.device, torch.float32)

    def batch(self) -> Batch:
        side = self.side
        boxes = self.boxes(OBJECTS)
        pixels = torch.randint(256, (2, side, side + 32, 3), dtype=torch.uint8, device=self.device)
        images = Images(pixels, torch.tensor([[side, side + 23], [side - 3, side]], device=self.device))
        bitmaps = torch.randint(2, (2, OBJECTS * side**2), dtype=torch.uint8, device=self.device)
        labels = torch.randint(CLASSES, (2, OBJECTS), device=self.device)
        targets = Targets(boxes, labels, labels >= 0, Masks(bitmaps[:, : 4 * side**2], boxes.long()))
        return Batch(images, targets, torch.randint(2**31, [2], device=self.device))


def _small_mask_rcnn() -> nn.Module:
    """ResNet-50's, with two blocks in each stage. No scale is zero, so that every layer matters."""
    roi = RoISettings(canonical_side=64.0, hidden=64)
    model: Any = build_model(ModelSettings("mask_rcnn", rpn=RPNSettings(nms_iou=0.75), roi=roi), CLASSES)
    for stage in cast(ResNetLayers, resnet_layers(model.backbone.body, len(model.backbone.strides))).stages:
        del stage[2:]
    for layer in model.modules():
        if isinstance(layer, FrozenBatchNorm2d):
            layer.weight.uniform_(0.5, 1)
            layer.bias.normal_(0, 0.1)
    return model.train()


def small_convnext_block(width: int = 96) -> ConvNeXtBlock:
    """Of two images, it skips the first."""
    mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)))
    depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
    drop_path = DropPath(0.5)
    del drop_path.scales
    drop_path.register_buffer("scales", torch.tensor([0.0, 2.0]))  # so that they move with the block
    return ConvNeXtBlock(depthwise, LayerNorm2d(width), mlp, nn.Parameter(torch.rand(width) + 1), drop_path)


def _compare_layers(name: str, run: Callable[[Any, bool], list[Tensor]], fast: nn.Module, plain: nn.Module) -> None:
    """Through many layers, rounding adds up. The plain model in the same precision shows how far."""
    results = run(fast, True), run(plain, True), run(plain, False)
    for part, ours, rounded, exact in zip((name, f"the gradient of {name}"), *results, strict=True):
        _require(part, ours, exact, 2 * _error(rounded, exact) + 10 * FLOAT32_ERROR)


def _parts(model: nn.Module, kind: type) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, kind)]


def _joined(tensors: Any) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors_of(tensors)])


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours = ours.detach().double()
    theirs = theirs.detach().double()
    return float((ours - theirs).norm() / theirs.norm())


def _require(name: str, ours: Tensor, theirs: Tensor, limit: float) -> None:
    if not (error := _error(ours, theirs)) <= limit:  # so that NaN fails
        raise Mismatch(f"{name} is off by {error:.1e} on this card")


def main(device: torch.device, dtype: torch.dtype, *sizes: int) -> None:
    def say(verdict: support.Verdict) -> None:
        print(msgspec.json.encode(verdict).decode(), flush=True)

    support.verdicts[device] = {dtype: support.PASSED}
    torch.backends.cudnn.allow_tf32 = False
    kernels_work = False
    try:
        say(support.Verdict(False, False, "the kernels' trial crashed", lasting=False))
        trial = Trial(device, dtype, *sizes)
        trial.check_kernels()
        kernels_work = True
        say(support.Verdict(True, False, "the trial of a captured step crashed", lasting=False))
        trial.check_graphs()
        say(support.PASSED)
    except Exception as error:
        # Only a wrong result is certain to come again. A full card or a missing header file may be mended.
        say(support.Verdict(kernels_work, False, in_brief(error), lasting=isinstance(error, Mismatch)))
        raise


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), getattr(torch, sys.argv[2]))
