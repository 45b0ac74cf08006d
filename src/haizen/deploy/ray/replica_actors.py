"""A front's replica actors on a Ray cluster. Ray picks each one's node, and another if that node dies."""

import asyncio
import contextlib
import itertools
from typing import Any

import msgspec

from haizen.core.errors import SetupError
from haizen.deploy.ray import messages
from haizen.deploy.ray.driver_client import Driver
from haizen.host.log import EndpointLog

_PATIENCE_SECONDS = 10  # After this long, the log says that a worker is waiting to be placed.
_VACANT_SECONDS = 5
_numbers = itertools.count()


class Ray:
    """The front's connection to a cluster. If the driver process dies, the next call starts another."""

    def __init__(self, address: str) -> None:
        self._address, self._joining = address, asyncio.Lock()
        self._ray_driver: Driver | None = None
        self._asked: dict[int, asyncio.Future[Any]] = {}

    async def join(self) -> Driver:
        async with self._joining:
            if not self._ray_driver or self._ray_driver.ended.done():
                self._ray_driver, ray_driver = None, Driver(self._on_answer)
                await ray_driver.start("haizen.deploy.ray.driver", self._address)
                ray_driver.ended.add_done_callback(self._fail_every_question)
                self._ray_driver = ray_driver
            return self._ray_driver

    async def leave(self) -> None:
        if self._ray_driver:
            await self._ray_driver.stop()

    async def count_nodes(self) -> int:
        return int(await self._ask(messages.COUNT, next(_numbers), None))

    async def actor(self, number: int, wanted: messages.PlacementRequest) -> messages.ActorAddress:
        """Returns the current address of the actor with this number, creating the actor if there is none."""
        return msgspec.json.decode(
            await self._ask(messages.ACTOR, number, msgspec.json.encode(wanted)), type=messages.ActorAddress
        )

    def give_up(self, number: int) -> None:
        if self._ray_driver:
            self._ray_driver.channel.send((messages.LEAVE, number, None))

    async def _ask(self, kind: str, number: int, content: Any) -> Any:
        (await self.join()).channel.send((kind, number, content))
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._asked[number]

    def _on_answer(self, message: tuple[int, Any, str]) -> None:
        number, content, problem = message
        if (answer := self._asked.get(number)) and not answer.done():
            answer.set_exception(SetupError(problem)) if problem else answer.set_result(content)

    def _fail_every_question(self, ended: "asyncio.Task[str]") -> None:
        for number in [] if ended.cancelled() else self._asked:
            self._on_answer((number, None, ended.result()))


class ReplicaActors:
    """The actors of one deployment. A lost worker's actor is kept briefly for its replacement."""

    def __init__(self, ray: Ray, name: str, wanted: messages.PlacementRequest, timeout: float) -> None:
        self._ray, self._name, self._wanted, self._timeout = ray, name, wanted, timeout
        self._nodes: dict[int, str] = {}
        self._vacant: dict[int, asyncio.TimerHandle] = {}
        self._turn = asyncio.Lock()

    async def take(self) -> tuple[int, messages.ActorAddress]:
        if self._vacant:
            number, timer = self._vacant.popitem()
            timer.cancel()
        else:
            number = next(_numbers)
        finding = asyncio.ensure_future(self._find(number))
        try:
            await asyncio.wait([finding], timeout=min(_PATIENCE_SECONDS, self._timeout))
            if not finding.done():
                EndpointLog(self._name).info(f"waiting for Ray to place a worker{self._needs}")
            async with asyncio.timeout(max(self._timeout - _PATIENCE_SECONDS, 0)):
                return number, await finding
        except BaseException as error:
            finding.cancel()
            self.give_up(number)
            if isinstance(error, TimeoutError):
                raise SetupError(
                    f"Ray placed no worker{self._needs} within {self._timeout:g} s (--start-timeout)"
                ) from None
            raise

    @property
    def _needs(self) -> str:
        needs = ", ".join(f"{name}={amount:g}" for name, amount in self._wanted.resources.items())
        return needs and f" that reserves {needs}"

    async def _find(self, number: int) -> messages.ActorAddress:
        # With nothing reserved, two replicas on one node would share its cores and fail together. New actors
        # are therefore placed one at a time, each avoiding the nodes of the others.
        is_choosy = not self._wanted.resources and number not in self._nodes
        async with self._turn if is_choosy else contextlib.nullcontext():
            taken = tuple(set(self._nodes.values())) if is_choosy else ()
            actor = await self._ray.actor(number, msgspec.structs.replace(self._wanted, avoided_nodes=taken))
            self._nodes[number] = actor.node
        return actor

    def keep_vacant(self, number: int) -> None:
        self._vacant[number] = asyncio.get_running_loop().call_later(_VACANT_SECONDS, self.give_up, number)

    def give_up(self, number: int) -> None:
        self._nodes.pop(number, None)
        if timer := self._vacant.pop(number, None):
            timer.cancel()
        self._ray.give_up(number)
