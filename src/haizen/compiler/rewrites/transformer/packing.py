"""Make a graph skip its padding: the dense layers get the texts' own tokens, end to end in one row.

Attention still gets a row for each text, with the graph's own mask and bias. That costs less than a
block-diagonal mask over the whole run, whose cost grows with the square of its length. It also keeps a text's
NaN from its neighbours, which a mask does not, since zero times NaN is NaN. The embeddings are looked up
before the padding is dropped, so positions are whatever the model makes them. For the same
reason, attention of any kind can stay as it is.
"""

import onnx

from haizen.compiler.rewrites.transformer.attention import is_attention
from haizen.compiler.rewrites.transformer.graph import Graph, computed_from

MASK = "attention_mask"


def skip_the_padding(graph: Graph) -> bool:
    """Returns whether any layer was packed.

    Rows must be padded on the right. In the outputs, the padding repeats its row's last token.
    """
    add, constant = graph.add, graph.constant
    is_text = add("Cast", graph.reshape(MASK, -1), to=onnx.TensorProto.BOOL)
    own = add("NonZero", is_text)
    counts = add("CumSum", add("Cast", is_text, to=onnx.TensorProto.INT64), constant(0))
    places = graph.reshape(add("Sub", counts, constant(1)), "rows", "tokens")
    packed: dict[str, str] = {}
    states = _made_with_weights(graph)

    def gathered(source: str, like: str, indices: str) -> str:
        return add("Gather", graph.reshape(source, -1, graph.shapes[like][2]), indices)

    for node in graph.nodes():
        if is_attention(node) or not graph.is_tokenwise(node) or graph.shapes[node.output[0]][1] != "tokens":
            continue
        varying, result = graph.varying(node), node.output[0]
        # A node that applies a mask stays padded, since what follows may read the padding that it clears.
        if node.op_type == "MatMul" or (packed.keys() & set(varying) and states.issuperset(varying)):
            inputs = [
                packed.get(name) or gathered(name, name, own) if name in varying else name
                for name in node.input
            ]
            packed[result] = graph.copy(node, inputs)
            # This is computed only if something still reads the padded form.
            graph.replace(result, gathered(packed[result], result, places))
    return bool(packed)


def _made_with_weights(graph: Graph) -> set[str]:
    """Returns the tensors whose values depend on a matrix of weights, which a mask's do not."""
    return computed_from((name for name in graph.fixed if len(graph.shapes[name]) == 2), graph.nodes())
