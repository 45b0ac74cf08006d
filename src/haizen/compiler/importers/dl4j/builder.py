"""The ONNX graph under construction, and the weights that it has yet to take."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.compiler.importers.dl4j.formats import COEFFICIENTS
from haizen.compiler.importers.dl4j.parts import Part
from haizen.core.errors import SetupError
from haizen.core.tensors import Array

_AXES = {2: "[batch, features]", 3: "[batch, features, time]", 4: "[batch, channels, height, width]"}


class Value(NamedTuple):
    """A tensor. Its features or channels are always on axis 1."""

    name: str
    rank: int

    def expect(self, rank: int, part: Part) -> None:
        if self.rank != rank:
            raise SetupError(f"{part.kind} takes {_AXES[rank]}, but gets {_AXES[self.rank]}")


Operand = Value | Array | float | str


class Builder:
    def __init__(self, coefficients: Array, first_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.first_input = first_input
        self._coefficients, self._taken = coefficients, 0

    def take(self, *shape: int, order: Literal["C", "F"] = "C") -> Array:
        start, self._taken = self._taken, self._taken + math.prod(shape)
        if self._taken > len(self._coefficients):
            raise SetupError(
                f"{COEFFICIENTS} has {len(self._coefficients):,} parameters, but the layers need more: "
                f"{self._taken:,} so far"
            )
        return self._coefficients[start : self._taken].reshape(shape, order=order)

    def expect_all_taken(self) -> None:
        if self._taken != len(self._coefficients):
            raise SetupError(
                f"{COEFFICIENTS} has {len(self._coefficients):,} parameters, "
                f"but the layers need {self._taken:,}"
            )

    def node(
        self, operator: str, *operands: Operand, rank: int = -1, name: str = "", **attributes: Any
    ) -> Value:
        """Adds a node, whose rank defaults to its first operand's. Numbers and arrays become constants."""
        output = f"dl4j/{operator}_{len(self.nodes)}"
        inputs = [self._name_of(operand) for operand in operands]
        self.nodes.append(
            helper.make_node(operator, inputs, [output], f"{output} {name}".strip(), **attributes)
        )
        return Value(output, operands[0].rank if rank < 0 and isinstance(operands[0], Value) else rank)

    def sizes_of(self, value: Value | str, start: int, end: int) -> Value:
        return self.node("Shape", value, rank=1, start=start, end=end)

    def only_if_zero(self, value: Value, misfits: Value, rule: str) -> Value:
        """Passes `value` through, but fails the run, naming `rule`, unless all of `misfits` are zero.

        This refuses the sizes that DL4J refuses and ONNX would accept.
        """
        misfit = self.node("ReduceMax", self.node("Abs", misfits))
        # Zeros keep every axis as it is; any other shape that this makes is invalid.
        shape = self.node("Mul", misfit, integers(*[-2] * value.rank))
        return self.node("Reshape", value, shape, name=rule)

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, Value | str):
            return operand.name if isinstance(operand, Value) else operand
        is_index = isinstance(operand, np.ndarray) and operand.dtype == np.int64
        return self.constant(np.asarray(operand, np.int64 if is_index else np.float32))

    def constant(self, values: Array) -> str:
        """Adds a constant without converting its dtype, and returns its name."""
        name = f"dl4j/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def per_channel(values: Array, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - 2))
