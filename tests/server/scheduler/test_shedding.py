"""Which requests a busy model refuses. The deployment is real; its replicas and the clock are not."""

import argparse
import asyncio
import itertools
import random
import sys
import time

import pytest
from simulation import FakeReplica, run_in_simulated_time

from haizen.cli.limits import add_limit_arguments, limits_of
from haizen.core.errors import Cancelled, DeadlineExceeded, Overloaded
from haizen.core.messages import Request, Result
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Description, Signature
from haizen.core.settings import Limits, Scaling
from haizen.server.scheduler.cores import CoreBudget
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.idle_capacity import IdleCapacity
from haizen.server.scheduler.load_shedding import LoadShedder
from haizen.server.scheduler.stream import Stream
from haizen.server.telemetry.metrics import Metrics


async def model(seconds, lanes=1, max_batch=1, workers=(1, 1)):
    """`seconds` gives a batch's time from its size."""
    deployment = Deployment("m", Limits(), CoreBudget(sys.maxsize), IdleCapacity(1), Metrics())
    deployment.shedder = LoadShedder("m", Limits())
    description = Description((Signature("m", "text", "stream"),), max_batch)

    def finish(replica, queued_requests):
        replica.batches.remove(queued_requests)
        replica.free_lanes += 1
        deployment.on_results(replica, queued_requests, [Result(200, [], b"") for _ in queued_requests])

    def on_run(replica, queued_requests):
        asyncio.get_running_loop().call_later(seconds(len(queued_requests)), finish, replica, queued_requests)

    await deployment.start(lambda: FakeReplica(description, lanes, on_run, False), Scaling(*workers))
    return deployment


async def status(deployment, timeout, hangs_up_after=None):
    try:
        queued = deployment.submit(Request(b"", []), timeout)
        if hangs_up_after:
            asyncio.get_running_loop().call_later(
                hangs_up_after, deployment.abandon, queued, Cancelled("left")
            )
        return (await queued.result).status
    except (Overloaded, DeadlineExceeded, Cancelled) as error:
        return error.status


async def burst(deployment, count, timeout=120):
    return await asyncio.gather(*(status(deployment, timeout) for _ in range(count)))


def in_turn(*seconds):
    """The last is repeated."""
    each = itertools.chain(seconds, itertools.repeat(seconds[-1]))
    return lambda _: next(each)


@pytest.mark.parametrize("lanes", [4, 32])
@pytest.mark.parametrize("warm_calls", [0, 50])
def test_slow_first_calls_do_not_flush_the_queue(lanes, warm_calls):
    async def main():
        first = [15] + [0.01] * warm_calls + [15] * (lanes - 1)
        deployment = await model(in_turn(*first, 0.01), lanes)
        for _ in range(warm_calls + bool(warm_calls)):  # These use only one lane.
            await burst(deployment, 1)
        assert await burst(deployment, 200, 29) == [200] * 200

    run_in_simulated_time(main())


def test_small_batches_do_not_understate_what_full_ones_can_do():
    async def main():
        deployment = await model(in_turn(0.2), max_batch=32)
        light = []
        for _ in range(30):
            light.append(asyncio.create_task(status(deployment, 120)))
            await asyncio.sleep(0.195)
        assert await burst(deployment, 64, 2) == [200] * 64

    run_in_simulated_time(main())


def test_workers_that_may_be_added_count_for_a_burst():
    async def main():
        deployment = await model(in_turn(1), workers=(1, 8))
        for _ in range(6):  # Each overlaps the last too briefly to add a worker.
            last = asyncio.create_task(status(deployment, 120))
            await asyncio.sleep(0.99)
        assert len(deployment.pool.slots) == 1
        assert [*await burst(deployment, 300), await last] == [200] * 301

    run_in_simulated_time(main())


@pytest.mark.parametrize(("slow_runs", "pause"), [(3, 0), (3, 3600), (24, 11)])
def test_earlier_slow_runs_are_not_held_against_a_request(slow_runs, pause):
    async def main():
        deployment = await model(in_turn(*[0.05] * 22, *[10] * slow_runs, 0.05))
        await burst(deployment, 23 + slow_runs, 1000)
        await asyncio.sleep(pause)
        assert await burst(deployment, 10, 2) == [200] * 10

    run_in_simulated_time(main())


def test_a_burst_is_refused_only_the_part_that_cannot_fit():
    async def main():
        deployment = await model(in_turn(0.1))
        await burst(deployment, 10)
        statuses = await burst(deployment, 60, 4.05)
        assert (statuses[:40], statuses[41:]) == ([200] * 40, [429] * 19)

    run_in_simulated_time(main())


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("kind", ["even", "uneven", "batches", "lanes"])
def test_ten_times_capacity_leaves_nine_tenths_of_the_peak(kind, is_declared):
    chance = random.Random(0)
    seconds, options, peak = {
        "even": (in_turn(0.05), {}, 20),
        "uneven": (lambda _: chance.choice([0.02, 0.02, 0.02, 0.14]), {}, 20),
        "batches": (lambda size: 0.04 + 0.04 * size, {"max_batch": 4}, 20),
        "lanes": (in_turn(0.2), {"lanes": 2, "workers": (1, 2)}, 20),
    }[kind]

    async def main():
        deployment, asked = await model(seconds, **options), []
        await burst(deployment, 8)
        end = time.monotonic() + 40
        while time.monotonic() < end:
            asked.append(asyncio.create_task(status(deployment, *((2,) if is_declared else (120, 2)))))
            await asyncio.sleep(chance.expovariate(10 * peak))
        assert sum(each.done() and each.result() == 200 for each in asked) >= 0.9 * peak * 40
        await asyncio.gather(*asked)

    run_in_simulated_time(main())


@pytest.mark.parametrize(("rate", "gulp"), [(48_000, 4800), (48_000, 144_000), (2000, 4800), (0, 4800)])
def test_only_a_stream_that_is_not_read_is_dropped_for_others(rate, gulp):
    async def main():
        stream, size = Stream(lambda _: None, lambda error: stream.end(error), lambda: True), 0
        for _ in range(300):
            stream.put(bytes(4800))
        async for chunk in stream:
            size += len(chunk)
            if size % gulp == 0:
                await asyncio.sleep(gulp / rate if rate else 5)
            if size == 300 * 4800:
                break
        assert bool(stream.failure) == (not rate)

    run_in_simulated_time(main())


def test_shedding_can_be_turned_off(capsys):
    add_limit_arguments(parser := argparse.ArgumentParser())
    parser.set_defaults(ray=None)
    assert limits_of(parser.parse_args([])).sheds_load
    assert not limits_of(parser.parse_args(["--no-load-shedding"])).sheds_load
    with pytest.raises(SystemExit):
        parser.parse_args(["--no-load-shedding", "--max-wait", "1"])
    assert "not allowed with" in capsys.readouterr().err


def test_a_maximum_alone_pins_no_model():
    assert not ModelSpec(max_workers=2).scaling().is_pinned
    assert ModelSpec(min_workers=1, max_workers=2).scaling().is_pinned
