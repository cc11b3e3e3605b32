"""torchvision's COCO weights, kept where torchvision keeps them."""

import logging
import socket
from pathlib import Path
from typing import Any

import torch

from fpn_det.errors import UserError, in_brief
from fpn_det.weights.importers.unpickling import load_inert

log = logging.getLogger(__name__)

PREFIX = "torchvision:"
MODELS = [f"{kind}_resnet50_fpn{v2}" for kind in ("fasterrcnn", "maskrcnn", "retinanet") for v2 in ("", "_v2")]
PATIENCE_SECONDS = 10


def fetch(name: str) -> Any:
    """The state dict for a name such as `torchvision:fasterrcnn_resnet50_fpn`."""
    from torchvision.models import get_model_weights  # slow, and `train` seldom needs it

    if (model := name.removeprefix(PREFIX)) not in MODELS:
        raise UserError(f"There are no weights called {name}. After {PREFIX} put one of {', '.join(MODELS)}.")
    url = get_model_weights(model)["COCO_V1"].url
    cached = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not cached.exists():
        _download(url, cached)
    try:
        # Some of these files are in the old format, which torch no longer opens without running them.
        return load_inert(cached)
    except UserError as error:
        raise UserError(f"{cached} is damaged. Delete it, and run the command again.") from error


def _download(url: str, cached: Path) -> None:
    log.info(f"Downloading {url} to {cached}.")
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(PATIENCE_SECONDS)  # torch sets none, and would wait for minutes behind a firewall
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(cached), hash_prefix=cached.stem.rpartition("-")[2])
    except Exception as error:  # it passes on whatever the network or the disk raised
        raise UserError(
            f"torchvision's COCO weights could not be fetched ({in_brief(error)}). "
            f"Download {url} elsewhere and save it as {cached}; or give init=FILE, with a detector's file "
            "from torchvision, detectron2 or mmdetection; or start from ImageNet weights, with `laptop` or no preset."
        ) from error
    finally:
        socket.setdefaulttimeout(before)
