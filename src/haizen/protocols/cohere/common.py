"""What the routes and the codec of Cohere's API share."""

from uuid import uuid4

from haizen.core.errors import HaizenError
from haizen.core.messages import Headers, Result, header, json_result, with_advice

CODEC = "cohere"
JINA_RERANK = "jina rerank"  # The codec's method for /rerank. Its other methods are their routes' paths.


def is_coheres_client(headers: Headers) -> bool:
    return b"cohere" in header(headers, b"x-fern-sdk-name")


def error_reply(error: HaizenError) -> Result:
    """Cohere's clients read `message`, and Jina's `detail`."""
    told = {"id": str(uuid4()), "message": str(error), "detail": str(error)}
    return with_advice(json_result(told, error.status))
