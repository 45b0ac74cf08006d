"""The `instances` and `predictions` of a graph: rows outside, tensors inside."""

from collections.abc import Callable
from typing import Any

from haizen.codecs.arrays import by_name
from haizen.codecs.bounds import MAX_GRAPH_INSTANCES, check_count
from haizen.core.errors import BadInput, HaizenError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors


def stacked(instances: list[Any], signature: Signature) -> list[dict[str, list[Any]]]:
    """One batch of them all, or one for each if the graph takes no more than that."""
    check_count(len(instances), MAX_GRAPH_INSTANCES)
    rows = []
    for position, value in enumerate(instances):
        try:
            rows.append(by_name(value, signature.inputs))
            if rows[-1].keys() != rows[0].keys():
                raise BadInput("it gives other inputs than the first")
        except HaizenError as error:
            raise error.at_instance(position, len(instances)) from None
    is_one = any(spec.shape and spec.shape[0] == 1 for spec in signature.inputs)
    groups = [[row] for row in rows] if is_one and not signature.has_loose_shapes else [rows]
    return [{name: [row[name] for row in group] for name in rows[0]} for group in groups]


def as_rows(answers: list[Tensors], count: int | None, listed: Callable[[str, Array], Any]) -> list[Any]:
    """Each of `answers` must have `count` rows. With None, its outputs need only agree with each other."""
    predictions: list[Any] = []
    for outputs in answers:
        expected = next(iter(outputs.values())).shape[:1] if count is None else (count,)
        for name, array in outputs.items():
            if not array.ndim or array.shape[:1] != expected:
                fault = "inconsistent batch size" if array.ndim else "no shape information"
                raise BadInput(
                    f"output {name!r} has {fault}: its shape, {list(array.shape)}, is not one row for each "
                    'instance; send {"inputs": ...} instead'
                )
        columns = [listed(name, array) for name, array in outputs.items()]
        if len(columns) == 1:
            predictions += columns[0]
        else:
            predictions += [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    return predictions
