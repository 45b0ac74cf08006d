"""What passes between a protocol in the front and a codec in a worker."""

import json
import marshal
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from haizen.core.errors import HaizenError

# Lower-case names. They stay bytes, as on the wire, because most are never read.
Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")
EVENT_STREAM = b"text/event-stream"
VERSION_HEADER = b"x-haizen-version"
NOTICE_PREFIX = b"x-haizen-"  # A call's notices are the headers that begin so, other than the version.
AGREES = b"agrees"


def header(headers: Headers, name: bytes) -> bytes:
    """The first value of a header, or an empty string."""
    for key, value in headers:
        if key == name:
            return value
    return b""


def notices_in(headers: Headers) -> Headers:
    """For a route that builds its own reply, and must still say that, for instance, a text was cut."""
    return [pair for pair in headers if pair[0].startswith(NOTICE_PREFIX) and pair[0] != VERSION_HEADER]


class Request(NamedTuple):
    """A body as it came, and the name of the codec that reads it."""

    body: bytes
    headers: Headers
    query: bytes = b""
    codec: str = "native"
    # For shadow traffic. Empty asks for the answer's gist, and a gist asks how the answer compares with it.
    compare_with: bytes | None = None


class Target(NamedTuple):
    """What a route knows and the body does not say. A platform's codec gets it in place of the query."""

    name: str
    version: int
    method: str
    body_limit: int  # For a body that is compressed, or that describes more than it holds.
    signature: str = ""
    is_unbatched: bool = False  # Its config.pbtxt has a max_batch_size of 0.

    def packed(self) -> bytes:
        return marshal.dumps(tuple(self))

    @classmethod
    def of(cls, request: Request) -> "Target":
        return cls(*marshal.loads(request.query))


class Rest(Protocol):
    """What follows a streamed reply's first chunk."""

    # Once the chunks have ended: why they ended early, as a codec's reply or as the front's own error.
    failure: "Result | HaizenError | None"

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    def close(self) -> None:
        """Stops the work, if it is still going on."""
        ...


class Result(NamedTuple):
    status: int
    headers: Headers
    body: bytes
    has_failed: bool = False  # It is a codec's form of an error, and not the model's answer.
    summary: bytes = b""  # What `Request.compare_with` asked for: a gist, AGREES, or the difference.
    rest: Rest | None = None  # Only in the front.

    async def whole(self) -> "Result":
        """With all of a stream in its body, or the stream's failure in its place."""
        if self.rest is None:
            return self
        body = self.body + b"".join([chunk async for chunk in self.rest])
        if isinstance(self.rest.failure, HaizenError):
            raise self.rest.failure
        return self.rest.failure or self._replace(body=body, rest=None)


class Reply(NamedTuple):
    """The answer of a handler that writes its own replies."""

    status: int
    headers: Headers
    body: bytes
    media_type: bytes  # What the body is, whether or not the headers say so.


def json_result(value: object, status: int = 200) -> Result:
    return Result(status, [JSON_TYPE], json.dumps(value).encode() + b"\n")


def error_result(error: HaizenError) -> Result:
    """An error in the form of haizen's own routes."""
    return _with_advice(json_result({"error": {"code": error.code, "message": str(error)}}, error.status))


def plain_error_result(error: HaizenError) -> Result:
    """The form that TensorFlow Serving, Open Inference and SageMaker's containers share."""
    return _with_advice(json_result({"error": str(error)}, error.status))


def bare_error_result(error: HaizenError) -> Result:
    """For gRPC, where the front turns it into a status."""
    return Result(error.status, [], str(error).encode(errors="replace"))


def _with_advice(result: Result) -> Result:
    if result.status in (429, 503):
        result.headers.append((b"retry-after", b"1"))
    elif result.status == 401:
        result.headers.append((b"www-authenticate", b"Bearer"))
    return result
