"""Converts between a request's row-wise `instances` and `predictions` and a graph's named tensors."""

from typing import Any

from haizen.core.errors import BadInput, HaizenError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.modalities.tensor.arrays import by_name, to_array
from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_writing import VALUES_AT_ONCE, Listed, Predictions


def stacked(
    instances: list[Any] | JsonArray | Array, signature: Signature, is_strict: bool = False
) -> list[dict[str, Any]]:
    """Stacks the instances into one batch, or into one batch each if the graph's batch size is fixed at 1."""
    is_one = not signature.has_loose_shapes and any(s.shape and s.shape[0] == 1 for s in signature.inputs)
    if not isinstance(instances, list):
        (name,) = by_name(instances, signature.inputs)
        array = to_array(instances, signature.inputs[0], is_strict)
        check_count(len(array), MAX_GRAPH_INSTANCES)
        return [{name: row[None]} for row in array] if is_one else [{name: array}]
    check_count(len(instances), MAX_GRAPH_INSTANCES)
    rows = []
    for position, value in enumerate(instances):
        try:
            rows.append(by_name(value, signature.inputs))
            if rows[-1].keys() != rows[0].keys():
                raise BadInput("it gives other inputs than the first")
        except HaizenError as error:
            raise error.at_instance(position, len(instances)) from None
    groups = [[row] for row in rows] if is_one else [rows]
    return [{name: [row[name] for row in group] for name in rows[0]} for group in groups]


def as_rows(answers: list[Tensors], count: int | None, listed: Listed) -> Any:
    """Converts outputs to one prediction per row, for `write_json`.

    Each of `answers` must have `count` rows. If `count` is None, an answer's outputs need only have the same
    number of rows as each other.
    """
    for outputs in answers:
        expected = next(iter(outputs.values())).shape[:1] if count is None else (count,)
        for name, array in outputs.items():
            if not array.ndim or array.shape[:1] != expected:
                fault = "inconsistent batch size" if array.ndim else "no shape information"
                raise BadInput(
                    f"output {name!r} has {fault}: its shape, {list(array.shape)}, is not one row for each "
                    'instance; send {"inputs": ...} instead'
                )
    if len(answers) == 1:
        rows = Predictions(answers[0], listed)
        return rows if rows.size > VALUES_AT_ONCE else rows[:]
    parts = [Predictions(outputs, listed) for outputs in answers]
    if sum(each.size for each in parts) > VALUES_AT_ONCE:
        return [each[row] for each in parts for row in range(len(each))]
    return [row for each in parts for row in each[:]]
