"""The number formats that a matrix product reads its operands in. Tensors in memory stay as they are.

One instruction multiplies pairs of 16-bit numbers and adds both products to a 32-bit sum, at twice float32's speed. So
a word of a packed operand holds two neighbours along the depth, which is the axis that the product sums over.
"""

from enum import Enum

import torch

from fpn_det.fast.cpu.simd import ROUNDER, Array, Value


class Format(Enum):
    """The type of its packed words, by which the kernels know it, and how many values deep a packed block is.

    In a block of integers, each row on the left and each column on the right has a scale of its own, such that no sum
    overflows. So half the depth leaves them another half a bit.
    """

    EXACT = None, 256
    BFLOAT16 = torch.uint32, 512
    INT16 = torch.int32, 256
    FINE_INT16 = torch.int32, 128

    def __init__(self, word: torch.dtype | None, depth: int) -> None:
        self.word = word
        self.depth = depth
        self.per_word = 1 if word is None else 2


def format_of(packed: Array) -> Format:
    """To the kernels, FINE_INT16 is INT16."""
    return next((format for format in Format if format.word == packed.dtype), Format.EXACT)


def narrowed(low: Value, high: Value, format: Format) -> Value:
    """Two vectors of float32, rounded to the nearest, as one vector of 16-bit numbers."""
    if format is Format.BFLOAT16:
        return Value.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", low.as_integers(16), high, low)
    low, high = ((part + ROUNDER).as_integers(16) for part in (low, high))
    return low.shuffled(high, range(0, 2 * low.lanes, 2))


def multiply_add(total: Value, left: Value, right: Value, format: Format) -> Value:
    if format is Format.EXACT:
        return total + left * right
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if format is Format.BFLOAT16 else "llvm.x86.avx512.vpdpwssd.512"
    return Value.call(name, total, total, left, right)
