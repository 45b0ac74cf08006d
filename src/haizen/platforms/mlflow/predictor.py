"""The predictor that serves an MLflow model, through the functions of MLflow's own scoring server."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.columns import with_names
from haizen.core.errors import ModelError
from haizen.core.messages import JSON_TYPE, Reply, Request, header
from haizen.core.predictor import PREDICTORS, Call, Description
from haizen.host.quiet import disable_telemetry
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.platforms.mlflow.bodies import COLUMNS_KEY, SCORING, UNDECLARED
from haizen.platforms.whole_requests import answer_in_turn
from haizen.runtime.python.importing import blaming


class MlflowPredictor:
    def __init__(self, folder: str, compiled: tuple[str, dict[str, Any]] | None) -> None:
        """`compiled` names the predictor that answers all but MLflow's own bodies, and has its arguments."""
        disable_telemetry()
        guard_snapshot(Path(folder))
        with blaming("the MLflow model"):
            from mlflow.pyfunc import scoring_server

            model = scoring_server.load_model_with_mlflow_config(folder)
        schema = model.metadata.get_input_schema()
        self._score = functools.partial(scoring_server.invocations, model=model, input_schema=schema)
        self._turn = threading.Lock()  # A model's code need not be thread-safe.
        self.description = Description((SCORING,), build="MLflow")
        self.on_change: Callable[[Description], None] = lambda description: None
        self._compiled: Any = None
        if compiled:
            self._compiled = cast("Any", PREDICTORS[compiled[0]](**compiled[1]))
            self._columns = (
                list(map(str, schema.input_names())) if schema and schema.has_input_names() else []
            )
            self._compiled.on_change = self._describe
            self._describe(self._compiled.description)

    def _describe(self, compiled: Description) -> None:
        self.description = replace(
            compiled,
            signatures=tuple(
                replace(each, columns=with_names(each.columns, self._columns)) for each in compiled.signatures
            ),
            schemas=compiled.schemas | {COLUMNS_KEY: self._columns},
        )
        self.on_change(self.description)

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        scored = iter(answer_in_turn([call for call in calls if call.signature is SCORING], self._answer))
        others = [call for call in calls if call.signature is not SCORING]
        compiled = iter(self._compiled.predict(others, alone) if others else ())
        return [next(scored if call.signature is SCORING else compiled) for call in calls]

    def _answer(self, call: Call, request: Request) -> Reply:
        from mlflow.exceptions import MlflowException

        declared = header(request.headers, b"content-type")
        kind = JSON_TYPE[1] if declared in UNDECLARED else declared
        try:
            with self._turn:
                text, status, media_type = self._score(request.body, kind.decode("latin-1"))
        except MlflowException as error:
            text, status, media_type = (
                error.serialize_as_json(),
                error.get_http_status_code(),
                "application/json",
            )
        except Exception as error:
            print_user_traceback(error)
            raise ModelError(f"the model failed: {summary(error)}") from None
        return Reply(status, [], text.encode(), media_type.encode())
