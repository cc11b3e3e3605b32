"""The `export` command: a checkpoint without its training state, or an ONNX file that is checked first."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_det.deploy.agreement import (
    MASK,
    NO_FLOOR,
    PIXELS,
    SCORE,
    ask,
    ask_checkpoint,
    compare,
    is_part_above,
    paint_probes,
)
from fpn_det.deploy.int8_cost import open_data, report_cost
from fpn_det.errors import UserError
from fpn_det.files import atomic_write
from fpn_det.inference.detector import class_thresholds
from fpn_det.inference.instances import Instances
from fpn_det.inference.loading import apply_settings
from fpn_det.inference.runtimes.exported import Exported, ExportedNetwork, import_extra, read_exported
from fpn_det.outputs import numbered
from fpn_det.progress import show
from fpn_det.schema import Settings
from fpn_det.schema.data import SPLITS, SplitSettings
from fpn_det.schema.export import Runtime
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)

LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, minus room for the graph
SOURCE_KEY = "source"  # in the metadata


def run_export(saved: Checkpoint | Exported, settings: Settings) -> Path:
    if isinstance(saved, Exported):
        raise UserError(f"{saved.path} is already an exported file. Give the checkpoint that it was exported from.")
    if Path(settings.output or "").suffix.lower() in (".pt", ".pth"):
        return _export_weights(saved, settings, Path(str(settings.output)))
    return _export_onnx(saved, settings)


def _export_weights(saved: Checkpoint, settings: Settings, output: Path) -> Path:
    """Write the checkpoint without the optimiser's state and everything else that only resuming needs."""
    if settings.export.int8 or settings.export.thresholds or settings.predict.threshold is not None:
        raise UserError(
            "export.int8, export.thresholds and predict.threshold apply only to an output that ends in .onnx."
        )
    checkpoint = _with_settings(saved, settings)
    checkpoint.build()  # refuses settings that the weights do not fit
    if output.exists():
        _require_replaceable(output, saved, _read_earlier_weights)
    replace(checkpoint, path=output, training=None).write()
    log.info("Wrote %s (%.1f MB)", output, output.stat().st_size / 1e6)
    return output


def _read_earlier_weights(path: Path) -> Checkpoint:
    earlier = read_checkpoint(path)
    if earlier.training or not earlier.step:
        raise UserError("it holds a training run, or weights that did not come from one")
    return earlier


def _require_replaceable(output: Path, source: Checkpoint, read: Callable[[Path], Checkpoint | Exported]) -> None:
    try:
        earlier = read(output)
    except UserError:
        raise UserError(f"{output} exists, and is not an earlier export. Choose another `output`.") from None
    is_built_in = isinstance(earlier, Exported) and earlier.filtered
    if earlier.thresholds not in (None, source.thresholds) and not is_built_in:
        raise UserError(
            f"{output} holds thresholds that {source.path} does not have. Delete it, or choose another `output`."
        )


def _with_settings(saved: Checkpoint, settings: Settings) -> Checkpoint:
    checkpoint = apply_settings(saved, settings)
    is_changed = (saved.model_settings, saved.input_settings) != (checkpoint.model_settings, checkpoint.input_settings)
    if saved.thresholds and is_changed:
        log.warning(
            "The stored thresholds were chosen with other settings. Run `eval` on the exported file to check them."
        )
    return checkpoint


def _export_onnx(saved: Checkpoint, settings: Settings) -> Path:
    for name in "onnx", "onnxscript", "onnxruntime", "openvino":
        import_extra(name)
    if settings.export.int8:
        import_extra("nncf")
    from fpn_det.deploy.graph import trace, with_constant

    checkpoint = _with_settings(saved, settings)
    settings = replace(settings, model=checkpoint.model_settings)
    _refuse_unsuitable(checkpoint)
    thresholds = _built_in_thresholds(checkpoint, settings)
    output = _choose_output(checkpoint, settings)
    splits = open_data(checkpoint, settings) if settings.export.int8 else None

    log.info("Tracing %s", saved.path)
    model = trace(checkpoint)
    exported = describe(checkpoint, settings, output, model.SerializeToString())
    log.info("Checking the exported model against the checkpoint")
    exported.runtimes = _check(exported, model, checkpoint)
    if splits:
        from fpn_det.deploy.quantisation import calibration_images, quantise

        images = list(calibration_images(splits[0], settings.input, settings.export.calibration_images))
        log.info("Calibrating int8 on %d training images", len(images))
        model = quantise(model, images)
        quantised = replace(exported, content=model.SerializeToString())
        report_cost(exported, quantised, splits[1], settings)
        exported = quantised
    if thresholds:
        content = with_constant(model, "thresholds", class_thresholds(thresholds, len(thresholds)))
        exported = replace(exported, content=content, thresholds=thresholds, filtered=True)

    exported = _mark_source(exported, saved.path)
    with atomic_write(output) as file:
        file.write(exported.dump())
    log.info("Wrote %s (%.1f MB)", output, output.stat().st_size / 1e6)
    _say_what_is_left_to_the_caller(exported, settings)
    return output


def describe(checkpoint: Checkpoint, settings: Settings, path: Path, content: bytes) -> Exported:
    """Build the file's metadata. The file may be shared, so it keeps the settings that `eval` needs, but no paths."""
    model = replace(settings.model, backbone=replace(settings.model.backbone, weights=None))
    # What is left out is listed, so that a new key is kept without a change here.
    no_paths: dict[str, Any] = {split: SplitSettings() for split in SPLITS}
    data = replace(settings.data, root=None, format=None, workers=None, **no_paths)
    scoring = replace(settings.eval, proposals=False, compare=None, store_thresholds=False, store_as=None)
    kept = Settings(seed=settings.seed, data=data, eval=scoring)
    return Exported(
        path, content, model, settings.input, checkpoint.classes, checkpoint.thresholds, checkpoint.held_out, kept
    )


def _refuse_unsuitable(checkpoint: Checkpoint) -> None:
    if checkpoint.input_settings.extra_test_sides:
        raise UserError(
            "input.extra_test_sides cannot be exported, because an ONNX file resizes to one size. "
            "Add 'input.extra_test_sides=[]'."
        )
    if sum(weight.nbytes for weight in checkpoint.model.values()) > LARGEST_FILE:
        raise UserError(
            f"The weights of {checkpoint.path} exceed the 2 GB limit of an ONNX file. Train a smaller model."
        )
    if broken := [name for name, weight in checkpoint.model.items() if not weight.isfinite().all()]:
        raise UserError(
            f"{checkpoint.path} has weights that are not finite (NaN or infinite), in {broken[0]}. "
            "Use another checkpoint."
        )


def _built_in_thresholds(checkpoint: Checkpoint, settings: Settings) -> tuple[float, ...] | None:
    if settings.predict.classes or settings.predict.agnostic_nms:
        raise UserError("predict.classes and predict.agnostic_nms cannot be exported. Set them when you run `predict`.")
    asked = settings.predict.threshold
    if asked is not None and not settings.export.thresholds:
        raise UserError("predict.threshold has no effect on an export by itself. Add export.thresholds=true.")
    if not settings.export.thresholds:
        return None
    if asked is None and not checkpoint.thresholds:
        raise UserError(
            f"export.thresholds needs confidence thresholds, but {checkpoint.path} holds none. "
            "Store them by running `eval` with eval.store_thresholds=true, or add predict.threshold=0.5."
        )
    return checkpoint.thresholds if asked is None else (asked,) * len(checkpoint.classes)


def _choose_output(checkpoint: Checkpoint, settings: Settings) -> Path:
    source = checkpoint.path
    name = f"{source.absolute().parent.name}-{source.stem}"
    if settings.export.int8:
        name += "-int8"
    # Two checkpoints may have one name, and lie in folders of one name.
    defaults = numbered(Path("runs", "export", name), ".onnx")
    output = Path(settings.output or next(path for path in defaults if not path.exists() or _is_from(path, source)))
    if output.suffix.lower() != ".onnx":
        raise UserError(f"output={output} must be the name of a file that ends in .onnx or .pt, such as {name}.onnx.")
    if output.exists():
        _require_replaceable(output, checkpoint, read_exported)
    return output


def _source_mark(source: Path) -> str:
    """An identifier that distinguishes checkpoints without revealing their paths."""
    return json.dumps(hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16])


def _mark_source(exported: Exported, source: Path) -> Exported:
    model = import_extra("onnx").load_from_string(exported.content)
    model.metadata_props.add(key=SOURCE_KEY, value=_source_mark(source))
    return replace(exported, content=model.SerializeToString())


def _is_from(export: Path, source: Path) -> bool:
    with suppress(UserError):
        model = import_extra("onnx").load_from_string(read_exported(export).content)
        return any((entry.key, entry.value) == (SOURCE_KEY, _source_mark(source)) for entry in model.metadata_props)
    return False


def _check(exported: Exported, model: "ModelProto", checkpoint: Checkpoint) -> tuple[Runtime, ...]:
    """Return the runtimes that give the checkpoint's results. It is an error if onnxruntime does not."""
    from fpn_det.deploy.graph import with_constant

    eager = replace(exported, content=with_constant(model, "score_floor", NO_FLOOR))
    probes = paint_probes(checkpoint.input_settings)
    expected = ask_checkpoint(checkpoint, probes)
    floor = exported.model_settings.detect.score_threshold

    def answers(file: Exported, runtime: Runtime) -> dict[str, Instances]:
        return ask(ExportedNetwork(file, runtime=runtime), probes)

    found = answers(eager, "onnxruntime")
    agreement = compare(expected, found)
    if not agreement.holds or not is_part_above(floor, answers(exported, "onnxruntime"), found):
        raise UserError(
            f"On onnxruntime, the export of {checkpoint.path} does not give the checkpoint's results: {agreement}. "
            "Nothing was written. Use the checkpoint itself, or a model with another model.backbone.name."
        )
    masks = f", masks within {MASK}" if checkpoint.model_settings.has_masks else ""
    show(
        f"The export is compared with the checkpoint on {', '.join(expected)} images. "
        f"Boxes must match within {PIXELS} px{masks} and scores within {SCORE}:"
    )
    show(f"  onnxruntime  {agreement}")
    if exported.input_settings.antialias:
        log.warning("OpenVINO ignores input.antialias, so run the file on onnxruntime, or set that key to false.")
        return ("onnxruntime",)
    try:
        agreement = compare(expected, answers(eager, "openvino"))
        show(f"  openvino     {agreement}")
        if agreement.holds:
            return "openvino", "onnxruntime"
    except (UserError, RuntimeError) as error:
        log.warning("%s", error)
    log.warning("OpenVINO does not give the checkpoint's results with this model, so run the file on onnxruntime.")
    return ("onnxruntime",)


def _say_what_is_left_to_the_caller(exported: Exported, settings: Settings) -> None:
    left = {
        "the stored thresholds": exported.thresholds and not exported.filtered,
        "input.bands": exported.input_settings.bands,
        "input.pixel_range": exported.input_settings.pixel_range,
        "input.tile": exported.input_settings.tile,
        "input.test_flip": exported.input_settings.test_flip,
    }
    if names := [name for name, is_set in left.items() if is_set]:
        log.info(
            "These are in the file's metadata, not in its graph: %s. "
            "fpn_det applies them, but other programs must do so themselves.",
            ", ".join(names),
        )
    if exported.thresholds and settings.export.int8:
        log.warning(
            "The thresholds were chosen for the float model. "
            "Run `eval` on the int8 file to check its precision and recall."
        )
