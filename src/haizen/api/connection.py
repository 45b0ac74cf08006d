"""uvicorn's HTTP protocol, with bounds on requests, fewer system calls, and word of a client that left."""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios
from collections.abc import Callable
from typing import Literal

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from haizen.api.crowd import CROWD
from haizen.core.errors import BadInput, HaizenError, HeadersTooLarge, Overloaded, UploadStalled
from haizen.core.messages import error_result
from haizen.core.settings import MAX_HEADER_BYTES, SLOW_CLIENT_BYTES, UPLOAD_STALL_SECONDS

SCOPE_KEY = "haizen.connection"
NAMES_KEY = "haizen.header_names"  # In the client's own case, in the order of the scope's headers.
_PAUSE_AT_BYTES = 512 * 1024
_UNSENT_IN_THE_KERNEL = 128 * 1024  # Of a stream.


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
        elif self.is_closing():
            self._head = None
        elif self._head is None:
            self._transport.write(data)
        else:
            head, self._head = self._head, None
            self._transport.writelines((head, data))


class PortState(ServerState):
    is_closing = False


class Connection(HttpToolsProtocol):
    """ASGI's own way to notice a disconnect is a second task for each request, which is costly."""

    server_state: PortState
    # Set by the request in progress, if it has work to give up.
    on_lost: Callable[[], None] | None = None
    _part: Literal["headers", "body"] | None = "headers"  # What the client has yet to finish sending.
    _unparsed_header_bytes = 0
    _stall_timer: asyncio.TimerHandle | None = None
    _uploaded = 0
    _unsent = 0  # When it was last looked at, if a reply was waiting for the client then.
    _is_dropped = False
    _is_of_the_crowd = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.writer = _Writer(transport)
        # When it last made any progress, and the moment up to which it has not been slow.
        self._last_progress = self._kept_up_until = self.loop.time()
        self._socket = transport.get_extra_info("socket")
        self._descriptor: int = self._socket.fileno() if self._socket else -1
        self._check_for_a_stall()
        if self.server_state.is_closing:  # It was in its TLS handshake when the others were told.
            transport.abort()
        elif self._is_of_the_crowd:
            has_room = CROWD.has_room_for(self._descriptor)
            CROWD.clients[self._descriptor] = self
            if not has_room:
                self._refuse(Overloaded("the server has no room for another connection; try again soon"))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # After a reset, that timer would keep all this in memory.
        if CROWD.clients.get(self._descriptor) is self:
            del CROWD.clients[self._descriptor]
        CROWD.note_unread(self, 0)
        if self._stall_timer:
            self._stall_timer.cancel()
        if self.on_lost:
            self.on_lost()

    def _check_for_a_stall(self) -> None:
        """One slow timer for each connection, where a time-out would be one for each request."""
        self._stall_timer = self.loop.call_later(UPLOAD_STALL_SECONDS / 6, self._check_for_a_stall)
        if self._has_a_reply_to_read():
            if not self.server_state.is_closing:
                return  # The crowd drops it if another needs its memory or its descriptor.
        elif self._is_waiting_for_us() or self.timeout_keep_alive_task:
            self._last_progress = self._kept_up_until = self.loop.time()
        if self.loop.time() - self._last_progress >= UPLOAD_STALL_SECONDS:
            self._end("stopped arriving")

    def _is_waiting_for_us(self) -> bool:
        is_answering = self._part != "body" and self.cycle and not self.cycle.response_complete
        return bool(is_answering or self.pipeline or self.flow.read_paused)

    def _has_a_reply_to_read(self) -> bool:
        """Notes how far it has read."""
        before, self._unsent = self._unsent, self.unread_bytes()
        if self._unsent:
            self._unsent += _unacknowledged_bytes(self._descriptor)
            if not before:
                self._last_progress = self._kept_up_until = self.loop.time()
            elif self._unsent != before:
                self._note_progress(abs(before - self._unsent))
        return bool(self._unsent)

    def _note_progress(self, size: int) -> None:
        self._last_progress = now = self.loop.time()
        self._kept_up_until = min(now, self._kept_up_until + size / SLOW_CLIENT_BYTES)

    def seconds_behind(self) -> float | None:
        if self._is_dropped:
            return None
        if not self._has_a_reply_to_read():
            if self._is_waiting_for_us():
                return None
            if idle := self.timeout_keep_alive_task:
                return self.loop.time() - idle.when() + self.timeout_keep_alive
        return self.loop.time() - self._kept_up_until

    def uploaded_bytes(self) -> int:
        return self._uploaded if self._part == "body" else 0

    def unread_bytes(self) -> int:
        return 0 if self.parser is None else self.transport.get_write_buffer_size()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._has_a_reply_to_read() and self._is_of_the_crowd:
            CROWD.note_unread(self, self.unread_bytes())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent = 0
        CROWD.note_unread(self, 0)

    def drop(self) -> None:
        self._end("arrived too slowly for a server that is short of room")

    def _end(self, what_happened: str) -> None:
        has_ended_before, self._is_dropped = self.transport.is_closing(), True
        if has_ended_before or self.unread_bytes():
            self.transport.abort()  # Closing would wait for the client.
        elif self.scope is None or not self._part or (self._part == "body" and self.cycle.response_started):
            self.transport.close()
        else:
            self._refuse(UploadStalled(f"the request's {self._part} {what_happened}"))

    def has_all_of(self, scope: Scope) -> bool:
        """Whether that request has arrived whole, so that a refusal need not close the connection."""
        return self.cycle.scope is not scope or not self.cycle.more_body

    def show_progress(self) -> None:
        """Otherwise the kernel takes megabytes at once, and a steady reader looks like a stalled one."""
        with contextlib.suppress(OSError, ValueError):  # Its client may have left.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_THE_KERNEL)

    def watch(self, on_lost: Callable[[], None]) -> None:
        self.on_lost = on_lost
        if self.transport.is_closing():
            on_lost()
        elif not self.pipeline:
            self.flow.resume_reading()  # A large body pauses reading, and a paused socket shows no close.

    def cut_off(self) -> None:
        """Close without the last chunk, which is how HTTP says that a reply is incomplete."""
        self.cycle.disconnected = True
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser holds a header until it ends, so an endless one must be counted from outside.
        if self._part == "headers":
            self._unparsed_header_bytes += len(data)
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._carry_on_without_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            cause = error.__context__
            self._refuse(
                cause if isinstance(cause, HaizenError) else BadInput(f"not valid HTTP/1.1: {error}")
            )
        else:
            if self._unparsed_header_bytes > MAX_HEADER_BYTES:
                self._refuse(_too_many_header_bytes())

    def _should_upgrade(self) -> bool:
        """Makes the base class pass over any request that asks for an upgrade, which we then replay."""
        return True

    def _carry_on_without_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer h2c with every request; the parser would drop their body."""
        start = b"%s %s HTTP/1.1" % (self.scope["method"].encode(), self.url)
        sent = zip(self._names, self.headers, strict=True)
        lines = [b"%s: %s" % (name, value) for name, (key, value) in sent if key != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([start, *lines, b"", rest]))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._names.append(name)
        HttpToolsProtocol.on_header(self, name, value)

    def on_headers_complete(self) -> None:
        self._part, self._unparsed_header_bytes = "body", 0
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEADER_BYTES:
            raise _too_many_header_bytes()
        self.scope[SCOPE_KEY], self.scope[NAMES_KEY] = self, self._names  # type: ignore[literal-required]
        super().on_headers_complete()
        if self.cycle:
            self.cycle.transport = self.writer  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        """As the base class, which pauses at 64 KB and so twice for every photo."""
        cycle = self.cycle
        if not cycle.response_complete:
            self._note_progress(len(body))
            self._uploaded += len(body)
            cycle.body += body
            if len(cycle.body) > _PAUSE_AT_BYTES:
                self.flow.pause_reading()
            cycle.message_event.set()

    def on_message_begin(self) -> None:
        self._part, self._uploaded = "headers", 0
        self._last_progress = self._kept_up_until = self.loop.time()
        self._names: list[bytes] = []
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._part = None
        super().on_message_complete()

    def _refuse(self, error: HaizenError) -> None:
        """For a request that never reaches a route."""
        body = error_result(error).body
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(
            body
        )
        self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()


class OwnConnection(Connection):
    """From one of the server's own workers, which is never dropped for another client."""

    _is_of_the_crowd = False


def _unacknowledged_bytes(descriptor: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def _too_many_header_bytes() -> HeadersTooLarge:
    return HeadersTooLarge(f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
