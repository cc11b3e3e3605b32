"""Turn timm's ConvNeXt into our own layers, with the same weights, since the fast path vouches only for our code.

timm's code changes from release to release, and a user may have edited it. So a small block of timm's is first run
against ours, and a network is left as it is unless the two agree.
"""

from collections import OrderedDict
from typing import Any, cast

import torch
from timm import layers
from timm.models import convnext as timm_convnext
from torch import nn

from fpn_det.models.convnext import ConvNeXtBlock, LayerNorm2d

PARTS = ["conv_dw", "norm", "mlp", "shortcut", "drop_path"]
MLP_PARTS = ["fc1", "act", "drop1", "norm", "fc2", "drop2"]


def adopt_convnext(network: nn.Module) -> None:
    blocks = {path: block for path, block in network.named_modules() if _is_usual(block)}
    if not (blocks and _agrees(conv_mlp=False) and _agrees(conv_mlp=True)):
        return
    for path, block in blocks.items():
        network.set_submodule(path, _ours(block))
    for layer in network.modules():
        if type(layer) is layers.LayerNorm2d:  # in the stem, and between the stages
            cast(Any, layer).__class__ = LayerNorm2d


def _is_usual(block: Any) -> bool:
    """Not ConvNeXt V2's, nor one with another norm or activation, dropout or a projection."""
    if type(block) is not timm_convnext.ConvNeXtBlock or list(dict(block.named_children())) != PARTS:
        return False
    mlp = block.mlp
    return (
        type(mlp) is layers.Mlp
        and list(dict(mlp.named_children())) == MLP_PARTS
        and type(mlp.act) is layers.GELU
        and mlp.drop1.p == mlp.drop2.p == 0
        and type(mlp.norm) is type(block.shortcut) is nn.Identity
        and type(block.norm) is (layers.LayerNorm2d if block.use_conv_mlp else layers.LayerNorm)
        and block.gamma is not None
    )


def _ours(block: Any) -> ConvNeXtBlock:
    block.norm.__class__ = LayerNorm2d
    mlp = nn.Sequential(OrderedDict(fc1=block.mlp.fc1, act=nn.GELU(), fc2=block.mlp.fc2))
    return ConvNeXtBlock(block.conv_dw, block.norm, mlp, block.gamma, block.drop_path)


@torch.no_grad()
def _agrees(conv_mlp: bool) -> bool:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        block: Any = timm_convnext.ConvNeXtBlock(4, conv_mlp=conv_mlp).double()
        block.drop_path = nn.Tanh()  # shows where it acts
        for weight in block.parameters():
            weight.normal_()
        x = torch.randn(2, 4, 3, 5, dtype=torch.float64)
    theirs = block(x)
    return _is_usual(block) and torch.allclose(_ours(block)(x), theirs, rtol=0, atol=1e-10)
