"""Whatever happens, and in whatever order, each request is answered once, with its own answer.

The deployments, pools, queues and the budget of cores are real. The replicas and the clock are not.
"""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from simulation import FakeReplica, run_in_simulated_time

from haizen.core.errors import Cancelled, DeadlineExceeded, NotReady, Overloaded, SetupError, WorkerLost
from haizen.core.messages import Request
from haizen.core.predictor import Description, Signature
from haizen.core.settings import MB, Limits, Scaling
from haizen.server.scheduler.cores import CoreBudget
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.idle_capacity import IdleCapacity
from haizen.server.scheduler.load_shedding import LoadShedder
from haizen.server.scheduler.memory_budget import MemoryBudget
from haizen.server.telemetry.metrics import Metrics

LIMITS = Limits(queue_requests=5, queue_bytes=100)
MORE_THAN_A_STREAM_HOLDS = bytes(MB + 1)


@dataclass(frozen=True)
class Setup:
    cores: int
    lanes: int
    max_batch: int
    batch_delay: float
    retry: str
    scaling: Scaling
    sheds_load: bool = False
    fits_one_worker: bool = False  # In a memory budget, so that the deployments evict each other.


@dataclass(eq=False)
class Ticket:
    """What a client knows of its request, and what the replicas did with it."""

    deployment: Deployment
    body: bytes
    deadline: float
    queued: object = None
    replicas: list = field(default_factory=list)
    sent: list = field(default_factory=list)  # Its pieces, and then its answer.
    is_answered: bool = False
    is_cancelled: bool = False


def chosen(items, number):
    """None, or one."""
    return [items[number % len(items)]] if items else []


class World:
    """Two deployments on one budget. Each method that takes a number is one thing that can happen."""

    def __init__(self, setup):
        self.setup, self.budget = setup, CoreBudget(setup.cores)
        idle_capacity, metrics = IdleCapacity(setup.cores), Metrics()
        self.deployments = [Deployment(name, LIMITS, self.budget, idle_capacity, metrics) for name in "ab"]
        memory = MemoryBudget(100 * MB)  # A worker of unknown size claims 64 MB.
        for each in self.deployments:
            each.shedder = LoadShedder(each.name, LIMITS) if setup.sheds_load else None
            if setup.fits_one_worker:
                each.reservation = memory.new_reservation(
                    each, memory.new_eviction_group(each.name), False, False
                )
        self.replicas, self.tickets, self.changes = {}, {}, []
        self.stopped, self.emptied, self.could_not_start = set(), set(), set()
        self.failures_to_come = 0

    def starting(self, deployment):
        setup = self.setup
        description = Description(
            (Signature("m", "text", "stream"),),
            setup.max_batch,
            batch_delay=setup.batch_delay,
            retry=setup.retry,
        )

        def new_replica():
            if fails := self.failures_to_come > 0:
                self.failures_to_come -= 1
                self.could_not_start.add(deployment)
            self.replicas[replica := FakeReplica(description, setup.lanes, self.on_run, fails)] = deployment
            return replica

        return deployment.start(new_replica, setup.scaling)

    def on_run(self, replica, queued_requests):
        assert not any(self.is_a_retry(queued) for batch in replica.batches for queued in batch)
        for queued in queued_requests:
            ticket = self.tickets[queued.request.body]
            assert ticket.deployment is self.replicas[replica]
            assert not queued.is_over
            ticket.replicas.append(replica)
            if self.is_a_retry(queued):
                (first, _) = ticket.replicas
                assert first.is_stopped
                assert queued not in first.hung
                assert not ticket.sent
                assert self.setup.retry != "never"
                assert (len(queued_requests), replica.batches) == (1, [])

    def is_a_retry(self, queued):
        return len(self.tickets[queued.request.body].replicas) > 1

    def in_service(self, number):
        """Mostly the first, so that things happen to the same requests."""
        deployment = self.deployments[number % 5 == 4]
        return [] if deployment in self.stopped else [deployment]

    def batches(self):
        return [
            (replica, queued_requests)
            for replica in self.replicas
            if replica.is_alive
            for queued_requests in replica.batches
        ]

    def submit(self, number, in_the_background=False):
        deployment = self.deployments[number % 5 == 4]
        timeout = (math.inf, 0.02, math.inf, 2)[number % 4]
        body = (b"request %d" % len(self.tickets)).ljust(number % 7 * 6)
        self.tickets[body] = ticket = Ticket(deployment, body, time.monotonic() + timeout)
        submit = deployment.submit_in_the_background if in_the_background else deployment.submit
        try:
            ticket.queued = submit(Request(body, []), timeout)
        except (Overloaded, NotReady):
            assert not self.tickets.pop(body).replicas

    def submit_several(self, number):
        for more in range(4):
            self.submit(number + 5 * more)

    def submit_in_the_background(self, number):
        self.submit(number, in_the_background=True)

    def cancel(self, number):
        for ticket in chosen(list(self.tickets.values())[-6:], number):
            was_running = not ticket.queued.is_over and any(
                ticket.queued in queued_requests for _, queued_requests in self.batches()
            )
            ticket.is_cancelled |= not ticket.queued.is_over
            ticket.deployment.abandon(ticket.queued, Cancelled("the client left"))
            assert not was_running or ticket.queued in ticket.replicas[-1].recalled

    def answer(self, number):
        for replica, queued_requests in chosen(self.batches(), number):
            if replica.held.isdisjoint(queued_requests):
                bodies = [b"answer to " + queued.request.body for queued in queued_requests]
                may_hand_back = len(queued_requests) > 1 or queued_requests is replica.express
                if (
                    number % 3 == 1
                    and may_hand_back
                    and not self.tickets[queued_requests[-1].request.body].sent
                ):
                    bodies[-1] = None
                    self.tickets[queued_requests[-1].request.body].replicas.pop()
                for queued, body in zip(queued_requests, bodies, strict=True):
                    if body and not queued.is_over:
                        self.tickets[queued.request.body].sent.append(body)
                        self.tickets[queued.request.body].is_answered = True
                replica.answer(queued_requests, bodies)

    async def find_them_long(self, number):
        for replica, queued_requests in self.batches()[number % 4 == 3 :]:
            replica.say_it_is_long(queued_requests)
        await asyncio.sleep(0.06)

    def send_a_piece(self, number):
        for replica, queued_requests in chosen(self.batches(), number):
            if replica.held.isdisjoint(queued_requests):
                ticket = self.tickets[
                    (queued := queued_requests[number // 3 % len(queued_requests)]).request.body
                ]
                piece = b"piece %d of %s" % (len(ticket.sent), ticket.body)
                piece = MORE_THAN_A_STREAM_HOLDS if number % 4 == 3 else piece
                ticket.sent += [] if queued.is_over else [piece]
                replica.send_piece(queued, piece)

    def crash(self, number):
        ready = [each for deployment in self.in_service(number) for each in deployment.pool.ready]
        for replica in chosen([each for each, _ in self.batches()] or ready, number):
            if number % 3 == 2:
                replica.hung.update(*replica.batches[:1])
            replica.kill("was ended by SIGKILL")

    def fail_to_start(self, number):
        self.failures_to_come = number % 4

    def scale(self, number):
        for deployment in self.in_service(number):
            count = 0 if deployment.reservation else number % 4  # Under a budget, it is only drained.
            (self.emptied.discard if count else self.emptied.add)(deployment)
            self.changes.append(deployment.scale(count))

    async def replace_the_replicas(self, number):
        for deployment in self.in_service(number):
            if deployment not in self.emptied and not deployment.reservation:
                self.changes.append(asyncio.create_task(self.starting(deployment)))
                await asyncio.sleep(0)

    async def stop(self, number):
        for deployment in self.in_service(number):
            self.stopped.add(deployment)
            self.changes.append(asyncio.create_task(deployment.stop()))
            await asyncio.sleep(0)

    async def wait(self, number):
        await asyncio.sleep((0.012, 0, 0.002, 0.03, 0.012, 0.3, 1.1)[number % 7])

    async def crash_and_wait(self, number):
        self.crash(number)
        await asyncio.sleep(0.012)

    def check_the_counters(self):
        assert self.budget.in_use == sum(each.batches_running for each in self.deployments)
        for deployment in self.deployments:
            for queue in (deployment.queue, deployment.background):
                assert queue.bytes == sum(len(queued.request.body) for queued in queue.waiting())
                assert not any(queued.is_over for queued in queue.waiting())
            own = [each for each, owner in self.replicas.items() if owner is deployment]
            lost = [each for each in own if each.is_stopped and each.batches]
            if not deployment.pool.replicas.intersection(lost):  # Or it has yet to hear of the loss.
                batches = [
                    queued_requests for each in own if not each.is_stopped for queued_requests in each.batches
                ]
                assert deployment.batches_running == len(batches)
                assert deployment.in_the_background == sum(
                    queued_requests[0].is_background for queued_requests in batches
                )

    def still_owed(self):
        """Work in the background waits for as long as its deployment is scaled to no workers."""
        return [
            each
            for each in self.tickets.values()
            if not each.queued.is_over and not (each.queued.is_background and each.deployment in self.emptied)
        ]

    async def finish(self):
        """From here on the replicas work, and clients read."""
        self.failures_to_come = 0
        clients = [asyncio.create_task(self.check_the_outcome(each)) for each in self.tickets.values()]
        for turn in range(100):
            if not self.still_owed() and not self.batches():
                break
            for number in range(len(self.batches())):
                self.answer(number)
            await asyncio.sleep(0.05 * turn)
        assert not self.still_owed(), [(each.name, each.state, each.pool.slots) for each in self.deployments]
        for number in (0, 4):
            await self.stop(number)
        async with asyncio.timeout(5):
            for change in self.changes:
                with contextlib.suppress(SetupError):
                    await change
            await asyncio.gather(*clients)
        self.check_the_counters()
        assert self.budget.in_use == 0
        for each in self.deployments:
            assert (each.in_the_background, each.queue.bytes, each.background.bytes) == (0, 0, 0)
        assert all(replica.is_stopped for replica in self.replicas)

    async def check_the_outcome(self, ticket):
        """An answer is whole and its own, and an error has its cause."""
        received = []
        try:
            first = await ticket.queued.result
            received = [first.body, *([piece async for piece in first.rest] if first.rest else ())]
            if first.rest and first.rest.failure:
                raise first.rest.failure
        except Cancelled:
            assert ticket.is_cancelled or MORE_THAN_A_STREAM_HOLDS in ticket.sent
        except DeadlineExceeded:
            assert time.monotonic() >= ticket.deadline - 1e-6
        except WorkerLost:
            last = ticket.replicas[-1]
            assert last.is_stopped
            has_hung_it = ticket.queued in last.hung
            assert len(ticket.replicas) == 2 or ticket.sent or self.setup.retry == "never" or has_hung_it
        except Overloaded:
            assert self.setup.sheds_load
            assert not ticket.replicas
        except NotReady:
            assert ticket.deployment in self.stopped | self.could_not_start
        else:
            assert ticket.is_answered
            assert received[-1] == b"answer to " + ticket.body
        assert received == ticket.sent


SETUPS = st.builds(
    Setup,
    cores=st.integers(1, 4),
    lanes=st.integers(1, 3),
    max_batch=st.integers(1, 3),
    batch_delay=st.sampled_from([0, 0, 0.01]),
    retry=st.sampled_from(["always", "never"]),
    scaling=st.sampled_from([Scaling(1, 1), Scaling(2, 2), Scaling(0, 2, idle_seconds=0.2)]),
    sheds_load=st.booleans(),
    fits_one_worker=st.sampled_from([False, False, False, True]),
)
HOW_OFTEN = {
    "wait": 6, "submit": 5, "submit_several": 4, "submit_in_the_background": 4, "answer": 6, "cancel": 4,
    "send_a_piece": 4, "crash": 2, "crash_and_wait": 3, "scale": 2, "replace_the_replicas": 1,
    "fail_to_start": 1, "find_them_long": 3,
}  # fmt: skip
EVENTS = [(name, number) for name, times in HOW_OFTEN.items() for number in list(range(20)) * times]
EVENTS += [("stop", number) for number in range(5)]


@seeded(200)
@given(SETUPS, st.lists(st.sampled_from(EVENTS), min_size=30, max_size=80))
def test_each_request_is_answered_exactly_once(setup, events):
    async def main():
        world = World(setup)
        for deployment in world.deployments:
            await world.starting(deployment)
        for name, number in events:
            if waiting := getattr(world, name)(number):
                await waiting
            world.check_the_counters()
        await world.finish()

    run_in_simulated_time(main())


def test_stopping_while_replaced_workers_finish_leaves_no_stray_error():
    async def main():
        world = World(Setup(1, 1, 1, 0, "always", Scaling()))
        await world.starting(deployment := world.deployments[0])
        world.submit(0)
        await world.starting(deployment)
        await world.stop(0)
        await world.finish()

    run_in_simulated_time(main())


def test_a_start_ends_if_its_deployment_is_stopped():
    async def main():
        world = World(Setup(1, 1, 1, 0, "always", Scaling()))
        await world.replace_the_replicas(0)
        await world.stop(0)
        with pytest.raises(SetupError, match="it was stopped"):
            await world.changes[0]

    run_in_simulated_time(main())


def test_the_last_worker_stays_for_background_work_that_waits_for_a_core():
    async def main():
        world = World(Setup(1, 1, 1, 0, "always", Scaling(0, 2, idle_seconds=0.2)))
        for deployment in world.deployments:
            await world.starting(deployment)
        world.submit(4)  # The other deployment takes the only core.
        world.submit_in_the_background(0)
        await asyncio.sleep(0.45)
        await world.finish()
        assert all(ticket.is_answered for ticket in world.tickets.values())

    run_in_simulated_time(main())
