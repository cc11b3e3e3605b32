"""Settings of the training run."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Len, Lt

from fpn_det.schema.input import MixSettings
from fpn_det.schema.section import Count, Fraction, Natural, NonNegative, Positive, Section

Decay = Annotated[float, Ge(0), Lt(1)]


@dataclass
class OptimSettings(Section):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    """The optimiser.

    `muon` is Muon for most hidden layers and AdamW for the rest. The group `optim=` also sets `lr`.
    """
    lr: Positive = 0.02
    """The peak learning rate for a batch of `lr_batch_size` images."""
    lr_batch_size: Count = 16
    """The batch size that `lr` is for. For another, it is scaled linearly for SGD, and else by the square root."""
    backbone_lr_factor: NonNegative | None = None
    """The backbone's learning rate, as a multiple of the main learning rate.

    By default it is 0.3 for a pretrained ConvNeXt or Swin, and else 1.
    """
    layer_decay: Annotated[float, Gt(0), Le(1)] | None = None
    """Layer-wise decay: each block of the backbone gets this multiple of the next block's learning rate.

    By default it is 0.85 for a pretrained ConvNeXt or Swin, and else 1.
    """
    muon_in_backbone: bool | None = None
    """With `muon`, whether the backbone takes it too, or stays on AdamW.

    By default it is false for a pretrained ConvNeXt or Swin, and else true.
    """
    momentum: Decay = 0.9
    """SGD's momentum."""
    betas: Annotated[list[Decay], Len(2, 2)] = field(default_factory=lambda: [0.9, 0.999])
    """AdamW's decay rates for the mean and the square of the gradient."""
    weight_decay: NonNegative = 1e-4
    """Weight decay: L2 regularisation for SGD, and decoupled for AdamW."""
    decay_norms: bool = False
    """Also apply weight decay to the weights and biases of normalisation layers."""
    clip_norm: Positive | None = None
    """Gradient clipping: scale the whole gradient down to this norm if it is larger."""


@dataclass
class ScheduleSettings(Section):
    decay: Literal["cosine", "step"] = "cosine"
    """The learning rate schedule: cosine decay to zero, or division by 10 at each of `drops`."""
    drops: list[Fraction] = field(default_factory=lambda: [2 / 3, 8 / 9])
    """When `step` decay lowers the learning rate, as fractions of the run's length."""
    warmup_steps: Natural = 1000
    """The warm-up steps, over which the learning rate rises linearly from a thousandth of its peak."""
    warmup_fraction: Fraction = 0.1
    """The warm-up ends at this fraction of the run, if that comes sooner."""


@dataclass
class TrainSettings(Section):
    epochs: Positive | None = None
    """The number of epochs.

    Training ends when this, `max_steps` or `max_minutes` is reached. If none is set, it runs for 12 epochs.
    """
    max_steps: Count | None = None
    """The maximum number of optimiser steps."""
    max_minutes: Positive | None = None
    """The maximum training time in minutes, including evaluation."""
    min_steps: Count | None = None
    """On a small data set, `epochs` is raised to give this many steps. Setting any of the three limits unsets it."""
    batch_size: Count = 2
    """The number of images per optimiser step. In multi-GPU training, it is the total over all GPUs."""
    micro_batch: Count | None = None
    """The most images per forward pass, with gradient accumulation. By default it is chosen to suit the device."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Mixed precision. `auto` is bfloat16 on a GPU that has it, or else float16 with loss scaling.

    On a CPU it is bfloat16 where the fast kernels can use AVX-512 BF16, and float32 elsewhere.
    """
    ema_decay: Decay = 0.9998
    """The decay of the exponential moving average (EMA) of the weights, which is evaluated and saved.

    It averages over at most the last tenth of the steps. 0 turns it off.
    """
    augment: list[dict[str, Any]] = field(default_factory=lambda: [{"name": "HorizontalFlip", "p": 0.5}])
    """Data augmentation before resizing: albumentations transforms, each a `name` and its arguments. See `augment=`."""
    size_per_image: bool = False
    """Choose one of `input.short_sides` for each image, instead of for each step. This needs more padding."""
    skip_empty_images: bool = False
    """Do not train on images or tiles without objects. The published recipes skip them."""
    repeat_threshold: Fraction = 0.0
    """Repeat-factor sampling: if a class is in less than this fraction of the images, repeat those images.

    They are shown sqrt(this / the class's fraction) times in each epoch. LVIS uses 0.001.
    """
    eval_every_steps: Count | None = None
    """Validate every this many steps.

    By default it is ten times per run, or fewer if that takes over 10% of the time.
    """
    eval_every_epochs: Count | None = None
    """Validate every this many epochs. If `eval_every_steps` is also set, both apply."""
    patience: Count | None = None
    """Early stopping: stop after this many evaluations in a row without a better validation metric."""
    save_every_minutes: Positive = 10.0
    """Save a checkpoint every this many minutes. One is also saved before each evaluation and on Ctrl-C or SIGTERM."""
    save_every_steps: Count | None = None
    """Also save a checkpoint every this many steps."""
    log_every_steps: Count = 20
    """Log every this many steps. Each row of `metrics.jsonl` is their average."""
    trackers: list[Literal["mlflow", "wandb"]] = field(default_factory=list)
    """Also log to MLflow or Weights & Biases. Each needs its extra, as in `pip install '.[mlflow]'`."""
    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    mix: MixSettings = field(default_factory=MixSettings)
