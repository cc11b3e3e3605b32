"""Functions of vector registers, beyond sums and products."""

import math
from collections.abc import Sequence

from llvmlite import ir

from fpn_det.fast.cpu.simd import Value

EXP2 = [math.log(2) ** power / math.factorial(power) for power in range(8)]  # Taylor's series, good to float32 in ±0.5
ROUNDING = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the last bits


def below(x: Value, limit: float, then: Value, otherwise: Value) -> Value:
    """`then` in the lanes where x < limit, which NaN is not."""
    is_below = x.builder.fcmp_ordered("<", x.raw, x.constant(limit).raw)
    return Value(x.builder, x.builder.select(is_below, then.raw, otherwise.raw))


def reciprocal(x: Value) -> Value:
    return Value(x.builder, x.builder.fdiv(x.constant(1).raw, x.raw))


def inverse_root(x: Value) -> Value:
    """Of a vector whose lanes are all alike."""
    number = x.builder.extract_element(x.raw, ir.IntType(32)(0))
    root = x.builder.call(x.builder.module.declare_intrinsic("llvm.sqrt", [number.type]), [number])
    return reciprocal(Value(x.builder, root)).in_every_lane(x.raw.type.count)


def sum_of_lanes(x: Value) -> Value:
    """In every lane."""
    lanes = x.raw.type.count
    for bit in range(lanes.bit_length() - 1):
        x = x + x.shuffled(x, [lane ^ (1 << bit) for lane in range(lanes)])
    return x


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def exp2(x: Value) -> Value:
    """2 ** x in float32, for x within ±120: the whole part of x is added to the result's exponent."""
    builder = x.builder
    words = ir.VectorType(ir.IntType(32), x.raw.type.count)
    rounded = x + ROUNDING
    fraction = polynomial(x - (rounded - ROUNDING), EXP2)
    exponent = builder.shl(builder.bitcast(rounded.raw, words), words(23))
    return Value(builder, builder.bitcast(builder.add(builder.bitcast(fraction.raw, words), exponent), x.raw.type))
