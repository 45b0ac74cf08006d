"""A reduced build's guard: float32 answers each instance on which the reduced build's best two are close."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from haizen.core import rerun_count
from haizen.core.tensors import Tensors
from haizen.runtime.bundles.manifest import Candidate, Model, Plan
from haizen.tasks.base import Task
from haizen.tasks.prepared import ApproximateFeeds


def rerun_candidate(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the fastest exact build that passed. A variant would take more memory than it is worth here."""
    exact = (
        each
        for each in candidates
        if each.outcome in ("chosen", "passed") and not (each.build.is_reduced or each.build.variant)
    )
    return max(exact, key=lambda each: each.per_second or 0, default=None)


def rerun_plan(plan: Plan, model: Model, task: Task[Any]) -> Plan:
    """Returns the plan of the build that runs instances again, one at a time.

    Each session holds a copy of the weights, so all lanes and lone requests share one.
    """
    best, lanes = rerun_candidate(plan.candidates), plan.chosen.layout.lanes
    best = best or Candidate(model.reference_build, "passed")
    buckets, batch = best.layout.buckets, best.layout.max_batch if task.has_several_rows else 1
    if model.rows_are_independent and batch == 1:
        buckets = tuple(shapes for shapes in buckets if next(iter(shapes.values()))[:1] == (1,))
    wide = lanes == 1 and plan.chosen.layout.wide
    layout = replace(best.layout, lanes=lanes, wide=wide, max_batch=batch, buckets=buckets)
    return Plan(plan.machine, (replace(best, outcome="chosen", layout=layout),))


def separate_rows(model: Model, task: Task[Any], *parts: Tensors) -> list[tuple[Tensors, ...]]:
    """Splits a bare graph's batch, whose rows may be different clients'. Any other instance stays whole."""
    if task.signature.takes != "tensors" or not model.rows_are_independent:
        return [parts]
    sizes = {array.shape[:1] for tensors in parts for array in tensors.values()}
    if len(sizes) != 1 or (size := sizes.pop()) <= (1,):
        return [parts]
    return [
        tuple({name: array[at : at + 1] for name, array in tensors.items()} for tensors in parts)
        for at in range(size[0])
    ]


def guarded(
    model: Model,
    task: Task[Any],
    margin: float,
    feeds: Tensors,
    numbers: Tensors,
    run_exactly: Callable[[Tensors], Tensors],
) -> Tensors:
    """Returns one instance's numbers, or float32's if their gap is under the margin or is not a number."""
    if task.lead(numbers, numbers) >= margin:
        return numbers
    rows = separate_rows(model, task, feeds, numbers)
    if len(rows) == 1:
        rerun_count.add_one()
        return run_exactly(feeds.exact() if isinstance(feeds, ApproximateFeeds) else feeds)
    answers = [guarded(model, task, margin, row, found, run_exactly) for row, found in rows]
    return {name: np.concatenate([each[name] for each in answers]) for name in numbers}
