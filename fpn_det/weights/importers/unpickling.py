"""Open another library's file without running it. Whatever class or function it names, it gets an inert stand-in."""

import os
import pickle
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
OLD_TORCH_HEADERS = 3  # pickles of the magic number, a version, and facts about the machine
STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
SYSTEM_MODULES = ("os", "posix", "nt", "sys")  # torch refuses a zip file that names one, even with a stand-in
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
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(name)


class _OldTorchUnpickler(_Unpickler):
    """Makes tensors as views of empty storages, whose bytes follow the pickle."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if module in SYSTEM_MODULES:
            raise pickle.UnpicklingError(f"no file of weights names {module}.{name}")
        if module in ("torch", "torch.cuda") and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor.as_strided(storage, shape, strides, offset)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        return super().find_class(module, name)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # a whole model's class, with its source
            return Inert
        _, dtype, key, _, count, view = saved
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0 or view:  # torch has written no views of storages since 0.4
                raise pickle.UnpicklingError("a storage is not in the file")
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key]


def _load_old_torch(file: BinaryIO) -> Any:
    """The format from before torch 1.6, which `weights_only=True` refuses from torch 2.16 on."""
    for _ in range(OLD_TORCH_HEADERS):
        _Unpickler(file).load()
    unpickler = _OldTorchUnpickler(file)
    content = unpickler.load()
    keys = _Unpickler(file).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("the storages are not those of the tensors")
    for storage in map(unpickler.storages.__getitem__, keys):
        count = int.from_bytes(file.read(8), "little")
        data = file.read(storage.nbytes)
        if (count, len(data)) != (len(storage), storage.nbytes):
            raise EOFError
        storage.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return content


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
        return _load_old_torch(file)
    if not start.startswith(b"PK"):
        return _Unpickler(file, encoding="latin1").load()
    if broken := zipfile.ZipFile(file).testzip():
        raise zipfile.BadZipFile(broken)
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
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
