"""The two stages of a batch job's Ray Data pipeline. A row is one block of records, or of their answers."""

import asyncio
import marshal
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow
import ray
from ray.data.block import BlockMetadata

from haizen.app.build import build_server
from haizen.core.messages import Request, Result
from haizen.deploy.ray import messages
from haizen.deploy.ray.actor_setup import ActorSetup
from haizen.deploy.ray.artifacts import move_into, put_on_this_node
from haizen.host.child import explain
from haizen.host.sockets import short_path
from haizen.runtime import framing
from haizen.server.jobs.run import answerer_of
from haizen.server.scheduler.config import ServerConfig

_MAX_LINES = 1000  # At most this many lines of output return with one block's answers.


def _table(message: Any) -> Any:
    return pyarrow.table({"block": pyarrow.array([marshal.dumps(message)], pyarrow.large_binary())})


class Feed(ray.data.Datasource):  # type: ignore[misc]
    """The data source that reads blocks from the job's socket. It must run on the job's own machine."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        return [ray.data.ReadTask(self._read, BlockMetadata(None, None, None, None))]

    def _read(self) -> Iterator[Any]:
        with socket.socket(socket.AF_UNIX) as connection:
            with short_path(self._path) as address:
                connection.connect(address)
            yield from map(_table, framing.read_frames(connection.makefile("rb")))


class Answering:
    """The actor that answers blocks. The model runs in a child worker, so a crash fails only its record."""

    def __init__(self, version: str, flow: bytes, chunks: Sequence[Any]) -> None:
        self._printed: deque[str] = deque(maxlen=_MAX_LINES)
        self._problem = ""
        try:
            wanted = msgspec.json.decode(flow, type=messages.Flow)
            self._setup = ActorSetup(version, wanted.resources, self._printed.append)
            put_on_this_node(wanted.artifact.model.id, map(ray.get, chunks))
            self._setup.run(self._start(wanted))
        except Exception as error:
            # The first block reports the error, since Ray Data would keep restarting a failing actor.
            self._problem = f"on {ray.util.get_node_ip_address()}: {explain(error)}"

    async def _start(self, flow: messages.Flow) -> None:
        server = build_server(ServerConfig(on_line=lambda name, line: self._printed.append(line)))
        deployment = server.detached(flow.name)
        await server.start(move_into(flow.artifact.model, flow.name), deployment, None)
        self._answerer = answerer_of(deployment)

    def __call__(self, table: Any) -> Iterator[Any]:
        for block in table["block"].to_pylist():
            number, requests = marshal.loads(block)
            if self._problem:
                yield _table((messages.FAILED, self._problem))
            else:
                yield _table((messages.ANSWERED, (number, tuple(self._setup.run(self._answer(requests))))))

    async def _answer(self, requests: Sequence[tuple[Any, ...]]) -> messages.Answers:
        started, answerer = time.monotonic(), self._answerer
        outcomes: list[asyncio.Future[Result | str]] = []
        for request in requests:
            outcomes.append(asyncio.get_running_loop().create_future())
            answerer.ask(Request(*request), outcomes[-1].set_result)
        results = [each if isinstance(each, str) else each[:4] for each in await asyncio.gather(*outcomes)]
        printed = [self._printed.popleft() for _ in range(len(self._printed))]
        signature = b"" if requests else msgspec.json.encode(answerer.signature)
        return messages.Answers(results, time.monotonic() - started, printed, signature, answerer.window // 4)
