"""Convert a decoder's float32 fused attention to float16, because CUDA has no float32 kernel for it.

The other float32 matmuls run in TF32 there, which has the same 10-bit mantissa.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from cast_export.errors import InputError

_QUERY_KEY_VALUE, _PAST, _BIAS_INDEX = slice(0, 3), slice(3, 5), 10  # inputs of GroupQueryAttention
_MIN_BIAS = np.float32(np.finfo(np.float16).min / 2)  # finite, as in a float16 export


def convert_attention_to_float16(graph_path: Path) -> bytes | None:
    """Return the serialized graph with float16 attention and KV cache, or None if it needs no change.

    The result refers to the external data file beside `graph_path`.
    """
    try:
        model = ir.load(graph_path)
    except (OSError, DecodeError) as error:
        raise InputError(f"Cannot load {graph_path}: {error}. Export the model again.") from error
    nodes = [
        node
        for node in model.graph
        if node.op_type == "GroupQueryAttention" and node.outputs[1].dtype == ir.DataType.FLOAT
    ]
    min_bias = ir.val("min_attention_bias", const_value=ir.tensor(_MIN_BIAS))
    converted_biases: dict[ir.Value, ir.Value] = {}  # layers share a bias

    def insert_before(node: ir.Node, operator: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        output = ir.Value(name=f"{inputs[0].name}_{operator}_{node.name}")  # type: ignore[union-attr]
        node.prepend(ir.node(operator, inputs, attributes, outputs=[output], name=output.name))
        return output

    for node in nodes:
        for index, value in enumerate(node.inputs[_QUERY_KEY_VALUE]):
            node.replace_input_with(index, insert_before(node, "Cast", value, to=ir.DataType.FLOAT16))
        if len(node.inputs) > _BIAS_INDEX and (bias := node.inputs[_BIAS_INDEX]):
            if bias not in converted_biases:
                model.graph.register_initializer(min_bias)
                clipped = insert_before(node, "Max", bias, min_bias)
                converted_biases[bias] = insert_before(node, "Cast", clipped, to=ir.DataType.FLOAT16)
            node.replace_input_with(_BIAS_INDEX, converted_biases[bias])
        for cache in filter(None, (*node.inputs[_PAST], *node.outputs[1:])):
            cache.dtype = ir.DataType.FLOAT16
        for consumer, index in list(node.outputs[0].uses()):
            output = insert_before(consumer, "Cast", node.outputs[0], to=ir.DataType.FLOAT)
            consumer.replace_input_with(index, output)
    return ir.to_proto(model).SerializeToString() if nodes else None
