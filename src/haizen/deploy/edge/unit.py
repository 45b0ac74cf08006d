"""A model, function or camera of a group, with its workers."""

import asyncio
from collections.abc import Awaitable, Callable

from haizen.core.errors import HaizenError, NotReady, Overloaded, SetupError, TooLarge
from haizen.core.messages import Request, Result, error_result
from haizen.core.settings import MB, Limits
from haizen.deploy.edge.backoff import delays
from haizen.deploy.edge.replies import message_of
from haizen.host.child import explain
from haizen.host.log import log
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

# The queues are small, because a device has little memory.
LIMITS = Limits(body_bytes=32 * MB, queue_bytes=64 * MB, timeout=600)


class Unit:
    def __init__(
        self, server: Server, name: str, limits: Limits, start: Callable[[Deployment], Awaitable[None]]
    ) -> None:
        self.name, self._server, self._start = name, server, start
        self.deployment = server.detached(name, limits)
        self.was_tried = asyncio.Event()
        self._failure: str | None = None
        self.last_error: str | None = None  # The last reply's error, if its status was 500 or more.
        self._early = self._early_bytes = 0  # These count the requests that arrived before the start.

    @property
    def problem(self) -> str | None:
        refusal = self.deployment.pool.refusal
        return self._failure or (refusal and f"{self.name} {refusal}")

    async def start(self) -> None:
        try:
            await self._start(self.deployment)
            self._failure = None
        except (HaizenError, OSError) as error:
            cause = self._server.scratch.renamed(explain(error), self.name)
            self._failure = (
                cause if cause.startswith(f"{self.name} ") else f"{self.name} cannot start: {cause}"
            )
            raise SetupError(self._failure) from None
        finally:
            self.was_tried.set()

    async def keep_trying(self) -> None:
        """Retries until the unit starts. A camera may be plugged in later, and one failing function must not
        stop the others.
        """
        for delay in delays():
            before = self._failure
            try:
                await self.start()
                return
            except SetupError as error:
                if self._failure != before:
                    log.warning(f"{error}; trying again")
            await asyncio.sleep(delay)

    async def ask(self, request: Request) -> Result:
        """Runs a request. A failure is returned as an error result, and is not raised."""
        result = await self._ask(request)
        self.last_error = f"{self.name}: {message_of(result)}" if result.status >= 500 else None
        return result

    async def _ask(self, request: Request) -> Result:
        try:
            if (size := len(request.body)) > LIMITS.body_bytes:
                raise TooLarge(f"the message has {size:,} bytes, and the limit is {LIMITS.body_bytes:,}")
            if not self.was_tried.is_set():
                await self._wait_for_the_start(size)
            if self._failure:
                raise NotReady(self._failure)
            queued = self.deployment.submit(request, self.deployment.limits.timeout)
            return await (await queued.result).whole()
        except HaizenError as error:
            return error_result(error)

    async def _wait_for_the_start(self, size: int) -> None:
        if self._early >= LIMITS.queue_requests or self._early_bytes + size > LIMITS.queue_bytes:
            raise Overloaded(f"{self.name} is still starting, and {self._early} messages are waiting for it")
        self._early, self._early_bytes = self._early + 1, self._early_bytes + size
        await self.was_tried.wait()

    async def stop(self) -> None:
        self._failure = f"{self.name} was stopped"
        self.was_tried.set()
        endpoint = self._server.endpoints.get(self.name)
        if endpoint and self.deployment in endpoint.deployments:
            await self._server.remove(self.deployment)
        else:
            await self._server.discard(self.deployment)
