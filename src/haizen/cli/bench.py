"""The command `haizen bench`."""

import argparse
import math

from haizen.cli.flags import number
from haizen.cli.options import SOURCE_HELP, add_compile_arguments

_IN_WORDS = {"stdev": "standard deviation", "p25": "first quartile", "p50": "median", "p75": "third quartile"}
_BINS, _BAR = 10, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="SOURCE_OR_URL", help=f"a running server's URL, or {SOURCE_HELP}")
    parser.add_argument("files", nargs="+", metavar="FILE", help="request bodies, sent in turn")
    parser.add_argument(
        "-n", "--runs", type=number(int, 2), default=100, help="timed requests (default: 100)"
    )
    parser.add_argument("-c", "--clients", type=number(int, 1, 1024), default=1, help="at once (default: 1)")
    parser.add_argument(
        "--warmup", type=number(int, 0), default=10, help="untimed requests first (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print the statistics as JSON")
    add_compile_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import json

    import uvloop

    seconds, elapsed = uvloop.run(_measure(arguments))
    times = [1000 * each for each in seconds]
    figures, bars = _statistics(times, elapsed), _histogram(times)
    if arguments.json:
        histogram = [{"from_ms": low, "to_ms": high, "count": count} for low, high, count in bars]
        counts = {"runs": arguments.runs, "clients": arguments.clients}
        print(json.dumps(counts | figures | {"histogram": histogram}))
        return 0
    print(
        f"{arguments.runs} requests, {arguments.clients} at once: {figures.pop('per_second'):,.1f} a second"
    )
    for key, value in figures.items():
        name, _, unit = key.rpartition("_")
        shown = f"{value:10.2f}" if unit == "ms" else f"{value:10.4g}"
        print(f"  {name:<9}{shown} {unit.replace('2', '^2')}  {_IN_WORDS.get(name, '')}".rstrip())
    print()
    most = max(count for _, _, count in bars)
    for low, high, count in bars:
        print(f"  {low:9.2f} to {high:9.2f} ms {count:7} {'#' * math.ceil(_BAR * count / most)}".rstrip())
    return 0


async def _measure(arguments: argparse.Namespace) -> tuple[list[float], float]:
    """Returns the seconds that each request took, and the seconds that the whole run took."""
    import asyncio
    import itertools
    import time

    from haizen.cli.target import connect, read_request
    from haizen.client.connection import failure_message
    from haizen.core.errors import SetupError

    requests = [(file, read_request(file)) for file in arguments.files]
    async with connect(arguments, arguments.clients) as send:

        async def run_all(count: int) -> list[float]:
            turns = itertools.islice(itertools.cycle(requests), count)
            seconds: list[float] = []

            async def client() -> None:
                for file, request in turns:
                    start = time.perf_counter()
                    result = await send(request)
                    seconds.append(time.perf_counter() - start)
                    if result.status != 200:  # Errors are quick, and would flatter the figures.
                        raise SetupError(f"{file}: {failure_message(result)}")

            await asyncio.gather(*(client() for _ in range(arguments.clients)))
            return seconds

        await run_all(arguments.warmup)
        start = time.perf_counter()
        return await run_all(arguments.runs), time.perf_counter() - start


def _statistics(times: list[float], elapsed: float) -> dict[str, float]:
    import statistics

    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    return {
        "per_second": len(times) / elapsed,
        "mean_ms": statistics.mean(times),
        "variance_ms2": statistics.variance(times),
        "stdev_ms": statistics.stdev(times),
        "min_ms": min(times),
        **{f"p{rank}_ms": percentiles[rank - 1] for rank in (25, 50, 75, 90, 99)},
        "max_ms": max(times),
    }


def _histogram(times: list[float]) -> list[tuple[float, float, int]]:
    """Makes equal bins up to the 99th percentile and one for the rest, so that outliers flatten nothing."""
    ordered = sorted(times)
    low, high = ordered[0], ordered[math.ceil(0.99 * len(times)) - 1]
    width = (high - low) / _BINS or 1e-9
    bins = [min(int((each - low) / width), _BINS - 1) for each in ordered if each <= high]
    bars = [(low + n * width, low + (n + 1) * width, bins.count(n)) for n in range(_BINS)]
    return bars + [(high, ordered[-1], len(times) - len(bins))] * (len(bins) < len(times))
