"""Replicas that a test drives by hand, and an event loop whose clock jumps over every wait."""

import asyncio
import selectors
from unittest import mock

from haizen.core.errors import SetupError
from haizen.core.messages import Result


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing is left that could wake it"
        self.now += timeout
        return []


def run_in_simulated_time(main):
    """An exception in a callback or in a forgotten task fails it too."""
    selector, unhandled = _SkippingSelector(), []
    with (
        mock.patch("time.monotonic", lambda: selector.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        runner.get_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
        runner.run(main)
    assert not unhandled, [(each["message"], each.get("exception")) for each in unhandled]


class FakeReplica:
    """Like a process, it takes time to start and to stop, and its death is noticed a little later."""

    pid = None
    has_lanes_away = False

    def __init__(self, description, lanes, on_run, fails_to_start):
        self.description, self._lanes = description, lanes
        self._on_run, self._fails_to_start = on_run, fails_to_start
        self.free_lanes = self.batches_given = 0
        self.drift, self.hung = {}, set()
        self.batches, self.recalled, self.held = [], set(), set()
        self.is_stopped = self.has_a_free_express_lane = False
        self.express, self.long = None, []
        self._death = asyncio.get_running_loop().create_future()

    @property
    def is_alive(self):
        return not self._death.done()

    async def start(self, receiver):
        self._receiver = receiver
        await asyncio.sleep(0.01)
        if self._fails_to_start:
            raise SetupError("as ordered")
        self.free_lanes, self.has_a_free_express_lane = self._lanes, True

    def run(self, queued_requests, alone):
        assert self.free_lanes > 0
        self.free_lanes -= 1
        self._take(queued_requests)

    def run_express(self, queued_requests):
        assert self.has_a_free_express_lane
        assert not any(queued.is_long for queued in queued_requests)
        self.has_a_free_express_lane, self.express = False, queued_requests
        self._take(queued_requests)

    def say_it_is_long(self, queued_requests):
        if queued_requests is not self.express and not any(queued_requests is each for each in self.long):
            self.long.append(queued_requests)
            self._receiver.on_long(queued_requests)

    def _take(self, queued_requests):
        assert not self.is_stopped
        assert 0 < len(queued_requests) <= self.description.max_batch
        self._on_run(self, queued_requests)
        self.batches_given += 1
        self.batches.append(queued_requests)
        for queued in queued_requests:
            queued.recall = self.recalled.add

    def running(self):
        return list(self.batches)

    def answer(self, queued_requests, bodies):
        """A body of None hands its job back."""
        self.batches.remove(queued_requests)
        if queued_requests is self.express:
            self.has_a_free_express_lane = True
        else:
            self.free_lanes += 1
        self._receiver.on_results(self, queued_requests, [body and Result(200, [], body) for body in bodies])

    def send_piece(self, queued, body):
        def hold(is_held):
            (self.held.add if is_held else self.held.discard)(queued)

        self._receiver.on_piece(queued, Result(200, [], body), hold)

    def kill(self, reason):
        if self.is_alive:
            self._death.set_result(reason)

    async def ended(self):
        return await asyncio.shield(self._death)

    async def stop(self):
        self.kill("was stopped")
        self.is_stopped = True
        await asyncio.sleep(0.001)
