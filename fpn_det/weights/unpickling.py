"""Open another library's file without running it. Whatever class or function it names, it gets an inert stand-in."""

import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from fpn_det.errors import UserError

OLD_TORCH_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
OLD_TORCH_PICKLES = 4  # the magic number, a version, facts about the machine, and the content
DICTIONARIES = re.compile(r".*(dict|CfgNode)", re.IGNORECASE)


class Inert:
    """Keeps what the real object would have been made from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertDictionary:
    def __new__(cls, *arguments: Any) -> Any:
        # A pickle fills a dictionary item by item, which torch allows only for the standard ones.
        return OrderedDict(*(items for items in arguments[:1] if isinstance(items, dict | list)))


def _stand_in(name: str) -> type:
    return _InertDictionary if DICTIONARIES.fullmatch(name) else Inert


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _stand_in(name)


def load_inert(path: Path) -> Any:
    """The content of a plain pickle, or of either format of `torch.save`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a .pt, .pth or .pkl file of weights.") from error
    with file:
        try:
            return _load(file)
        except MemoryError:
            raise
        except Exception as error:  # a broken file fails in many ways, by where it is broken
            raise UserError(
                f"{path} is damaged, is not a file of weights, or holds something that could run a program. "
                "Copy it again, or save the weights alone: torch.save(model.state_dict(), FILE)."
            ) from error


def _load(file: BinaryIO) -> Any:
    start = file.read(len(OLD_TORCH_MAGIC))
    file.seek(0)
    if start == OLD_TORCH_MAGIC:
        codes = (code for _ in range(OLD_TORCH_PICKLES) for code in pickletools.genops(file))
        named = [str(name) for code, name, _ in codes if code.name == "GLOBAL"]
        names = [
            name.replace("__builtin__", "builtins").replace("copy_reg", "copyreg").replace(" ", ".") for name in named
        ]
    elif start.startswith(b"PK"):
        if broken := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(broken)
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    else:
        return _Unpickler(file, encoding="latin1").load()
    file.seek(0)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        return torch.load(file, map_location="cpu", weights_only=True)


def as_tensor(value: Any) -> Tensor | None:
    """A tensor or a pickled NumPy array of numbers, in float32. None for anything else."""
    if isinstance(value, Tensor):
        return value.detach().float()
    # NumPy's own unpickling is not used: an array of objects can be made to point anywhere.
    try:
        if value.state:
            _, shape, dtype, fortran, data = value.state
        else:  # protocol 5
            data, dtype, shape, order = value.arguments
            fortran = order == "F"
        text = data.arguments[0] if isinstance(data, Inert) else data  # old protocols have no bytes
        numbers = np.frombuffer(
            text.encode("latin1") if isinstance(text, str) else text, dtype.state[1] + dtype.arguments[0]
        )
        return torch.from_numpy(numbers.reshape(shape, order="F" if fortran else "C").astype(np.float32, order="C"))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
