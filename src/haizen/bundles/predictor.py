"""The predictor that serves a bundle."""

import functools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
import numpy as np

from haizen.bundles.checks import read_checks
from haizen.bundles.drift import DriftWatch
from haizen.bundles.features import Features, of_a_prediction, of_an_input
from haizen.bundles.loading import LoadedBuild
from haizen.bundles.manifest import CHECKS_FILE, GRAPH_FILE, Build, Candidate, Layout, Plan, read_manifest
from haizen.core import notices
from haizen.core.errors import BadInput, Cancelled, HaizenError, one_line
from haizen.core.predictor import Call, Description, Report
from haizen.core.settings import MB
from haizen.core.stages import spent
from haizen.core.tensors import Tensors
from haizen.tasks.base import create_task
from haizen.tasks.tensors import BareTensors

_REFERENCE = Build("onnxruntime", "reference", GRAPH_FILE)
# How engines word a failure that the input caused, such as an index out of range or sizes that clash.
_INPUT_FAULT = re.compile(r"INVALID_ARGUMENT|shape|dimension|broadcast|out of (data )?bounds", re.IGNORECASE)
# Instances are prepared until they hold this much, and then run, so a large request is never all in memory.
_PREPARED_AT_ONCE = 8 * MB
_chance = random.Random()  # Users' code may have seeded the shared one.


@dataclass(slots=True)
class _Work:
    """One instance of one call."""

    call: Call
    number: int  # The call's position in the batch.
    position: int  # The instance's position in the call.
    feeds: Tensors
    numbers: Tensors | None = None  # Once it has run.


class BundlePredictor:
    def __init__(
        self, folder: str, plan: dict[str, Any], is_always_alone: bool = False, is_lazy: bool = False
    ) -> None:
        """`is_lazy` is for a caller of the bare graph, who has no use for the task's copy of the weights."""
        path, tuned = Path(folder), msgspec.convert(plan, Plan)
        manifest = read_manifest(path)
        self.folder = path
        self._model = model = manifest.model
        self._drift = DriftWatch.of(path)
        chosen, cores = tuned.chosen, tuned.machine.cores
        task = create_task(model.task, model.graph, path)
        self.task_build = LoadedBuild(path, chosen.build, chosen.layout, cores, task)
        self._builds = [self.task_build]
        if task.signature != model.graph:
            bare = _bare_graph_build(tuned, all(spec.dtype == "float32" for spec in model.graph.inputs))
            layout = Layout(bare.layout.lanes, bare.layout.wide)
            self._builds.append(LoadedBuild(path, bare.build, layout, cores, BareTensors(model.graph)))
        # Optimised kernels may turn NaN into a plausible number, so such inputs go to the reference.
        reference = model.reference or _REFERENCE
        self._reference = LoadedBuild(path, reference, Layout(), cores, BareTensors(model.graph))
        for signature in model.other_signatures:
            self._builds.append(LoadedBuild(path, reference, Layout(), cores, BareTensors(signature)))
        # TensorFlow also judges whatever else a faster engine fails on.
        self._has_the_last_word = model.reference is not None and chosen.build != reference
        signatures = tuple(build.task.signature for build in self._builds)
        report = Report(agreement=manifest.agreement, plan=plan)
        self.description = Description(
            signatures, chosen.layout.max_batch, chosen.build.name, reports=(report,)
        )
        if not is_lazy:
            self._warm_up(path, chosen.layout, (True,) if is_always_alone else (True, False))
        for build in self._builds if model.reference else ():
            build.runner.session(0 if build.runner.buckets else None, alone=True)

    def _warm_up(self, folder: Path, layout: Layout, modes: Sequence[bool]) -> None:
        """Load the sessions that requests usually need, so that those do not wait for one."""
        build = self.task_build
        first = [check.feeds for check in read_checks(folder / CHECKS_FILE, limit=1)]
        for alone in modes:
            # A lone request is seldom more than one row, and each session holds a copy of the weights.
            for bucket, shapes in enumerate(build.runner.buckets):
                if not alone or next(iter(shapes.values()))[:1] == (1,):
                    build.runner.session(bucket, alone)
            for size in {1, 1 if alone else layout.max_batch}:
                build.run_all(first * size, alone)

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
        task, graph = self._model.task, self._model.graph
        return of_an_input(task, graph, feeds), of_a_prediction(task, graph, numbers)

    def _run(
        self, build: LoadedBuild, work: list[_Work], alone: bool, results: list[list[Any] | Exception]
    ) -> None:
        is_the_graph = build.task.signature is self._reference.task.signature
        fallback = self._reference if is_the_graph and self._has_the_last_word else None
        if is_the_graph and not _are_ordinary(work):
            for each in work:
                _answer(build if _are_ordinary([each]) else self._reference, [each], alone, results, fallback)
            return
        for group in build.batcher.groups([each.feeds for each in work]):
            _answer(build, [work[position] for position in group], alone, results, fallback)


def _bare_graph_build(plan: Plan, inputs_are_floats: bool) -> Candidate:
    """Agreement was judged on the task's answers, so the bare graph always runs in float32.

    Nor did the task's checks cover an index out of range, which only ONNX Runtime is known to refuse.
    """
    usable = [
        candidate
        for candidate in plan.candidates
        if candidate.outcome in ("chosen", "passed")
        and not (candidate.build.is_reduced or candidate.build.variant)
        and (inputs_are_floats or candidate.build.engine == "onnxruntime")
    ]
    fallback = Candidate(_REFERENCE, "passed")
    best = max(usable, key=lambda candidate: candidate.per_second or 0, default=fallback)
    return msgspec.structs.replace(best, build=msgspec.structs.replace(best.build, graph=GRAPH_FILE))


def _are_ordinary(work: Sequence[_Work]) -> bool:
    """Whether they are like the inputs that builds are checked on: finite, and of the declared shapes."""
    for each in work if work and work[0].call.signature.has_loose_shapes else ():
        for spec in each.call.signature.inputs:
            if spec.name not in each.feeds or not spec.accepts(each.feeds[spec.name].shape):
                return False
    floats = [array for each in work for array in each.feeds.values() if array.dtype.kind == "f"]
    return not floats or bool(
        np.isfinite(floats[0] if len(floats) == 1 else np.concatenate(floats, None)).all()
    )


def _prepared(
    build: LoadedBuild, calls: Sequence[Call], results: list[list[Any] | Exception]
) -> Iterator[list[_Work]]:
    """The instances of the calls to this build, some at a time. A call's error goes into `results`."""
    work: list[_Work] = []
    size = 0
    for number, call in enumerate(calls):
        if call.signature is not build.task.signature:
            continue
        noted: list[dict[str, str]] = []
        for position in range(len(call.instances)):
            if size >= _PREPARED_AT_ONCE:
                yield work
                work.clear()  # The caller still holds the list.
                size = 0
            if not call.is_wanted():
                results[number] = Cancelled("the client left")
            if isinstance(results[number], Exception):
                break
            noted.append({})
            started = perf_counter()
            try:
                work.append(
                    _Work(call, number, position, build.task.prepare(call.instances[position], noted[-1]))
                )
                size += sum([array.nbytes for array in work[-1].feeds.values()])
            except HaizenError as error:
                results[number] = error.at_instance(position, len(call.instances))
            spent("decode", started, perf_counter())
        if any(noted):
            call.notices |= notices.joined(noted)
    if work:
        yield work


def _answer(
    build: LoadedBuild,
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
        numbers = build.run([work.feeds for work in group], alone)
    except Exception as error:
        if len(group) > 1:
            _answer(build, group[: len(group) // 2], alone, results, fallback)
            _answer(build, group[len(group) // 2 :], alone, results, fallback)
        elif fallback and fallback is not build:
            _answer(fallback, group, alone, results)
        elif isinstance(error, HaizenError):
            results[group[0].number] = error
        elif group[0].call.signature.takes == "tensors" and _INPUT_FAULT.search(str(error)):
            results[group[0].number] = BadInput(f"the model refused this input: {one_line(error)}")
        else:
            results[group[0].number] = error
        return
    spent("engine", started, ran := perf_counter())
    for work, each in zip(group, numbers, strict=True):
        answers, work.numbers = results[work.number], each
        try:
            if isinstance(answers, list):
                answers[work.position] = build.task.present(each, work.call.parameters)
        except HaizenError as error:
            results[work.number] = error
    spent("encode", ran, perf_counter())
