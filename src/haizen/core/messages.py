"""What passes between a protocol in the front and a codec in a worker."""

import json
import marshal
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from haizen.core.errors import HaizenError

# Header names are in lower case. Headers stay bytes, as on the wire, because most are never read.
Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")
EVENT_STREAM = b"text/event-stream"
VERSION_HEADER = b"x-haizen-version"
NOTICE_PREFIX = b"x-haizen-"  # Every header with this prefix is a notice, except the version header.
AGREES = b"agrees"


def header(headers: Headers, name: bytes) -> bytes:
    """The first value of a header, or an empty string."""
    for key, value in headers:
        if key == name:
            return value
    return b""


def notices_in(headers: Headers) -> Headers:
    """Returns the notice headers, which a route that builds its own reply must still pass on."""
    return [pair for pair in headers if pair[0].startswith(NOTICE_PREFIX) and pair[0] != VERSION_HEADER]


class Request(NamedTuple):
    """A body as it came, and the name of the codec that reads it."""

    body: bytes
    headers: Headers
    query: bytes = b""
    codec: str = "native"
    # Shadow traffic sets this. Empty bytes ask the worker for a summary of the answer, and a summary asks it
    # how the answer compares with that summary.
    compare_with: bytes | None = None


class Target(NamedTuple):
    """The facts that a route knows and the body lacks. A platform's codec gets them in `Request.query`."""

    name: str
    version: int
    method: str
    body_limit: int  # The most bytes that a body may expand to when it is decompressed or decoded.
    signature: str = ""
    is_unbatched: bool = False  # Whether the model's config.pbtxt has a max_batch_size of 0.

    def packed(self) -> bytes:
        return marshal.dumps(tuple(self))

    @classmethod
    def of(cls, request: Request) -> "Target":
        return cls(*marshal.loads(request.query))


class Rest(Protocol):
    """The chunks of a streamed reply that follow its first chunk."""

    # If the chunks ended early, this then holds the cause: a codec's error reply, or the front's own error.
    failure: "Result | HaizenError | None"

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    def close(self) -> None:
        """Stops the work that produces the chunks, if that work is still running."""
        ...


class Result(NamedTuple):
    status: int
    headers: Headers
    body: bytes
    has_failed: bool = False  # Whether this is an error that a codec encoded, and not the model's answer.
    summary: bytes = b""  # What `Request.compare_with` asked for: a summary, AGREES, or the difference.
    rest: Rest | None = None  # The rest of a streamed reply. Only the front sets it.

    async def whole(self) -> "Result":
        """Reads a streamed reply to its end. Returns it with its whole body, or the failure that ended it."""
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
    media_type: bytes  # The body's media type, even if the headers give none.


def json_result(value: object, status: int = 200) -> Result:
    return Result(status, [JSON_TYPE], json.dumps(value).encode() + b"\n")


def error_result(error: HaizenError) -> Result:
    """An error in the form of haizen's own routes."""
    return with_advice(json_result({"error": {"code": error.code, "message": str(error)}}, error.status))


def plain_error_result(error: HaizenError) -> Result:
    """An error in the form that TensorFlow Serving, Open Inference and SageMaker's containers share."""
    return with_advice(json_result({"error": str(error)}, error.status))


def bare_error_result(error: HaizenError) -> Result:
    """An error as plain text, which the front turns into a gRPC status."""
    return Result(error.status, [], str(error).encode(errors="replace"))


def with_advice(result: Result) -> Result:
    """Adds the header that tells a client what to do about an error of this status."""
    if result.status in (429, 503):
        result.headers.append((b"retry-after", b"1"))
    elif result.status == 401:
        result.headers.append((b"www-authenticate", b"Bearer"))
    return result
