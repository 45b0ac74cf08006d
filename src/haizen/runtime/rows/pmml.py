"""PMML, scored by pypmml. Its JVM runs inside this process, so it opens no port and cannot be left behind."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jpype
from pypmml import Model, PMMLContext

from haizen.core.columns import Answer, Column, ColumnKind, Row
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.runtime.rows.original import Ranked
from haizen.runtime.rows.pmml_file import PmmlFile

_KINDS: dict[str, ColumnKind] = {
    "double": "number", "float": "number", "integer": "integer", "boolean": "boolean", "string": "text",
}  # fmt: skip
# Any other output field, such as a transformed value or a reason code, is an answer of its own.
_BESIDE_THE_ANSWER = {"predictedValue", "probability", "confidence", "entityId", "predictedDisplayValue"}
_ALWAYS_SCORED = ("RegressionModel", "GeneralRegressionModel", "NeuralNetwork", "NaiveBayesModel")
_JAVA_OPTIONS = (
    "-Xrs",  # The JVM must leave signals to Python.
    "-XX:-UsePerfData",  # The JVM's statistics file in /tmp would outlast a killed worker.
    "-XX:+UseSerialGC",
    "-Djavax.xml.accessExternalDTD=",
)


class Pmml:
    library, extra = "pypmml", "pmml"
    scores_rows_apart = True
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self._file = PmmlFile(path)
        _start_java()
        try:
            self._model = model = Model.fromFile(str(path))
        except Exception as error:
            raise SetupError(f"pypmml cannot read it: {one_line(error)}") from None
        inputs, targets = set(model.inputNames), list(model.targetNames)
        self.columns = tuple(
            self._column(name, name in inputs)
            for name in self._file.fields
            if name in inputs or name not in targets
        )
        if not inputs:
            raise SetupError("its model has no active field")
        is_plain = len(targets) <= 1 and self._file.declared_features() <= _BESIDE_THE_ANSWER
        kinds: dict[str, Answer] = {"classification": "classes", "regression": "number"}
        self.answer = kinds.get(self._file.model.get("functionName", ""), "value") if is_plain else "value"
        model.setSupplementOutput(self.answer != "value")
        outputs = [(str(each.name), str(each.feature), each.value) for each in model.outputFields]
        self._outputs = [name for name, _, _ in outputs]
        self._predicted = next((name for name, feature, _ in outputs if feature == "predictedValue"), "")
        self._probabilities = {
            _label(value): name
            for name, feature, value in outputs
            if feature == "probability" and value is not None
        }
        self.labels = tuple(map(_label, model.classes)) if self.answer == "classes" else ()
        if not self._predicted or (self.answer == "classes" and not self.labels):
            self.answer, self.labels = "value", ()
        self._may_lack_scores = not self._file.has_any(*_ALWAYS_SCORED)

    def _column(self, name: str, is_used: bool) -> Column:
        kind = _KINDS.get(self._file.fields[name].get("dataType", ""), "value")
        return Column(name, kind, self._file.categories(name) if kind == "text" else (), is_used=is_used)

    def score(self, rows: Sequence[Row]) -> list[Any]:
        records = [
            {column.name: value for column, value in zip(self.columns, row, strict=True) if column.is_used}
            for row in rows
        ]
        try:
            results = json.loads(self._model.predict(json.dumps(records)))
        except jpype.JException as error:
            raise BadInput(f"the model refused this row: {one_line(error)}") from None
        return [self._answer(result, record) for result, record in zip(results, records, strict=True)]

    def _answer(self, result: dict[str, Any], record: dict[str, Any]) -> Any:
        if all(value is None for value in result.values()) or result.get(self._predicted, 0) is None:
            raise self._refusal(record)
        if self.answer == "value":
            return {name: result.get(name) for name in self._outputs}
        if self.answer == "number":
            return float(result[self._predicted])
        best = self._position_of(result[self._predicted])
        scores = [result.get(self._probabilities.get(label, "")) for label in self.labels]
        if self._may_lack_scores and all(score is None for score in scores):
            return Ranked([float(position == best) for position in range(len(scores))], best)
        # A tree's leaf may omit a class. But a regression that failed still names an arbitrary class, so its
        # missing scores mean that the row is refused.
        if None in scores and (not self._may_lack_scores or scores[best] is None):
            raise self._refusal(record)
        return Ranked([float(score or 0) for score in scores], best)

    def _position_of(self, predicted: Any) -> int:
        if (label := _label(predicted)) in self.labels:
            return self.labels.index(label)
        # JSON may spell the label 1.0 as 1, or the reverse.
        return [float(each) for each in self.labels].index(predicted)

    def _refusal(self, record: dict[str, Any]) -> BadInput:
        for name, value in record.items():
            if value is not None and not self._file.is_valid(name, value):
                return BadInput(
                    f"column {name!r} has {value!r:.40}, which the model's DataField does not allow"
                )
        if missing := [name for name, value in record.items() if value is None]:
            return BadInput(f"column {missing[0]!r} has no value, and the model needs one")
        return BadInput("the model gives no answer for this row")


def _label(value: Any) -> str:
    return str(bool(value)).lower() if isinstance(value, bool | jpype.java.lang.Boolean) else str(value)


def _start_java() -> None:
    try:
        PMMLContext.getOrCreate(gateway="jpype", java_opts=_JAVA_OPTIONS)
    except (jpype.JVMNotFoundException, jpype.JVMNotSupportedException, OSError, RuntimeError) as error:
        raise SetupError(
            "a PMML model needs Java 11 or later: run apt install default-jre-headless, or set JAVA_HOME "
            f"({one_line(error, 120)})"
        ) from None
