"""Copying a block of a matrix product's operand into the order, and the format, that the product reads it in.

A line is a row of the left operand or a column of the right one. In memory, either its own values are neighbours, and
a vector lies along it, or those of neighbouring lines are, and a vector lies across them.
"""

from fpn_det.fast.cpu.ops.formats import Format, format_of, narrowed
from fpn_det.fast.cpu.simd import Array, Place, Register, Value, unrolled

# No sum of products exceeds the product of two lines' lengths, so it fits 32 bits. Rounding adds at most 8 to a length.
LONGEST_LINE = 46_300
LARGEST_VALUE = 32_760
TINY = 1e-36  # added to a sum of squares, so that a line of zeros has a scale too
FACTOR, STEP = range(2)  # a line's scale: what its values are multiplied by, and the inverse

# The operand, its batch, the first line, the depth's start and length, the [threads, 2, lines] scales, and the thread.
Block = tuple[Array, Value, Value, Value, Value, Array, Value]


@unrolled
def measure_along(block: Block, line: Value, packed: Array) -> None:
    """Find one line's scale, if the format has scales."""
    if format_of(packed) is not Format.INT16:
        return
    source, batch, first, near, deep, scales, thread = block
    row = (first + line).at_most(source.shape[1] - 1)
    squares = Register(source)
    with deep.steps(source.lanes) as k:
        values = source.first_lanes(deep - k, (batch, row, near + k))
        squares.set(squares.get() + values * values)
    by_lane = squares.get()
    for kind, scale in enumerate(_scales(by_lane.over_lanes(Value.__add__), by_lane.over_lanes(Value.maximum))):
        scales.set_element((thread, kind, line), scale)


@unrolled
def measure_across(block: Block, line: Value, packed: Array) -> None:
    """Find the scales of a vector of lines, if the format has scales."""
    if format_of(packed) is not Format.INT16:
        return
    source, batch, first, near, deep, scales, thread = block
    squares = Register(source)
    largest = Register(source)
    with deep.times() as k:
        values = source[batch, near + k, first + line]
        source.prefetch(batch, near + k, first + line + source.lanes)
        squares.set(squares.get() + values * values)
        largest.set(largest.get().maximum(values * values))
    for kind, scale in enumerate(_scales(squares.get(), largest.get())):
        scales[thread, kind, line] = scale


def _scales(sum_of_squares: Value, largest_square: Value) -> tuple[Value, Value]:
    """A line that holds NaN or infinity gets such a step, and so passes it on."""
    step = ((largest_square * LARGEST_VALUE**-2).maximum(sum_of_squares * LONGEST_LINE**-2) + TINY).sqrt()
    return step.constant(1.0) / step, step


@unrolled
def copy_along(block: Block, line: Value, word: Value, to: Array, place: Place) -> None:
    to[place] = _along(block, line, word, format_of(to))


@unrolled
def copy_across(block: Block, line: Value, word: Value, to: Array, place: Place) -> None:
    to[place] = _across(block, line, word, format_of(to))


@unrolled
def turn_along(block: Block, line: Value, word: Value, to: Array, place: Place) -> None:
    _transpose([_along(block, line + i, word, format_of(to)) for i in range(to.lanes)], to, place)


@unrolled
def turn_across(block: Block, line: Value, word: Value, to: Array, place: Place) -> None:
    _transpose([_across(block, line, word + i, format_of(to)) for i in range(to.lanes)], to, place)


def _along(block: Block, line: Value, word: Value, format: Format) -> Value:
    """A vector of one line's words. Lines past the end repeat the last."""
    source, batch, first, near, deep, scales, thread = block
    row = (first + line).at_most(source.shape[1] - 1)
    if format is Format.EXACT:
        source.prefetch(batch, row + source.lanes, near + word)
        return source[batch, row, near + word]
    halves = []
    for k in word * 2, word * 2 + source.lanes:
        source.prefetch(batch, row + source.lanes, near + k)
        halves.append(source.first_lanes(deep - k, (batch, row, near + k)))
    if format is Format.INT16:
        halves = [half * scales.element(thread, FACTOR, line).in_every_lane(source.lanes) for half in halves]
    return narrowed(halves[0], halves[1], format).as_integers(32)


def _across(block: Block, line: Value, word: Value, format: Format) -> Value:
    """One word of each of a vector of lines."""
    source, batch, first, near, deep, scales, thread = block
    lanes = source.lanes
    if format is Format.EXACT:
        source.prefetch(batch, near + word + lanes, first + line)
        return source[batch, (near + word).at_most(source.shape[1] - 1), first + line]
    halves = []
    for k in word * 2, word * 2 + 1:
        source.prefetch(batch, near + k + lanes, first + line)
        halves.append(source.first_lanes((deep - k) * lanes, (batch, near + k, first + line)))
    if format is Format.INT16:
        halves = [half * scales[thread, FACTOR, line] for half in halves]
    both = narrowed(halves[0], halves[1], format)
    return both.shuffled(both, _zipped(0, lanes, 2 * lanes)).as_integers(32)


def _transpose(vectors: list[Value], to: Array, place: Place) -> None:
    """Turn a square of lanes x lanes, by zipping its halves again and again."""
    slot, i, j = place
    half = to.lanes // 2
    zips = [_zipped(first, to.lanes, to.lanes) for first in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[r].shuffled(vectors[r + half], order) for r in range(half) for order in zips]
    for r, vector in enumerate(vectors):
        to[slot, i + r, j] = vector


def _zipped(first: int, apart: int, count: int) -> list[int]:
    """first, first + apart, first + 1, first + 1 + apart, ..."""
    return [first + lane // 2 + lane % 2 * apart for lane in range(count)]
