"""Winograd's convolution for an exported float32 model, written into OpenVINO's graph as it is loaded.

The file keeps its plain convolutions, which suit every runtime, device and precision. Here each large 3x3 one becomes
a gather of its tiles and three matrix products, with each 2-D transform as one Kronecker matrix. Nothing imports torch.
"""

import math
import platform
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from openvino import opset15

from fpn_det.fast.points import transforms

op: Any = opset15
Value = Any  # a node or one of its outputs

TILE_SIDES = (4, 6)

# In multiplications, as measured on two cores
MOVE_COST = 60  # of writing a number and reading it back
READ_COST = 30  # of reading a weight
LAYER_COST = 4e7  # of the small nodes that index a layer's tiles
LAYOUT_MOVES = 5  # of each pixel, from a map to a table and back
WORTHWHILE = 0.8  # of the direct cost; a smaller gain does not repay the slower loading
MOST_THREADS = 16  # an estimate of where memory, which more threads do not speed up, takes back the gain
USUAL_COUNT = 30  # of detections, which make the batch of the mask head
NOWHERE = 2**30  # Gather gives zeros for an index that is out of range


class Table(NamedTuple):
    """A map with its pixels in any order. Layers that follow each other stay in this form."""

    rows: Value  # [R, C]
    index: Value  # [B, H, W]: each pixel's row


def gains_on(core: Any) -> bool:
    """Only on the kind of processor where it was measured."""
    _, threads = core.get_property("CPU", "RANGE_FOR_STREAMS")
    return platform.machine() in ("x86_64", "AMD64") and threads <= MOST_THREADS


def use_winograd(model: Any, short_side: int) -> None:
    """Change a model in place. It still takes any image, and its tiles suit one of 3 by 4 with this side."""
    layers = [node for node in model.get_ordered_ops() if _is_plain_convolution(node)]
    if not layers:
        return
    shapes = _output_shapes(model, short_side, short_side * 4 // 3)
    filters = cache(_transform_filters)
    tables: dict[str, Table] = {}
    for layer in layers:
        x = layer.input_value(0)
        weight = layer.input_value(1).get_node()
        outputs, inputs, *kernel = weight.data.shape
        table = tables.get(x.get_node().get_name())
        bias, rectified, result = _ending(layer, outputs)
        if kernel == [3, 3] and (side := choose_side(inputs, *shapes[layer.get_friendly_name()])):
            table = _convolve(table or _to_table(x, inputs), filters(weight, side), bias, rectified, side)
        elif kernel == [1, 1] and table and outputs < inputs:  # a read-out, which leaves less to turn into a map
            rows = _add(op.matmul(table.rows, weight.data[..., 0, 0], False, True), bias)
            table = table._replace(rows=op.relu(rows) if rectified else rows)
        else:
            continue
        tables[_replace(result, table, outputs).get_name()] = table
    model.validate_nodes_and_infer_types()


def choose_side(inputs: int, count: int, outputs: int, height: int, width: int) -> int | None:
    """The cheapest side of a tile, or None where the direct convolution is about as fast."""
    pixels = count * height * width
    costs: dict[int | None, float] = {None: WORTHWHILE * 9 * pixels * inputs * outputs}
    for side in TILE_SIDES:
        points = (side + 2) ** 2
        tiles = count * math.ceil(height / side) * math.ceil(width / side)
        there = points * (points + 2 * MOVE_COST) * inputs
        back = side**2 * (points + MOVE_COST) * outputs
        layout = LAYOUT_MOVES * MOVE_COST * pixels * (inputs + outputs) / 2
        costs[side] = points * inputs * outputs * (tiles + READ_COST) + tiles * (there + back) + layout + LAYER_COST
    return min(costs, key=costs.__getitem__)


def _is_plain_convolution(node: Any) -> bool:
    """It keeps a map's size, and its weights are not quantised."""
    if node.get_type_name() != "Convolution" or node.input_value(1).get_node().get_type_name() != "Constant":
        return False
    margins = [side // 2 for side in list(node.get_input_shape(1))[2:]]
    wanted = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": margins, "pads_end": margins}
    return all(node.get_attributes()[key] == value for key, value in wanted.items())


def _output_shapes(model: Any, height: int, width: int) -> dict[str, list[int]]:
    """Of each convolution, for an image of this size."""
    fixed = model.clone()
    fixed.reshape([height, width, 3])
    return {
        node.get_friendly_name(): [
            axis.get_length() if axis.is_static else USUAL_COUNT for axis in node.get_output_partial_shape(0)
        ]
        for node in fixed.get_ordered_ops()
        if node.get_type_name() == "Convolution"
    }


def _ending(layer: Any, channels: int) -> tuple[Value | None, bool, Value]:
    """The bias that follows a layer, whether a ReLU does, and the output of the last of the three."""

    def only_user(node: Any, kind: str) -> Any:
        users = [port.get_node() for port in node.output(0).get_target_inputs()]
        users = [user for user in users if user.get_type_name() != "ShapeOf"]
        return users[0] if len(users) == 1 and users[0].get_type_name() == kind else None

    bias = None
    if (add := only_user(layer, "Add")) and add.get_input_partial_shape(1).to_string() == f"[1,{channels},1,1]":
        bias = add.input_value(1)
        layer = add
    relu = only_user(layer, "Relu")
    return bias, relu is not None, (relu or layer).output(0)


@cache
def _matrices(side: int) -> list[NDArray[np.float32]]:
    """Bᵀ, Aᵀ and G in two dimensions, so scaled that a bias added at every point reaches each pixel once.

    OpenVINO adds such a bias as it writes the products, and any other in a pass of its own.
    """
    there, back, filters = transforms(side)
    scales = np.linalg.pinv(back.T) @ np.ones((side, 1))
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in (there, (back * scales).T, filters / scales)]


def _transform_filters(weight: Any, side: int) -> Value:
    """-> [points, out, in]"""
    points = _matrices(side)[2] @ weight.data.reshape(-1, 9).T
    return op.constant(points.reshape(-1, *weight.data.shape[:2]), shared_memory=True)


def _convolve(x: Table, filters: Value, bias: Value | None, rectified: bool, side: int) -> Table:
    there, back, _ = _matrices(side)
    points, outputs, inputs = filters.get_output_shape(0)
    size = op.shape_of(x.index, "i32")
    tile = _ints(1, side, side)
    tiles = op.divide(op.add(size, tile - 1), tile)  # [3]: the batch, and the tiles down and across

    windows = op.pad(x.index, _ints(0, 1, 1), _ints(0, side, side), "constant", np.int32(NOWHERE))
    for axis in 2, 1:
        starts = op.multiply(_numbered(_take(tiles, _ints(axis))), _ints(side))
        windows = _take(windows, op.add(starts, _ints(*range(side + 2))[:, None]), axis)
    pixels = _take(x.rows, op.transpose(windows, _ints(1, 3, 0, 2, 4)))

    at_points = _view(op.matmul(there, _view(pixels, points, -1), False, False), points, -1, inputs)
    products = _add(op.matmul(at_points, filters, False, True), bias)
    y = op.matmul(back, _view(products, points, -1), False, False)

    index = op.transpose(_numbered(op.concat([op.constant(tile[1:]), tiles], 0)), _ints(2, 3, 0, 4, 1))
    index = op.slice(op.reshape(index, op.multiply(tiles, tile), False), _ints(0, 0, 0), size, _ints(1, 1, 1))
    return Table(_view(op.relu(y) if rectified else y, -1, outputs), index)


def _to_table(x: Value, channels: int) -> Table:
    # Of the ways to say this transposition, only this order gets a fast kernel.
    rows = op.transpose(op.reshape(x, _ints(0, 1, channels, -1), True), _ints(0, 3, 1, 2))
    return Table(_view(rows, -1, channels), _numbered(_take(op.shape_of(x, "i32"), _ints(0, 2, 3))))


def _replace(result: Value, table: Table, channels: int) -> Value:
    """Give a result's users the table as a map, which is computed only if one of them needs it."""
    new = op.transpose(_take(table.rows, table.index), _ints(0, 3, 1, 2))
    # RoIAlign takes the layout that it is given, and is twenty times faster in that which a convolution writes.
    ones = np.ones((channels, 1, 1, 1, 1), np.float32)
    channels_last = op.group_convolution(new, ones, [1, 1], [0, 0], [0, 0], [1, 1])
    for port in result.get_target_inputs():
        port.replace_source_output((channels_last if port.get_node().get_type_name() == "ROIAlign" else new).output(0))
    return new


def _add(rows: Value, bias: Value | None) -> Value:
    return rows if bias is None else op.add(rows, _view(bias, -1))


def _numbered(shape: Value) -> Value:
    """0, 1, 2 and so on, in this shape."""
    return op.reshape(op.range(np.int32(0), op.reduce_prod(shape, _ints(0)), np.int32(1), "i32"), shape, False)


def _take(values: Value, index: Value, axis: int = 0) -> Value:
    return op.gather(values, index, np.int32(axis))


def _view(values: Value, *shape: int) -> Value:
    return op.reshape(values, _ints(*shape), False)


def _ints(*values: int) -> NDArray[np.int32]:
    return np.array(values, np.int32)
