"""Every setting, as plain dataclasses."""

from dataclasses import dataclass, field
from typing import Literal

from fpn_det.schema.conversion import ConvertSettings
from fpn_det.schema.data import DataSettings
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.schema.export import ExportSettings
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.prediction import PredictSettings
from fpn_det.schema.section import Natural, Section
from fpn_det.schema.selection import SelectSettings
from fpn_det.schema.training import TrainSettings

InferencePrecision = Literal["auto", "float32", "bfloat16"]


@dataclass
class Settings(Section):
    output: str | None = None
    """The folder to write. Unset: `runs/<preset>-<data name>`."""
    seed: Natural = 0
    """Decides the initial weights, the order of the images, augmentation and sampling."""
    device: str | None = None
    """`cpu`, `cuda` or `cuda:1`. Unset: the best at hand."""
    fast: bool = True
    """Swap in the fast kernels. `false` runs the plain model, with the same results to rounding."""
    inference_precision: InferencePrecision = "auto"
    """`auto` is float32 on a CPU and float16 on a GPU. `bfloat16` is for CPUs that have it, and is `auto` elsewhere."""
    init: str | None = None
    """Start a new run from these weights: a checkpoint, or a file from torchvision, detectron2 or mmdetection."""
    resume: str | None = None
    """Continue from this checkpoint. Needless when `output` already holds the run."""
    data: DataSettings = field(default_factory=DataSettings)
    input: InputSettings = field(default_factory=InputSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    select: SelectSettings = field(default_factory=SelectSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    convert: ConvertSettings = field(default_factory=ConvertSettings)

    def __post_init__(self) -> None:
        if self.eval.proposals and not self.model.has_rpn:
            raise ValueError(f"eval.proposals scores an RPN, and {self.model.choice} has none")
