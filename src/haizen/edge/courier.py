"""Takes messages to the broker through the spool: in order, and at least once."""

import asyncio
import contextlib
import functools
import sqlite3
import time
from collections.abc import Iterator

from haizen.edge.complaints import Complaints
from haizen.edge.connection import Connection
from haizen.edge.spool import Spool
from haizen.edge.topics import BrokerLimits
from haizen.host.quiet import say

_WINDOW = 20  # Unacknowledged at once. AWS IoT Core allows 100.
_SYNC_SECONDS = 1.0
_SILENCE_SECONDS = 300
# A broker hangs up on a message that it will never take. A network that fails is not so punctual.
_HANG_UPS_TO_GIVE_UP, _HANG_UP_SECONDS = 5, 3.0


class Courier:
    def __init__(self, spool: Spool, limits: BrokerLimits) -> None:
        self._spool, self._limits = spool, limits
        self._connection: Connection | None = None
        self._in_flight: dict[int, tuple[str, float]] = {}  # By id: the topic, and when it was sent.
        self._last_sent = 0
        self._suspects = 0  # Messages up to this id were in flight at a hang-up, so each now goes alone.
        self._hang_ups = (0, 0)  # A message's id, and how many in a row it has caused.
        self._next_turn = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._unstored = 0
        self._complaints = Complaints()

    @property
    def waiting(self) -> int:
        return int(self._spool.waiting)

    @property
    def dropped(self) -> int:
        return int(self._spool.dropped) + self._unstored

    def send(self, topic: str, payload: bytes) -> None:
        """Raises a HaizenError for a message that the broker or the spool could never take."""
        self._limits.check_message(topic, len(payload))
        before = self._spool.dropped
        try:
            self._spool.add(topic, payload)
        except sqlite3.Error as error:
            self._complaints.say(
                "disk", f"the spool cannot be written ({error}); results are lost while offline"
            )
            self._unstored += 1
            if self._connection and self.waiting == len(self._in_flight):  # It overtakes nothing.
                self._connection.publish(topic, payload, self._arrived_unstored)
        if self._spool.dropped > before:
            self._complaints.say(
                "full", f"the spool is full, so the oldest are dropped: {self.dropped:,} so far"
            )
        self._pump()

    def _arrived_unstored(self) -> None:
        self._unstored -= 1

    @contextlib.contextmanager
    def using(self, connection: Connection) -> Iterator[None]:
        self._connection, self._last_sent = connection, 0
        try:
            self._pump()
            yield
            self._note_the_hang_up()
        finally:
            self._connection, self._in_flight = None, {}

    def _note_the_hang_up(self) -> None:
        self._suspects = max(self._suspects, *self._in_flight, 0)
        if len(self._in_flight) != 1:
            return
        ((id_, (topic, sent_at)),) = self._in_flight.items()
        count = self._hang_ups[1] + 1 if self._hang_ups[0] == id_ else 1
        self._hang_ups = id_, count if time.monotonic() - sent_at < _HANG_UP_SECONDS else 0
        if self._hang_ups[1] == _HANG_UPS_TO_GIVE_UP:
            say(
                f"warning: the broker hung up {count} times on one message to {topic}, so it is dropped; "
                "is it too large, or the topic not allowed?"
            )
            with self._despite_the_disk():
                self._spool.drop(id_)

    def _pump(self) -> None:
        while (connection := self._connection) and not connection.closed.done():
            if len(self._in_flight) >= (1 if min(self._in_flight, default=0) <= self._suspects else _WINDOW):
                return
            if (now := time.monotonic()) < self._next_turn:
                self._timer = self._timer or asyncio.get_running_loop().call_later(
                    self._next_turn - now, self._wake
                )
                return
            message = None
            with self._despite_the_disk():
                message = self._spool.after(self._last_sent)
            if message is None:
                return
            self._last_sent, self._in_flight[message.id] = message.id, (message.topic, now)
            self._next_turn = now + 1 / rate if (rate := self._limits.publishes_a_second) else 0
            connection.publish(message.topic, message.payload, functools.partial(self._delivered, message.id))

    def _wake(self) -> None:
        self._timer = None
        self._pump()

    def _delivered(self, id_: int) -> None:
        self._in_flight.pop(id_, None)
        with self._despite_the_disk():
            self._spool.remove(id_)
        self._pump()

    @contextlib.contextmanager
    def _despite_the_disk(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            self._complaints.say("disk", f"the spool cannot be used: {error}")

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            if self.waiting > len(self._in_flight) or self._waited() > _SYNC_SECONDS:
                with self._despite_the_disk():
                    self._spool.sync()
            if self._connection and self._waited() > _SILENCE_SECONDS:
                self._connection.close(f"it acknowledged nothing for {_SILENCE_SECONDS} s")

    def _waited(self) -> float:
        return max((time.monotonic() - sent_at for _, sent_at in self._in_flight.values()), default=0)

    async def flush(self) -> None:
        while self._connection and self.waiting:
            await asyncio.sleep(0.01)
