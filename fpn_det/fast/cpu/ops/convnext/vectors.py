"""Functions of vector registers, beyond sums and products."""

import math
from collections.abc import Sequence

from llvmlite import ir

from fpn_det.fast.cpu.simd import ROUNDER, Value

EXP2 = [math.log(2) ** power / math.factorial(power) for power in range(8)]  # Taylor's series, good to float32 in ±0.5


def below(x: Value, limit: float, then: Value, otherwise: Value) -> Value:
    """`then` in the lanes where x < limit, which NaN is not."""
    is_below = x.builder.fcmp_ordered("<", x.raw, x.constant(limit).raw)
    return Value(x.builder, x.builder.select(is_below, then.raw, otherwise.raw))


def reciprocal(x: Value) -> Value:
    return Value(x.builder, x.builder.fdiv(x.constant(1).raw, x.raw))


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
    rounded = x + ROUNDER
    fraction = polynomial(x - (rounded - ROUNDER), EXP2)
    exponent = builder.shl(builder.bitcast(rounded.raw, words), words(23))
    return Value(builder, builder.bitcast(builder.add(builder.bitcast(fraction.raw, words), exponent), x.raw.type))
