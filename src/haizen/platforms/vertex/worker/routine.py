"""The predictor that serves a Custom Prediction Routine, through Google's own handler or the user's."""

import importlib
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import HaizenError, ModelError, SetupError
from haizen.core.messages import JSON_TYPE, Reply, Request, header
from haizen.core.predictor import Call, Description, Signature
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.platforms.whole_requests import answer_in_turn
from haizen.runtime.python.event_loop import EventLoop
from haizen.runtime.python.importing import blaming, import_file

_GOOGLES = "google.cloud.aiplatform.prediction"
_UNDECLARED = (b"", b"application/x-www-form-urlencoded")


class RoutinePredictor:
    description = Description(
        (Signature("routine", "request", "reply", reads_instances=True),),
        build="custom prediction routine",
    )

    def __init__(self, folder: str, file: str, attribute: str, work: str) -> None:
        guard_snapshot(Path(folder))
        sys.path.insert(0, folder)
        # Predictors copy their artifacts into the working directory, so it must not be the code's folder.
        Path(work).mkdir(parents=True, exist_ok=True)
        os.chdir(tempfile.mkdtemp(dir=work))
        with blaming(file or "the Custom Prediction Routine"):
            defined = vars(import_file(Path(folder, file))) if file else {}
            handler = _named("HANDLER") or _defined(defined, "handler", "Handler", "")
            predictor = _named("PREDICTOR") or _defined(defined, "predictor", "Predictor", attribute)
            if not (handler or predictor):
                raise SetupError(f"it defines no class that derives from {_GOOGLES}.predictor.Predictor")
            handler = handler or importlib.import_module(f"{_GOOGLES}.handler").PredictionHandler
            self._handler = handler(os.environ["AIP_STORAGE_URI"], predictor=predictor)
        self._loop = EventLoop()

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        return answer_in_turn(calls, self._answer)

    def _answer(self, call: Call, request: Request) -> Reply:
        from starlette.exceptions import HTTPException

        try:
            response = self._loop.run(self._handler.handle(_as_fastapis(request)), lambda: True)
        except HTTPException as error:
            return Reply(error.status_code, [], json.dumps({"detail": error.detail}).encode(), JSON_TYPE[1])
        except HaizenError:
            raise
        except Exception as error:
            print_user_traceback(error)
            raise ModelError(f"the model failed: {summary(error)}") from None
        headers = [pair for pair in response.raw_headers if pair[0] != b"content-length"]
        return Reply(response.status_code, headers, bytes(response.body), JSON_TYPE[1])


def _named(role: str) -> Any:
    if not (module := os.environ.get(f"{role}_MODULE")):
        return None
    if not (name := os.environ.get(f"{role}_CLASS")):
        raise SetupError(f"{role}_MODULE is set, so {role}_CLASS must be too")
    return getattr(importlib.import_module(module), name)


def _defined(names: dict[str, Any], module: str, base_name: str, chosen: str) -> Any:
    if chosen:
        if chosen not in names:
            raise SetupError(f"it has no {chosen!r}")
        return names[chosen]
    base = getattr(importlib.import_module(f"{_GOOGLES}.{module}"), base_name)
    classes = [each for each in names.values() if inspect.isclass(each) and issubclass(each, base)]
    own = [each for each in classes if each.__module__ == names.get("__name__")]
    leaves = [each for each in own if not any(each in other.__mro__[1:] for other in own)]
    if len(leaves) > 1:
        listed = [each.__name__ for each in leaves]
        raise SetupError(f"it defines {', '.join(listed)}; choose one, as in FILE.py:{listed[0]}")
    return leaves[0] if leaves else None


def _as_fastapis(request: Request) -> Any:
    from starlette.requests import Request as TheirRequest

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.body, "more_body": False}

    headers = [(name.lower(), value) for name, value in request.headers if name.lower() != b"authorization"]
    if header(headers, b"content-type") in _UNDECLARED:
        headers = [JSON_TYPE, *(pair for pair in headers if pair[0] != b"content-type")]
    scope = {"type": "http", "method": "POST", "path": "/predict", "query_string": b"", "headers": headers}
    return TheirRequest(scope, receive)
