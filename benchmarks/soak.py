"""Five models on every protocol, with bad input, kills and swaps. See docs/operate/reliability.md."""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import random
import shutil
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import grpc
import psutil
import soak_models
import uvloop
from light_client import Http, request_bytes
from results import markdown
from soak_protocols import WAYS, Clients, Wrong
from under_test import UnderTest, megabytes, new_folder, started

import haizen
from haizen.host import cpu

HANG_SECONDS, CHANGE_SECONDS = 60, 300
EARLY, LATE = (0.15, 0.35), (0.8, 1.0)  # Shares of the run.
NOT_JSON = (b"", b"{", b'{"instances": [[1, 2]', b"\xff\xfe\x00", b"[" * 5000, b'{"instances": [["a", {}]]}')


@dataclass
class Versions:
    """Those of one endpoint, in the order in which they got the traffic."""

    order: list[int] = field(default_factory=list)
    settled: int = 0  # The index of the last one whose change has been acknowledged.

    @property
    def is_new(self) -> bool:
        return len(self.order) > 1 and self.order[-1] > max(self.order[:-1])


class Soak:
    def __init__(self, server: UnderTest, options: argparse.Namespace) -> None:
        self.server, self.options, self.chance = server, options, random.Random(options.seed)
        self.api = haizen.Client(server.url)
        self.versions = {name: Versions() for name in WAYS}
        self.answers: Counter[str] = Counter()  # By protocol.
        self.events: Counter[str] = Counter()
        self.faults: list[str] = []
        self.samples: list[tuple[float, dict[str, float]]] = []
        self.slowest = 0.0
        self._numbers, self._killed_at = itertools.count(), -math.inf

    async def run(self) -> None:
        for name in WAYS:
            await self.deploy(name)
        self.events.clear()
        self._start, self._seconds = time.monotonic(), 60 * self.options.minutes
        async with grpc.aio.insecure_channel(f"127.0.0.1:{self.server.grpc_port}") as channel:
            clients = [
                self.client(Clients(Http(self.server.port), channel)) for _ in range(self.options.clients)
            ]
            await asyncio.gather(self.disturb(), *clients)

    @property
    def progress(self) -> float:
        return 1 if len(self.faults) >= 20 else (time.monotonic() - self._start) / self._seconds

    @contextlib.asynccontextmanager
    async def judged(self, what: str, seconds: float):
        try:
            async with asyncio.timeout(seconds):
                yield
        except Exception as error:
            problem = f"no end within {seconds} s" if isinstance(error, TimeoutError) else repr(error)[:600]
            self.faults.append(f"{what}: {problem}")
            print(f"FAULT {self.faults[-1]}", file=sys.stderr)

    async def client(self, clients: Clients) -> None:
        acts, shares = (
            (self.ask, self.ask_badly, self.send_junk, self.hang_up, self.break_off),
            (88, 4, 3, 4, 1),
        )
        due = time.monotonic()
        while self.progress < 1:
            name = self.chance.choice(list(WAYS))
            protocol, (act,) = self.chance.choice(list(WAYS[name])), self.chance.choices(acts, shares)
            async with self.judged(f"{act.__name__}, {name}, {protocol}", HANG_SECONDS):
                await act(clients, name, protocol)
            due = max(
                due + self.chance.expovariate(self.options.rate / self.options.clients), time.monotonic()
            )
            await asyncio.sleep(due - time.monotonic())
        clients.http.close()

    async def ask(self, clients: Clients, name: str, protocol: str) -> None:
        row = [1 + part for part in divmod(next(self._numbers), 10_000)]  # Its products are exact in float32.
        versions, start = self.versions[name], time.monotonic()
        oldest = versions.settled
        answer = await WAYS[name][protocol](clients, name, row)
        self.slowest = max(self.slowest, time.monotonic() - start)
        if answer.status != 200 or answer.row != [number * answer.version for number in row]:
            raise Wrong(f"{row} got {answer}")
        if answer.version not in versions.order[oldest:]:
            raise Wrong(
                f"version {answer.version} answered, when the traffic was with {versions.order[oldest:]}"
            )
        if answer.is_cut and self._killed_at < start - 1:
            raise Wrong("a stream was cut off though no worker was killed")
        self.events["streams that a kill cut off"] += answer.is_cut
        self.answers[protocol] += 1

    async def ask_badly(self, clients: Clients, name: str, protocol: str) -> None:
        name, protocol = ("graph", "native") if name == "handler" else (name, protocol)  # It checks nothing.
        answer = await WAYS[name][protocol](clients, name, [1, 2, 3])
        if answer.status != 400:
            raise Wrong(f"a row of three got {answer}")
        self.events["bad requests refused"] += 1

    async def send_junk(self, clients: Clients, name: str, protocol: str) -> None:
        path = self.chance.choice(("/predict/{}", "/v1/models/{}:predict", "/v2/models/{}/infer"))
        body = self.chance.choice(NOT_JSON)
        reply = await clients.http.post(path.format("nobody" if name == "handler" else name), body)
        if not (400 <= reply.status < 500 and reply.is_whole):
            raise Wrong(f"{body[:40]} at {path} got {reply}")
        self.events["bad requests refused"] += 1

    async def hang_up(self, clients: Clients, name: str, protocol: str) -> None:
        try:
            async with asyncio.timeout(self.chance.uniform(0.001, 0.004)):
                await self.ask(clients, name, protocol)
        except TimeoutError:
            self.events["clients that hung up"] += 1

    async def break_off(self, clients: Clients, name: str, protocol: str) -> None:
        whole = request_bytes(f"/predict/{name}", b"[1, 2]".ljust(200))
        _, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(whole[: self.chance.randrange(len(whole))])
        writer.close()
        self.events["clients that hung up"] += 1

    async def disturb(self) -> None:
        """One thing at a time, so that each sample finds the same models at rest."""
        names, reported = itertools.cycle(WAYS), 0
        for turn in itertools.count():
            await asyncio.sleep(self.options.pause)
            if self.progress >= 1:
                return
            self.samples.append((self.progress, await asyncio.to_thread(self.sample)))
            if reported < (reported := int(self.progress * self.options.minutes)):
                print(
                    f"minute {reported}: {self.answers.total():,} answers, {self.samples[-1][1]}",
                    file=sys.stderr,
                )
            async with self.judged("a kill or a change of version", CHANGE_SECONDS):
                if turn % 2:
                    await self.kill()
                else:
                    name = next(names)
                    is_back = self.versions[name].is_new and self.chance.random() < 0.6
                    await (self.roll_back if is_back else self.deploy)(name)

    async def kill(self) -> None:
        """The next disturbance waits for the replacement, since a request is retried only once."""
        before = self.server.metric("haizen_worker_restarts_total")
        self._killed_at = time.monotonic()
        self.chance.choice(self.server.workers()).kill()
        self.events["workers killed"] += 1
        while await asyncio.to_thread(self.server.metric, "haizen_worker_restarts_total") == before:
            await asyncio.sleep(0.1)
        await asyncio.to_thread(self.server.wait_until_ready)

    async def deploy(self, name: str) -> None:
        number = max(self.versions[name].order, default=0) + 1
        source = soak_models.write(root := self.server.folder / "sources", name, number)
        await self.change(name, number, self.api.deploy, name, source)
        shutil.rmtree(root)  # A version runs from its own copy.
        self.events["versions deployed"] += 1

    async def roll_back(self, name: str) -> None:
        await self.change(name, self.versions[name].order[-2], self.api.rollback, name)
        self.events["versions rolled back"] += 1

    async def change(self, name: str, number: int, call, *arguments: str) -> None:
        versions = self.versions[name]
        versions.order.append(number)
        await asyncio.to_thread(call, *arguments)
        versions.settled = len(versions.order) - 1

    def sample(self) -> dict[str, float]:
        front, others = self.server.process, self.server.process.children(recursive=True)
        descriptors = 0
        for each in (front, *others):
            with contextlib.suppress(psutil.NoSuchProcess):
                descriptors += each.num_fds()
        return {
            "front, MB": round(megabytes([front], "rss"), 1),
            "workers, MB": round(megabytes(others, "pss"), 1),
            "descriptors": descriptors,
            "processes": 1 + len(others),
            "front's threads": front.num_threads(),
            "temporary files": sum(
                len(folders + files) for _, folders, files in os.walk(self.server.folder / "tmp")
            ),
        }

    def growth(self) -> list[list[str]]:
        """Adds a fault for whatever grew by more than it may."""
        rows = [["median of", "early", "late", "may grow by"]]
        for name in self.samples[0][1] if self.samples else ():
            windows = [
                [each[name] for at, each in self.samples if low <= at <= high] for low, high in (EARLY, LATE)
            ]
            if not all(windows):
                break
            early, late = map(statistics.median, windows)
            # Each client may have one more connection, and asyncio keeps the threads that it once needed.
            counts = {"descriptors": self.options.clients, "front's threads": 4}
            # Python lets several MB of garbage gather between its full collections.
            allowed = 0.1 * early if name.endswith("MB") else counts.get(name, 0)
            rows.append([name, f"{early:g}", f"{late:g}", f"{allowed:.0f}"])
            self.faults += [f"{name} grew from {early:g} to {late:g}"] * (late > early + allowed)
        self.faults += ["the run was too short to measure growth"] * (len(rows) == 1)
        return rows

    def report(self) -> str:
        growth = self.growth()
        if any(fault.startswith("temporary files") for fault in self.faults):
            kept = self.server.folder / "tmp"
            self.faults[-1] += f": {[str(each.relative_to(kept)) for each in kept.rglob('*')][:40]}"
        if "Traceback" in (log := self.server.log):
            self.faults.append(f"the server's log has: {log[log.index('Traceback') :][:2000]}")
        counts = [("answers checked", self.answers.total())]
        counts += [(f"over {protocol}", count) for protocol, count in sorted(self.answers.items())]
        counts += [*sorted(self.events.items()), ("wrong answers, hangs and other faults", len(self.faults))]
        rows = [
            [f"{self.options.minutes:g} minutes", "count"],
            *([name, f"{count:,}"] for name, count in counts),
        ]
        lines = [f"{cpu.name()}, {cpu.cores()} cores", markdown(rows), markdown(growth)]
        lines.append(f"The slowest answer took {self.slowest:.2f} s.")
        return "\n\n".join([*lines, "\n".join(["FAILED", *self.faults]) if self.faults else "Passed."])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rate", type=float, default=200, help="requests a second at most, of all clients")
    parser.add_argument("--pause", type=float, default=4, help="seconds between kills and changes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with new_folder() as folder, started(folder) as server:
        server.wait_until_ready()
        os.environ["HAIZEN_HOME"] = str(folder / "home")  # Where the client finds the server's key.
        soak = Soak(server, options)
        uvloop.run(soak.run())
        print(soak.report())
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
