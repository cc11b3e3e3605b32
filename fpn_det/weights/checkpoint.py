"""The checkpoint file: tensors and plain values only, so that reading one never runs code."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.nn import init
from torch.overrides import TorchFunctionMode

from fpn_det.data.split.history import History, Pictures, Seen, read_thumbnails
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, user_path, writing
from fpn_det.models.build import build_model
from fpn_det.models.detector import PyramidDetector
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.section import Fraction

FORMAT = 2
RUN_LOCK = ".lock"  # in a run's folder: whoever holds it may write the checkpoints there
GIVE_OURS = (
    "Give the best.pt or last.pt of a run. "
    "For weights from torchvision, detectron2 or mmdetection, run `fpn-det convert` first."
)


class DamagedCheckpoint(UserError):
    """The file's bytes are not those that were written."""


@dataclass
class Checkpoint:
    path: Path
    model: dict[str, Tensor]  # the weights for inference: the moving average, where the run keeps one
    model_settings: ModelSettings
    input_settings: InputSettings
    classes: Classes
    step: int = 0
    held_out: tuple[str, ...] = ()  # digests of the validation images, where the run had to set some aside
    run_settings: dict[str, Any] | None = None
    training: dict[str, Any] | None = None  # all else that continuing the run takes
    thresholds: tuple[float, ...] | None = None  # for each class, the lowest score to keep; they suit these weights
    seen: Seen | None = None

    def __post_init__(self) -> None:
        if self.thresholds is not None and len(self.thresholds) != len(self.classes):
            raise UserError(
                f"{self.path} has {len(self.thresholds)} thresholds for {len(self.classes)} classes. "
                "Use the file as it was written."
            )

    @cached_property
    def settings(self) -> Settings | None:
        """The settings of the run that wrote the file."""
        return parse(Settings, self.run_settings, self.path) if self.run_settings else None

    @property
    def history(self) -> History:
        return History(self.classes, self.held_out, self.seen, is_run=bool(self.run_settings))

    def build(self) -> PyramidDetector:
        """The plain model with these weights, on the CPU and in evaluation mode."""
        with _Undrawn():
            model = build_model(self.model_settings, len(self.classes))
        expected = model.state_dict()
        if misfits := find_misfits(expected, self.model) + sorted(self.model.keys() - expected.keys()):
            raise UserError(
                f"The weights in {self.path} do not fit the model: {len(misfits)} are missing, unknown or of another "
                f"shape, such as {misfits[0]}. Leave out any `model` key that changes the layers, and use the file as "
                "training wrote it."
            )
        model.load_state_dict(self.model)
        return model.eval()

    def write(self, keep_old_as: Path | None = None) -> None:
        with atomic_write(self.path, keep_old_as) as file:
            self.dump(file)

    def dump(self, file: BinaryIO) -> None:
        content = {
            "format": FORMAT,
            "step": self.step,
            "model": self.model,
            "architecture": asdict(self.model_settings),
            "input": asdict(self.input_settings),
            "classes": {"names": list(self.classes.names), "ids": list(self.classes.ids)},
            "held_out": list(self.held_out),
            "settings": self.run_settings,
            "training": self.training,
            "thresholds": None if self.thresholds is None else list(self.thresholds),
            "seen": self.seen and {side: _store_pictures(pictures) for side, pictures in vars(self.seen).items()},
        }
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind its own failure to end the archive
            raise error.__context__ or error from None


class _Undrawn(TorchFunctionMode):
    """Skip drawing random weights, which takes longer than reading those that replace them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Not a tensor's own methods: a truncated normal calls those until it likes what they give.
        if func in (init.normal_, init.uniform_, init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def run_lock(folder: Path, refusal: str) -> Iterator[None]:
    """The system releases the lock however its holder dies, so there is never a stale one."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / RUN_LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def find_misfits(expected: dict[str, Tensor], given: dict[str, Tensor]) -> list[str]:
    """The names of the expected weights that are not given in their shape."""
    return [name for name, weight in expected.items() if name not in given or given[name].shape != weight.shape]


def read_checkpoint(path: str | Path) -> Checkpoint:
    path = user_path(path)
    return checkpoint_from(_load(path), path)


def checkpoint_from(content: Any, path: Path) -> Checkpoint:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} is not an fpn_det checkpoint. {GIVE_OURS}")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, and this version reads {FORMAT}. Upgrade fpn_det.")
    if content["format"] < FORMAT:
        raise UserError(f"{path} has format {content['format']}, from before the first release. Train the model again.")
    weights = content.get("model")
    if not isinstance(weights, dict) or not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise UserError(f"{path} has no weights under `model`. Use the file as training wrote it.")
    return Checkpoint(
        path,
        weights,
        parse(ModelSettings, content.get("architecture"), path),
        parse(InputSettings, content.get("input"), path),
        parse(Classes, content.get("classes"), path),
        parse(int, content.get("step"), path),
        parse(tuple[str, ...], content.get("held_out", ()), path),
        content.get("settings"),
        content.get("training"),
        parse(tuple[Fraction, ...], content["thresholds"], path) if content.get("thresholds") else None,
        _read_seen(content["seen"], path) if content.get("seen") else None,
    )


def _store_pictures(pictures: Pictures) -> dict[str, Any]:
    """Without the thumbnails: a checkpoint is handed on, and must not show its images."""
    return {"digests": list(pictures.digests), "sources": list(pictures.sources)}


def _read_seen(stored: Any, path: Path) -> Seen:
    sides = parse(dict[str, dict[str, tuple[str, ...]]], stored, path)
    kept = read_thumbnails(path.parent)

    def read(side: dict[str, tuple[str, ...]]) -> Pictures:
        digests, sources = side.get("digests"), side.get("sources")
        if digests is None or sources is None or len(sources) != len(digests):
            raise UserError(f"{path} has a broken list of images under `seen`. Use the file as training wrote it.")
        return Pictures.known_by(digests, sources, kept)

    return Seen(read(sides.get("trained", {})), read(sides.get("held_out", {})))


def _load(path: Path) -> Any:
    damaged = DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint. Copy it again. {GIVE_OURS}")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the best.pt or last.pt of a run.") from error
    with file:
        try:
            whole = zipfile.ZipFile(file).testzip() is None  # torch writes checksums, but does not read them
            file.seek(0)
            if whole:
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} holds more than tensors and plain values. Opening it could run a program, so it is refused. "
                + GIVE_OURS
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # a broken archive fails in many ways, by where it is broken
            raise damaged from error
    raise damaged


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    """It takes longer to build than a small model takes for an image."""
    return TypeAdapter(kind)


def parse[T](kind: type[T], plain: Any, path: Path) -> T:
    """Check a part of the file, and give it its type."""
    try:
        return _validator(cast(Any, kind)).validate_python(plain)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, [kind.__name__, *first["loc"]]))
        raise UserError(
            f"{path} holds a value that this version cannot use ({where}: {first['msg']}). "
            "Use the file as training wrote it, or upgrade fpn_det."
        ) from error
