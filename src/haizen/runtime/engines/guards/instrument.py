"""Adds an output to a graph, which is true if a run left the range in which OpenVINO is exact."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from openvino import opset13 as make

from haizen.core.tensors import Tensors
from haizen.runtime.engines.base import Unsuited
from haizen.runtime.engines.guards import bounds, numbers
from haizen.runtime.engines.guards.tensors import is_float64, is_wide, operands_of, origin_of, static_size

_CONTROL_FLOW = ("If", "Loop", "TensorIterator")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Guards:
    def __init__(self, model: Any) -> None:
        """Adds the guards to `model` in place. Raises Unsuited if no run of the model could be trusted."""
        # The allowed range of each input, by each of its names.
        self._ranges: dict[str, tuple[float, float]] = {}
        # These hold, by operation name: the operations that depend on the input's values, those that depend
        # only on its shapes, and the smallest and largest integer literals that each constant is computed
        # from.
        self._of_values: set[str] = set()
        self._of_shapes: set[str] = set()
        self._extremes: dict[str, tuple[float, float]] = {}
        faults = [fault for operation in model.get_ordered_ops() for fault in self._faults_of(operation)]
        self.has_an_output = bool(faults)
        if faults:
            flat = make.concat([make.reshape(each, [-1], False) for each in faults], 0)
            model.add_results([make.result(make.reduce_logical_or(flat, [0], True))])
        del self._of_values, self._of_shapes, self._extremes

    def check(self, feeds: Tensors) -> None:
        """Checks inputs before the run, since OpenVINO narrows their types before the graph can see them."""
        for name, array in feeds.items():
            if not array.size:
                raise Unsuited(f"{name!r} is empty")
            if (known := self._ranges.get(name)) and (array.min() < known[0] or array.max() > known[1]):
                raise Unsuited(f"{name!r} has a value outside {known[0]} to {known[1]}")

    def _faults_of(self, operation: Any) -> Iterator[Any]:
        kind, name = operation.get_type_name(), operation.get_name()
        read = operands_of(operation) if kind == "ConvertLike" else operation.input_values()
        sources = [each.get_node().get_name() for each in read]
        constants = (each.get_node().get_name() for each in operands_of(operation))
        extremes = [self._extremes[each] for each in constants if each in self._extremes]
        if kind in _CONTROL_FLOW:
            raise Unsuited("it would run the graph's loops and branches with no check of their integers")
        if kind == "Parameter":
            self._of_values.add(name)
            if is_wide(given := operation.output(0)) or is_float64(given):
                most = numbers.LARGEST if is_wide(given) else _LARGEST_FLOAT32
                self._ranges |= dict.fromkeys(given.get_names(), (-most, most))
        elif kind != "ShapeOf" and self._of_values.intersection(sources):
            self._of_values.add(name)
            yield from numbers.inexact_values(operation, extremes)
            yield from self._bad_indices(operation)
            if sources[1:] and sources[1] not in self._of_values:
                yield from bounds.unfit_for_its_weights(operation)
            if kind == "TopK":
                _keep_ties_in_order(operation)
        elif kind == "ShapeOf" or self._of_shapes.intersection(sources):
            self._of_shapes.add(name)
            yield from numbers.inexact_sizes(operation, extremes)
            # A lookup of position embeddings is one such case.
            if sources[1:] and sources[1] in self._of_shapes:
                yield from self._bad_indices(operation)
        elif operation.get_output_size() and is_wide(operation.output(0)):
            if kind == "Constant" and operation.data.size:
                extremes = [(float(operation.data.min()), float(operation.data.max()))]
            if extremes:
                self._extremes[name] = min(each[0] for each in extremes), max(each[1] for each in extremes)

    def _bad_indices(self, operation: Any) -> Iterator[Any]:
        if not (axes := bounds.axes_looked_up(operation)):
            return
        table, given = operation.input_value(0), origin_of(operation.input_value(1))
        names = given.output(0).get_names() if given.get_type_name() == "Parameter" else set()
        if names and names <= self._ranges.keys() and not axes[1:] and (size := static_size(table, axes[0])):
            # A table of token embeddings is checked before the run, which costs less than more operators.
            self._ranges |= {name: (0, min(self._ranges[name][1], size - 1)) for name in names}
        else:
            # TensorFlow refuses a negative index, so one that comes from a request is left to the reference.
            yield from bounds.beyond_the_table(operation, axes, given.get_name() not in self._of_values)


def _keep_ties_in_order(top_k: Any) -> None:
    """Makes a TopK stable, because ONNX and TensorFlow put the lower index first in a tie."""
    settings = top_k.get_attributes()
    if top_k.output(1).get_target_inputs() and settings.get("stable") is False and settings["sort"] != "none":
        top_k.set_attribute("stable", True)
