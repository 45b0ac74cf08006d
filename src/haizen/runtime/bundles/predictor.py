"""The predictor that serves a bundle."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from haizen.core import notices
from haizen.core.predictor import Call, Description, Report
from haizen.core.tensors import Tensors
from haizen.runtime.bundles.answering import AnyBuild, Work, answer_group, prepared, prepared_chunks
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.bundles.companions import CompanionBuild
from haizen.runtime.bundles.drift import DriftWatch
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import (
    GRAPH_FILE,
    Build,
    Candidate,
    Layout,
    Model,
    Plan,
    read_manifest,
)
from haizen.runtime.spreading import lanes_to_spread_over, spread
from haizen.tasks.base import create_task
from haizen.tasks.common.features import Features
from haizen.tasks.tensors.task import bare_task

_chance = random.Random()  # Users' code may have seeded the global generator.
_TEXT_BATCH_BYTES = 2048  # That is a few hundred tokens, which fill a run.


class BundlePredictor:
    def __init__(
        self,
        folder: str,
        plan: dict[str, Any],
        is_always_alone: bool = False,
        is_lazy: bool = False,
        float32: Callable[[], CheckedBuild] | None = None,
    ) -> None:
        """With `is_lazy`, the task's build is not loaded in advance.

        A caller that runs only the bare graph then holds no second copy of the weights.
        """
        path, tuned = Path(folder), msgspec.convert(plan, Plan)
        manifest = read_manifest(path)
        self.folder = path
        model = manifest.model
        self._drift = DriftWatch.of(path)
        chosen, task = tuned.chosen, create_task(model.task, model.graph, path)
        self.on_change: Callable[[Description], None] = lambda description: None
        self.task_build = CheckedBuild(path, model, tuned, task, on_fallback=self._fell_back, float32=float32)
        self._builds: list[AnyBuild] = [self.task_build]
        self._builds += [CompanionBuild(each, self.task_build) for each in task.companions]
        bare = msgspec.structs.replace(model, task_graph=GRAPH_FILE)
        if task.signature != model.graph:
            graph, its_plan = bare_task(model.graph), _plan_for_the_bare_graph(bare, tuned)
            self._builds.append(CheckedBuild(path, bare, its_plan, graph, False, self._tell))
        # Optimised kernels may turn NaN into a plausible number, so such inputs go to the reference.
        self._reference, *others = (
            LoadedBuild(path, bare.reference_build, Layout(), tuned.machine.cores, bare_task(signature))
            for signature in (model.graph, *model.other_signatures)
        )
        self._builds += others
        # For a TensorFlow model, an input on which a faster engine fails is run again by the reference.
        self._has_the_last_word = model.reference is not None and chosen.build != model.reference
        signatures = tuple(build.task.signature for build in self._builds)
        report = Report(agreement=manifest.agreement, plan=plan)
        self.description = Description(
            signatures,
            chosen.layout.max_batch,
            chosen.build.name,
            reports=(report,),
            facts=task.facts,
            long_bytes=task.long_bytes,
            batch_bytes=_TEXT_BATCH_BYTES if task.facts.max_tokens else None,
        )
        self._modes = (True,) if is_always_alone else (True, False)
        if not is_lazy:
            self.warm_up()
        for other in others:
            other.runner.session(None, alone=True)

    def warm_up(self) -> None:
        self.task_build.warm_up(self._modes)

    def _fell_back(self, build: Build, news: str) -> None:
        report = replace(self.description.reports[0], state=f"runs on {build.name}, since {news}")
        self.description = replace(self.description, build=build.name, reports=(report,))
        self._tell(build, news)

    def _tell(self, build: Build, news: str) -> None:
        self.description = replace(self.description, news=(*self.description.news, news))
        self.on_change(self.description)

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        results: list[list[Any] | Exception] = [[None] * len(call.instances) for call in calls]
        for build in self._builds:
            is_the_tasks = build is self.task_build
            if is_the_tasks and self.task_build.task.is_slow_to_prepare and lanes_to_spread_over(alone) > 1:
                self._prepare_and_run_in_pieces(calls, alone, results)
                continue
            for work in prepared_chunks(build, calls, results):
                (self._run_watched if is_the_tasks else self._run)(build, work, alone, results)
        return results

    def _prepare_and_run_in_pieces(
        self, calls: Sequence[Call], alone: bool, results: list[list[Any] | Exception]
    ) -> None:
        """Each piece prepares its own instances, so that decoding photos spreads over the lanes too."""
        build = self.task_build
        noted: dict[int, list[dict[str, str]]] = {
            number: [{} for _ in call.instances]
            for number, call in enumerate(calls)
            if call.signature is build.task.signature
        }
        places = [(number, position) for number, each in noted.items() for position in range(len(each))]
        size = self.description.max_batch
        if alone:
            size = min(size, max(len(places) // lanes_to_spread_over(alone), 1))

        def answer(start: int, alone: bool) -> None:
            piece = places[start : start + size]
            found = (prepared(build, calls[n], n, at, noted[n][at], results) for n, at in piece)
            if work := [each for each in found if each]:
                # One request must not fill the window of the drift figure.
                (self._run if start else self._run_watched)(build, work, alone, results)

        spread(answer, range(0, len(places), size), alone, lambda start: min(size, len(places) - start))
        for number, each in noted.items():
            if any(each):
                calls[number].notices |= notices.joined(each)

    def _run_watched(
        self, build: AnyBuild, work: list[Work], alone: bool, results: list[list[Any] | Exception]
    ) -> None:
        is_watched = self._drift and self._drift.wants_one()
        self._run(build, work, alone, results)
        if is_watched and self._drift and (seen := _chance.choice(work)).numbers is not None:
            self._drift.observe(functools.partial(self._features_of, seen.feeds, seen.numbers))

    def _features_of(self, feeds: Tensors, numbers: Tensors) -> tuple[Features, Features]:
        task = self.task_build.task
        return task.input_features(feeds), task.prediction_features(numbers)

    def _run(
        self, build: AnyBuild, work: list[Work], alone: bool, results: list[list[Any] | Exception]
    ) -> None:
        is_the_graph = build.task.signature is self._reference.task.signature
        fallback = self._reference if is_the_graph and self._has_the_last_word else None
        if is_the_graph and not _are_ordinary(work):
            for each in work:
                answer_group(
                    build if _are_ordinary([each]) else self._reference, [each], alone, results, fallback
                )
            return
        groups = [[work[n] for n in group] for group in build.batcher.groups([each.feeds for each in work])]
        spread(
            lambda group, alone: answer_group(build, group, alone, results, fallback), groups, alone, _size
        )


def _size(group: Sequence[Work]) -> int:
    return sum([array.size for work in group for array in work.feeds.values()])


def _plan_for_the_bare_graph(model: Model, plan: Plan) -> Plan:
    """Returns a plan for the graph without its task's pre-processing.

    Agreement was judged only on the task's answers, so the bare graph always runs in float32.

    The task's checks also did not cover every out-of-range index, which only ONNX Runtime is known to refuse.
    So other engines are used only if all inputs are floats.
    """
    inputs_are_floats = all(spec.dtype == "float32" for spec in model.graph.inputs)
    usable = [
        Candidate(
            msgspec.structs.replace(each.build, graph=GRAPH_FILE),
            "passed",
            per_second=each.per_second,
            layout=Layout(each.layout.lanes, each.layout.wide),
        )
        for each in plan.candidates
        if each.outcome in ("chosen", "passed")
        and not (each.build.is_reduced or each.build.variant)
        and (inputs_are_floats or each.build.engine == "onnxruntime")
    ]
    usable.sort(key=lambda each: each.per_second or 0, reverse=True)
    best, *others = usable or [Candidate(model.reference_build, "passed")]
    return Plan(plan.machine, (msgspec.structs.replace(best, outcome="chosen"), *others))


def _are_ordinary(work: Sequence[Work]) -> bool:
    """Whether the feeds are finite and of the declared shapes, like those that builds are checked on."""
    for each in work if work and work[0].call.signature.has_loose_shapes else ():
        for spec in each.call.signature.inputs:
            if spec.name not in each.feeds or not spec.accepts(each.feeds[spec.name].shape):
                return False
    floats = [array for each in work for array in each.feeds.values() if array.dtype.kind == "f"]
    return not floats or bool(
        np.isfinite(floats[0] if len(floats) == 1 else np.concatenate(floats, None)).all()
    )
