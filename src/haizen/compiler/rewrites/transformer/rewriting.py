"""The rewrites in their order, and the graphs that they apply to."""

from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import inliner

from haizen.compiler.rewrites.transformer.attention import fuse_attention
from haizen.compiler.rewrites.transformer.graph import opset_of
from haizen.compiler.rewrites.transformer.lowering import lowered
from haizen.compiler.rewrites.transformer.narrowing import compute_only_what_is_read
from haizen.compiler.rewrites.transformer.packing import MASK, skip_the_padding
from haizen.compiler.rewrites.transformer.tracing import traced
from haizen.core.tensors import Tensors

_OTHER_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# These have graphs of their own, which no rewrite follows, or show that the model is quantised already.
_LEFT_ALONE = {"If", "Loop", "Scan", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "MatMulNBits"}
_OLDEST_OPSET = 11  # The first that has CumSum.


class Rewritten(NamedTuple):
    model: onnx.ModelProto  # It reads its weights from the original's file.
    packs: bool


def rewritten(
    path: Path, example: Tensors, is_text: bool, may_pack: bool = True, marks: str | None = None
) -> Rewritten | None:
    """Returns a faster graph with the same inputs and outputs, or None if there is nothing to gain.

    The graph must keep its rows apart. `example` is an input of it, and `marks` is the task's `token_marks`.
    """
    model = onnx.load(path, load_external_data=False)
    model = inliner.inline_local_functions(model) if model.functions else model
    if not _may_suit(model, is_text):
        return None
    graph = traced(model, path.parent, example, is_text)
    has_fused = fuse_attention(graph)
    for node in graph.nodes():
        # A layer's whole result must not be computed only for its shape.
        maker = graph.makers.get(node.input[0]) if node.op_type == "Shape" else None
        if maker and graph.is_tokenwise(maker):
            graph.read_from_the_input(node)
    compute_only_what_is_read(graph, marks if marks in example else None)
    packs = may_pack and is_text and MASK in example and skip_the_padding(graph)
    if has_fused:
        return Rewritten(lowered(graph), packs)
    return Rewritten(graph.finished(), packs) if packs else None


def _may_suit(model: onnx.ModelProto, is_text: bool) -> bool:
    """Tells cheaply whether a graph is worth tracing."""
    graph = model.graph
    operators = [node.op_type for node in graph.node]
    # Sizes that a trace finds fixed must be so for every input.
    has_one_size = all(axis.dim_value for each in graph.input for axis in each.type.tensor_type.shape.dim[1:])
    return (
        "Softmax" in operators
        and "MatMul" in operators[operators.index("Softmax") :]
        and _LEFT_ALONE.isdisjoint(operators)
        and opset_of(model) >= _OLDEST_OPSET
        and (is_text or has_one_size)
        and not graph.sparse_initializer
        and not any(each.data_type in _OTHER_FLOATS for each in graph.initializer)
    )
