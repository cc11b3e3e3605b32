"""The annotation formats, each in the module that bears its name in `data.format`.

To add one, write a module here that defines `FORMAT`, and add its name to `FormatName` in `schema/data.py`.
Start from `cvat` if one file labels many images, or from `labelme` if each image has a file of its own.
`unread` lists the formats that are only named.
"""

from functools import cache
from importlib import import_module
from typing import get_args

from fpn_det.data.read.format import Format
from fpn_det.schema.data import FormatName


@cache
def all_formats() -> dict[str, Format]:
    return {name: import_module(f"{__name__}.{name}").FORMAT for name in get_args(FormatName)}
