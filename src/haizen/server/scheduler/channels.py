"""The front's ends of a worker's sockets and of its output."""

import asyncio
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, cast

from haizen.host.json_log import json_log
from haizen.runtime import framing

_MAX_LINE_BYTES = 64 * 1024
_LINE_END = re.compile(rb"\r\n|\r|\n")

# This callback takes a line, and the ids of the requests that the line was printed for.
OnLine = Callable[[str, list[str]], None]


class Channel(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self.transport: asyncio.Transport
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for message in framing.take_frames(self._buffer):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def send(self, message: Any, after: Sequence[bytes] = ()) -> None:
        if not self.transport.is_closing():  # If the worker is gone, `Worker.ended` is about to report it.
            self.transport.writelines([*framing.frame_parts(message), *after])

    def hold(self, is_held: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.pause_reading if is_held else self.transport.resume_reading)()


class Output(asyncio.Protocol):
    """Splits everything that a worker prints, native code included, into lines."""

    def __init__(self, on_line: OnLine) -> None:
        self._on_line = on_line
        # The worker writes this mark between a line and the ids of its requests.
        self.mark = f"\x1f{secrets.token_hex(8)}" if json_log() else ""
        self._unfinished = b""
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = _LINE_END.split(self._unfinished + data)
        if len(self._unfinished) > _MAX_LINE_BYTES:
            lines.append(self._unfinished)
            self._unfinished = b""
        for line in filter(None, lines):
            text = line.decode(errors="backslashreplace")
            text, _, ids = text.partition(self.mark) if self.mark else (text, "", "")
            self._on_line(text, ids.split())

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        self.closed.set_result(None)
