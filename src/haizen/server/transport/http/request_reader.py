"""From a connection's bytes to its requests, through httptools."""

from collections.abc import Callable
from typing import Literal

import httptools

from haizen.core.errors import BadInput, HaizenError, HeadersTooLarge
from haizen.core.messages import Headers
from haizen.core.settings import MAX_HEADER_BYTES
from haizen.server.transport.http.exchange import Exchange, Wire


class RequestReader:
    """Parses requests into exchanges. The `on_*` methods are the callbacks of httptools' parser."""

    def __init__(self, line: Wire, on_exchange: Callable[[Exchange], None]) -> None:
        """`on_exchange` gets each request as soon as its headers are whole."""
        self._line, self._on_exchange = line, on_exchange
        self._new_parser()
        self.part: Literal["headers", "body"] | None = None  # What the client has yet to finish sending.
        self.arriving: Exchange | None = None
        self.requests = self.body_bytes = 0  # The totals of requests begun and of body bytes read.
        self._url = b""
        self._headers: Headers = []
        self._names: list[bytes] = []
        self._header_bytes = self._unparsed_bytes = 0

    def _new_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # A request that closes the connection is still answered if more bytes follow it.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def close(self) -> None:
        """Breaks reference cycles, which would keep a body in memory until a garbage collection."""
        self.arriving = None
        del self._parser, self._line, self._on_exchange

    def feed(self, data: bytes) -> None:
        """Raises a HaizenError for invalid bytes, after which the connection can read nothing more."""
        # The parser holds a header until it ends, so an endless one must be counted from outside.
        self._unparsed_bytes += len(data)
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, HaizenError):
                raise error.__context__ from None
            raise BadInput(f"not valid HTTP/1.1: {error}") from None
        if self.part and self._unparsed_bytes > MAX_HEADER_BYTES:
            raise _too_many_header_bytes()

    @property
    def has_a_new_url(self) -> bool:
        return bool(self.part and self._url)

    def _parse(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            self._start_again_without_upgrade()

    def _start_again_without_upgrade(self) -> None:
        """Parses the request again without its Upgrade header.

        Java's client and `curl --http2` offer h2c with every request, and the parser would drop the body.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            self.part = "headers"
            raise BadInput("CONNECT is not supported")
        start = b"%s %s HTTP/%s" % (method, self._url, version.encode())
        sent = zip(self._names, self._headers, strict=True)
        lines = [b"%s: %s" % (name, value) for name, (key, value) in sent if key != b"upgrade"]
        self._new_parser()
        self._parser.feed_data(b"\r\n".join([start, *lines, b"", b""]))

    def on_message_begin(self) -> None:
        self.part, self._url, self._headers, self._names, self._header_bytes = "headers", b"", [], [], 0
        self.requests += 1

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers are ignored, since they arrive after the route has checked the headers.
        if self.part == "headers":
            self._header_bytes += len(name) + len(value)
            self._names.append(name)
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, self.part, self._unparsed_bytes = self._parser, "body", 0
        if len(self._url) + self._header_bytes > MAX_HEADER_BYTES:
            raise _too_many_header_bytes()
        if not parser.should_upgrade():
            method, version = parser.get_method().decode(), parser.get_http_version()
            self.arriving = exchange = Exchange(
                self._line, method, self._url, version, self._headers, self._names
            )
            exchange.closes = version == "1.0" or not parser.should_keep_alive()
            self._on_exchange(exchange)

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_bytes = 0
        self.body_bytes += len(chunk)
        if self.arriving:
            self.arriving.on_body(chunk)

    def on_message_complete(self) -> None:
        exchange, self.arriving, self.part, self._unparsed_bytes = self.arriving, None, None, 0
        if exchange:
            exchange.on_whole()


def _too_many_header_bytes() -> HeadersTooLarge:
    return HeadersTooLarge(f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
