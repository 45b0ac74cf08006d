"""A workflow's pipeline: a request goes in whole, and its last nodes' replies come out."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from haizen.core.errors import ModelError
from haizen.core.messages import JSON_TYPE, Reply
from haizen.core.predictor import Call, Signature
from haizen.platforms.torchserve.messages import WORKFLOW_REQUEST
from haizen.runtime.pipelines.predictor import PipelinePredictor


class WorkflowPredictor(PipelinePredictor):
    def __init__(self, **pipeline: Any) -> None:
        super().__init__(**pipeline)
        signatures = (Signature("workflow", "request", "reply"),)
        self.description = replace(self.description, signatures=signatures, build="workflow", schemas={})

    def _inputs_of(self, call: Call) -> list[dict[str, Any]]:
        return [{WORKFLOW_REQUEST: request} for request in call.instances]

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        results = super().predict(calls, alone)
        return [each if isinstance(each, Exception) else list(map(_reply, each)) for each in results]


def _reply(leaves: dict[str, bytes]) -> Reply:
    if len(leaves) > 1:
        body = (
            json.dumps({name: _value(name, data) for name, data in leaves.items()}, indent=2).encode() + b"\n"
        )
        return Reply(200, [], body, JSON_TYPE[1])
    (body,) = leaves.values()
    return Reply(200, [], body, _media_type(body))


def _value(name: str, data: bytes) -> Any:
    try:
        return json.loads(data) if _media_type(data) == JSON_TYPE[1] else data.decode()
    except UnicodeError:
        raise ModelError(f"step {name!r}: beside other last nodes, its reply must be JSON or text") from None


def _media_type(data: bytes) -> bytes:
    try:
        json.loads(text := data.decode())
    except UnicodeError:
        return b"application/octet-stream"
    except (ValueError, RecursionError):
        return b"application/octet-stream" if "\0" in text else b"text/plain; charset=utf-8"
    return JSON_TYPE[1]
