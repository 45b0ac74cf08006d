"""Try a cheaper way to decode on the samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from haizen.compiler.checking.samples import Sample, Samples
from haizen.compiler.selection.confidence import lower_bound
from haizen.core.tensors import Tensors
from haizen.runtime.bundles.checks import Check
from haizen.tasks.base import Task


class Redecoded(NamedTuple):
    samples: Samples
    checks: list[Check]
    agreement: float  # The lower 95% confidence bound, for the photos whose pixels change.
    note: str


def redecoded(
    task: Task[Any],
    samples: Samples,
    checks: Sequence[Check],
    answer: Callable[[Tensors], Tensors],
    min_agreement: float,
) -> Redecoded | None:
    """Returns the samples and checks as `task` decodes them, or None if its answers are not shown to hold.

    `checks` end with one for each judged sample. Only samples whose pixels change are evidence, so a folder
    of small photos says nothing about large ones.
    """

    def again(sample: Sample) -> Sample:
        feeds = task.prepare(sample.instance, {}, {}).feeds
        is_the_same = all(np.array_equal(array, sample.feeds[name]) for name, array in feeds.items())
        return sample if is_the_same else Sample(sample.instance, feeds)

    judged, checks = list(map(again, samples.judged)), list(checks)
    places = range(len(checks) - len(judged), len(checks))
    changed = {at: new for at, new, old in zip(places, judged, samples.judged, strict=True) if new is not old}
    agreed = len(changed)
    for at, sample in changed.items():
        if lower_bound(agreed, len(changed)) < min_agreement:
            break
        numbers = task.comparator.kept(answer(sample.feeds))
        checks[at] = replace(checks[at], feeds=sample.feeds, expected=numbers)
        agreed -= not task.agrees(numbers, checks[at].truth or {})
    if not changed or (bound := lower_bound(agreed, len(changed))) < min_agreement:
        return None
    note = f"Large JPEGs are decoded at half the usual scale, which kept {agreed} of {len(changed)} answers."
    samples = replace(samples, calibration=list(map(again, samples.calibration)), judged=judged)
    return Redecoded(samples, checks, bound, note)
