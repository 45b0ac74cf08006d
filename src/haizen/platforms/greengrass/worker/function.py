"""Load a Lambda function, and call it as Greengrass does."""

import importlib
import json
import logging
import os
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from haizen.core.errors import BadInput, ModelError, SetupError
from haizen.core.messages import Reply, Request, header
from haizen.core.predictor import Call, Description, Signature
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.platforms.greengrass.messages import CONTEXT_HEADER, Prepared
from haizen.platforms.greengrass.worker.mounts import show_at_their_destinations
from haizen.runtime.python.importing import blaming
from haizen.serialization.text import parse_json

_HERE = Path(__file__).parents[1]


@dataclass
class Context:
    function_name: str
    invoked_function_arn: str
    memory_limit_in_mb: int | None
    client_context: SimpleNamespace
    aws_request_id: str
    _deadline: float
    function_version: str = "1"
    identity: None = None

    def get_remaining_time_in_millis(self) -> int:
        return max(0, int(1000 * (self._deadline - time.monotonic())))


class FunctionPredictor:
    def __init__(
        self, name: str, prepared: dict[str, Any], timeout: float, is_binary: bool, memory_mb: float | None
    ) -> None:
        self._name, self._timeout, self._is_binary = name, timeout, is_binary
        self._memory_mb = None if memory_mb is None else int(memory_mb)
        self._arn = os.environ["MY_FUNCTION_ARN"] = f"arn:aws:lambda:local:000000000000:function:{name}:1"
        self.description = Description(
            (Signature("event", "request", "reply"),), build="function", retry="never"
        )
        files = msgspec.convert(prepared, Prepared)
        show_at_their_destinations(files.mounts, Path(files.folder), Path(files.folder).parents[1])
        os.chdir(files.code)
        # Our greengrasssdk comes first, since one in the function's zip needs a real Greengrass core. The
        # function's own `camera` module does win over ours.
        sys.path[:0] = [str(_HERE / "shims"), files.code, str(_HERE / "fallbacks")]
        # No handler is added, so that the function's own `basicConfig` still takes effect.
        logging.root.setLevel(logging.INFO)
        if logging.lastResort:
            logging.lastResort.setLevel(logging.INFO)
        module, _, function = files.handler.rpartition(".")
        with blaming(f"cannot load {files.handler}"):
            self._handler: Any = getattr(importlib.import_module(module), function, None)
            if not callable(self._handler):
                raise SetupError(f"{module} has no function {function}")

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        request: Request = calls[0].instances[0]
        try:
            event = request.body if self._is_binary else parse_json(request.body.strip() or b"{}")
        except BadInput as error:
            return [
                BadInput(f"the message is {error}; with `encoding: binary`, {self._name} would get bytes")
            ]
        given = {"custom": {}, "client": None, "env": {}} | json.loads(
            header(request.headers, CONTEXT_HEADER)
        )
        deadline = time.monotonic() + self._timeout
        context = Context(
            self._name, self._arn, self._memory_mb, SimpleNamespace(**given), str(uuid.uuid4()), deadline
        )
        try:
            answer = self._handler(event, context)
            body = b"" if answer is None else answer if isinstance(answer, bytes) else _as_json(answer)
        except BadInput as error:
            return [error]
        except (Exception, SystemExit) as error:
            print_user_traceback(error)
            return [ModelError(f"{self._name} failed: {summary(error)}")]
        return [[Reply(200, [], body, b"application/json")]]


def _as_json(answer: object) -> bytes:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"its answer holds a {type(value).__name__}, which JSON cannot")
        return value.tolist()

    return json.dumps(answer, default=plain).encode()
