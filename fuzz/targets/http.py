"""A connection's bytes, whole and in pieces, and the signatures in its requests."""

import asyncio
import contextlib
import re
import time

from readers import Reader

from haizen.core.errors import Cancelled, Unauthorized
from haizen.core.messages import Result
from haizen.host.log import replace_output
from haizen.server.transport.http.connection import Connection, ConnectionSettings
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.sigv4 import Signature

_LOOP = asyncio.new_event_loop()
_logged: list[str] = []
replace_output(lambda record: _logged.append(record.getMessage()))
_LOOP.set_exception_handler(lambda _, context: _logged.append(str(context)))


class _Transport(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.sent, self.is_paused, self.is_closed = b"", False, False

    def write(self, data: bytes) -> None:
        self.sent += data

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        self.is_paused = True

    def resume_reading(self) -> None:
        self.is_paused = False

    def close(self) -> None:
        self.is_closed = True

    def is_closing(self) -> bool:
        return self.is_closed


async def _echo(exchange: Exchange) -> None:
    with contextlib.suppress(Cancelled):
        while not exchange.is_whole:
            await exchange.more()
        with contextlib.suppress(Unauthorized):
            Signature(exchange).check(b"key", exchange.body())
        seen = exchange.method, exchange.path, exchange.query, exchange.headers, exchange.body()
        exchange.reply(Result(200, [], ascii(seen).encode()))


async def _replies_to(data: bytes, piece: int) -> bytes:
    settings, transport = ConnectionSettings(_echo, "http", is_private=True), _Transport()
    (line := Connection(settings)).connection_made(transport)
    for at in range(0, len(data), piece):
        if not transport.is_closed:
            line.data_received(data[at : at + piece])
        before = None
        while before != (before := list(settings.tasks)):
            await asyncio.sleep(0)
        assert transport.is_closed or not transport.is_paused, "it has stopped reading, and waits for nothing"
    line.connection_lost(None)
    await asyncio.gather(*settings.tasks.values())
    return re.sub(rb"\r\ndate: [^\r]*", b"", transport.sent.replace(b"HTTP/1.1 100 Continue\r\n\r\n", b""))


def read(data: bytes) -> None:
    _logged.clear()
    pieces = len(data) + 1, 1 + len(data) % 7 + len(data) // 50
    whole, split = (_LOOP.run_until_complete(_replies_to(data, piece)) for piece in pieces)
    assert not _logged, _logged[0]
    # A refusal takes the place of a reply only if what it refuses has arrived by then.
    assert whole == split or b"HTTP/1.1 4" in whole


_NOW = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()).encode()
_POST = b"POST /predict/a%20b?x=1&y HTTP/1.1\r\nHost: h\r\n"
_SIGNED = (
    b"X-Amz-Date: %s\r\nAuthorization: AWS4-HMAC-SHA256 Credential=id/%s/r/s/aws4_request, "
    b"SignedHeaders=host;x-amz-date, Signature=%s\r\n" % (_NOW, _NOW[:8], b"0" * 64)
)
_REQUESTS = [
    b"GET http://h/health/live HTTP/1.1\r\n\r\n",
    b"HEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
    _POST + _SIGNED + b"Content-Length: 3\r\n\r\nabc",
    _POST + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n2;a=1\r\nab\r\n0\r\nX: y\r\n\r\n",
    _POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na",
    b"CONNECT h:1 HTTP/1.1\r\n\r\n",
]
READERS = [Reader("http", read, [one + other for one in _REQUESTS for other in _REQUESTS], refusal=())]
