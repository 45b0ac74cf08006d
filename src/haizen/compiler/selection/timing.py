"""Time a build, and find the use of cores and the batch size that suit it on this machine."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from haizen.core.tensors import Tensors
from haizen.host.cpu import is_in_the_background, is_timing_quick
from haizen.host.turns import turn_to_measure
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import Layout

SEARCHED_BATCH_SIZES = (2, 8, 32, 64)
# Timings on a busy machine wander by several percent, so the costlier choice must win by more.
WORTHWHILE_GAIN = 1.1
# A batch also costs memory, and makes each of its requests wait for all the others.
_WORTHWHILE_BATCH_GAIN = 1.3
# A batch of two costs less memory and waiting, and its requests share one trip through the front and the
# worker. An engine's run empties the CPU's caches, which makes that trip ten times as long as for a model
# that does nothing.
_WORTHWHILE_PAIR_GAIN, _TRIP_SECONDS, _MOST_SAVED_BY_A_TRIP = 1.05, 0.0025, 0.15
ROUNDS = 1 if is_timing_quick() else 5
# A batch that would take longer than this costs its first request too much to be worth timing.
MAX_BATCH_SECONDS = 0.5
# Below this, a request's time is mostly Python's, and threads would only take turns.
_MIN_PARALLEL_SECONDS = 0.0002
_SECONDS_FOR_A_MIX = 1.0  # For each build. A large model gets fewer turns, but at least two.


@dataclass(frozen=True)
class Speed:
    latency: float
    per_second: float
    lanes: int
    wide: bool
    max_batch: int
    run_tokens: int = 0


def typical_inputs(checks: Sequence[Check]) -> list[Tensors]:
    """Returns two samples of median size, or else the first two synthetic inputs."""
    samples = [check.feeds for check in checks if check.is_sample]
    samples.sort(key=lambda feeds: sum(array.size for array in feeds.values()))
    return (samples[len(samples) // 2 :] or [check.feeds for check in checks])[:2]


def side_by_side(
    rivals: Sequence[tuple[LoadedBuild, Layout]], inputs: Sequence[Tensors], mix: Sequence[Tensors] = ()
) -> list[tuple[float, float]]:
    """Returns each build's latency and its rate under load, in the layout that was found for it.

    The rate is for `mix`, if that is given.
    """
    if mix:
        lone = (partial(_lone_rate, build, inputs, not is_in_the_background()) for build, _ in rivals)
        rates = rates_on([(build, layout.lanes) for build, layout in rivals], mix)
        return [(1 / alone, rate) for alone, rate in zip(_race(lone), rates, strict=True)]
    if is_in_the_background():
        rates = _race(partial(_cpu_rate, build, inputs, layout.max_batch) for build, layout in rivals)
        return [(1 / rate, rate * layout.lanes) for rate, (_, layout) in zip(rates, rivals, strict=True)]
    latencies = [1 / rate for rate in _race(partial(_lone_rate, build, inputs, True) for build, _ in rivals)]
    loaded = (
        partial(_rate, build, inputs, layout.lanes, layout.max_batch, _turn(latency), layout.lanes == 1)
        for (build, layout), latency in zip(rivals, latencies, strict=True)
    )
    return list(zip(latencies, _race(loaded, 2 * ROUNDS), strict=True))


def rates_on(rivals: Sequence[tuple[LoadedBuild, int]], mix: Sequence[Tensors]) -> list[float]:
    """Returns each build's rate with its number of lanes, when each lane is given the whole mix at once."""

    spent = 0.0  # Only the measurements count, so that early answers between them do not cost rounds.

    def rate(build: LoadedBuild, lanes: int) -> float:
        nonlocal spent
        start = time.perf_counter()
        if is_in_the_background():
            found = lanes * _cpu_rate_of(build, mix)
        else:
            found = _rate(build, mix, lanes, len(mix), 0.01, lanes == 1)
        spent += time.perf_counter() - start
        return found

    runs, turns = [partial(rate, *each) for each in rivals], []
    for turn in range(ROUNDS * len(rivals)):
        if turn < 2 or spent < _SECONDS_FOR_A_MIX * len(rivals):
            turns += _take_turns(runs, 1)
    return [max(rates) for rates in zip(*turns, strict=True)]


def _turn(latency: float) -> float:
    """Seconds for one measurement under load."""
    return min(max(30 * latency, 0.01), 0.15)


def measure(build: LoadedBuild, inputs: Sequence[Tensors], cores: int, batch_sizes: Sequence[int]) -> Speed:
    """Times a build, and finds its best lanes and batch size.

    `build` must have a lane for each core, and `batch_sizes` are the sizes that may be tried.
    """
    if is_in_the_background():
        return _by_cpu_time(build, inputs, cores, batch_sizes)
    spread, narrow = (
        1 / rate for rate in _race(partial(_lone_rate, build, inputs, each) for each in (True, False))
    )
    wide = cores == 1 or narrow > max(spread, _MIN_PARALLEL_SECONDS)
    latency = spread if wide else narrow
    seconds = _turn(latency)

    def under_load(lanes: int, batch: int) -> Callable[[], float]:
        return partial(_rate, build.with_max_batch(batch), inputs, lanes, batch, seconds, wide and lanes == 1)

    # Pre-processing is not timed here, but it always gains from more lanes.
    if build.task.is_slow_to_prepare:
        lanes, rate = cores, 0.0
    elif latency < _MIN_PARALLEL_SECONDS:
        lanes, rate = 1, 0.0
    else:
        many, one = _race([under_load(cores, 1), under_load(1, 1)])
        lanes, rate = (1, one) if one > many * WORTHWHILE_GAIN else (cores, many)

    max_batch = 1
    for size in batch_sizes:
        if size * narrow > MAX_BATCH_SECONDS:
            break
        turns = _take_turns(
            [under_load(lanes, max_batch), under_load(lanes, size)], 3 * ROUNDS if size == 2 else ROUNDS
        )
        rate = max(rate, *(current for current, _ in turns))
        gain = statistics.median(larger / current for current, larger in turns)
        saved = min(_TRIP_SECONDS / 2 / narrow, _MOST_SAVED_BY_A_TRIP)
        if gain < (_WORTHWHILE_PAIR_GAIN - saved if size == 2 else _WORTHWHILE_BATCH_GAIN):
            break
        max_batch, rate = size, max(larger for _, larger in turns)
    return Speed(latency, rate or _race([under_load(lanes, 1)])[0], lanes, wide, max_batch)


def _by_cpu_time(
    build: LoadedBuild, inputs: Sequence[Tensors], cores: int, batch_sizes: Sequence[int]
) -> Speed:
    """Times a build by CPU time on one core, for use beside live traffic.

    The latency is therefore that of a request under load, and the rate is an estimate.
    """
    (single,) = _race([partial(_cpu_rate, build, inputs, 1)])
    rate, max_batch = single, 1
    for size in batch_sizes:
        if size / single > MAX_BATCH_SECONDS:
            break
        current, larger = _race(partial(_cpu_rate, build, inputs, each) for each in (max_batch, size))
        if larger < current * WORTHWHILE_GAIN:
            break
        rate, max_batch = larger, size
    return Speed(1 / single, rate * cores, cores, single * _MIN_PARALLEL_SECONDS < 1, max_batch)


def _cpu_rate(build: LoadedBuild, inputs: Sequence[Tensors], batch: int) -> float:
    batched, instances = build.with_max_batch(batch), _filled(inputs, batch)
    batched.run_all(instances, alone=False)
    return _cpu_rate_of(batched, instances)


def _cpu_rate_of(batched: LoadedBuild, instances: Sequence[Tensors]) -> float:
    start, done = time.process_time(), 0
    while not done or time.process_time() - start < 0.03:
        done += len(batched.run_all(instances, alone=False))
    return done / (time.process_time() - start)


def _filled(inputs: Sequence[Tensors], batch: int) -> list[Tensors]:
    return list(itertools.islice(itertools.cycle(inputs), max(batch, len(inputs))))


def _race(rivals: Iterable[Callable[[], float]], turns: int = ROUNDS) -> list[float]:
    """Runs the measurements in turn, and returns each one's best rate, since noise only ever slows a run."""
    return [max(rates) for rates in zip(*_take_turns(list(rivals), turns), strict=True)]


def _take_turns(rivals: Sequence[Callable[[], float]], turns: int) -> list[list[float]]:
    return [[_undisturbed(run) for run in rivals] for _ in range(turns)]


def _undisturbed(measurement: Callable[[], float]) -> float:
    with turn_to_measure():
        return measurement()


def least_seconds(runs: Sequence[Callable[[], object]], least_rounds: int = 1) -> list[float]:
    """Runs the functions in turn for about 30 ms, and returns the best time of each."""
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + 0.03
    for rounds in range(1, 21):
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[position] = min(best[position], time.perf_counter() - start)
        if rounds >= least_rounds and time.perf_counter() > deadline:
            break
    return best


def _lone_rate(build: LoadedBuild, inputs: Sequence[Tensors], alone: bool) -> float:
    """Returns the requests per second when they run one at a time, which is the inverse of the latency."""
    return len(inputs) / sum(least_seconds([partial(build.run, [feeds], alone) for feeds in inputs]))


def _rate(
    build: LoadedBuild, inputs: Sequence[Tensors], lanes: int, batch: int, seconds: float, alone: bool
) -> float:
    instances = _filled(inputs, batch)

    def one_lane(seconds: float) -> float:
        start, done = time.perf_counter(), 0
        while not done or time.perf_counter() - start < seconds:
            done += len(build.run_all(instances, alone))
        return done / (time.perf_counter() - start)

    with ThreadPoolExecutor(lanes) as pool:
        return sum(pool.map(one_lane, [seconds] * lanes))
