"""An ONNX graph that is being rewritten, with what is known of its tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.core.tensors import Array

# An axis has a fixed size, or grows with the rows or with the tokens of the input. None means another size.
Size = int | Literal["rows", "tokens"] | None
Shape = tuple[Size, ...]
_ELEMENTWISE = frozenset(
    """Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Max Min Mul Neg Pow
    Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh""".split()  # noqa: SIM905
)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def computed_from(sources: Iterable[str], nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """Returns the sources, and each tensor that depends on their values and not only on their shapes."""
    found = set(sources)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and found.intersection(node.input):
            found.update(filter(None, node.output))
    return found


class Graph:
    """A node is changed by giving its output another maker. `nodes` puts those still needed in order."""

    def __init__(
        self, model: onnx.ModelProto, shapes: dict[str, Shape], fixed: set[str], values: Mapping[str, Array]
    ) -> None:
        """`fixed` are the tensors that are the same for any input, and `values` has the small ones."""
        self.model, self.shapes, self.fixed, self.values = model, shapes, fixed, dict(values)
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.outputs = [value.name for value in model.graph.output]
        self._made: dict[bytes, str] = {}

    def nodes(self) -> list[onnx.NodeProto]:
        """Returns the nodes that the outputs depend on, each after those that it reads."""
        ordered, seen = [], set[str]()
        waiting = [(name, False) for name in reversed(self.outputs)]
        while waiting:
            name, is_ready = waiting.pop()
            if is_ready:
                ordered.append(self.makers[name])
            elif name and name in self.makers and name not in seen:
                seen.update(self.makers[name].output)
                waiting += [(name, True), *((each, False) for each in reversed(self.makers[name].input))]
        return ordered

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Returns the output of such a node, which is added unless it has been already."""
        return self.copy(helper.make_node(operator, (), (), **attributes), inputs)

    def copy(self, node: onnx.NodeProto, inputs: Iterable[str]) -> str:
        """Works like `add`, for the operator and attributes of `node`."""
        new = helper.make_node(node.op_type, list(inputs), (), domain=node.domain)
        new.attribute.extend(node.attribute)
        if (key := new.SerializeToString()) not in self._made:
            self._made[key] = new.name = f"haizen_{node.op_type}_{len(self._made)}"
            new.output.append(new.name)
            self.makers[new.name] = new
        return self._made[key]

    def constant(self, values: Any, dtype: str = "int64") -> str:
        tensor = numpy_helper.from_array(array := np.array(values, dtype))
        if (key := tensor.SerializeToString()) not in self._made:
            self._made[key] = tensor.name = f"haizen_constant_{len(self._made)}"
            self.model.graph.initializer.append(tensor)
            self.fixed.add(tensor.name)
            self.values[tensor.name], self.shapes[tensor.name] = array, array.shape
        return self._made[key]

    def replace(self, name: str, source: str) -> None:
        """Makes the only output of a node hold the value of `source`."""
        self.makers[name] = helper.make_node("Identity", [source], [name])

    def sizes(self, shape: Iterable[Size]) -> str:
        """Returns a tensor that holds a shape, whose rows and tokens are read from the first input."""
        sizes, given = list(shape), self.add("Shape", self.model.graph.input[0].name)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        parts = (
            self.constant([size])
            if isinstance(size, int)
            else self.add("Gather", given, self.constant([int(size == "tokens")]))
            for size in sizes
        )
        return self.add("Concat", *parts, axis=0)

    def read_from_the_input(self, shape: onnx.NodeProto) -> None:
        """Gives a Shape node's result without its operand, whose traced shape must hold for any input."""
        if None not in (sizes := self.shapes[shape.input[0]]):
            self.replace(
                shape.output[0], self.sizes(sizes[attribute(shape, "start") : attribute(shape, "end")])
            )

    def reshape(self, tensor: str, *shape: Size) -> str:
        return self.add("Reshape", tensor, self.sizes(shape))

    def transpose(self, tensor: str, *order: int) -> str:
        return self.add("Transpose", tensor, perm=order)

    def made_by(self, tensor: str, *operators: str) -> onnx.NodeProto | None:
        node = self.makers.get(tensor)
        return node if node and node.op_type in operators and not node.domain else None

    def scalar(self, tensor: str) -> float | None:
        value = self.values.get(tensor)
        return float(value.item()) if value is not None and value.size == 1 else None

    def holds_tokens(self, tensor: str) -> bool:
        """Whether a tensor is [rows, tokens, width]. A picture's number of tokens is fixed."""
        shape = self.shapes.get(tensor, ())
        return len(shape) == 3 and shape[0] == "rows" and shape[1] is not None and isinstance(shape[2], int)

    def varying(self, node: onnx.NodeProto) -> list[str]:
        return [name for name in node.input if name and name not in self.fixed]

    def is_tokenwise(self, node: onnx.NodeProto) -> bool:
        """Whether a node computes each token's vector from that token's alone, in one way for all."""
        if node.domain or len(node.output) > 1 or not self.holds_tokens(result := node.output[0]):
            return False
        operands, fixed = self.varying(node), [name for name in node.input if name in self.fixed]
        if not all(self.holds_tokens(each) for each in operands):
            return False
        if any(self.shapes[each][1] != self.shapes[result][1] for each in operands):
            return False
        if node.op_type == "MatMul":
            return fixed == node.input[1:] and len(self.shapes[fixed[0]]) == 2
        if any(size != 1 for name in fixed for size in self.shapes[name][:-1]):
            return False
        if node.op_type == "ReduceMean":
            axes = self.values.get(node.input[1], ()) if node.input[1:] else attribute(node, "axes", ())
            return list(axes) in ([-1], [2])
        if node.op_type in ("LayerNormalization", "RMSNormalization"):
            return attribute(node, "axis", -1) in (-1, 2)
        return node.op_type in _ELEMENTWISE

    def finished(self) -> onnx.ModelProto:
        """Returns a model of the nodes and weights that are still needed."""
        old, kept, same = self.model.graph, [], dict[str, str]()
        for node in self.nodes():
            inputs = [same.get(name, name) for name in node.input]
            if node.op_type == "Identity" and node.output[0] not in self.outputs:
                same[node.output[0]] = inputs[0]
                continue
            kept.append(new := onnx.NodeProto())
            new.CopyFrom(node)
            new.input[:] = inputs
        read = {name for node in kept for name in node.input}
        weights = [each for each in old.initializer if each.name in read]
        graph = helper.make_graph(kept, old.name or "graph", old.input, old.output, weights)
        return helper.make_model(
            graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import
        )
