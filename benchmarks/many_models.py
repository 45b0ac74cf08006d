"""100 models under a memory budget that holds about a tenth of them. See docs/operate/reliability.md."""

import argparse
import asyncio
import json
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import uvloop
from light_client import Http
from results import markdown
from under_test import UnderTest, megabytes, milliseconds, new_folder, started

from haizen.host import cpu

WIDTH = 1000
FUNCTION = """
import numpy as np

TABLE = np.full(({rows}, {width}), {number}, np.float32) + np.arange({rows}, dtype=np.float32)[:, None]

def predict(row: int) -> float:
    return float(TABLE[row].max())
"""
GRAPH = """<ir_version: 8, opset_import: ["" : 17]> lookup (int64[N] row) => (float[N] y) {
    found = Gather(table, row)
    y = ReduceMax<axes = [1], keepdims = 0>(found)
}"""


def write_model(folder: Path, number: int, is_a_graph: bool) -> Path:
    """A table of 4 to 64 MB. Its answer for a row is the row's number plus 100,000 times its own."""
    rows, offset = 1000 * 2 ** (number % 5), 100_000 * number
    if not is_a_graph:
        (file := folder / f"m{number}.py").write_text(FUNCTION.format(rows=rows, width=WIDTH, number=offset))
        return file
    table = np.full((rows, WIDTH), offset, np.float32) + np.arange(rows, dtype=np.float32)[:, None]
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, file := folder / f"m{number}.onnx")
    return file


class Peaks(threading.Thread):
    """The workers' memory, measured from outside the server."""

    def __init__(self, server: UnderTest) -> None:
        super().__init__(daemon=True)
        self._server, self.is_over = server, threading.Event()
        self.rss = self.pss = self.workers = 0.0
        self.start()

    def run(self) -> None:
        while not self.is_over.is_set():
            workers = self._server.workers()
            self.pss, self.workers = max(self.pss, megabytes(workers, "pss")), max(self.workers, len(workers))
            for _ in range(5):
                self.rss = max(self.rss, megabytes(workers, "rss"))
                time.sleep(0.01)

    def finish(self) -> list[str]:
        self.is_over.set()
        self.join()
        return [f"{self.rss:.0f}", f"{self.pss:.0f}", f"{self.workers:.0f}"]


async def ask(client: Http, number: int, row: int) -> float:
    start = time.monotonic()
    reply = await client.post(f"/predict/m{number}", json.dumps({"instances": [row]}).encode())
    if reply.status != 200 or json.loads(reply.body) != {"predictions": [100_000 * number + row]}:
        raise RuntimeError(f"m{number} answered row {row} with {reply}")
    return time.monotonic() - start


async def one_by_one(server: UnderTest, count: int) -> dict[str, list[float]]:
    """In the order of their start, so each was evicted long ago."""
    client, times = Http(server.port), {"cold": [], "warm": []}
    for number in range(count):
        times["cold"].append(await ask(client, number, number))
        times["warm"] += [await ask(client, number, row) for row in range(5)]
    return times


async def together(server: UnderTest, count: int, clients: int, seconds: float) -> dict[str, list[float]]:
    """The nth model gets a share of 1/n, as in real traffic."""
    client, chance, times = Http(server.port), random.Random(0), []
    shares, until = [1 / (number + 1) for number in range(count)], time.monotonic() + seconds

    async def keep_asking() -> None:
        while time.monotonic() < until:
            times.append(await ask(client, chance.choices(range(count), shares)[0], chance.randrange(1000)))

    await asyncio.gather(*(keep_asking() for _ in range(clients)))
    return {"mixed": times}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100, choices=range(1, 161), metavar="N")
    parser.add_argument(
        "--graphs", type=int, default=20, help="how many are ONNX graphs; the rest are Python"
    )
    parser.add_argument("--budget-mb", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30, help="of mixed traffic")
    options = parser.parse_args(arguments)
    count = options.models
    graphs = set(random.Random(0).sample(range(count), min(options.graphs, count)))
    memory = [["phase", "seconds", "peak RSS, MB", "peak PSS, MB", "most workers"]]
    times: dict[str, list[float]] = {}
    phases = {
        "start-up": lambda: server.wait_until_ready(),
        "one by one": lambda: uvloop.run(one_by_one(server, count)),
        f"{options.clients} clients": lambda: uvloop.run(
            together(server, count, options.clients, options.seconds)
        ),
    }
    with new_folder() as folder:
        files = [write_model(folder, number, number in graphs) for number in range(count)]
        with started(folder, *files, "--memory-budget-mb", options.budget_mb) as server:
            for name, phase in phases.items():
                print(name, file=sys.stderr)
                peaks, start = Peaks(server), time.monotonic()
                times |= phase() or {}
                memory.append([name, f"{time.monotonic() - start:.0f}", *peaks.finish()])
            needed, evictions = (
                server.metric("haizen_memory_needed_bytes"),
                server.metric("haizen_evictions_total"),
            )
            front = megabytes([server.process], "rss")
    latency = [["requests", "count", "p50 ms", "p99 ms", "slowest ms"]]
    latency += [
        [name, f"{len(each):,}", *(milliseconds(each, q) for q in (0.5, 0.99, 1))]
        for name, each in times.items()
    ]
    is_met = max(float(row[2]) for row in memory[1:]) <= options.budget_mb
    print(f"{cpu.name()}, {cpu.cores()} cores\n\n{markdown(memory)}\n\n{markdown(latency)}\n")
    print(f"{count} models need {needed / 1e6:,.0f} MB. {evictions:,.0f} evictions. Front: {front:.0f} MB.")
    print(f"Every answer was right. Workers within {options.budget_mb:,} MB: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
