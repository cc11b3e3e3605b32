"""Vector registers for Numba kernels.

A function marked `@unrolled` runs once, when its caller is compiled, on stand-ins that record each operation. Its
Python loops and lists therefore vanish, and what remains is straight-line vector code with its values in registers.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from llvmlite import ir

from fpn_det.fast.cpu import host
from fpn_det.fast.layout import MULTIPLE

WORD = ir.IntType(64)
VECTOR_BYTES = 64 if host.has("avx512f") else 32
ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits
FUSED = ("contract",)  # lets a product and a sum become one instruction, and permits nothing else


def channels_per_thread(channels: int) -> int:
    """Where tasks would add to the same pixels, they share out the channels: sums keep one order, and runs repeat."""
    return math.ceil(channels / (MULTIPLE * torch.get_num_threads())) * MULTIPLE


@dataclass(frozen=True)
class Value:
    """A number, a condition or a vector."""

    builder: ir.IRBuilder
    raw: Any

    @staticmethod
    def call(name: str, like: "Value", *arguments: "Value") -> "Value":
        """One of LLVM's intrinsics, whose result has the type of `like`."""
        signature = ir.FunctionType(like.raw.type, [argument.raw.type for argument in arguments])
        function = like.builder.module.declare_intrinsic(name, fnty=signature)
        return Value(like.builder, like.builder.call(function, [argument.raw for argument in arguments]))

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    def __add__(self, other: "Value | float") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._arithmetic("div", other)

    def __and__(self, other: "Value | int") -> "Value":
        return Value(self.builder, self.builder.and_(self.raw, self._raw(other)))

    def is_index_of(self, length: "Value") -> "Value":
        """0 <= self < length"""
        return Value(self.builder, self.builder.icmp_unsigned("<", self.raw, length.raw))

    def constant(self, number: float) -> "Value":
        """A number of this one's type."""
        return Value(self.builder, self._raw(number))

    def any(self) -> "Value":
        """Whether some lane is not zero. NaN is not zero."""
        lanes = self.builder.fcmp_unordered("!=", self.raw, self._raw(0.0))
        bits = ir.IntType(self.lanes)
        return Value(self.builder, self.builder.icmp_unsigned("!=", self.builder.bitcast(lanes, bits), bits(0)))

    def at_most(self, limit: "Value") -> "Value":
        return Value(self.builder, self.builder.select(self.is_index_of(limit).raw, self.raw, limit.raw))

    def maximum(self, other: "Value") -> "Value":
        """Of floats. Where either is NaN, the result is `other`."""
        is_larger = self.builder.fcmp_ordered(">", self.raw, other.raw)
        return Value(self.builder, self.builder.select(is_larger, self.raw, other.raw))

    def sqrt(self) -> "Value":
        vector = f"v{self.lanes}" if isinstance(self.raw.type, ir.VectorType) else ""
        number = self.raw.type.element if vector else self.raw.type
        return Value.call(f"llvm.sqrt.{vector}{number.intrinsic_name}", self, self)

    def over_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce a vector to one number, by combining its halves again and again."""
        if self.lanes == 1:
            return Value(self.builder, self.builder.extract_element(self.raw, WORD(0)))
        half = self.lanes // 2
        low, high = (self.shuffled(self, range(first, first + half)) for first in (0, half))
        return combine(low, high).over_lanes(combine)

    def as_integers(self, bits: int) -> "Value":
        """The same whole vector, read as integers of this size."""
        kind = ir.VectorType(ir.IntType(bits), VECTOR_BYTES * 8 // bits)
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def to_floats(self) -> "Value":
        """A vector of integers, converted to float32."""
        return Value(self.builder, self.builder.sitofp(self.raw, ir.VectorType(ir.FloatType(), self.lanes)))

    def rectified(self, condition: "Value") -> "Value":
        """ReLU if the condition holds. NaN stays NaN, so that a diverging run is noticed."""
        zero = self._raw(0.0)
        floor = self.builder.select(condition.raw, self._raw(0.0), self._raw(-float("inf")))
        return Value(self.builder, self.builder.select(self.builder.fcmp_ordered("<", self.raw, floor), zero, self.raw))

    def zero_where_zero(self, other: "Value") -> "Value":
        is_zero = self.builder.fcmp_ordered("==", other.raw, self._raw(0.0))
        return Value(self.builder, self.builder.select(is_zero, self._raw(0.0), self.raw))

    def in_every_lane(self, lanes: int) -> "Value":
        empty = ir.VectorType(self.raw.type, lanes)(None)
        vector = Value(self.builder, self.builder.insert_element(empty, self.raw, ir.IntType(32)(0)))
        return vector.shuffled(vector, [0] * lanes)

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Choose lanes from this vector followed by the other."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, other.raw, mask))

    def when(self) -> AbstractContextManager[None]:
        """`if`, at run time."""
        return self.builder.if_then(self.raw)

    def choose(self, version: Callable[..., None], options: Sequence[tuple[int, ...]]) -> None:
        """`version(*options[self])`, compiled for each option."""
        for number, option in enumerate(options):
            with self.builder.if_then(self.builder.icmp_signed("==", self.raw, self._raw(number))):
                version(*option)

    @contextmanager
    def times(self) -> Iterator["Value"]:
        """`for ... in range(self)`, at run time."""
        from numba.core import cgutils  # slow to import, and needed only when compiling

        with cgutils.for_range(self.builder, self.raw) as loop:
            yield Value(self.builder, loop.index)

    @contextmanager
    def steps(self, step: int) -> Iterator["Value"]:
        """`for ... in range(0, self, step)`, at run time."""
        count = self.builder.udiv((self + (step - 1)).raw, self._raw(step))
        with Value(self.builder, count).times() as index:
            yield index * step

    def _raw(self, other: "Value | float") -> Any:
        return other.raw if isinstance(other, Value) else self.raw.type(other)

    def _arithmetic(self, name: str, other: "Value | float") -> "Value":
        if isinstance(self.raw.type, ir.IntType):
            return Value(self.builder, getattr(self.builder, name)(self.raw, self._raw(other)))
        return Value(self.builder, getattr(self.builder, f"f{name}")(self.raw, self._raw(other), flags=FUSED))


class Register:
    """A vector that changes inside a run-time loop or branch. It starts at zero."""

    def __init__(self, like: "Array") -> None:
        with like.builder.goto_entry_block():
            self.builder = like.builder
            self.slot = like.builder.alloca(like.vector)
        self.set(Value(self.builder, like.vector(None)))

    def get(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.builder.store(value.raw, self.slot)


Place = tuple[Value, Value, Value]
Index = tuple[Value | int, ...]


class Array:
    """Indexing reads or writes one vector along the last axis, which must be dense. Bounds are not checked."""

    def __init__(
        self, builder: ir.IRBuilder, data: Any, dtype: torch.dtype, item: ir.Type, shape: list[Any], strides: list[Any]
    ) -> None:
        self.builder = builder
        self.data = data
        self.dtype = dtype
        self.item_bytes = dtype.itemsize
        self.shape, self.strides = ([Value(builder, raw) for raw in part] for part in (shape, strides))
        self.lanes = VECTOR_BYTES // self.item_bytes
        self.vector = ir.VectorType(item, self.lanes)

    def __getitem__(self, index: Index) -> Value:
        return Value(self.builder, self.builder.load(self._address(index, self.vector), align=self.item_bytes))

    def __setitem__(self, index: Index, value: Value) -> None:
        self.builder.store(value.raw, self._address(index, self.vector), align=self.item_bytes)

    def starting_at(self, *index: Value | int) -> "Array":
        """With this place as its origin, and the same shape. Places a constant away then cost no arithmetic."""
        moved = copy.copy(self)
        moved.data = self._address(index, self.vector.element)
        return moved

    def element(self, *index: Value | int) -> Value:
        return Value(self.builder, self.builder.load(self._address(index, self.vector.element)))

    def set_element(self, index: Index, value: Value) -> None:
        self.builder.store(value.raw, self._address(index, self.vector.element))

    def first_lanes(self, count: Value, index: Index) -> Value:
        """A vector of float32 of which only `count` lanes are read, or none if that is negative. The rest are zero."""
        builder = self.builder
        integer = ir.IntType(32)
        counts = Value(builder, builder.trunc(count.raw, integer)).in_every_lane(self.lanes)
        mask = builder.icmp_signed("<", counts.raw.type(list(range(self.lanes))), counts.raw)
        arguments = self._address(index, self.vector), integer(self.item_bytes), mask, self.vector(None)
        values = [Value(builder, raw) for raw in arguments]
        return Value.call(f"llvm.masked.load.v{self.lanes}f32.p0", values[-1], *values)

    def prefetch(self, *index: Value | int) -> None:
        """Start fetching into the cache. Any index is harmless."""
        address = self._address(index, ir.IntType(8))
        word = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self.builder.call(function, [address, word(0), word(2), word(1)])

    def _address(self, index: Index, kind: ir.Type) -> Any:
        offset = Value(self.builder, WORD(self.item_bytes)) * index[-1]
        for stride, position in zip(self.strides[:-1], index[:-1], strict=True):
            offset = offset + stride * position
        start = self.builder.bitcast(self.data, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [offset.raw]), kind.as_pointer())


def unrolled(function: Callable[..., Value | None]) -> Callable[..., bool]:
    """Mark a function for kernels to call. It may return a condition."""
    vars(function)["is_unrolled"] = True
    return cast(Callable[..., bool], function)
