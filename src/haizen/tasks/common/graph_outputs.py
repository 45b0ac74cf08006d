"""Cut a task's graph down to the output that the task reads, so that no build computes more."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ALL_TOKENS, _FIRST = "haizen_all_tokens", "haizen_first_token"


def keep_only(graph: onnx.GraphProto, output: str, is_first_token: bool) -> bool:
    """With `is_first_token`, that output becomes [rows, 1, width]. Returns whether anything changed."""
    # A subgraph could read the output under its old name.
    has_subgraphs = any(each.HasField("g") for node in graph.node for each in node.attribute)
    is_first_token = is_first_token and not has_subgraphs
    others = [value for value in graph.output if value.name != output]
    for value in others:
        graph.output.remove(value)
    if is_first_token:
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [_ALL_TOKENS if name == output else name for name in names]
        graph.initializer.append(numpy_helper.from_array(np.array([0], np.int64), _FIRST))
        graph.node.append(helper.make_node("Gather", [_ALL_TOKENS, _FIRST], [output], axis=1))
        for value in (*graph.value_info, *graph.output):
            if value.name == output and len(axes := value.type.tensor_type.shape.dim) == 3:
                axes[1].dim_value = 1
    return is_first_token or bool(others)
