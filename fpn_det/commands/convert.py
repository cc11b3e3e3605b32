"""The `convert` command: another library's weights become a checkpoint."""

import logging
import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fpn_det.errors import UserError
from fpn_det.schema import Settings
from fpn_det.weights.checkpoint import read_checkpoint
from fpn_det.weights.importers.published import PREFIX
from fpn_det.weights.importers.reading import convert_weights
from fpn_det.weights.transfer import values_of

log = logging.getLogger(__name__)


def run_conversion(source: Path, settings: Settings, chosen: Collection[str] = ()) -> Path:
    """`chosen` are the keys that the user gave. Those under `model` and `input` go into the checkpoint."""
    output = Path(settings.output) if settings.output else _default_output(source)
    if output.suffix not in (".pt", ".pth") or output.is_dir():
        raise UserError(f"output={output} must name a file that ends in .pt, such as output=model.pt.")
    if output.exists() and not _is_conversion(output):
        raise UserError(f"{output} exists, and is not from an earlier conversion. Choose another `output`.")
    told = values_of(settings, [key for key in chosen if key.startswith(("model.", "input."))])
    replace(convert_weights(source, settings.convert, told), path=output).write()
    log.info(f"Wrote {output}. To try it: fpn-det predict {shlex.quote(str(output))} IMAGE")
    return output


def _default_output(source: Path) -> Path:
    """The name includes the source folder's, because detectron2 calls every result model_final."""
    if str(source).startswith(PREFIX):
        return Path("runs", "convert", f"{source.name.removeprefix(PREFIX)}.pt")
    return Path("runs", "convert", f"{source.absolute().parent.name}-{source.stem}.pt")


def _is_conversion(path: Path) -> bool:
    """Whether the file came from `convert` and is unchanged, so that overwriting it loses nothing."""
    with suppress(UserError):
        earlier = read_checkpoint(path)
        return not (earlier.step or earlier.run_settings or earlier.thresholds)
    return False
