"""A small builder of ONNX graphs, from one float64 matrix to another."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from haizen.core.tensors import Array
from haizen.runtime.rows.matrix import INPUT, OUTPUT

OPSET, ML_DOMAIN, _ML_OPSET = 21, "ai.onnx.ml", 5
_IR_VERSION = 10


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._numbers = itertools.count()

    def add(self, operator: str, *inputs: str | Array | float, domain: str = "", **attributes: Any) -> str:
        """Adds a node, and returns the name of its output. An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        output = f"{operator}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def _constant(self, array: Array) -> str:
        name = f"constant_{next(self._numbers)}"
        wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        self._constants.append(numpy_helper.from_array(wide, name))
        return name

    def pick(self, matrix: str, columns: Sequence[int]) -> str:
        return self.add("Gather", matrix, np.array(columns, np.int64), axis=1)

    def join(self, matrices: Sequence[str]) -> str:
        return self.add("Concat", *matrices, axis=1)

    def look_up(self, table: Array, matrix: str, column: int) -> str:
        """Looks up a row of `table` for each code in a column.

        The table's last row is for NaN, and the one before it for any unlisted code.
        """
        other = float(len(table) - 2)
        code = self.add("Gather", matrix, np.array(column), axis=1)
        is_listed = self.add("And", self.add("Greater", code, -1.0), self.add("Less", code, other))
        code = self.add(
            "Where", self.add("IsNaN", code), other + 1, self.add("Where", is_listed, code, other)
        )
        return self.add("Gather", table, self.add("Cast", code, to=TensorProto.INT64), axis=0)

    def inline(self, model: onnx.ModelProto, matrix: str, output: int) -> str:
        """Adds another graph of one input, and returns one of its outputs."""
        graph = onnx.compose.add_prefix_graph(model.graph, f"step_{next(self._numbers)}_")
        self._nodes += [helper.make_node("Identity", [matrix], [graph.input[0].name]), *graph.node]
        self._constants += graph.initializer
        return str(graph.output[output].name)

    def finish(self, answers: str, width: int) -> onnx.ModelProto:
        nodes, needed = [], {OUTPUT}
        for node in reversed([*self._nodes, helper.make_node("Identity", [answers], [OUTPUT])]):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            nodes[::-1],
            "rows",
            [helper.make_tensor_value_info(INPUT, TensorProto.DOUBLE, [None, width])],
            [helper.make_tensor_value_info(OUTPUT, TensorProto.DOUBLE, None)],
            [each for each in self._constants if each.name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, _ML_OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
