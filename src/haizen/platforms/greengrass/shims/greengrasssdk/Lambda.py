"""The client for "lambda": call another function of the group."""

import base64
import io
import json
from typing import Any

from haizen.platforms.greengrass.worker.agent import ask

from ._arguments import as_bytes, required


class InvocationException(Exception):
    pass


class Client:
    def invoke(self, **given: Any) -> dict[str, Any]:
        kind = given.get("InvocationType", "RequestResponse")
        if kind not in ("RequestResponse", "Event"):
            raise ValueError("InvocationType is RequestResponse or Event")
        context = json.loads(base64.b64decode(given.get("ClientContext") or "") or "{}")
        if not isinstance(context, dict):
            raise ValueError("ClientContext is a JSON object in base64")
        name, payload = required(given, "FunctionName"), as_bytes(given.get("Payload", b""))
        answer, error = ask("invoke", name, payload, context, kind != "Event", raises=InvocationException)
        return {"Payload": io.BytesIO(answer), "FunctionError": error}
