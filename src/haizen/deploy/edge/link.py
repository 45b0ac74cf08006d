"""Stay connected to the broker, and subscribed."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from haizen.core.errors import SetupError
from haizen.deploy.edge.backoff import delays
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.connection import Connection, Delivery, Refused
from haizen.deploy.edge.group import Group
from haizen.deploy.edge.outbox import Outbox
from haizen.deploy.edge.receipts import Receipt, Receipts
from haizen.host.log import log

# The arguments are the topic, the payload, whether it was retained, and the message's receipt. Any work that
# the message causes must hold the receipt until it is done.
OnMessage = Callable[[str, bytes, bool, Receipt], None]

_LONGEST_DELAY = 30.0
_STEADY_SECONDS = 10.0
_MOST_HANG_UPS, _ASK_AGAIN_SECONDS = 3, 600


class Link:
    def __init__(self, broker: Broker, group: Group, outbox: Outbox, on_message: OnMessage) -> None:
        self._broker, self._group, self._outbox, self._on_message = broker, group, outbox, on_message
        self._wanted: set[str] = set()
        self._hang_ups: Counter[str] = Counter()  # Consecutive hang-ups, for each topic filter.
        self._is_taking, self._receipts = True, Receipts()
        self._speaks_5: bool | None = None  # Whether the last connection spoke MQTT 5.
        self.problems: dict[str, str] = {}  # Why each failed topic filter is not subscribed to.
        self.connection: Connection | None = None
        self.last_will: tuple[str, bytes] | None = None
        self.on_connected: Callable[[], None] = lambda: None

    async def listen_to(self, patterns: set[str]) -> None:
        """Replaces the subscriptions. Raises a SetupError if a connected broker refuses or hangs up."""
        added, removed, self._wanted = patterns - self._wanted, self._wanted - patterns, patterns
        self.problems = {pattern: text for pattern, text in self.problems.items() if pattern in patterns}
        if connection := self.connection:
            try:
                await connection.subscribe(added)
            finally:
                connection.unsubscribe(removed)

    def stop_taking(self) -> None:
        """Stops acknowledging new messages, so that a broker that keeps the session sends them again."""
        self._is_taking = False

    def _on_delivery(self, delivery: Delivery) -> None:
        if self._is_taking and (receipt := self._receipts.open(delivery)):
            release = receipt.hold()
            try:
                self._on_message(delivery.topic, delivery.payload, delivery.is_retained, receipt)
            finally:
                release(True)

    async def run(self) -> None:
        pauses, last_problem = delays(_LONGEST_DELAY), ""
        while True:
            connection = Connection(self._broker, self._group.name, keeps_session=self._group.keep_session)
            connection.on_delivery = self._on_delivery
            started = time.monotonic()
            try:
                problem = await self._use(connection)
                last_problem = ""
                if time.monotonic() - started > _STEADY_SECONDS:
                    pauses = delays(_LONGEST_DELAY)
                else:
                    problem += f" (is another client named {self._group.name}?)"
            except SetupError as error:
                problem = str(error)
            finally:
                self.connection = None
                connection.close()
            if problem != last_problem:
                log.warning(f"{problem}; trying again, while results go to the spool")
            last_problem = problem
            await asyncio.sleep(next(pauses))

    async def _use(self, connection: Connection) -> str:
        await connection.open(self.last_will, has_spoken_5=bool(self._speaks_5))
        if not connection.speaks_5 and self._speaks_5 is not False:
            log.warning(f"{self._broker} speaks only MQTT 3.1.1, which cannot say that it refused a result")
        self.connection, self._speaks_5 = connection, connection.speaks_5
        await self._subscribe(
            connection, {each for each in self._wanted if self._hang_ups[each] < _MOST_HANG_UPS}
        )
        log.info(f"connected to {self._broker} as {self._group.name}")
        self.on_connected()
        with self._outbox.using(connection):
            while not (await asyncio.wait([connection.closed], timeout=_ASK_AGAIN_SECONDS))[0]:
                await self._subscribe(connection, set(self.problems))
            return f"lost the broker {self._broker}: {connection.closed.result()}"

    async def _subscribe(self, connection: Connection, patterns: set[str]) -> None:
        """Subscribes to one filter at a time, so that one which the broker rejects does not fail the rest."""
        for pattern in sorted(patterns):
            try:
                await connection.subscribe([pattern])
            except Refused as error:
                if pattern not in self.problems:
                    log.warning(error)
                self.problems[pattern] = str(error)
            except SetupError as error:
                self._hang_ups[pattern] += 1
                self.problems[pattern] = str(error)
                raise
            else:
                del self._hang_ups[pattern]
                self.problems.pop(pattern, None)
