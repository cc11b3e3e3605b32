"""Rearrange NNCF's quantisation nodes ("roundings"), so that both runtimes keep the feature maps in 8 bits."""

import numpy as np
from onnxscript import ir


def tune(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "QuantizeLinear":
            _make_unsigned(node)
    for node in list(graph):
        if node.op_type == "RoiAlign":
            _pool_rounded_map(node)
        elif node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest":
            _round_no_more(node)
        elif node.op_type == "Gather":
            _round_again(node)
        elif node.op_type == "Shape" and (source := _restorer(node)):
            node.replace_input_with(0, source.inputs[0])  # or OpenVINO restores a whole map to read its size


def _make_unsigned(rounding: ir.Node) -> None:
    """Store the same numbers as unsigned, with a zero point of 128.

    With signed ones, OpenVINO miscomputes a convolution of joined RoIs, and onnxruntime runs the pyramid in float32.
    """
    zero = rounding.inputs[2]
    if zero and zero.const_value and zero.const_value.dtype == ir.DataType.INT8:
        zero.const_value = ir.tensor(np.array(zero.const_value.numpy().astype(int) + 128, np.uint8), name=zero.name)
        zero.dtype = rounding.outputs[0].dtype = ir.DataType.UINT8


def _pool_rounded_map(pool: ir.Node) -> None:
    """Let the pyramid's layers write only 8 bits. With explicit dequantisation, OpenVINO needs one pass, not two."""
    if restoring := _way_back(pool.inputs[0]):
        rounded, scale, zero = restoring.inputs
        nodes = ir.tape.Tape()
        assert zero and zero.const_value
        floats = [
            nodes.op("Cast", [rounded], {"to": ir.DataType.FLOAT}),
            nodes.op("Constant", [], {"value_float": float(zero.const_value.numpy())}),
        ]
        pool.replace_input_with(0, nodes.op("Mul", [nodes.op("Sub", floats), scale]))
        pool.prepend(nodes.nodes)


def _round_no_more(enlarging: ir.Node) -> None:
    """Skip quantisation after upsampling, since copies of quantised values are already quantised."""
    if _restorer(enlarging) and (again := _way_back(enlarging.outputs[0])):
        again.outputs[0].replace_all_uses_with(enlarging.outputs[0])


def _round_again(gather: ir.Node) -> None:
    """Quantise again. This changes no value, but tells onnxruntime that the next layer may work in 8 bits."""
    if restoring := _restorer(gather):
        _, *grid = restoring.inputs
        nodes = ir.tape.Tape()
        uses = gather.outputs[0].uses()
        again = nodes.op("DequantizeLinear", [nodes.op("QuantizeLinear", [gather.outputs[0], *grid]), *grid])
        gather.append(nodes.nodes)
        for user, place in uses:
            user.replace_input_with(place, again)


def _restorer(node: ir.Node) -> ir.Node | None:
    """The node that makes this one's input from 8 bits, if there is one."""
    source = node.inputs[0] and node.inputs[0].producer()
    return source if source and source.op_type == "DequantizeLinear" else None


def _way_back(value: ir.Value | None) -> ir.Node | None:
    """The node that restores a value from 8 bits, if it is rounded."""
    users = value.consumers() if value else ()
    return next((user.successors()[0] for user in users if user.op_type == "QuantizeLinear"), None)
