"""torchvision's COCO weights, fetched and cached by torchvision itself."""

import socket
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from fpn_det.errors import UserError, in_brief

PREFIX = "torchvision:"
MODELS = [f"{kind}_resnet50_fpn{v2}" for kind in ("fasterrcnn", "maskrcnn", "retinanet") for v2 in ("", "_v2")]
PATIENCE_SECONDS = 10


def fetch(name: str) -> dict[str, Any]:
    """The state dict for a name such as `torchvision:fasterrcnn_resnet50_fpn`."""
    from torchvision.models import get_model_weights  # slow, and `train` seldom needs it

    if (model := name.removeprefix(PREFIX)) not in MODELS:
        raise UserError(f"There are no weights called {name}. After {PREFIX} put one of {', '.join(MODELS)}.")
    weights = get_model_weights(model)["COCO_V1"]
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(PATIENCE_SECONDS)  # torch sets none, and would wait for minutes behind a firewall
    try:
        with redirect_stdout(sys.stderr):
            return weights.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:  # it passes on whatever the network, the disk or the file's reader raised
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if cached.exists():
            raise UserError(f"{cached} is damaged. Delete it, and run the command again.") from error
        raise UserError(
            f"torchvision's COCO weights could not be fetched ({in_brief(error)}). "
            f"Download {weights.url} elsewhere and save it as {cached}; or give init=FILE, with a detector's file "
            "from torchvision, detectron2 or mmdetection; or start from ImageNet weights, with `laptop` or no preset."
        ) from error
    finally:
        socket.setdefaulttimeout(before)
