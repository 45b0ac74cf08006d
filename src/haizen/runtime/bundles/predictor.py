"""The predictor that serves a bundle."""

import functools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
import numpy as np

from haizen.core import notices
from haizen.core.errors import BadInput, Cancelled, HaizenError, ModelError, one_line
from haizen.core.predictor import Call, Description, Report
from haizen.core.settings import MB
from haizen.core.stages import spent
from haizen.core.tensors import Tensors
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
from haizen.serialization.progress import IS_WANTED
from haizen.tasks.base import create_task
from haizen.tasks.common.features import Features
from haizen.tasks.tensors.task import bare_task

_Build = CheckedBuild | CompanionBuild | LoadedBuild
# How engines word a failure that the input caused, such as an index out of range or sizes that clash.
_INPUT_FAULT = re.compile(r"INVALID_ARGUMENT|shape|dimension|broadcast|out of (data )?bounds", re.IGNORECASE)
_BEYOND_A_TABLE = re.compile(r"Gather.*out of (data )?bounds")
# Instances are prepared until their feeds reach this size and are then run, so that a large request is never
# in memory all at once.
_PREPARED_AT_ONCE = 8 * MB
_chance = random.Random()  # Users' code may have seeded the global generator.


@dataclass(slots=True)
class _Work:
    """One instance of one call."""

    call: Call
    number: int  # The call's position in the batch.
    position: int  # The instance's position in the call.
    feeds: Tensors
    context: Any  # The task's `prepare` returns this, and its `present` receives it.
    numbers: Tensors | None = None  # The model's output, set once the instance has run.


class BundlePredictor:
    def __init__(
        self, folder: str, plan: dict[str, Any], is_always_alone: bool = False, is_lazy: bool = False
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
        self.task_build = CheckedBuild(path, model, tuned, task, on_fallback=self._fell_back)
        self._builds: list[_Build] = [self.task_build]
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
            for work in _prepared(build, calls, results):
                is_watched = build is self.task_build and self._drift and self._drift.wants_one()
                self._run(build, work, alone, results)
                if is_watched and self._drift and (seen := _chance.choice(work)).numbers is not None:
                    self._drift.observe(functools.partial(self._features_of, seen.feeds, seen.numbers))
        return results

    def _features_of(self, feeds: Tensors, numbers: Tensors) -> tuple[Features, Features]:
        task = self.task_build.task
        return task.input_features(feeds), task.prediction_features(numbers)

    def _run(
        self, build: _Build, work: list[_Work], alone: bool, results: list[list[Any] | Exception]
    ) -> None:
        is_the_graph = build.task.signature is self._reference.task.signature
        fallback = self._reference if is_the_graph and self._has_the_last_word else None
        if is_the_graph and not _are_ordinary(work):
            for each in work:
                _answer(build if _are_ordinary([each]) else self._reference, [each], alone, results, fallback)
            return
        for group in build.batcher.groups([each.feeds for each in work]):
            _answer(build, [work[position] for position in group], alone, results, fallback)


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


def _are_ordinary(work: Sequence[_Work]) -> bool:
    """Whether the feeds are finite and of the declared shapes, like those that builds are checked on."""
    for each in work if work and work[0].call.signature.has_loose_shapes else ():
        for spec in each.call.signature.inputs:
            if spec.name not in each.feeds or not spec.accepts(each.feeds[spec.name].shape):
                return False
    floats = [array for each in work for array in each.feeds.values() if array.dtype.kind == "f"]
    return not floats or bool(
        np.isfinite(floats[0] if len(floats) == 1 else np.concatenate(floats, None)).all()
    )


def _prepared(
    build: _Build, calls: Sequence[Call], results: list[list[Any] | Exception]
) -> Iterator[list[_Work]]:
    """Prepares the instances of the calls to this build, and yields them in chunks of bounded size.

    If an instance cannot be prepared, its call's entry in `results` becomes the error.
    """
    work: list[_Work] = []
    size = 0
    for number, call in enumerate(calls):
        if call.signature is not build.task.signature:
            continue
        noted: list[dict[str, str]] = []
        call.tokens = 0  # A call whose batch failed is prepared again.
        for position in range(len(call.instances)):
            if size >= _PREPARED_AT_ONCE:
                yield work
                work.clear()  # The caller still holds the list, so clearing it is what frees the arrays.
                size = 0
            if not call.is_wanted():
                results[number] = Cancelled("the client left")
            if isinstance(results[number], Exception):
                break
            noted.append({})
            started = perf_counter()
            # An instance of many rows may take long to prepare, so its task can report progress.
            token = IS_WANTED.set(call.is_wanted) if build.task.has_several_rows else None
            try:
                feeds, context, tokens = build.task.prepare(
                    call.instances[position], call.parameters, noted[-1]
                )
                work.append(_Work(call, number, position, feeds, context))
                size += sum([array.nbytes for array in feeds.values()])
                call.tokens += tokens
            except HaizenError as error:
                results[number] = error.at_instance(position, len(call.instances))
            finally:
                if token:
                    IS_WANTED.reset(token)
            spent("decode", started, perf_counter())
        if any(noted):
            call.notices |= notices.joined(noted)
    if work:
        yield work


def _answer(
    build: _Build,
    group: list[_Work],
    alone: bool,
    results: list[list[Any] | Exception],
    fallback: LoadedBuild | None = None,
) -> None:
    for work in group:
        if not work.call.is_wanted():
            results[work.number] = Cancelled("the client left")
    group = [work for work in group if isinstance(results[work.number], list)]
    if not group:
        return
    started = perf_counter()
    try:
        numbers = _numbers_of(build, group, alone)
    except Exception as error:
        if len(group) > 1:
            _answer(build, group[: len(group) // 2], alone, results, fallback)
            _answer(build, group[len(group) // 2 :], alone, results, fallback)
        elif fallback and fallback is not build:
            _answer(fallback, group, alone, results)
        else:
            results[group[0].number] = _explained(error, group[0])
        return
    spent("engine", started, ran := perf_counter())
    for work, each in zip(group, numbers, strict=True):
        answers, work.numbers = results[work.number], each
        try:
            if isinstance(answers, list):
                answers[work.position] = build.task.present(each, work.call.parameters, work.context)
        except HaizenError as error:
            results[work.number] = error
    spent("encode", ran, perf_counter())


def _numbers_of(build: _Build, group: list[_Work], alone: bool) -> list[Tensors]:
    """An instance that takes several runs is alone in its group, and reports progress between them."""
    feeds = [work.feeds for work in group]
    if not build.task.has_several_rows or len(group) > 1:
        return build.run(feeds, alone)
    token = IS_WANTED.set(group[0].call.is_wanted)
    try:
        return build.run(feeds, alone)
    finally:
        IS_WANTED.reset(token)


def _explained(error: Exception, work: _Work) -> Exception:
    """An engine's failure in the user's terms, where its cause is known."""
    if isinstance(error, HaizenError):
        return error
    if work.call.signature.takes == "tensors" and _INPUT_FAULT.search(str(error)):
        return BadInput(f"the model refused this input: {one_line(error)}")
    if "input_ids" in work.feeds and _BEYOND_A_TABLE.search(str(error)):
        cause = "the tokenizer gave a token or a position for which the model has no embedding"
        return ModelError(f"{cause}: {one_line(error)}").at_instance(work.position, len(work.call.instances))
    return error
