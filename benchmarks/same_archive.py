"""One .mar, with its handler on PyTorch, under TorchServe and under `haizen torchserve`."""

import statistics
import sys
import time

import servers
from load import WORK, Workload, run_wrk
from results import TORCHSERVE, markdown

HAIZEN = "haizen-torchserve"
# Each measure, and whether more of it is better.
_MEASURES = {
    "req/s, 8 clients": True,
    "p50 ms, 1 client": False,
    "s to the first answer": False,
    "peak MB (PSS)": False,
}


def measure(server: servers.Server, photos: list, seconds: int) -> list[float]:
    """Each server runs alone, so that it shares no memory with another."""
    loaded, single = Workload("small", 8, photos), Workload("single", 1, photos)
    try:
        started = time.monotonic()
        server.start(photos[0], "image/jpeg")
        start_seconds, memory = time.monotonic() - started, []
        run_wrk(server, loaded, 2 * seconds, memory)  # Also the warm-up, for the JVM and for TorchScript.
        rate = run_wrk(server, loaded, 2 * seconds)["per_second"]
        return [rate, run_wrk(server, single, seconds)["p50_ms"], start_seconds, max(memory)]
    finally:
        server.stop()


def compare(photos: list, counts: list[int], cores: int, rounds: int, seconds: int) -> str:
    figures: dict[tuple[str, int], list[list[float]]] = {}
    for turn in range(rounds):
        print(f"the same archive, round {turn + 1} of {rounds}", file=sys.stderr)
        for count in counts:
            for name in (HAIZEN, TORCHSERVE)[:: -1 if turn % 2 else 1]:
                server = servers.torchserve(name, WORK, "resnet50", count, cores, is_haizen=name == HAIZEN)
                figures.setdefault((name, count), []).append(measure(server, photos, seconds))
    rows = [["measure", "workers", HAIZEN, TORCHSERVE, "ratio", "range over rounds", "better"]]
    for column, (title, wants_more) in enumerate(_MEASURES.items()):
        for count in counts:
            ours, theirs = ([each[column] for each in figures[name, count]] for name in (HAIZEN, TORCHSERVE))
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            ratio, medians = (
                statistics.median(ratios),
                (f"{statistics.median(e):,.1f}" for e in (ours, theirs)),
            )
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append(
                [
                    title,
                    str(count),
                    *medians,
                    f"{ratio:.2f}x",
                    spread,
                    "yes" if (ratio > 1) == wants_more else "NO",
                ]
            )
    return markdown(rows)
