"""Takes messages to the broker through the spool: in order on each topic, and at least once."""

import asyncio
import contextlib
import functools
import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

from haizen.deploy.edge.backoff import delays
from haizen.deploy.edge.connection import Connection, Refusal, UserProperties
from haizen.deploy.edge.spool import Message, Spool
from haizen.deploy.edge.topics import BrokerLimits
from haizen.host.log import LogThrottle, log

_WINDOW = 20  # The most messages that are unacknowledged at once. AWS IoT Core allows 100.
_OTHERS_IN_FLIGHT = 3  # This leaves room for a fleet's status messages, which bypass the spool.
_SYNC_SECONDS = 1.0
_SILENCE_SECONDS = 300
# A broker hangs up promptly on a message that it will never accept, whereas a network fails at random times.
# So a message is set aside only after several prompt hang-ups in a row.
_HANG_UPS_TO_GIVE_UP, _HANG_UP_SECONDS = 5, 3.0
_LONGEST_RETRY_SECONDS = 30.0
_INVALID_PAYLOAD = 0x99  # MQTT 5's other refusals are about the topic.


class _Refused(NamedTuple):
    first: int  # The id of the topic's oldest message that still waits.
    reason: str


class Outbox:
    """A message leaves the spool only when the broker has taken it, or when the spool is full."""

    def __init__(self, spool: Spool, limits: BrokerLimits) -> None:
        self._spool, self._limits = spool, limits
        self._connection: Connection | None = None
        # Maps a message's id to its topic and the time when it was sent.
        self._in_flight: dict[int, tuple[str, float]] = {}
        self._last_sent = 0
        # Messages up to this id were in flight at a hang-up, so each is sent alone to find the cause.
        self._suspects = 0
        self._hang_ups = (0, 0)  # A message's id, and how many hang-ups in a row it has caused.
        self._next_turn = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._unstored = 0
        self._refused: dict[str, _Refused] = {}  # The refused topics, in the order of their retries.
        self._retries: list[str] = []  # Each of these refused topics may retry one message.
        self._retry_pauses, self._next_retry = delays(_LONGEST_RETRY_SECONDS), 0.0
        self._set_aside: set[int] = set()  # Messages that are not tried again until the agent restarts.
        self._log_throttle = LogThrottle(quiet_seconds=10)

    @property
    def waiting(self) -> int:
        return int(self._spool.waiting)

    @property
    def dropped(self) -> int:
        return int(self._spool.dropped) + self._unstored

    @property
    def refused_topics(self) -> int:
        return len(self._refused)

    @property
    def problems(self) -> list[str]:
        return [self._problem_with(topic) for topic in list(self._refused)[:3]]

    def _problem_with(self, topic: str) -> str:
        return f"the broker refuses messages to {topic}: {self._refused[topic].reason}"

    def send(self, topic: str, payload: bytes, user_properties: UserProperties = ()) -> bool:
        """Returns False if the message is lost. Raises a HaizenError if it could never be delivered."""
        self._limits.check_message(topic, len(payload))
        before, is_kept = self._spool.dropped, True
        try:
            self._spool.add(topic, payload, user_properties)
        except sqlite3.Error as error:
            self._log_throttle.warn(
                f"the spool cannot be written ({error}); results are lost while offline", "disk"
            )
            self._unstored += 1
            if self._connection and self._is_drained():  # Sent now, it overtakes no other message.
                self._connection.publish(topic, payload, self._arrived_unstored, False, user_properties)
            else:
                is_kept = False
        if self._spool.dropped > before:
            self._log_throttle.warn(
                f"the spool is full, so the oldest are dropped: {self.dropped:,} so far", "full"
            )
        self._pump()
        return is_kept

    def _is_drained(self) -> bool:
        """Whether every spooled message that the broker may accept has been sent."""
        return self._last_sent >= self._spool.newest

    def _arrived_unstored(self, refusal: Refusal | None) -> None:
        self._unstored -= not refusal

    @contextlib.contextmanager
    def using(self, connection: Connection) -> Iterator[None]:
        self._connection, self._last_sent, self._next_retry = connection, 0, 0.0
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
            self._set_aside.add(id_)
            log.warning(
                f"the broker hung up {count} times on one message to {topic}, so it stays in the "
                "spool until the next start; is it too large, or the topic not allowed?"
            )

    def _pump(self) -> None:
        while (connection := self._connection) and not connection.closed.done():
            window = max(1, min(_WINDOW, connection.most_in_flight - _OTHERS_IN_FLIGHT))
            if len(self._in_flight) >= (1 if min(self._in_flight, default=0) <= self._suspects else window):
                return
            if (now := time.monotonic()) < self._next_turn:
                self._timer = self._timer or asyncio.get_running_loop().call_later(
                    self._next_turn - now, self._wake
                )
                return
            message = None
            with self._despite_the_disk():
                message = self._next_to_retry() or self._next_in_order()
            if message is None:
                return
            self._in_flight[message.id] = message.topic, now
            self._next_turn = now + 1 / rate if (rate := self._limits.publishes_a_second) else 0
            then = functools.partial(self._answered, message.id, message.topic)
            connection.publish(message.topic, message.payload, then, False, message.user_properties)

    def _is_unsent(self, id_: int) -> bool:
        return id_ not in self._in_flight and id_ not in self._set_aside

    def _next_in_order(self) -> Message | None:
        message = self._spool.after(
            self._last_sent, lambda id_, topic: topic not in self._refused and self._is_unsent(id_)
        )
        self._last_sent = message.id if message else self._spool.newest
        return message

    def _next_to_retry(self) -> Message | None:
        """Returns a refused topic's oldest message. If that is accepted, the topic's others follow."""
        while self._retries:
            if (topic := self._retries.pop(0)) not in self._refused:
                continue
            message = self._spool.after(
                self._refused[topic].first - 1,
                lambda id_, its: its == topic and id_ not in self._set_aside,
            )
            if message is None:  # A full spool has dropped all of the topic's messages.
                del self._refused[topic]
            elif message.id not in self._in_flight:
                return message
        return None

    def _wake(self) -> None:
        self._timer = None
        self._pump()

    def _answered(self, id_: int, topic: str, refusal: Refusal | None) -> None:
        self._in_flight.pop(id_, None)
        earlier = self._refused.pop(topic, None)
        if refusal and refusal.code != _INVALID_PAYLOAD:
            self._refused[topic] = _Refused(min(id_, earlier.first) if earlier else id_, refusal.reason)
            if not earlier:
                self._log_throttle.warn(f"{self._problem_with(topic)}; they stay in the spool", "refused")
        elif earlier:
            self._last_sent = min(self._last_sent, earlier.first - 1)
        if not refusal:
            with self._despite_the_disk():
                self._spool.remove(id_)
        elif refusal.code == _INVALID_PAYLOAD:
            self._set_aside.add(id_)
            self._log_throttle.warn(
                f"the broker refused a message to {topic}: {refusal.reason}; "
                "it stays in the spool until the next start",
                "set aside",
            )
        self._pump()

    def _retry_when_due(self) -> None:
        if not self._refused:
            self._retry_pauses = delays(_LONGEST_RETRY_SECONDS)
        elif (now := time.monotonic()) >= self._next_retry:
            self._retries, self._next_retry = list(self._refused)[:_WINDOW], now + next(self._retry_pauses)
            self._pump()

    @contextlib.contextmanager
    def _despite_the_disk(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            self._log_throttle.warn(f"the spool cannot be used: {error}", "disk")

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            self._retry_when_due()
            if self.waiting > len(self._in_flight) or self._waited() > _SYNC_SECONDS:
                with self._despite_the_disk():
                    self._spool.sync()
            if self._connection and self._waited() > _SILENCE_SECONDS:
                self._connection.close(f"it acknowledged nothing for {_SILENCE_SECONDS} s")

    def _waited(self) -> float:
        return max((time.monotonic() - sent_at for _, sent_at in self._in_flight.values()), default=0)

    async def flush(self) -> None:
        while self._connection and (self._in_flight or not self._is_drained()):
            await asyncio.sleep(0.01)
