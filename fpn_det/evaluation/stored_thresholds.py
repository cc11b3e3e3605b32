"""Store confidence thresholds in a model file. They are valid only for its exact weights and settings."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fpn_det.errors import UserError
from fpn_det.files import atomic_write, writing
from fpn_det.inference.detector import Detector
from fpn_det.inference.runtimes.exported import Exported
from fpn_det.schema.changes import overrides_between
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.weights.checkpoint import Checkpoint, run_lock

log = logging.getLogger(__name__)

Stamp = tuple[int, int, int] | None


def stamp(path: Path) -> Stamp:
    """A value that changes when the file is written or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Store:
    saved: Checkpoint | Exported
    read_at: Stamp  # taken before the file was read
    detector: Detector  # as it is evaluated
    settings: EvalSettings

    @property
    def changes(self) -> list[str]:
        """How the evaluated model differs from the saved one."""
        saved, used = self.saved, self.detector
        sizes = overrides_between("input", saved.input_settings, used.input_settings)
        return sizes + overrides_between("model", saved.model_settings, used.model_settings)

    @property
    def as_copy(self) -> str:
        return f"eval.store_as={self.saved.path.with_stem(f'{self.saved.path.stem}-tuned')}"

    @property
    def override(self) -> str:
        """The key that would store these thresholds."""
        return self.as_copy if self.changes else "eval.store_thresholds=true"

    def check(self) -> None:
        """Check before the evaluation that the thresholds can be stored afterwards."""
        with self._claimed():
            pass

    def write(self, thresholds: tuple[float, ...]) -> None:
        used = self.detector
        thresholds = tuple(min(threshold, 1.0) for threshold in thresholds)  # 1 already keeps nothing
        model = replace(
            self.saved, thresholds=thresholds, model_settings=used.model_settings, input_settings=used.input_settings
        )
        with self._claimed() as path, atomic_write(path) as file:
            if path.exists():
                shutil.copymode(path, file.name)
            if isinstance(model, Exported):
                file.write(model.dump())
            else:
                replace(model, training=None if self.settings.store_as else model.training).dump(file)
        log.info("Stored the thresholds in %s. `predict` and `export` now use them.", path)

    @contextmanager
    def _claimed(self) -> Iterator[Path]:
        source = self.saved.path
        if self.settings.store_as:
            path = Path(self.settings.store_as)
            if path.suffix.lower() != source.suffix.lower():
                raise UserError(f"eval.store_as={path} will be a copy of {source}. End its name with {source.suffix}.")
            if stamp(path):
                raise UserError(
                    f"eval.store_as={path} exists, and would be overwritten. Remove it, or choose another path."
                )
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            yield path
            return
        cure = f"Store them in a copy, with {self.as_copy} in place of eval.store_thresholds."
        if self.changes:
            raise UserError(
                f"The thresholds would be valid only with {' '.join(self.changes)}, which {source} does not have. "
                f"{cure}"
            )
        path = source.resolve()
        with run_lock(path.parent, f"A run is writing to {path.parent}, and may replace {path.name}. {cure}"):
            if stamp(path) != self.read_at:
                raise UserError(
                    f"{source} was replaced during the evaluation, so no thresholds were stored. Evaluate it again."
                )
            yield path
