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
    """`muon` is AdamW, with Muon for most hidden layers. The group `optim=` also sets a learning rate."""
    lr: Positive = 0.02
    """The peak learning rate for a batch of `lr_batch_size` images."""
    lr_batch_size: Count = 16
    """For another `train.batch_size` the learning rate is scaled: in proportion for SGD, else by the square root."""
    backbone_lr_factor: NonNegative | None = None
    """The backbone learns at this multiple of the learning rate. Unset: 0.3 for pretrained ConvNeXt or Swin, else 1."""
    layer_decay: Annotated[float, Gt(0), Le(1)] | None = None
    """Each block of the backbone learns at this multiple of the next one's. Unset: 0.85 for those two, else 1."""
    muon_in_backbone: bool | None = None
    """With `muon`, whether the backbone takes it too, or stays on AdamW. Unset: false for those two, else true."""
    momentum: Decay = 0.9
    """SGD's momentum."""
    betas: Annotated[list[Decay], Len(2, 2)] = field(default_factory=lambda: [0.9, 0.999])
    """AdamW's decay rates for the mean and the square of the gradient."""
    weight_decay: NonNegative = 1e-4
    """L2 decay for SGD, decoupled decay for AdamW."""
    decay_norms: bool = False
    """Also decay the scales and shifts of normalisation layers."""
    clip_norm: Positive | None = None
    """Scale the whole gradient down to this norm where it is larger."""


@dataclass
class ScheduleSettings(Section):
    decay: Literal["cosine", "step"] = "cosine"
    """The learning rate falls to zero along half a cosine, or to a tenth at each of `drops`."""
    drops: list[Fraction] = field(default_factory=lambda: [2 / 3, 8 / 9])
    """Where `step` decay drops, as fractions of the run."""
    warmup_steps: Natural = 1000
    """The learning rate rises linearly from a thousandth over this many steps."""
    warmup_fraction: Fraction = 0.1
    """The warm-up ends at this fraction of the run, if that comes sooner."""


@dataclass
class TrainSettings(Section):
    epochs: Positive | None = None
    """The run's length in passes over the data. The first of the three limits to be met ends it; with none, 12."""
    max_steps: Count | None = None
    """The run's length in optimiser steps."""
    max_minutes: Positive | None = None
    """The run's length in minutes, evaluation included."""
    min_steps: Count | None = None
    """On a small data set, `epochs` is raised to give this many steps. Setting any of the three limits unsets it."""
    batch_size: Count = 2
    """Images per optimiser step, over all processes."""
    micro_batch: Count | None = None
    """The most images in one forward pass. Unset: settled from the input size and the device, and saved."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on a CPU, and on a GPU bfloat16, or float16 with a loss scaler where it has none."""
    ema_decay: Decay = 0.9998
    """Evaluate and save a moving average of the weights, over at most the last tenth of the steps. 0 turns it off."""
    augment: list[dict[str, Any]] = field(default_factory=lambda: [{"name": "HorizontalFlip", "p": 0.5}])
    """albumentations transforms, each a `name` and its arguments, applied before resizing. Group: `augment=`."""
    size_per_image: bool = False
    """Draw one of `input.short_sides` for each image, not for each step. It costs more padding."""
    skip_empty_images: bool = False
    """Never draw an image, or a tile, that has no object to learn, as the published recipes do."""
    repeat_threshold: Fraction = 0.0
    """Repeat the images of a class that is in a smaller share of them, by sqrt(this / its share). LVIS uses 0.001."""
    eval_every_steps: Count | None = None
    """Unset: at each tenth of the run, or less often where evaluating would take over a tenth of the time."""
    eval_every_epochs: Count | None = None
    """Evaluate at the end of every so many epochs. Beside `eval_every_steps`, both apply."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row without a better score."""
    save_every_minutes: Positive = 10.0
    """Save by the clock, besides before each evaluation and on a signal."""
    save_every_steps: Count | None = None
    """Also save at every multiple of this step."""
    log_every_steps: Count = 20
    """Steps that each row of `metrics.jsonl` averages."""
    trackers: list[Literal["mlflow", "wandb"]] = field(default_factory=list)
    """Also send the settings and metrics to these trackers. Each needs the extra of its name."""
    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    mix: MixSettings = field(default_factory=MixSettings)
