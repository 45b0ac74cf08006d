"""What Vertex AI's routes in the front and its codecs in the worker share."""

from typing import Any

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, json_result

REST_CODEC, GRPC_CODEC = "vertex-rest", "vertex-grpc"
# This method of a Target marks a container's route, which takes both predict and rawPredict.
IN_A_CONTAINER = "container"

_EXACT = 2**53
# For each HTTP status: its name and number as an RPC status.
_STATUSES = {
    400: ("INVALID_ARGUMENT", 3), 401: ("UNAUTHENTICATED", 16), 403: ("PERMISSION_DENIED", 7),
    404: ("NOT_FOUND", 5), 409: ("ALREADY_EXISTS", 6), 429: ("RESOURCE_EXHAUSTED", 8), 499: ("CANCELLED", 1),
    500: ("INTERNAL", 13), 503: ("UNAVAILABLE", 14), 504: ("DEADLINE_EXCEEDED", 4),
    507: ("RESOURCE_EXHAUSTED", 8),
}  # fmt: skip


def rpc_status(status: int) -> tuple[str, int]:
    return _STATUSES.get(status) or _STATUSES[400 if status < 500 else 500]


def google_error(error: HaizenError) -> Result:
    name = "FAILED_PRECONDITION" if error.code == "failed_precondition" else rpc_status(error.status)[0]
    return json_result({"error": {"code": error.status, "message": str(error), "status": name}}, error.status)


def with_integers(value: Any) -> Any:
    """Turns whole floats into integers, since Google's clients hold numbers as doubles and write 1.0."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= _EXACT else value
    if isinstance(value, list):
        return list(map(with_integers, value))
    return {key: with_integers(item) for key, item in value.items()} if isinstance(value, dict) else value
