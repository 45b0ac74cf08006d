"""One request on a connection, and its reply. It is all that a route sees of HTTP."""

import asyncio
from collections.abc import Callable
from typing import Protocol
from urllib.parse import unquote

import httptools

from haizen.core.errors import Cancelled
from haizen.core.messages import Headers, Result, header
from haizen.server.telemetry.request_trace import REQUEST_ID
from haizen.server.transport.http.reply_head import reply_head

# Reading pauses once this much of a body has arrived that no route has asked for.
_PAUSE_AT_BYTES = 512 * 1024
_SMALL_BYTES = 4096
_WITHOUT_A_BODY = (204, 304)
_CORS_NAMES = (b"access-control-allow-origin", b"access-control-allow-credentials")


class Wire(Protocol):
    """What an exchange needs of its connection."""

    scheme: str
    client: tuple[str, int] | None  # It is None on a Unix socket.

    def write(self, data: bytes, more: bytes = b"") -> None: ...

    async def drained(self) -> None:
        """Waits while the client is behind with reading."""
        ...

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def show_progress(self) -> None: ...

    def reset_on_close(self, resets: bool) -> None:
        """While `resets` is true, any close sends a reset, even if this process is killed."""
        ...

    def abort(self) -> None: ...

    def linger(self) -> None:
        """Reads on for a while and then closes, so that a client that is still sending sees the reply.

        Closing with unread data would reset the connection.
        """
        ...

    def on_over(self, exchange: "Exchange") -> None:
        """The exchange calls this once its request has arrived whole and its reply has ended."""
        ...


class Exchange:
    def __init__(
        self, line: Wire, method: str, url: bytes, version: str, headers: Headers, names: list[bytes]
    ) -> None:
        """`names` are the names of `headers`, in the case that the client used."""
        self.line, self.method, self.version, self.headers, self.names = line, method, version, headers, names
        target = httptools.parse_url(url)
        self.raw_path: bytes = target.path or b"/"
        self.query: bytes = target.query or b""
        path = self.raw_path.decode("ascii")
        self.path = unquote(path) if "%" in path else path
        # The pattern of the route that matched. `parts` has that pattern's parameters.
        self.route: str | None = None
        self.parts: dict[str, str] = {}

        self.size = 0  # The bytes of the body that have arrived so far.
        self.is_whole = False
        self._chunks: list[bytes] = []
        self._seen: int | None = None  # The body's size when a route last asked for more.
        self._arrival: asyncio.Future[None] | None = None

        self.request_id = b""  # If it is set, the reply carries it in a header.
        self.cors: Headers | None = None  # These replace any CORS headers that a handler sets.
        self.status = 0  # It is 0 until the reply starts.
        self.backlog = 0  # The most bytes of a streamed reply that may be buffered outside the connection.
        self.closes = False  # Whether the connection closes after this exchange.
        self.is_over = False  # Whether the reply has ended or the client has left.
        self._on_lost: Callable[[], None] | None = None
        self._is_chunked = self._resets_if_cut_off = False

    def on_body(self, chunk: bytes) -> None:
        if self.is_over:
            return
        if self._chunks and len(self._chunks[-1]) < _SMALL_BYTES:
            # Tiny chunks are merged, or their overhead would be many times the body's size.
            self._chunks[-1] += chunk
        else:
            self._chunks.append(chunk)
        self.size += len(chunk)
        if self.size - (self._seen or 0) > _PAUSE_AT_BYTES:
            self.line.pause_reading()
        if self._arrival:
            self._wake()

    def on_whole(self) -> None:
        self.is_whole = True
        if self._arrival:
            self._wake()
        elif self.is_over:  # The request was refused early, and its client has now finished sending.
            self.line.on_over(self)

    def on_lost(self) -> None:
        self.is_over = True
        self._wake()
        if self._on_lost:
            self._on_lost()

    def _wake(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival and not arrival.done():
            arrival.set_result(None)

    async def more(self) -> None:
        """Waits for more of a body that is not yet whole."""
        is_the_first = self._seen is None and self.version != "1.0"  # HTTP/1.0 has no interim replies.
        if is_the_first and header(self.headers, b"expect").lower() == b"100-continue":
            self.line.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self.is_over:
            self._seen, self._arrival = self.size, asyncio.get_running_loop().create_future()
            self.line.resume_reading()
            await self._arrival
        if self.is_over:
            raise Cancelled("the client left")

    def body(self) -> bytes:
        """Returns the body. Call it only once `is_whole` is true."""
        if len(self._chunks) != 1:
            self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    def watch(self, on_lost: Callable[[], None]) -> None:
        """Calls `on_lost` if the client leaves, or at once if it has already left."""
        self._on_lost = on_lost
        if self.is_over:
            on_lost()
        elif self.size > _PAUSE_AT_BYTES:
            self.line.resume_reading()  # A paused socket would not report that the client closed it.

    def unwatch(self) -> None:
        self._on_lost = None

    def reply(self, result: Result) -> None:
        """Sends a whole reply that is not streamed. It may be sent before the request is whole."""
        status, body = result.status, result.body
        if status in _WITHOUT_A_BODY:
            body = b""
        head = self._head(status, result.headers, len(body))
        if not self.is_over:
            self.line.write(head, b"" if self.method == "HEAD" else body)
            self.end()

    def start(self, status: int, headers: Headers, size: int | None = None) -> None:
        """Starts a streamed reply. Send its pieces with `write`, and finish with `end` or `cut_off`."""
        size = 0 if status in _WITHOUT_A_BODY else size
        self.line.show_progress()
        self.line.write(self._head(status, headers, size))
        if size is None and self.method != "HEAD":
            self._is_chunked = self.version != "1.0"
            if not self._is_chunked:
                self._reset_if_cut_off()

    def start_the_next_chunk(self) -> None:
        """Sends a leading zero of the next chunk's size, which tests whether the client is still there."""
        if self._is_chunked:
            self._reset_if_cut_off()
            self.line.write(b"0")

    def _reset_if_cut_off(self) -> None:
        """Makes an early close send a reset, where a plain close would look like the reply's end."""
        self._resets_if_cut_off = True
        self.line.reset_on_close(True)

    def _head(self, status: int, headers: Headers, size: int | None) -> bytes:
        if self.request_id:
            headers = [*(pair for pair in headers if pair[0] != REQUEST_ID), (REQUEST_ID, self.request_id)]
        if self.cors:
            headers = [*(pair for pair in headers if pair[0].lower() not in _CORS_NAMES), *self.cors]
        self.closes = self.closes or not self.is_whole
        head = reply_head(status, headers, size, self.closes, self.version != "1.0")
        self.status = status
        return head

    async def write(self, piece: bytes) -> None:
        await self.line.drained()
        if piece and self.method != "HEAD" and self.status not in _WITHOUT_A_BODY:
            self.line.write(b"%x\r\n%s\r\n" % (len(piece), piece) if self._is_chunked else piece)

    def end(self) -> None:
        if not self.is_over:
            if self._is_chunked:
                self.line.write(b"0\r\n\r\n")
            if self._resets_if_cut_off:
                self.line.reset_on_close(False)
            self.is_over, self._chunks = True, []
            if self.is_whole:
                self.line.on_over(self)
            else:
                self.line.linger()

    def cut_off(self) -> None:
        """Close without the last chunk, which is how HTTP says that a reply is incomplete."""
        if self._resets_if_cut_off:
            self.line.abort()
        self._is_chunked, self._resets_if_cut_off, self.closes = False, False, True
        self.end()
