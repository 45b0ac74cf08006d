"""uvicorn's HTTP protocol, with a bound on headers, fewer system calls, and word of a client that left."""

import asyncio
from collections.abc import Callable

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from haizen.core.errors import TooLarge
from haizen.core.messages import error_result
from haizen.core.settings import MAX_HEADER_BYTES

SCOPE_KEY = "haizen.connection"
_PAUSE_AT_BYTES = 512 * 1024


class _Writer:
    """What uvicorn writes a reply to. It can join the head and the body into one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close, self.is_closing = transport.close, transport.is_closing
        self._transport = transport
        self._head: bytes | None = None
        self.body_follows = False

    def write(self, data: bytes) -> None:
        if self.body_follows:
            self.body_follows, self._head = False, data
        elif self._head is None:
            self._transport.write(data)
        else:
            head, self._head = self._head, None
            self._transport.writelines((head, data))


class Connection(HttpToolsProtocol):
    """ASGI's own way to notice a disconnect is a second task for each request, which is costly."""

    # Set by the request in progress, if it has work to give up.
    on_lost: Callable[[], None] | None = None
    _header_bytes = 0
    _in_headers = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.writer = _Writer(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_lost:
            self.on_lost()

    def watch(self, on_lost: Callable[[], None]) -> None:
        self.on_lost = on_lost
        if self.transport.is_closing():
            on_lost()
        elif not self.pipeline:
            self.flow.resume_reading()  # A large body pauses reading, and a paused socket shows no close.

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._carry_on_without_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
            return
        self._header_bytes += len(data) if self._in_headers else 0
        if self._header_bytes > MAX_HEADER_BYTES and self._in_headers:
            self._refuse_headers()

    def _should_upgrade(self) -> bool:
        """Makes the base class pass over any request that asks for an upgrade, which we then replay."""
        return True

    def _carry_on_without_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer h2c with every request; the parser would drop their body."""
        start = b"%s %s HTTP/1.1" % (self.scope["method"].encode(), self.url)
        lines = [b"%s: %s" % pair for pair in self.headers if pair[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([start, *lines, b"", rest]))

    def on_headers_complete(self) -> None:
        self._in_headers, self._header_bytes = False, 0
        self.scope[SCOPE_KEY] = self  # type: ignore[literal-required]
        super().on_headers_complete()
        if self.cycle:
            self.cycle.transport = self.writer  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        """As the base class, which pauses at 64 KB and so twice for every photo."""
        cycle = self.cycle
        if not cycle.response_complete:
            cycle.body += body
            if len(cycle.body) > _PAUSE_AT_BYTES:
                self.flow.pause_reading()
            cycle.message_event.set()

    def on_message_begin(self) -> None:
        self._in_headers = True
        super().on_message_begin()

    def _refuse_headers(self) -> None:
        body = error_result(TooLarge(f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")).body
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(body), body)
        )
        self.transport.close()
