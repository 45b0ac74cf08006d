"""An open loop at ten times capacity, then many slow clients. See docs/operate/reliability.md."""

import argparse
import asyncio
import itertools
import random
import struct
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import grpc
import overload_slow_clients
import uvloop
from light_client import Http, infer_method, infer_request
from results import markdown
from under_test import UnderTest, milliseconds, new_folder, started

from haizen.host import cpu

TARGET = 0.9
# It keeps one core busy, which leaves another for the front and for this script.
MODEL = """
import time
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.int64]) -> NDArray[np.int64]:
    until = time.process_time() + {seconds}
    while time.process_time() < until:
        pass
    return 3 * x + 1
"""
Ask = Callable[[int], Awaitable[int | None]]  # Gives the model's answer, or None for a refusal.


@dataclass
class Outcomes:
    useful: list[float] = field(default_factory=list)  # Each one's seconds.
    refused: list[float] = field(default_factory=list)
    late: int = 0
    answered_at: list[float] = field(default_factory=list)

    async def add(self, ask: Ask, number: int, due: float, deadline: float) -> None:
        """Time counts from when the request was due, so a generator that falls behind hides nothing."""
        try:
            async with asyncio.timeout(due + deadline - time.monotonic()):
                answer = await ask(number)
        except TimeoutError:
            self.late += 1
            return
        if answer not in (None, 3 * number + 1):
            raise RuntimeError(f"request {number} was answered {answer}")
        (self.refused if answer is None else self.useful).append(time.monotonic() - due)
        self.answered_at += [time.monotonic()] * (answer is not None)

    def rate(self, start: float, seconds: float) -> float:
        """What is left in the queue when the load ends does not count."""
        return sum(each <= start + seconds for each in self.answered_at) / seconds


def over_http(client: Http, headers: dict[str, float]) -> Ask:
    async def ask(number: int) -> int | None:
        reply = await client.post("/predict", b"[%d]" % number, headers)
        if reply.status == 504:
            raise TimeoutError
        if reply.status not in (200, 429):
            raise RuntimeError(f"request {number} got {reply}")
        return int(reply.body.strip(b"[]\n")) if reply.status == 200 else None

    return ask


def over_grpc(channel: grpc.aio.Channel, deadline: float) -> Ask:
    infer = infer_method(channel)

    async def ask(number: int) -> int | None:
        try:
            reply = await infer(
                infer_request("model", "INT64", [1], struct.pack("q", number)), timeout=deadline
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                return None
            raise TimeoutError if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else error from None
        return struct.unpack("q", reply.raw_output_contents[0])[0]

    return ask


async def peak_rate(ask: Ask, seconds: float) -> float:
    outcomes, numbers, start = Outcomes(), itertools.count(), time.monotonic()

    async def client() -> None:
        while time.monotonic() < start + seconds:
            await outcomes.add(ask, next(numbers), time.monotonic(), 60)

    await asyncio.gather(*(client() for _ in range(4)))
    return outcomes.rate(start, seconds)


async def open_loop(ask: Ask, rate: float, seconds: float, deadline: float) -> tuple[Outcomes, float]:
    outcomes, chance, numbers = Outcomes(), random.Random(0), itertools.count()
    start = due = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while (due := due + chance.expovariate(rate)) < start + seconds:
            await asyncio.sleep(due - time.monotonic())
            requests.create_task(outcomes.add(ask, next(numbers), due, deadline))
    return outcomes, outcomes.rate(start, seconds)


async def overload(server: UnderTest, way: str, options: argparse.Namespace) -> tuple[list[str], bool]:
    client = Http(server.port)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        headers = {"X-Request-Timeout": options.deadline} if way == "declared" else {}
        ask = over_grpc(channel, options.deadline) if way == "grpc" else over_http(client, headers)
        peak = await peak_rate(ask, options.seconds / 4)
        outcomes, rate = await open_loop(ask, options.times * peak, options.seconds, options.deadline)
    client.close()
    figures = [
        f"{peak:.1f}",
        f"{rate:.1f}",
        f"{rate / peak:.1%}",
        f"{len(outcomes.refused):,}",
        f"{outcomes.late:,}",
    ]
    for seconds in (outcomes.refused, outcomes.useful):
        figures.append(f"{milliseconds(seconds, 0.5)} / {milliseconds(seconds, 0.99)}")
    return figures, rate >= TARGET * peak


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="of overload, for each row")
    parser.add_argument("--times", type=float, default=10, help="arrivals, as a multiple of the capacity")
    parser.add_argument("--deadline", type=float, default=2, help="seconds after which a client hangs up")
    parser.add_argument("--model-ms", type=float, default=50)
    parser.add_argument(
        "--crowd", type=int, default=5000, help="slow clients; the server has descriptors for 4,096"
    )
    parser.add_argument("--part", choices=("overload", "slow"))
    options = parser.parse_args(arguments)
    print(f"{cpu.name()}, {cpu.cores()} cores\n", flush=True)
    cases = [
        ("HTTP, X-Request-Timeout", "declared", []),
        ("HTTP, clients just hang up", "silent", []),
        ("gRPC, with a deadline", "grpc", []),
        ("HTTP, --max-wait 0.25", "silent", ["--max-wait", 0.25]),
    ]
    rows = [["clients", "peak, req/s", "useful, req/s", "of the peak", "refused", "late"]]
    rows[0] += ["refusals, p50 / p99 ms", "answers, p50 / p99 ms"]
    has_passed = True
    for name, way, flags in cases if options.part != "slow" else ():
        print(name, file=sys.stderr)
        with new_folder() as folder:
            (model := folder / "model.py").write_text(MODEL.format(seconds=options.model_ms / 1000))
            with started(folder, model, *flags) as server:
                server.wait_until_ready()
                figures, is_met = uvloop.run(overload(server, way, options))
        rows.append([name, *figures])
        has_passed &= is_met
    if options.part != "slow":
        print(f"{markdown(rows)}\n\nAt least {TARGET:.0%} of the peak: {'met' if has_passed else 'MISSED'}\n")
    if options.part != "overload":
        has_passed &= overload_slow_clients.report(options.limiter, options.seconds / 4)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
