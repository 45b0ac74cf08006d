"""What the routes and the codec of OpenAI's API share."""

from haizen.core.errors import HaizenError, ModelError, NotFound
from haizen.core.messages import Result, json_result, with_advice

CODEC = "openai"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Programs test for these codes of OpenAI's. Any other error keeps haizen's code.
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_reply(error: HaizenError) -> Result:
    status = error.status
    code = "model_not_found" if isinstance(error, NotFound) else _CODES.get(status, error.code)
    told = {
        "message": str(error),
        "type": _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "param": str(error.key_path[0])[:100] if error.key_path else None,
        "code": code,
    }
    result = with_advice(json_result({"error": told}, status))
    if isinstance(error, ModelError):  # The clients retry every 5xx, and this one would fail again.
        result.headers.append((b"x-should-retry", b"false"))
    return result
