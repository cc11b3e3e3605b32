"""A backbone's first weights, from the hub or from a local file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from fpn_det.errors import UserError, in_brief
from fpn_det.files import user_path
from fpn_det.models import resnet
from fpn_det.models.backbone import Backbone
from fpn_det.models.custom_body import CustomNetwork
from fpn_det.schema.pyramid import BackboneSettings
from fpn_det.weights.importers.unpickling import load_inert

WRAPPERS = "state_dict_ema", "model_ema", "state_dict", "model"  # where timm looks in a checkpoint, in its order


def load_imagenet_weights(backbone: Backbone, settings: BackboneSettings) -> None:
    """Fill the backbone, unless it is to start at random."""
    if not settings.pretrained:
        return
    file = user_path(settings.weights) if settings.weights else None
    if file and not file.is_file():
        raise UserError(f"model.backbone.weights: {file} is not a file. Give the path of the ImageNet weights.")
    if isinstance(backbone.body, CustomNetwork):
        _load_custom(backbone.body.network, file)
        return
    try:
        trained = _read(settings.name, file)
    except Exception as error:  # whatever the network, the hub or the file's reader raised
        raise UserError(
            f"The ImageNet weights of {settings.name} could not be read from {file or 'huggingface.co'} "
            f"({in_brief(error)}). "
            "Give a local file with model.backbone.weights=FILE, or start from random weights with "
            "model.backbone.pretrained=false."
        ) from error
    for part in backbone.body, backbone.last_stage:
        part.load_state_dict({key: trained[key] for key in part.state_dict()})


def _load_custom(network: Any, file: Path | None) -> None:
    """From a file of its state dict, or else from its own `pretrained_weights()`."""
    name = type(network).__name__
    if not (file or hasattr(network, "pretrained_weights")):
        raise UserError(
            f"model.backbone.pretrained is true, and {name} has no method pretrained_weights. "
            "Give its state dict with model.backbone.weights=FILE, or start from random weights with "
            "model.backbone.pretrained=false."
        )
    try:
        trained = _read_state_dict(file) if file else network.pretrained_weights()
        # A classifier's further layers are left out.
        network.load_state_dict({key: trained[key] for key in network.state_dict()})
    except Exception as error:  # whatever the file's reader or the user's method raised
        source = file or "its method pretrained_weights"
        raise UserError(
            f"The weights of {name} could not be read from {source} ({in_brief(error)}). "
            "Give a state dict that has each of its layers, or start from random weights with "
            "model.backbone.pretrained=false."
        ) from error


def _read_state_dict(file: Path) -> dict[str, Tensor]:
    """A classifier's weights, alone or inside a training script's checkpoint, in any format of `torch.save`."""
    from safetensors.torch import load_file

    content: Any = load_file(file) if file.suffix == ".safetensors" else load_inert(file)
    state = next((content[key] for key in WRAPPERS if content.get(key) is not None), content)
    if not state:  # timm would take that for no file, and download its own
        raise ValueError("it holds no weights")
    return {name.removeprefix("module.").removeprefix("_orig_mod."): tensor for name, tensor in state.items()}


def _read(name: str, file: Path | None) -> dict[str, Tensor]:
    if name in resnet.NAMES and "." in name and not file:  # the file that timm would fetch, without its import
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        return load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
    from fpn_det.models.timm_body import pretrained_weights

    return pretrained_weights(name, _read_state_dict(file) if file else None)
