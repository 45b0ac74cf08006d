"""Lists a fleet's devices for a server. It stays connected to the broker only while it is being polled."""

import asyncio
import time
from typing import Any

from haizen.core.errors import HaizenError, NotReady
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.fleet.publisher import Publisher
from haizen.deploy.edge.fleet.release import public_keys
from haizen.deploy.edge.group import Fleet

_ROLL_CALL_EVERY_SECONDS = 30.0


class DeviceMonitor:
    def __init__(self, broker: Broker, fleet: Fleet) -> None:
        public_keys(fleet.keys)  # This reports a malformed key at startup.
        self._broker, self._fleet = broker, fleet
        self._asked_at = 0.0
        self._following: asyncio.Task[None] | None = None
        self._heard: asyncio.Future[Publisher | str]  # A string result says why the connection failed.

    async def devices(self) -> dict[str, Any]:
        self._asked_at = time.monotonic()
        if not self._following or self._following.done():
            self._heard = asyncio.get_running_loop().create_future()
            self._following = asyncio.create_task(self._follow())
        if isinstance(heard := await asyncio.shield(self._heard), str):
            raise NotReady(heard)
        return {"fleet": self._fleet.name, "broker": str(self._broker), "devices": heard.devices()}

    async def _follow(self) -> None:
        failure = f"the broker {self._broker} was lost"
        try:
            publisher = Publisher(self._broker, self._fleet, None)
            async with publisher.connected():
                self._heard.set_result(publisher)
                while await publisher.stays_connected(_ROLL_CALL_EVERY_SECONDS) and self._is_wanted():
                    await publisher.call_the_roll()
        except HaizenError as error:
            failure = str(error)
        finally:
            if not self._heard.done():
                self._heard.set_result(failure)

    def _is_wanted(self) -> bool:
        return time.monotonic() - self._asked_at < _ROLL_CALL_EVERY_SECONDS
