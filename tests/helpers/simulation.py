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

    def run(self, jobs, alone):
        assert self.free_lanes > 0
        self.free_lanes -= 1
        self._take(jobs)

    def run_express(self, jobs):
        assert self.has_a_free_express_lane
        assert not any(job.is_long for job in jobs)
        self.has_a_free_express_lane, self.express = False, jobs
        self._take(jobs)

    def say_it_is_long(self, jobs):
        if jobs is not self.express and not any(jobs is each for each in self.long):
            self.long.append(jobs)
            self._receiver.on_long(jobs)

    def _take(self, jobs):
        assert not self.is_stopped
        assert 0 < len(jobs) <= self.description.max_batch
        self._on_run(self, jobs)
        self.batches_given += 1
        self.batches.append(jobs)
        for job in jobs:
            job.recall = self.recalled.add

    def running(self):
        return list(self.batches)

    def answer(self, jobs, bodies):
        """A body of None hands its job back."""
        self.batches.remove(jobs)
        if jobs is self.express:
            self.has_a_free_express_lane = True
        else:
            self.free_lanes += 1
        self._receiver.on_results(self, jobs, [body and Result(200, [], body) for body in bodies])

    def send_piece(self, job, body):
        def hold(is_held):
            (self.held.add if is_held else self.held.discard)(job)

        self._receiver.on_piece(job, Result(200, [], body), hold)

    def kill(self, reason):
        if self.is_alive:
            self._death.set_result(reason)

    async def ended(self):
        return await asyncio.shield(self._death)

    async def stop(self):
        self.kill("was stopped")
        self.is_stopped = True
        await asyncio.sleep(0.001)
