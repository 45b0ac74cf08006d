"""--optimize for a compiled model: an int8 build is made from live traffic and replaces float32."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from haizen.compiler.autotune import build_cache
from haizen.compiler.autotune.int8 import Base, Int8
from haizen.compiler.autotune.rows import rows_of
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.modality import modality_named
from haizen.core.model_spec import Autotune
from haizen.core.predictor import Call
from haizen.host.files import cache_key
from haizen.modalities.tensor.numpy_files import write_npz
from haizen.modalities.values import to_json
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.bundles.manifest import Candidate, Layout, Machine, Plan, read_manifest
from haizen.runtime.bundles.predictor import BundlePredictor
from haizen.tasks.base import create_task


def why_not(folder: Path, plan: Plan) -> str | None:
    if read_manifest(folder).model.reference:
        return "is in TensorFlow's format, for which int8 is not tried"
    if plan.chosen.build.is_reduced:
        return f"already runs on {plan.chosen.build.name}, judged on its --samples"
    return None


def in_the_lanes_of(now: Layout, plan: Plan) -> Plan:
    """Fits a learnt plan to the lanes and the batches that the worker already has."""

    def fitted(each: Candidate) -> Candidate:
        batch = min(each.layout.max_batch, now.max_batch)
        return replace(each, layout=replace(each.layout, lanes=now.lanes, wide=now.wide, max_batch=batch))

    return replace(plan, candidates=tuple(map(fitted, plan.candidates)))


class AutotunedBundle:
    def __init__(
        self, given: BundlePredictor, folder: Path, plan: Plan, settings: Autotune, status: AutotuneStatus
    ) -> None:
        manifest = read_manifest(folder)
        self._given, self._layout, model = given, plan.chosen.layout, manifest.model
        self._signature = given.description.signatures[0]
        self._exact_task = create_task(model.task.with_exact_decoding(), model.graph, folder)
        is_bare = self._signature.takes == "tensors"
        takes = self._signature.takes
        self._suffix = ".npz" if is_bare else f".{takes}" if modality_named(takes).is_a_file else ".jsonl"
        place = build_cache.learnt_folder() / cache_key(
            manifest.haizen, manifest.files, model.task, Machine.here()
        )
        base = Base("", folder, plan, place, model.graph_buckets, model.batch_sizes, joins_calls=True)
        self._int8 = Int8(base, settings, status, self._load)
        if is_bare and settings.agree_on:
            self._int8.agree_on = {spec.name: settings.agree_on for spec in model.graph.outputs}
        self._int8.start()
        self.description = given.description

    def _load(self, folder: Path) -> BundlePredictor:
        plan = in_the_lanes_of(self._layout, read_manifest(folder).plan)
        return BundlePredictor(str(folder), msgspec.to_builtins(plan), float32=lambda: self._given.task_build)

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        int8, learnt = self._int8, self._int8.build
        if learnt is None or any(call.signature is not self._signature for call in calls):
            results = self._given.predict(calls, alone)
            if int8.wants_samples:
                inputs = self._files_of(self._answered(calls, results))
                int8.offer(((each, None) for each in inputs), self._suffix)
            return results
        for call in calls:
            call.signature = learnt.description.signatures[0]
        try:
            results = learnt.predict(calls, alone)
        finally:
            for call in calls:
                call.signature = self._signature
        if int8.watch.is_due() and (answered := self._answered(calls, results)):
            started = time.perf_counter()
            verdicts = self._compare(learnt.task_build, answered[-1], alone)
            int8.record(learnt, verdicts, time.perf_counter() - started)
        return results

    def _answered(self, calls: Sequence[Call], results: Sequence[list[Any] | Exception]) -> list[Any]:
        pairs = zip(calls, results, strict=True)
        good = (
            call for call, result in pairs if isinstance(result, list) and call.signature is self._signature
        )
        return [instance for call in good for instance in call.instances]

    def _files_of(self, instances: Sequence[Any]) -> Iterator[bytes]:
        for instance in instances:
            if isinstance(instance, bytes):
                yield instance
            elif self._suffix == ".jsonl":
                yield to_json(instance)
            elif isinstance(instance, dict):
                yield from map(write_npz, rows_of(instance, self._signature.inputs))

    def _compare(self, learnt: CheckedBuild, instance: Any, alone: bool) -> list[bool]:
        """Compares the int8 build with float32 end to end. The float32 side uses the exact pre-processing."""
        (found,) = learnt.run([learnt.task.prepare(instance, {}, {}).feeds], alone)
        (expected,) = self._given.task_build.run([self._exact_task.prepare(instance, {}, {}).feeds], alone)
        if self._signature.takes != "tensors":
            return [bool(learnt.task.agrees(found, expected))]
        outputs = self._signature.outputs
        return list(map(learnt.task.agrees, rows_of(found, outputs), rows_of(expected, outputs)))
