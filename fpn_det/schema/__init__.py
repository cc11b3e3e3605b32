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
    """The folder or file to write. For training, the default is `runs/<preset>-<data name>`."""
    seed: Natural = 0
    """The random seed for the initial weights, the order of the images, augmentation and sampling."""
    device: str | None = None
    """`cpu`, `cuda` or a numbered GPU such as `cuda:1`. The default is a GPU if there is one."""
    fast: bool = True
    """Use the fast kernels. `false` runs the plain PyTorch model, with the same results apart from rounding."""
    inference_precision: InferencePrecision = "auto"
    """`auto` is float32 on a CPU and float16 on a GPU. `bfloat16` is for CPUs that have it, and is `auto` elsewhere."""
    init: str | None = None
    """Fine-tune: start a new run from a checkpoint, or from torchvision, detectron2 or mmdetection weights."""
    resume: str | None = None
    """Resume training from this checkpoint. It is not needed if `output` already holds the run."""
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
            raise ValueError(f"eval.proposals measures the recall of an RPN, but {self.model.choice} has none")
