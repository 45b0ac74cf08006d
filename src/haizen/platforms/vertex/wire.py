"""What Vertex AI's two halves share."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, json_result

REST_CODEC, GRPC_CODEC = "vertex-rest", "vertex-grpc"
IN_A_CONTAINER = "container"  # A Target's method. There, one route takes both predict and rawPredict.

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
