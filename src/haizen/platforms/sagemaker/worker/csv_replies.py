"""`Accept: text/csv` for a model of rows: a line for each row, with what the model's own `predict` gives."""

import functools
import os
from collections.abc import Callable
from typing import Any

from haizen.core.columns import OBJECTIVE_KEY
from haizen.core.messages import Result
from haizen.core.predictor import Call, Description
from haizen.core.task_schema import EVERY_LABEL
from haizen.modalities.table.csv_writing import csv_line
from haizen.modalities.table.number_rows import NumberRows
from haizen.platforms.sagemaker.worker.media import CSV, JSON, NotAcceptable
from haizen.runtime.codec import Encode

_SELECTED_OUTPUTS = "SAGEMAKER_INFERENCE_OUTPUT"

Classes = list[dict[str, Any]]


def _label(classes: Classes) -> Any:
    return classes[0]["label"]


def _probabilities(classes: Classes) -> list[float]:
    return [each["score"] for each in sorted(classes, key=lambda each: each["index"])]


# These give what `Booster.predict` does, as SageMaker's XGBoost does. Other objectives have no classes.
_BY_OBJECTIVE: dict[str, Callable[[Classes], Any]] = {
    "binary:logistic": lambda classes: _probabilities(classes)[1],
    "multi:softprob": _probabilities,
    "multi:softmax": lambda classes: float(classes[0]["index"]),
}


def csv_encoder(call: Call, description: Description) -> Encode:
    """Returns the CSV encoder. It may raise the call's `top_k`, as a line of probabilities needs all."""
    objective = description.schemas.get(OBJECTIVE_KEY, "")
    if objective != "" and os.environ.get(_SELECTED_OUTPUTS):
        raise NotAcceptable(f"{_SELECTED_OUTPUTS} is not supported; unset it, or accept {JSON}")
    if call.signature.gives != "classes":
        return functools.partial(_encode, lambda answer: answer)
    if objective is None:
        raise NotAcceptable(
            "this bundle does not record its XGBoost objective, which decides what a CSV line holds; "
            f"compile the model again, or accept {JSON}"
        )
    if objective in _BY_OBJECTIVE:
        call.parameters = {**call.parameters, "top_k": EVERY_LABEL}
    return functools.partial(_encode, _BY_OBJECTIVE.get(objective, _label))


def _encode(cells_of: Callable[[Any], Any], call: Call, answers: list[Any]) -> Result:
    if not isinstance(call.instances, NumberRows):  # An instance may be a list of rows.
        pairs = zip(call.instances, answers, strict=True)
        answers = [
            each for rows, answer in pairs for each in (answer if isinstance(rows, list) else [answer])
        ]
    lines = [cells if isinstance(cells, list) else [cells] for cells in map(cells_of, answers)]
    if not all(isinstance(cell, str | int | float) for line in lines for cell in line):
        raise NotAcceptable(f"CSV cannot hold this model's answers; accept {JSON}")
    return Result(200, [(b"content-type", CSV.encode())], "".join(map(csv_line, lines)).encode())
