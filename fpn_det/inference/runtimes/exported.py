"""An exported ONNX file: what its metadata says, and running it. Nothing here imports torch."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fpn_det.data.split.history import History
from fpn_det.errors import UserError
from fpn_det.inference.detector import NetworkInput
from fpn_det.inference.instances import Instances
from fpn_det.inference.runtimes.forks import is_forked
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.export import Runtime
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings

FORMAT = 1
FORMAT_KEY = "fpn_det_format"
# OpenVINO would keep plans for 5,000 shapes, and that for resizing one image takes megabytes. It makes them quickly.
KEPT_PLANS = 0
OUTPUT_FIELDS = "boxes", "scores", "labels", "maps"  # of `Instances`, for the graph's outputs in their order

Session = Callable[[NDArray[np.uint8]], Sequence[NDArray[Any]]]


@dataclass
class Exported:
    """An ONNX file with its metadata. The fields that it shares with a checkpoint have the same names."""

    path: Path
    content: bytes = field(repr=False)
    model_settings: ModelSettings
    input_settings: InputSettings
    classes: Classes
    thresholds: tuple[float, ...] | None = None
    held_out: tuple[str, ...] = ()
    settings: Settings | None = None  # how the data was read and scored, without any path
    filtered: bool = False  # the graph itself applies the thresholds
    runtimes: tuple[Runtime, ...] = ("openvino", "onnxruntime")  # those that passed the check, the default first
    filters_before_cap: bool = True  # the graph's thresholds precede its cap, which is not so in files of 0.1.0

    @property
    def history(self) -> History:
        return History(self.classes, self.held_out)

    def raise_if_filtered(self) -> None:
        if self.filtered:
            raise UserError(
                f"{self.path} drops the detections below its thresholds, so its AP would be too low. "
                "Evaluate a file that was exported without export.thresholds=true."
            )

    def with_classes(self, wanted: NDArray[np.bool_]) -> "Exported":
        """A graph in which other classes do not count towards the limit on detections, if the file allows that."""
        if not self.filters_before_cap:
            return self
        onnx = import_extra("onnx")
        model = onnx.load_from_string(self.content)
        [constant] = (tensor for tensor in model.graph.initializer if tensor.name == "thresholds")
        thresholds = np.where(wanted, onnx.numpy_helper.to_array(constant), np.float32(np.inf))
        constant.CopyFrom(onnx.numpy_helper.from_array(thresholds, constant.name))
        return replace(self, content=model.SerializeToString())

    def dump(self) -> bytes:
        """The graph, with these fields as its metadata."""
        fields = {
            FORMAT_KEY: FORMAT,
            "class_names": self.classes.names,
            "class_ids": self.classes.ids,
            "thresholds": self.thresholds,
            "filtered": self.filtered,
            "input": asdict(self.input_settings),
            "architecture": asdict(self.model_settings),
            "held_out": self.held_out,
            "settings": self.settings and asdict(self.settings),
            "runtimes": self.runtimes,
            "filters_before_cap": self.filters_before_cap,
        }
        texts = {key: json.dumps(value, ensure_ascii=False) for key, value in fields.items()}
        onnx = import_extra("onnx")
        model = onnx.load_from_string(self.content)
        onnx.helper.set_model_props(model, _metadata(model) | texts)
        return model.SerializeToString()


def import_extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(
            f"ONNX files need the `export` extra ({error}). "
            "With Python 3.14, run this in the project's folder: pip install '.[export]'"
        ) from error


def read_exported(path: Path) -> Exported:
    onnx = import_extra("onnx")
    cure = "Give a file that `fpn-det export` wrote, without changes."
    try:
        content = path.read_bytes()
        texts = _metadata(onnx.load_from_string(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {cure}") from error
    except import_module("google.protobuf.message").DecodeError as error:
        raise UserError(f"{path} is damaged, or is not an ONNX file. {cure}") from error
    if FORMAT_KEY not in texts:
        raise UserError(f"{path} lacks the class names and settings that fpn_det stores in its exports. {cure}")
    if texts[FORMAT_KEY] != str(FORMAT):
        raise UserError(f"{path} has format {texts[FORMAT_KEY]}, and this version reads {FORMAT}. Upgrade fpn_det.")

    def read(key: str, kind: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(json.loads(texts[key]))
        except (KeyError, ValueError) as error:
            raise UserError(f"This version cannot use the `{key}` in the metadata of {path}. {cure}") from error

    return Exported(
        path,
        content,
        read("architecture", ModelSettings),
        read("input", InputSettings),
        Classes(read("class_names", tuple[str, ...]), read("class_ids", tuple[int | str, ...])),
        read("thresholds", tuple[float, ...] | None),
        read("held_out", tuple[str, ...]),
        read("settings", Settings | None),
        read("filtered", bool),
        read("runtimes", tuple[Runtime, ...]),
        texts.get("filters_before_cap") == "true",
    )


def _metadata(model: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


class ExportedNetwork:
    reads_ahead = False

    def __init__(
        self, exported: Exported, device: str | None = None, fast: bool = True, runtime: str | None = None
    ) -> None:
        if device not in (None, "cpu"):
            raise UserError(
                f"device={device}: {exported.path} can only run on the CPU. Remove that setting, or use the checkpoint."
            )
        self.exported = exported
        self.fast = fast
        self.runtime = runtime or exported.runtimes[0]
        self.cap = exported.model_settings.detect.max_detections
        if self.runtime not in exported.runtimes:
            raise UserError(
                f"{exported.path} gave the checkpoint's results on {' and '.join(exported.runtimes)}, but not on "
                f"{runtime}. Set export.runtime to one that works, or leave it unset."
            )
        self._refuse_fork()
        try:
            self.session = SESSIONS[self.runtime](exported, fast)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors have no narrower base
            reason = " ".join(str(error).split())[-300:]
            raise UserError(f"{self.runtime} cannot open {exported.path} ({reason}). Export it again.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.exported, self.fast, self.runtime)

    def _refuse_fork(self) -> None:
        if is_forked():
            raise UserError(
                f"{self.runtime} would hang in a process that was forked after a model was loaded. Use threads, which "
                'can share one detector, or multiprocessing.get_context("spawn"), or load only after the fork.'
            )

    def run(self, inputs: Iterable[NetworkInput]) -> Iterator[Instances]:
        self._refuse_fork()
        for image in inputs:
            outputs = self.session(np.ascontiguousarray(image.pixels))
            columns: dict[str, Any] = dict(zip(OUTPUT_FIELDS, outputs, strict=False))
            yield Instances(**columns, size=image.pixels.shape[:2])


def _restored(exported: Exported, fast: bool, runtime: str) -> ExportedNetwork:
    """Unpickle a network.

    In a forked process it stays closed and its first call raises, since raising here would hang a pool.
    """
    if not is_forked():
        return ExportedNetwork(exported, None, fast, runtime)
    network = object.__new__(ExportedNetwork)
    network.exported = exported
    network.fast = fast
    network.runtime = runtime
    return network


def _open_onnxruntime(exported: Exported, fast: bool) -> Session:
    session = import_extra("onnxruntime").InferenceSession(exported.content, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"image": pixels})


@cache
def _openvino_core() -> Any:
    """The process's only OpenVINO core.

    Each core installs a signal stack, and freeing two out of order causes a crash.
    """
    return import_extra("openvino").Core()


def _open_openvino(exported: Exported, fast: bool) -> Session:
    core = _openvino_core()
    from fpn_det.inference.runtimes.openvino_winograd import gains_on, use_winograd

    model = core.read_model(exported.content)
    if fast and gains_on(core):
        use_winograd(model, exported.input_settings.inference_side)
    # Its default is 16 bits where the processor has them, and those cannot tell pixel 1000 from pixel 1002.
    compiled = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "CPU_RUNTIME_CACHE_CAPACITY": KEPT_PLANS}
    )
    idle: deque[Any] = deque()

    def session(pixels: NDArray[np.uint8]) -> Sequence[NDArray[Any]]:
        """Run the graph. A request holds one call's input and output, so concurrent calls each need their own."""
        try:
            request = idle.pop()
        except IndexError:
            request = compiled.create_infer_request()
        outputs = request.infer(pixels, share_inputs=True).to_tuple()
        idle.append(request)
        return outputs

    return session


SESSIONS = {"openvino": _open_openvino, "onnxruntime": _open_onnxruntime}
