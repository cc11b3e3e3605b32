"""`build_model`, `collate` and `save`, for training the model in your own loop or in Lightning."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpn_det.data.load.batches import pad_batch, resize_sample
from fpn_det.data.torch_datasets.item import Item
from fpn_det.data.torch_datasets.labels import ClassNames, LabelNames
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu.graphs import with_fallback
from fpn_det.files import user_path
from fpn_det.models.build import build_model
from fpn_det.ops.resize import padded_shape
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.structures import Batch, to_device
from fpn_det.training.backward_fallback import with_backward_fallback
from fpn_det.training.optim.optimizer import on_cpu
from fpn_det.training.run.initialise import follow_init, initial_weights
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)


@dataclass
class ItemBatch:
    """A batch of items at their original sizes. The model resizes them itself, since only it knows its input size."""

    items: list[Item]
    sizes: Tensor  # [B, 2] height and width; Lightning reads the batch size from it

    def __len__(self) -> int:
        return len(self.items)

    def to(self, *_: Any, **__: Any) -> "ItemBatch":
        """Do nothing: the batch stays on the CPU, and the model moves it to its own device."""
        return self


def collate(items: Sequence[Any]) -> ItemBatch:
    """Check items and join them into a batch for a model from `build_model`. Use it as a DataLoader's `collate_fn`.

    Args:
        items: Pairs `(image, target)`. An image is a path, a file's bytes, a PIL image, an RGB `[H, W, C]` array or a
            `[C, H, W]` tensor, of any size and not normalised. A target is a dict with `boxes` (`[N, 4]` bounding boxes
            as x1, y1, x2, y2 in pixels), `labels` (`[N]` integers) and, for instance segmentation, `masks` (`[N, H,
            W]`).

    Returns:
        A batch to pass to the model. The model resizes and pads the images, and moves them to its device.
    """
    checked = [Item(pair, f"Item {index} of the batch") for index, pair in enumerate(items)]
    if not checked:
        raise UserError("collate got no items. Give it a list of (image, target).")
    boxes = np.concatenate([item.objects.boxes for item in checked])
    if len(boxes) > 1 and boxes.max() <= 1 and (boxes[:, 2:] > boxes[:, :2]).all():
        raise UserError("Every box of the batch lies between 0 and 1. Give x1 y1 x2 y2 in pixels.")
    return ItemBatch(checked, torch.tensor([item.size for item in checked]))


class TrainableModel(nn.Module):
    """The model that `build_model` returns: a detector with its settings and classes, which `save` stores."""

    def __init__(self, detector: nn.Module, settings: Settings, classes: Classes, label_names: LabelNames) -> None:
        super().__init__()
        self.detector = detector
        self.settings = settings
        self.classes = classes
        self.label_names = label_names
        self.labels = {number: classes.names.index(name) for number, name in label_names.names.items()}  # the model's
        self.numbers_seen: set[int] = set()

    def forward(self, batch: ItemBatch) -> dict[str, Tensor]:
        """Compute the losses of a batch.

        In training mode the images are resized to one of `input.short_sides`, and in evaluation mode to the test size.

        Args:
            batch: A batch from `collate`.

        Returns:
            Each loss by name, as a scalar tensor. Their sum is the total loss.
        """
        if not isinstance(batch, ItemBatch):
            raise UserError(f"The model got a {type(batch).__name__}. Give it fpn_det.collate([(image, target), ...]).")
        device = next(self.parameters()).device
        padded = to_device(self._prepare(batch.items), device)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        # A GPU's kernels need no such fallback: their forward and backward passes are tested before first use.
        if self.settings.fast and device.type == "cpu" and torch.is_grad_enabled() and weights:
            return with_backward_fallback(lambda: self.detector(padded), weights)
        return with_fallback(lambda: self.detector(padded))

    def _prepare(self, items: list[Item]) -> Batch:
        """The size and the sampling seeds come from torch's generator, as dropout's randomness does."""
        sizes = self.settings.input
        with_masks = self.settings.model.has_masks
        if self.training:
            side = sizes.short_sides[int(torch.randint(len(sizes.short_sides), ()))]
            seeds = torch.randint(2**31, (len(items),)).tolist()
        else:
            side = sizes.inference_side
            seeds = list(range(len(items)))
        samples = []
        for item in items:
            if with_masks and self.training and item.masks is None and len(item.objects):
                raise UserError(f"{item.name} has no `masks`. Add them, or build a model for boxes, such as `laptop`.")
            sample = item.sample(self.labels, with_masks, self.settings.data.crowds_as_objects)
            self.numbers_seen.update(item.objects.labels.tolist())
            samples.append(resize_sample(sample, side, sizes.max_side))
        height, width = np.max([sample.image.shape[:2] for sample in samples], axis=0).tolist()
        return pad_batch(samples, padded_shape(height, width), seeds)


def build_trainable(asked: Settings, chosen: Collection[str], class_names: ClassNames) -> TrainableModel:
    label_names = LabelNames.of(class_names)
    names = label_names.names
    unique = tuple(dict.fromkeys(names.values()))  # numbers with one name are one class
    classes = Classes(unique, tuple(min(n for n in names if names[n] == name) for name in unique))
    settings, init = follow_init(asked, chosen, None)
    _refuse_what_collate_ignores(settings)
    if "train.augment" in chosen and settings.train.augment:
        raise UserError("build_model applies no augmentation. Leave the setting out, and augment in your data set.")
    torch.default_generator.manual_seed(settings.seed % 2**63)
    detector = build_model(settings.model, len(classes))
    detector.load_state_dict(initial_weights(detector, settings, classes, init))
    return TrainableModel(accelerate(detector) if settings.fast else detector, settings, classes, label_names).train()


def _refuse_what_collate_ignores(settings: Settings) -> None:
    """The saved model would apply these, and so see other images or classes than it was trained on."""
    keys = {"input": ("tile", "bands", "pixel_range"), "data": ("classes", "rename", "one_class")}
    for section, names in keys.items():
        for name in names:
            if getattr(getattr(settings, section), name):
                raise UserError(
                    f"{section}.{name} has no effect in your own training loop. "
                    "Remove it and do that step in your data set, or use fpn_det.train(..., data=...)."
                )


def save(model: nn.Module, path: str | Path) -> Path:
    """Save a model from `build_model` as a checkpoint, for `load`, `evaluate`, `predict`, `export` and `init=`.

    The checkpoint holds the weights, the settings and the class names. It does not hold your optimiser's state.

    Args:
        model: The model from `build_model`, or a module that contains it, such as a LightningModule or a
            DistributedDataParallel wrapper.
        path: The file to write, such as `model.pt`.

    Returns:
        The path of the checkpoint.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, TrainableModel)]
    if len(found) != 1:
        raise UserError(f"save got {len(found)} models from fpn_det.build_model. Give it exactly one.")
    [own] = found
    path = user_path(path)
    if _holds_a_run(path):
        raise UserError(f"{path} holds a run of fpn_det.train, which would be lost. Choose another path.")
    settings = own.settings
    weights = on_cpu(own.detector.state_dict())
    Checkpoint(path, weights, settings.model, settings.input, own.classes, run_settings=asdict(settings)).write()
    try:
        own.label_names.require_zero(own.numbers_seen)
    except UserError as doubt:  # raising it would end a loop that may be right, and has only met few labels so far
        log.warning(f"The classes of {path} may be shifted by one. {doubt}")
    return path


def _holds_a_run(path: Path) -> bool:
    with suppress(UserError):
        return bool(read_checkpoint(path).training)
    return False
