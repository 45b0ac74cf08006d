"""Keep statistics of a graph's samples in its bundle, for the drift figure."""

from collections.abc import Sequence
from pathlib import Path

from haizen.compiler.samples import Sample
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.features import of_a_prediction, of_an_input
from haizen.runtime.bundles.manifest import Model
from haizen.runtime.bundles.profile import write_profile


def profile_samples(
    folder: Path, model: Model, checks: Sequence[Check], unanswered: Sequence[Sample] = ()
) -> str:
    """`unanswered` have no check, and so count only as inputs. Returns a note for the report."""
    task, graph = model.task, model.graph
    answered = [check for check in checks if check.is_sample]
    feeds = [each.feeds for each in unanswered] + [each.feeds for each in answered]
    inputs = [of_an_input(task, graph, each) for each in feeds]
    predictions = [of_a_prediction(task, graph, each.expected) for each in answered if each.expected]
    return write_profile(folder, inputs, predictions)
