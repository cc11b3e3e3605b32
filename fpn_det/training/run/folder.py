"""A run's folder: who may write to it, and which checkpoint continues it. Only the first process comes here."""

import json
import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from fpn_det.data.split.history import THUMBNAILS
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, writing
from fpn_det.schema import Settings
from fpn_det.weights.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint, run_lock

log = logging.getLogger(__name__)

CONFIG_HEADER = b"# The settings of this run, as fpn_det resolved them.\n"
REWRITTEN = ("config.yaml", "metrics.jsonl", "run.json", "val_images.txt", THUMBNAILS, "tensorboard", "pictures")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "last.pt"
        self.previous = path / "previous.pt"
        self.best = path / "best.pt"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "log.txt"
        self.tensorboard = path / "tensorboard"
        self.pictures = path / "pictures"

    def picture(self, step: int) -> Path:
        return self.pictures / f"step_{step:07}.jpg"

    def keep_pictures(self, steps: Iterable[int]) -> None:
        """Remove those of other steps, which a run that was killed has left behind its checkpoint."""
        with writing(self.path):
            for stale in {*self.pictures.glob("step_*.jpg")} - {*map(self.picture, steps)}:
                stale.unlink()

    def locked(self) -> AbstractContextManager[None]:
        refusal = f"Another run is writing to {self.path}. Wait for it, stop it, or choose another `output`."
        return run_lock(self.path, refusal)

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest that is whole. None means that a new run may start here."""
        damaged: list[Path] = []
        for path in filter(Path.exists, (self.last, self.previous, self.best)):
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint:
                damaged.append(path)
                continue
            for broken in damaged:  # set aside, or the next save would keep it in place of the good one
                with writing(broken):
                    aside = broken.replace(broken.with_suffix(".damaged"))
                log.warning(
                    f"{broken} is damaged (kept as {aside.name}). Falling back to {path}, step {checkpoint.step}."
                )
            return checkpoint
        if damaged:
            raise UserError(
                f"{damaged[0]} is damaged, and there is no intact checkpoint in its folder. Choose another `output`."
            )
        if not (self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADER)):
            for path in filter(Path.exists, (self.path / name for name in REWRITTEN)):
                raise UserError(f"{path} is not from a run, and would be overwritten. Choose another `output`.")
        return None

    def describe(self, settings: Settings, origin: dict[str, Any], val_images: list[Path]) -> None:
        """Write what it takes to repeat the run."""
        with atomic_write(self.config) as file:
            file.write(CONFIG_HEADER)
            yaml.safe_dump(asdict(settings), file, encoding="utf-8", allow_unicode=True, sort_keys=False)
        with atomic_write(self.path / "run.json") as file:
            file.write(json.dumps(origin, indent=2).encode())
        if val_images:
            with atomic_write(self.path / "val_images.txt") as file:
                file.writelines(bytes(path) + b"\n" for path in val_images)
