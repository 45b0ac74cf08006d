"""Stay connected to the broker, and subscribed."""

import asyncio
import time
from collections.abc import Callable

from haizen.core.errors import SetupError
from haizen.edge.backoff import delays
from haizen.edge.broker import Broker
from haizen.edge.connection import Connection, OnMessage, Refused
from haizen.edge.courier import Courier
from haizen.edge.group import Group
from haizen.host.quiet import say

_LONGEST_DELAY = 30.0
_STEADY_SECONDS = 10.0


class Link:
    def __init__(self, broker: Broker, group: Group, courier: Courier, on_message: OnMessage) -> None:
        self._broker, self._group, self._courier, self._on_message = broker, group, courier, on_message
        self._wanted: set[str] = set()
        self.connection: Connection | None = None
        self.last_will: tuple[str, bytes] | None = None
        self.on_connected: Callable[[], None] = lambda: None

    async def listen_to(self, patterns: set[str]) -> None:
        """Raises Refused if the broker is there and says no."""
        added, removed, self._wanted = patterns - self._wanted, self._wanted - patterns, patterns
        if connection := self.connection:
            try:
                await connection.subscribe(added)
            except Refused:
                raise
            except SetupError:
                pass  # The next connection subscribes to all.
            finally:
                connection.unsubscribe(removed)

    async def run(self) -> None:
        pauses, last_problem = delays(_LONGEST_DELAY), ""
        while True:
            connection = Connection(
                self._broker, self._group.name, self._on_message, self._group.keep_session
            )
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
                say(f"warning: {problem}; trying again, while results go to the spool")
            last_problem = problem
            await asyncio.sleep(next(pauses))

    async def _use(self, connection: Connection) -> str:
        await connection.open(self.last_will)
        self.connection = connection
        for pattern in sorted(self._wanted):  # One that is refused must not cost the others.
            try:
                await connection.subscribe([pattern])
            except Refused as error:
                say(f"warning: {error}")
        say(f"connected to {self._broker} as {self._group.name}")
        self.on_connected()
        with self._courier.using(connection):
            return f"lost the broker {self._broker}: {await asyncio.shield(connection.closed)}"
