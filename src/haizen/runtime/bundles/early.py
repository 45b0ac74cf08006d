"""The predictor that answers from an early bundle, while the compiler tries the model's builds."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from haizen.core.predictor import Call, Description, Report
from haizen.host.turns import turns_to_answer
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.bundles.checks import Check, read_checks
from haizen.runtime.bundles.manifest import CHECKS_FILE, Plan, read_manifest
from haizen.runtime.bundles.predictor import BundlePredictor
from haizen.runtime.spreading import lead


class EarlyPredictor:
    """No evaluation has seen its build, so that must pass every check here, or else the reference answers."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.on_change: Callable[[Description], None] = lambda description: None
        manifest = read_manifest(self._folder)
        plan = manifest.plan
        with turns_to_answer(self._folder) as wait_for_a_turn:
            wait_for_a_turn(lambda: True)
            self._predictor = self._loaded(plan)
            if not _passes(self._predictor.task_build, read_checks(self._folder / CHECKS_FILE)):
                reference = replace(plan.chosen, build=manifest.model.reference_build)
                self._predictor = self._loaded(replace(plan, candidates=(reference,)))
        self._predictor.on_change = lambda _: self.on_change(self.description)

    def _loaded(self, plan: Plan) -> BundlePredictor:
        return BundlePredictor(str(self._folder), msgspec.to_builtins(plan), is_lazy=True)

    @property
    def description(self) -> Description:
        """Its report has no plan, since nothing has been timed or chosen yet."""
        description = self._predictor.description
        report = Report(state=f"answers from {description.build} until its builds have been tried")
        return dataclasses.replace(description, reports=(report,))

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        """A call is asked whether it is wanted before each instance, so a long one gives way there too."""
        lead(None)  # A turn belongs to one thread, so a helping lane would run outside it.
        originals = [call.is_wanted for call in calls]
        with turns_to_answer(self._folder) as wait_for_a_turn:
            for call in calls:
                call.is_wanted = functools.partial(wait_for_a_turn, call.is_wanted)
            try:
                return self._predictor.predict(calls, alone)
            finally:
                for call, is_wanted in zip(calls, originals, strict=True):
                    call.is_wanted = is_wanted


def _passes(build: CheckedBuild, checks: Sequence[Check]) -> bool:
    """Whether the build gives each of the reference's answers, and refuses what that refuses."""
    comparator = build.task.comparator
    for check in checks:
        try:
            found = comparator.kept(build.run([check.feeds])[0])
        except Exception:
            if check.expected is not None:
                return False
        else:
            if check.expected is None or comparator.difference(found, check.expected):
                return False
    return any(check.expected and comparator.can_differ(check.expected) for check in checks)
