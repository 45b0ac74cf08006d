"""An HTTP/1.1 connection, which answers its requests in order and ends a client that stalls."""

import asyncio
import contextlib
import contextvars
import socket
import struct
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import cast

from haizen.core.errors import HaizenError, Overloaded, UploadStalled
from haizen.core.messages import error_result
from haizen.core.settings import UPLOAD_STALL_SECONDS
from haizen.host.log import log
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.http.progress import Progress
from haizen.server.transport.http.reply_head import reply_head
from haizen.server.transport.http.request_reader import RequestReader

Handler = Callable[[Exchange], Awaitable[None]]

# This is longer than common load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_LINGER_SECONDS = 5.0
_UNSENT_IN_THE_KERNEL = 128 * 1024  # The most unsent bytes of a streamed reply that the kernel may hold.
_FIRST_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 0.002, 0.25
_WORTH_A_COPY_BYTES = 16 * 1024


@dataclass
class ConnectionSettings:
    """What the connections of one port share."""

    handler: Handler
    scheme: str
    # A private port serves the server's own workers, whose connections are never dropped for another client.
    is_private: bool
    is_closing: bool = False
    connections: set["Connection"] = field(default_factory=set)
    tasks: dict[Exchange, "asyncio.Task[None]"] = field(default_factory=dict)
    # Each request runs in a copy of this context, so that none inherits another's key or trace.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


class Connection(asyncio.Protocol):
    def __init__(self, settings: ConnectionSettings) -> None:
        self._settings, self._loop, self.scheme = settings, asyncio.get_running_loop(), settings.scheme
        self._reader = RequestReader(self, self._on_exchange)
        self._answering: Exchange | None = None
        # Pipelined requests, which were sent before the previous reply ended.
        self._waiting: deque[Exchange] = deque()
        self._is_paused = self._is_dropped = self._is_lost = False
        # This exists only while the client is behind with reading.
        self._drained: asyncio.Event | None = None
        self._idle_since: float | None = None
        self._has_started_one_behind = False
        self._has_sent_all = False  # The client has closed at least its sending half.
        self._is_a_byte_ahead = False  # The first byte of the next reply has been sent.
        # The error for invalid bytes, which is sent after the earlier requests are answered.
        self._refusal: HaizenError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket, peer = transport.get_extra_info("socket"), transport.get_extra_info("peername")
        self._descriptor: int = self._socket.fileno() if self._socket else -1
        self.client = (str(peer[0]), int(peer[1])) if isinstance(peer, tuple) else None
        self._progress = Progress(self._descriptor)
        self._settings.connections.add(self)
        self._check_for_a_stall()
        # The connection was still in its TLS handshake when the port closed the others.
        if self._settings.is_closing:
            self.abort()
        elif not self._settings.is_private:
            has_room = CONNECTION_LIMITER.has_room_for(self._descriptor)
            CONNECTION_LIMITER.clients[self._descriptor] = self
            if not has_room:
                self._refuse(Overloaded("the server has no room for another connection; try again soon"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._settings.connections.discard(self)
        if CONNECTION_LIMITER.clients.get(self._descriptor) is self:
            del CONNECTION_LIMITER.clients[self._descriptor]
        self._stall_timer.cancel()
        self._reader.close()
        answering, self._answering, self._is_lost = self._answering, None, True
        self._waiting.clear()
        self.resume_writing()
        if answering and not answering.is_over:
            answering.on_lost()

    def close_when_idle(self) -> None:
        if last := self._waiting[-1] if self._waiting else self._answering:
            last.closes = True
        else:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        reader, self._idle_since = self._reader, None
        requests, body_bytes = reader.requests, reader.body_bytes
        try:
            reader.feed(data)
        except HaizenError as error:
            self._refuse_in_its_turn(error.with_traceback(None))
        if reader.part:
            if reader.requests != requests:
                self._progress.restart()
            elif reader.body_bytes != body_bytes:
                self._progress.note(reader.body_bytes - body_bytes)

    def eof_received(self) -> bool:
        """Returns whether to stay open, since the client may have closed only its sending half.

        A client that has left looks the same until it is sent a byte, which it answers with a reset. So one
        byte is sent early: the "H" that starts every reply, or else the start of the next chunk.
        """
        exchange = self._answering
        if not exchange or not exchange.is_whole or self.scheme == "https":  # asyncio cannot half-close TLS.
            return False
        if not self._has_sent_all:
            self._has_sent_all = True
            if not exchange.status:
                self.write(b"H")
                self._is_a_byte_ahead = True
            else:
                exchange.start_the_next_chunk()
            self._loop.call_later(_FIRST_PROBE_SECONDS, self._look_for_a_reset, _FIRST_PROBE_SECONDS)
        return True

    def _look_for_a_reset(self, waited: float) -> None:
        """Polls for a reset, because the event loop stops watching a socket that has reached its end."""
        if self._transport.is_closing():
            return
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        else:
            pause = min(2 * waited, _LONGEST_PROBE_SECONDS)
            self._loop.call_later(pause, self._look_for_a_reset, pause)

    def pause_reading(self) -> None:
        if not self._is_paused and not self._transport.is_closing():
            self._is_paused = True
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if self._is_paused and not self._waiting and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()

    def _on_exchange(self, exchange: Exchange) -> None:
        self._waiting.append(exchange)
        self._start_the_next()
        if self._waiting:
            self.pause_reading()

    def _start_the_next(self) -> None:
        """Starts the next request. While the client is behind with one reply, only one more may start."""
        if not self._waiting or self._answering or self._has_started_one_behind:
            return
        if not self._transport.is_closing():
            exchange, settings = self._waiting.popleft(), self._settings
            self._answering, self._has_started_one_behind = exchange, self._drained is not None
            settings.tasks[exchange] = self._loop.create_task(
                self._answer(exchange), context=settings.context.copy()
            )
            self.resume_reading()

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if not (self._refusal and self._transport.is_closing()):
                await self._settings.handler(exchange)
        except Exception:
            log.error(f"{exchange.method} {exchange.route} failed\n{traceback.format_exc()}")
        finally:
            del self._settings.tasks[exchange]
            if exchange.status and not exchange.is_over:
                exchange.cut_off()
            elif not exchange.is_over:
                exchange.closes = True
                exchange.reply(
                    error_result(HaizenError("the server failed on this request; its log says why"))
                )

    def write(self, data: bytes, more: bytes = b"") -> None:
        if self._transport.is_closing():
            return
        if self._is_a_byte_ahead:
            data, self._is_a_byte_ahead = data[1:], False
        if len(more) < _WORTH_A_COPY_BYTES:
            self._transport.write(data + more)
        else:
            self._transport.writelines((data, more))

    def linger(self) -> None:
        self._loop.call_later(_LINGER_SECONDS, self._transport.close)
        self.resume_reading()

    def on_over(self, exchange: Exchange) -> None:
        self._answering = None
        if self._drained:
            self.pause_writing()  # This tells the limiter that more bytes now wait for the client.
        if exchange.closes:
            self._transport.close()
        elif self._waiting:
            self._start_the_next()
        elif self._refusal:
            self._refuse(self._refusal)
        elif self._has_sent_all:
            self._transport.close()
        else:
            self._idle_since = self._loop.time()
            self.resume_reading()

    def _refuse_in_its_turn(self, error: HaizenError) -> None:
        """Sends the error for invalid bytes once the earlier requests are answered.

        Bytes that start no request may be the rest of a body whose declared length was wrong, so the request
        with that body gets the error.
        """
        self._refusal = error
        is_the_last_ones = self._reader.arriving or not self._reader.has_a_new_url
        if is_the_last_ones and not self._waiting:
            self._refuse(error)
            return
        if is_the_last_ones:
            self._waiting.pop()
            # Closing with unread data sends a reset, which could lose the earlier replies.
            self.resume_reading()
        if not (self._answering or self._waiting):
            self._refuse(error)

    def _refuse(self, error: HaizenError) -> None:
        """Sends an error that no route produced, and closes the connection."""
        if not (self._answering and self._answering.status):
            result = error_result(error)
            self.write(reply_head(result.status, result.headers, len(result.body), closes=True), result.body)
        self._transport.close()

    async def drained(self) -> None:
        if self._drained:
            await self._drained.wait()

    def pause_writing(self) -> None:
        self._drained = self._drained or asyncio.Event()
        if self._has_a_reply_to_read() and not self._settings.is_private:
            CONNECTION_LIMITER.note_unread(self, self.unread_bytes())

    def resume_writing(self) -> None:
        drained, self._drained, self._has_started_one_behind = self._drained, None, False
        self._progress.note_unread(0)
        CONNECTION_LIMITER.note_unread(self, 0)
        if drained:
            drained.set()
            self._start_the_next()

    def show_progress(self) -> None:
        """Limits the kernel's buffer, which would take megabytes and make a steady reader look stalled."""
        with contextlib.suppress(OSError, ValueError):  # The client may have left.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_THE_KERNEL)

    def reset_on_close(self, resets: bool) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def _check_for_a_stall(self) -> None:
        """Checks on one slow timer per connection, which is cheaper than a time-out for each request."""
        self._stall_timer = self._loop.call_later(UPLOAD_STALL_SECONDS / 6, self._check_for_a_stall)
        now = self._loop.time()
        if self._has_a_reply_to_read():
            if not self._settings.is_closing:
                # The connection limiter drops it if another client needs its memory or its descriptor.
                return
        elif self._idle_since is not None and now - self._idle_since > _KEEP_ALIVE_SECONDS:
            self._transport.close()
        elif self._is_waiting_for_us() or self._idle_since is not None:
            self._progress.restart()
        if self._progress.seconds_stalled() >= UPLOAD_STALL_SECONDS:
            self._end("stopped arriving")

    def _is_waiting_for_us(self) -> bool:
        return bool((self._answering and self._answering.is_whole) or self._waiting or self._is_paused)

    def _has_a_reply_to_read(self) -> bool:
        """Returns whether unsent bytes wait for the client, and also records how far it has read."""
        self._progress.note_unread(unread := self._unsent_bytes())
        return bool(unread)

    def seconds_behind(self) -> float | None:
        if self._is_dropped:
            return None
        if not self._has_a_reply_to_read():
            if self._is_waiting_for_us():
                return None
            if self._idle_since is not None:
                return self._loop.time() - self._idle_since
        return self._progress.seconds_behind()

    def uploaded_bytes(self) -> int:
        exchange = self._reader.arriving
        return exchange.size if exchange and not exchange.is_over else 0

    def unread_bytes(self) -> int:
        unsent = self._unsent_bytes()
        return unsent + self._answering.backlog if unsent and self._answering else unsent

    def _unsent_bytes(self) -> int:
        return 0 if self._is_lost else self._transport.get_write_buffer_size()

    def drop(self) -> None:
        self._end("arrived too slowly for a server that is short of room")

    def _end(self, what_happened: str) -> None:
        has_ended_before, self._is_dropped = self._transport.is_closing(), True
        if has_ended_before or self._unsent_bytes():
            self.abort()  # A normal close would wait for the client to read.
        elif self._reader.part:
            self._refuse(UploadStalled(f"the request's {self._reader.part} {what_happened}"))
        else:
            self._transport.close()
