"""Count the calls of a GPU's training step and the bytes that they touch. It needs no GPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import ours
from benchmarks.race import prepare
from benchmarks.rows import Row
from fpn_det.fast.gpu import support
from fpn_det.structures import tensors_of
from fpn_det.training.step import TrainStep

PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "_convolve", "_multiply"}
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "_local_scalar_dense"}
LINE = "{:<58} {:>18} {:>7} {:>14} {:>12}"
HEADING = LINE.format("", "", "calls", "MB in products", "MB elsewhere")


@dataclass
class Count:
    """Each call counts the whole of each tensor that it is given or makes, once."""

    calls: int = 0
    bytes: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, *given: Any) -> None:
        tensors = {id(tensor): tensor for tensor in tensors_of(given)}.values()
        self.calls += 1
        self.bytes[name] += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    @property
    def in_products(self) -> int:
        return sum(self.bytes[name] for name in PRODUCTS)

    @property
    def elsewhere(self) -> int:
        return self.bytes.total() - self.in_products


def describe_counts(row: Row) -> str:
    lines = []
    for name, count in zip(("torch's operators", "our kernels"), count_step(row), strict=True):
        lines.append(LINE.format(row.name, name, count.calls, count.in_products >> 20, count.elsewhere >> 20))
    return "\n".join(lines)


def count_step(row: Row) -> list[Count]:
    """On torch's own operators, as after a fallback, and on the kernels. The CPU's autocast stands for the GPU's."""
    counts = []
    with TemporaryDirectory() as folder:
        work = prepare(row, Path(folder), "cpu")
        work.settings.train.precision = "bfloat16"
        batches = ours.loaded_batches(work)[0]
        for kernels in False, True:
            with pretending(kernels) as launches:
                step = TrainStep(ours.load(work).model, work.settings.train, torch.device("cpu"))
                step(batches)  # what is derived from frozen layers is not derived again
                counts.append(count := Count())
                launches.clear()
                with Counting(count):
                    step(batches)
                for kernel, _, arguments, _ in launches:
                    count.add(kernel.name, *arguments)
    return counts


@contextmanager
def pretending(kernels: bool = True) -> Iterator[list[tuple[Any, ...]]]:
    """Take the GPU's path on the CPU. Kernels are not run, but listed: each with its grid, arguments and options."""
    from fpn_det.fast.gpu.launch import Kernel

    launches: list[tuple[Any, ...]] = []

    def note(kernel: Kernel, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        launches.append((kernel, grid, arguments, options))

    verdicts = {torch.device("cpu"): dict.fromkeys(support.PRECISIONS, support.Verdict(kernels, False))}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(support, "runs_on", lambda device: True))
        stack.enter_context(mock.patch.object(support, "verdicts", verdicts))
        stack.enter_context(mock.patch.object(Kernel, "__call__", note))
        stack.enter_context(_Zeroing())
        yield launches


class _Zeroing(TorchDispatchMode):
    """What a kernel would have written is zero, which is safe as an index."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if "empty" in func.overloadpacket.__name__ else result


class Counting(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if not func.is_view and name not in FREE:
            reads = () if name.endswith("_like") or name.startswith("new_") else args
            self.count.add(name, reads, result)
        return result
