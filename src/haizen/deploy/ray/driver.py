"""The process that holds a front's connection to Ray, and creates its replica actors."""

import asyncio
import contextlib
import socket
from typing import Any

import msgspec

from haizen.core.version import __version__
from haizen.deploy.ray import messages
from haizen.deploy.ray.artifacts import chunks_of
from haizen.deploy.ray.joining import actor_options, describe_error, nodes_that_work, run_joined
from haizen.server.scheduler.channels import Channel

_VACATE_SECONDS = 3


class _RayDriver:
    def __init__(self) -> None:
        import ray

        from haizen.deploy.ray.replica_actor import ReplicaActor

        self._ray = ray
        # When an actor or its node dies, Ray starts it again wherever there is room, and repeats our calls.
        self._new_actor = ray.remote(max_restarts=-1, max_task_retries=-1)(ReplicaActor)
        self._actors: dict[int, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        _, self._front = await loop.create_unix_connection(lambda: Channel(self._take), sock=connection)
        await self._front.closed.wait()
        await asyncio.gather(*map(self._leave, list(self._actors)))

    def _take(self, message: tuple[str, int, Any]) -> None:
        kind, number, content = message
        if kind == messages.ACTOR:
            work = self._place(number, msgspec.json.decode(content, type=messages.PlacementRequest))
        else:
            work = self._leave(number) if kind == messages.LEAVE else self._count(number)
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _count(self, number: int) -> None:
        self._front.send((number, await asyncio.to_thread(nodes_that_work), ""))

    async def _place(self, number: int, wanted: messages.PlacementRequest) -> None:
        try:
            actor = self._actors[number] = self._actors.get(number) or self._placed(wanted)
            while not (address := await actor.address_with.remote(wanted.artifact.model.id)):
                chunks = await asyncio.to_thread(lambda: list(map(self._ray.put, chunks_of(wanted.artifact))))
                await actor.take.remote(wanted.artifact.model.id, chunks)
        except Exception as error:
            self._front.send((number, None, describe_error(error)))
        else:
            self._front.send((number, address, ""))

    def _placed(self, wanted: messages.PlacementRequest) -> Any:
        options = actor_options(wanted.resources)
        if wanted.avoided_nodes:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(wanted.avoided_nodes)})"}
            options["fallback_strategy"] = [{"label_selector": {}}]
        return self._new_actor.options(**options).remote(__version__, wanted.resources)

    async def _leave(self, number: int) -> None:
        if actor := self._actors.pop(number, None):
            # If the actor cannot answer, its scratch files are removed later.
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_VACATE_SECONDS):
                    await actor.vacate.remote()
            self._ray.kill(actor)


if __name__ == "__main__":
    run_joined(lambda connection: asyncio.run(_RayDriver().serve(connection)))
