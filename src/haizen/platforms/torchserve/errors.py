"""Errors and replies in TorchServe's form."""

import json
from typing import Any

from haizen.core.errors import HaizenError
from haizen.core.messages import JSON_TYPE, Result

_TYPES = {400: "BadRequest", 404: "ResourceNotFound", 405: "MethodNotAllowed", 503: "ServiceUnavailable"}


class Refusal(HaizenError):
    """An error whose `message` is TorchServe's own, since clients match on it. Detail goes in `cause`."""

    def __init__(self, status: int, kind: str, message: str, cause: str = "") -> None:
        super().__init__(cause or message)
        self.status, self.kind, self.message, self.cause = status, kind, message, cause


def as_refusal(error: HaizenError) -> Refusal:
    if isinstance(error, Refusal):
        return error
    kind = _TYPES.get(error.status, "BadRequest" if error.status < 500 else "InternalServer")
    return Refusal(error.status, kind, str(error))


def workers_failed(name: str, version: str, cause: str) -> Refusal:
    return Refusal(
        500, "InternalServer", f"Failed to start workers for model {name} version: {version}", cause
    )


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2)


def reply(value: Any, status: int = 200) -> Result:
    return Result(status, [JSON_TYPE], pretty(value).encode() + b"\n")


def error_reply(error: HaizenError) -> Result:
    refusal = as_refusal(error)
    body = {"code": refusal.status, "type": f"{refusal.kind}Exception", "message": refusal.message}
    return reply(body | ({"cause": refusal.cause} if refusal.cause else {}), refusal.status)
