"""Keep statistics of a graph's samples in its bundle, for the drift figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.compiler.checking.samples import Sample
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.profile import write_profile
from haizen.tasks.base import Task


def profile_samples(
    folder: Path, task: Task[Any], checks: Sequence[Check], unanswered: Sequence[Sample] = ()
) -> str:
    """Writes the drift profile, and returns a note for the report.

    The `unanswered` samples have no check, so they count only towards the input statistics.
    """
    answered = [check for check in checks if check.is_sample]
    feeds = [each.feeds for each in unanswered] + [each.feeds for each in answered]
    inputs = [task.input_features(each) for each in feeds]
    predictions = [task.prediction_features(each.expected) for each in answered if each.expected]
    return write_profile(folder, inputs, predictions)
