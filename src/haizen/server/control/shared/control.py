"""The control of one front among several."""

import asyncio
import contextlib
from collections.abc import Awaitable, Container
from typing import TypeVar

from haizen.core.errors import HaizenError
from haizen.host.log import LogThrottle
from haizen.server.control.control import Control, Lookup
from haizen.server.control.records import KIND
from haizen.server.control.shared.artifact_store import SharedArtifactStore
from haizen.server.control.shared.jobs import SharedJobs
from haizen.server.state.postgres.store import SharedStore

Q = TypeVar("Q")
T = TypeVar("T")

_TICK_SECONDS = 1
_SECONDS_BETWEEN_LOOKS = 0.05, 0.15, 0.4


class SharedControl(Control):
    def _parts(self) -> tuple[SharedArtifactStore, SharedJobs]:
        assert isinstance(self.store, SharedStore)
        self._shared_artifact_store = artifact_store = SharedArtifactStore(self.server, self.store)
        return artifact_store, SharedJobs(self.server, self.store, artifact_store)

    def take_over(self, essential: Container[str] | None = ()) -> Awaitable[None]:
        restored = super().take_over(essential)
        self.store.watch(KIND, self.records.on_change_elsewhere)
        self.server.in_the_background(self._shared_artifact_store.keep_swept())
        self.server.in_the_background(self._tick(asyncio.ensure_future(restored)))
        return restored

    def looking_up(self, read: Lookup[Q, T]) -> Lookup[Q, T]:
        """Retries briefly, since a client may arrive before the news of its change on another front."""

        async def patiently(request: Q) -> T:
            for seconds in _SECONDS_BETWEEN_LOOKS:
                with contextlib.suppress(HaizenError):
                    return await read(request)
                await asyncio.sleep(seconds)
            return await read(request)

        return patiently

    async def _tick(self, restored: "asyncio.Future[None]") -> None:
        """Takes over the work that other fronts have left."""
        log_throttle = LogThrottle()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                if restored.done():
                    self._resume()
            except HaizenError as error:
                log_throttle.warn(str(error))
