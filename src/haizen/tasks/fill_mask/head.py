"""Rewrite a masked language model to score the vocabulary only at the mask.

For BERT's 512 tokens, the scores of every position take 62 MB and a fifth of the arithmetic.
"""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.tasks.fill_mask.config import MASK_INPUT

_SHAPE, _ROW, _PICKED = (f"{MASK_INPUT}_{name}" for name in ("shape", "row", "picked"))


def projection_of(graph: onnx.GraphProto, output: str) -> list[onnx.NodeProto]:
    """Returns the nodes from the output back to the product with the vocabulary's weights, which is last.

    The list is empty unless only constants are added after that product, and nothing else reads its result.
    """
    varying, makers = {value.name for value in graph.input}, {}
    readers = Counter(value.name for value in graph.output)
    for node in graph.node:
        if any(each.type == onnx.AttributeProto.GRAPH for each in node.attribute) or varying & {*node.input}:
            varying.update(node.output)
        makers.update(dict.fromkeys(node.output, node))
        readers.update(node.input)
    nodes, name = [], output
    while readers[name] == 1 and name in makers and makers[name].op_type in ("Add", "Identity", "MatMul"):
        nodes.append(node := makers[name])
        sources = [each for each in node.input if each in varying]
        if node.op_type == "MatMul":
            return nodes if sources == node.input[:1] else []
        name = sources[0] if len(sources) == 1 else ""
    return []


def score_only_the_mask(graph: onnx.GraphProto, output: str) -> None:
    """Gives a float32 graph that has such a projection the input MASK_INPUT, and one row of scores a text."""
    nodes = projection_of(graph, output)
    product, narrowed = nodes[-1], {name for node in nodes for name in node.output}
    hidden, product.input[0] = product.input[0], _PICKED
    position = next(number for number, node in enumerate(graph.node) if node.output == product.output)
    # A product with a row of zeros and one 1 picks a token in every opset and engine.
    graph.node.insert(position, helper.make_node("MatMul", [_ROW, hidden], [_PICKED], _PICKED))
    graph.node.insert(position, helper.make_node("Reshape", [MASK_INPUT, _SHAPE], [_ROW], _ROW))
    graph.initializer.append(numpy_helper.from_array(np.array([0, 1, -1], np.int64), _SHAPE))
    mask = graph.input.add()
    mask.CopyFrom(next(value for value in graph.input if value.name == "input_ids"))
    mask.name, mask.type.tensor_type.elem_type = MASK_INPUT, onnx.TensorProto.FLOAT
    for value in (*graph.value_info, *graph.output):
        if value.name in narrowed and len(axes := value.type.tensor_type.shape.dim) == 3:
            axes[1].dim_value = 1
