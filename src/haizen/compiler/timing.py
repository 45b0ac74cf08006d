"""Time a build, and find the use of cores and the batch size that suit it on this machine."""

import itertools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from haizen.bundles.loading import LoadedBuild
from haizen.core.tensors import Tensors

SEARCHED_BATCH_SIZES = (4, 16, 64)
# Timings on a busy machine wander by several percent, so the costlier choice must win by more.
WORTHWHILE_GAIN = 1.1
_ROUNDS = 3
_MAX_BATCH_SECONDS = 0.25
# Below this, a request's time is mostly Python's, and threads would only take turns.
_MIN_PARALLEL_SECONDS = 0.0002


@dataclass(frozen=True)
class Speed:
    latency: float
    per_second: float
    lanes: int
    wide: bool
    max_batch: int


def measure(build: LoadedBuild, inputs: Sequence[Tensors], cores: int, batch_sizes: Sequence[int]) -> Speed:
    """`build` has a lane for each core. `batch_sizes` are those known to keep the answers."""
    spread, narrow = _latency(build, inputs, alone=True), _latency(build, inputs, alone=False)
    wide = cores == 1 or spread * WORTHWHILE_GAIN < narrow
    latency = spread if wide else narrow
    seconds = min(max(30 * latency, 0.03), 0.3)

    # Decoding a photo is not timed here, and always gains from lanes.
    decodes = build.task.signature.takes == "image"
    lanes = cores if decodes or latency > _MIN_PARALLEL_SECONDS else 1
    rate = _rate(build, inputs, lanes, 1, seconds, alone=wide and lanes == 1)
    if not decodes and rate * WORTHWHILE_GAIN < 1 / latency:
        lanes, rate = 1, 1 / latency

    max_batch = 1
    for size in batch_sizes:
        batched = _rate(build.with_max_batch(size), inputs, lanes, size, seconds, alone=wide and lanes == 1)
        if batched < rate * WORTHWHILE_GAIN or size * lanes / batched > _MAX_BATCH_SECONDS:
            break
        max_batch, rate = size, batched
    return Speed(latency, rate, lanes, wide, max_batch)


def _latency(build: LoadedBuild, inputs: Sequence[Tensors], alone: bool) -> float:
    """The mean over the inputs of each one's median time."""
    build.run(inputs[:1], alone)
    times: list[list[float]] = [[] for _ in inputs]
    deadline = time.perf_counter() + 0.3
    while len(times[0]) < _ROUNDS or (time.perf_counter() < deadline and len(times[0]) < 50):
        for feeds, taken in zip(inputs, times, strict=True):
            start = time.perf_counter()
            build.run([feeds], alone)
            taken.append(time.perf_counter() - start)
    return statistics.mean(map(statistics.median, times))


def _rate(
    build: LoadedBuild, inputs: Sequence[Tensors], lanes: int, batch: int, seconds: float, alone: bool
) -> float:
    """The best round counts, since a neighbour on the machine only ever slows one down."""
    instances = list(itertools.islice(itertools.cycle(inputs), max(batch, len(inputs))))

    def one_lane(seconds: float) -> float:
        start, done = time.perf_counter(), 0
        while not done or time.perf_counter() - start < seconds:
            done += len(build.run_all(instances, alone))
        return done / (time.perf_counter() - start)

    with ThreadPoolExecutor(lanes) as pool:
        return max(sum(pool.map(one_lane, [seconds] * lanes)) for _ in range(_ROUNDS))
