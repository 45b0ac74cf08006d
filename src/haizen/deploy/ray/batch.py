"""The front's end of a batch job on Ray Data. Its files, order and checkpoints stay on this machine."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from haizen.core.errors import SetupError
from haizen.core.messages import Request, Result
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Signature
from haizen.core.settings import START_SECONDS
from haizen.deploy.ray import messages
from haizen.deploy.ray.artifacts import packed
from haizen.deploy.ray.driver_client import Driver, require_ray
from haizen.host.log import EndpointLog, to_standard_error
from haizen.host.sockets import short_path
from haizen.server.jobs.run import Answerer, OnAnswer
from haizen.server.scheduler.channels import Channel
from haizen.server.scheduler.server import Server

# A block must run long enough to amortise Ray's overhead, yet let the workers finish at about one time.
_BLOCK_SECONDS = 0.5
_LARGEST_BLOCK = 1000
_BLOCKS_FOR_A_WORKER = 4


@contextlib.asynccontextmanager
async def answerer_on_ray(
    address: str, order: CompileOrder, workers: int | None, server: Server
) -> AsyncIterator[Answerer]:
    require_ray()
    blocks = _Blocks(order.name)
    driver, feed = Driver(blocks.on_message), str(server.scratch.new_path())
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(driver.stop)
        # Cancelling first keeps the driver's shutdown from being reported as a failure to start.
        stack.callback(blocks.signature.cancel)
        await driver.start("haizen.deploy.ray.flow", address)
        driver.ended.add_done_callback(
            lambda end: blocks.fail("it was stopped" if end.cancelled() else end.result())
        )
        artifact = await packed(order, server.scratch.new_path())
        with short_path(feed) as short:
            listener = await asyncio.get_running_loop().create_unix_server(blocks.new_feed, short)
        stack.callback(listener.close)
        stack.callback(blocks.close)
        flow = messages.Flow(order.name, artifact, order.spec.resources, workers, feed)
        driver.channel.send(msgspec.json.encode(flow))
        timeout = order.spec.start_timeout or START_SECONDS
        try:
            async with asyncio.timeout(timeout):
                signature = await blocks.signature
        except TimeoutError:
            raise SetupError(f"no worker was ready on Ray within {timeout:g} s (--start-timeout)") from None
        yield Answerer(signature, 2 * blocks.most_out * _LARGEST_BLOCK, server.limits.body_bytes, blocks.ask)


class _Blocks:
    """Groups requests into blocks. A block is made of the waiting requests whenever Ray has room for one."""

    def __init__(self, name: str) -> None:
        self._name, self._loop = name, asyncio.get_running_loop()
        self.signature: asyncio.Future[Signature] = self._loop.create_future()
        self._feed: Channel | None = None
        self._waiting: deque[tuple[Request, OnAnswer]] = deque()
        self._out: dict[int, list[OnAnswer]] = {}
        self._numbers, self._problem = itertools.count(), ""
        self.most_out = self._size = 1

    def new_feed(self) -> Channel:
        self._feed = Channel(lambda _: None)
        # The answer to an empty block holds the model's signature.
        self._loop.call_soon(self._loop.call_soon, self._send, [])
        return self._feed

    def close(self) -> None:
        if self._feed:
            self._feed.transport.close()

    def ask(self, request: Request, on_answer: OnAnswer) -> None:
        if self._problem:
            on_answer(self._problem)
            return
        self._waiting.append((request, on_answer))
        if len(self._out) < self.most_out:
            self._loop.call_soon(self._send_what_fits)

    def _send_what_fits(self) -> None:
        while self._waiting and len(self._out) < self.most_out:
            self._send([self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))])

    def _send(self, block: list[tuple[Request, OnAnswer]]) -> None:
        assert self._feed
        self._out[number := next(self._numbers)] = [on_answer for _, on_answer in block]
        self._feed.send((number, [tuple(request) for request, _ in block]))

    def on_message(self, message: tuple[str, Any]) -> None:
        kind, content = message
        if kind == messages.COUNT:
            EndpointLog(self._name).info(f"Ray Data starts {content} worker{'s' * (content > 1)}")
            self.most_out = content * _BLOCKS_FOR_A_WORKER
        elif kind == messages.FAILED:
            self.fail(content)
        elif content[0] in self._out:  # Ray may repeat a block whose node it lost.
            self._take(self._out.pop(content[0]), messages.Answers(*content[1]))

    def _take(self, askers: list[OnAnswer], answers: messages.Answers) -> None:
        for line in answers.printed:
            to_standard_error(f"[{self._name}] {line}")
        if answers.signature and not self.signature.done():
            self.signature.set_result(msgspec.json.decode(answers.signature, type=Signature))
        fitting = int(len(askers) * _BLOCK_SECONDS / max(answers.seconds, 1e-6))
        self._size = min(max(fitting, answers.least_size), _LARGEST_BLOCK)
        self._send_what_fits()
        for on_answer, result in zip(askers, answers.results, strict=True):
            on_answer(result if isinstance(result, str) else Result(*result))

    def fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        if not self.signature.done():
            self.signature.set_exception(SetupError(f"{self._name} cannot start: {problem}"))
        for on_answer in itertools.chain(*self._out.values()):
            on_answer(self._problem)
