"""Write the attention nodes in ONNX's own operators."""

import onnx
from onnx import helper, version_converter

from haizen.compiler.rewrites.transformer.attention import DOMAIN, is_attention
from haizen.compiler.rewrites.transformer.graph import Graph, attribute, opset_of

_OPSET, _IR_VERSION = 23, 10  # The first opset that has Attention.


def lowered(graph: Graph) -> onnx.ModelProto:
    for node in filter(is_attention, graph.nodes()):
        if node.input[3:]:
            # ONNX Runtime broadcasts a mask only over rows and heads.
            lengths = (graph.shapes[name][1] for name in node.input[:2])
            node.input[3] = graph.add("Expand", node.input[3], graph.sizes((1, 1, *lengths)))
    model = _in_a_newer_opset(graph.finished())
    for node in filter(is_attention, model.graph.node):
        heads, scale = attribute(node, "heads"), attribute(node, "scale")
        node.CopyFrom(
            helper.make_node(
                "Attention", node.input, node.output, q_num_heads=heads, kv_num_heads=heads, scale=scale
            )
        )
    return model


def _in_a_newer_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    others = [each for each in model.opset_import if each.domain not in ("", "ai.onnx")]
    if opset_of(model) >= _OPSET:
        return model
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    model = version_converter.convert_version(model, _OPSET)
    del model.graph.value_info[:], model.opset_import[:]
    model.opset_import.extend([helper.make_opsetid("", _OPSET), *others])
    model.ir_version = max(model.ir_version, _IR_VERSION)
    return model
