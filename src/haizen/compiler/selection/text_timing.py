"""Time a build for texts, whose cost depends on their lengths."""

import dataclasses
import math
import time
from collections.abc import Sequence

from haizen.compiler.selection import timing
from haizen.core.tensors import Tensors
from haizen.host import cpu
from haizen.host.turns import turn_to_measure
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.loading import LoadedBuild

_MIX_SIZES, _MOST_TOKENS_IN_A_MIX = (16, 8, 4, 2), 512
_BUDGETS = (64, 128, 256, 512)
_LEVEL = 0.985  # A smaller budget that has this share of the best rate wins, since its runs end sooner.
_SHORT_TEXT = 8  # In tokens. A batch must be able to hold enough texts this short to fill a run.


def mixed_inputs(checks: Sequence[Check]) -> list[Tensors]:
    """Returns inputs whose lengths are spread as the samples' are, or else as the synthetic inputs' are."""
    answered = [check for check in checks if check.expected is not None]
    feeds = [check.feeds for check in answered if check.is_sample] or [check.feeds for check in answered]
    feeds.sort(key=_tokens)
    mixes = [[feeds[(2 * n + 1) * len(feeds) // (2 * size)] for n in range(size)] for size in _MIX_SIZES]
    return next((mix for mix in mixes if sum(map(_tokens, mix)) <= _MOST_TOKENS_IN_A_MIX), mixes[-1])


def measure(build: LoadedBuild, checks: Sequence[Check], batch_sizes: Sequence[int]) -> timing.Speed:
    """Works like `timing.measure`, but the rate is for a mix of lengths."""
    inputs, mix = timing.typical_inputs(checks), mixed_inputs(checks)
    speed = timing.measure(build, inputs, cpu.cores(), () if build.packs else batch_sizes)
    if build.packs and batch_sizes:
        budget = _best_budget(build, mix[: len(mix) // 2], max(batch_sizes))
        max_batch = min(budget // _SHORT_TEXT, max(batch_sizes))
        speed = dataclasses.replace(speed, max_batch=max_batch, run_tokens=budget)
    (rate,) = timing.rates_on([(build.with_max_batch(speed.max_batch, speed.run_tokens), speed.lanes)], mix)
    return dataclasses.replace(speed, per_second=rate)


def _best_budget(build: LoadedBuild, short: Sequence[Tensors], max_batch: int) -> int:
    """Times one full run for each budget, by CPU time on one core. Longer texts gain little from any."""
    best: dict[int, float] = {}  # Tokens a second.
    for _ in range(min(timing.ROUNDS, 3)):
        for budget in _BUDGETS:
            if (
                budget > max(best.values(), default=math.inf) * timing.MAX_BATCH_SECONDS
                and budget not in best
            ):
                break
            texts, packer = _filling(short, budget), build.with_max_batch(max_batch, budget)
            with turn_to_measure():
                start = time.process_time()
                packer.run_all(texts, alone=False)
                seconds = max(time.process_time() - start, 1e-6)
            best[budget] = max(best.get(budget, 0), sum(map(_tokens, texts)) / seconds)
    return min(budget for budget, rate in best.items() if rate >= _LEVEL * max(best.values()))


def _filling(texts: Sequence[Tensors], budget: int) -> list[Tensors]:
    """Returns as many of the texts, repeated, as the budget holds, and at least one."""
    taken, tokens = [texts[0]], _tokens(texts[0])
    while (tokens := tokens + _tokens(text := texts[len(taken) % len(texts)])) <= budget:
        taken.append(text)
    return taken


def _tokens(feeds: Tensors) -> int:
    mask = feeds.get("attention_mask")
    return int(feeds["input_ids"].size if mask is None else mask.sum())


def reads_text(checks: Sequence[Check], build: LoadedBuild) -> bool:
    return build.task.signature.takes != "tensors" and "input_ids" in checks[0].feeds
