"""Fit a reduced build's guard to the judged samples, and measure what clients would get from it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from haizen.compiler.selection.margins import MissRate
from haizen.core.tensors import Array, Tensors
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Candidate, Guard, Model, Moves
from haizen.runtime.bundles.reruns import rerun_candidate, separate_rows
from haizen.tasks.base import Task

# On another kind of CPU, a reduced build's error may be this many times what it was where it was judged.
ALLOWED_ERROR_GROWTH = 1.25
# A bare graph's samples may be large batches, and the bound takes a thousand numbers for each row.
_MOST_ROWS = 2000


class _Judged(NamedTuple):
    found: Tensors
    truth: Tensors  # The reference's numbers after exact decoding, which an instance gets if it runs again.


def with_its_guard(
    candidate: Candidate,
    model: Model,
    task: Task[Any],
    checks: Sequence[Check],
    numbers: Sequence[Tensors],
    min_agreement: float,
) -> Candidate:
    """Adds how far scores move and, for a task that ranks, the guard and the agreement under it.

    If no margin is enough, the guard has none and an agreement that falls short.
    """
    pairs = [(found, check.truth) for check, found in zip(checks, numbers, strict=True) if check.truth]
    if not task.ranks or not pairs:
        return replace(candidate, moves=_moves(task, [_Judged(*pair) for pair in pairs]))
    samples = [_Judged(*row) for pair in pairs for row in separate_rows(model, task, *pair)]
    samples = samples[:: math.ceil(len(samples) / _MOST_ROWS)]
    gaps = np.array([task.lead(each.found, each.found) for each in samples])
    leads = np.array([task.lead(each.truth, each.found) for each in samples])
    is_wrong = np.array([not task.agrees(*each) for each in samples])
    has_an_answer = np.array([task.comparator.has_an_answer(each.truth) for each in samples])
    gaps[np.isnan(gaps)] = 0
    with np.errstate(invalid="ignore"):
        shifts = np.where(np.isfinite(gaps - leads), gaps - leads, 0)

    def fitted(growth: float) -> Guard:
        would_be_wrong = is_wrong | (growth * shifts > gaps)
        return _least_guard(gaps, growth * shifts, would_be_wrong, has_an_answer, min_agreement)

    guard, wider = fitted(1), fitted(ALLOWED_ERROR_GROWTH)
    guard = replace(guard, wider=None if wider.falls_short_of(min_agreement) else wider)
    is_rerun = gaps < guard.margin
    is_missed = is_wrong & ~is_rerun
    answered = [
        _Judged(b, b) if again else _Judged(a, b) for (a, b), again in zip(samples, is_rerun, strict=True)
    ]
    return replace(
        candidate,
        build=replace(candidate.build, guard=guard),
        agreed=int((has_an_answer & ~is_missed).sum()),
        judged=int((has_an_answer | is_missed).sum()),
        moves=_moves(task, answered),
    )


def _least_guard(gaps: Array, shifts: Array, is_wrong: Array, has_an_answer: Array, wanted: float) -> Guard:
    """A guard that ran over half of the instances again could gain next to nothing on float32."""
    if not (counts := has_an_answer | is_wrong).any():
        return Guard(0, 0, 0)
    rate = MissRate(gaps[counts], shifts[counts], is_wrong[counts])
    most = min(np.sort(gaps)[len(gaps) // 2], gaps[np.isfinite(gaps)].max(initial=0))
    margin = rate.least_margin(1 - wanted + 1e-12, float(most)) or 0.0
    return Guard(margin, float((gaps < margin).mean()), 1 - rate.at(margin))


def _moves(task: Task[Any], samples: Sequence[_Judged]) -> Moves | None:
    if not samples:
        return None
    has_scores = task.scores(samples[0].truth) is not None
    sizes = [
        _move(task, each) if has_scores else task.comparator.error([each.found], [each.truth])
        for each in samples
    ]
    if not all(map(math.isfinite, sizes)):
        return None
    sizes, rarest = sorted(sizes, reverse=True), min(len(sizes), 100)
    typical, tenth, rare = (float(f"{sizes[max(len(sizes) // n - 1, 0)]:.3g}") for n in (2, 10, rarest))
    return Moves("scores" if has_scores else "numbers", typical, tenth, rare, rarest)


def _move(task: Task[Any], sample: _Judged) -> float:
    if not all(np.isfinite(each.max(initial=0)) for each in sample.found.values()):
        return math.inf
    found, expected = map(task.scores, sample)
    if found is None or expected is None or found.shape != expected.shape:
        return math.inf
    return float(np.abs(found - expected).max(initial=0))


def with_reruns_counted(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Slows each guarded build's rate, which was timed without its guard, by the share that it runs again."""
    exact = rerun_candidate(candidates)

    def counted(each: Candidate) -> Candidate:
        if not (
            each.build.guard and each.build.guard.share and each.per_second and exact and exact.per_second
        ):
            return each
        return replace(each, per_second=1 / (1 / each.per_second + each.build.guard.share / exact.per_second))

    return list(map(counted, candidates))
