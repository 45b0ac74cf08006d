"""Compiles beside live traffic, where every second of CPU time is taken from clients.

Builds pass the same checks as in any compile. What is left out is work whose outcome is already known.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.autotune.reference import LiveReference
from haizen.compiler.checking.reference import Reference
from haizen.compiler.importers.base import Imported
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.compiler.selection.choice import rebenchmarked, with_verdicts
from haizen.compiler.selection.evaluation import Evaluation
from haizen.compiler.selection.guarding import with_reruns_counted
from haizen.compiler.selection.timing import WORTHWHILE_GAIN
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Shapes
from haizen.core.version import __version__
from haizen.host.files import sha256_of
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import WEIGHTS_FILE, Build, Candidate, Manifest
from haizen.runtime.engines.base import Precision

_NOT_TRIED = "the engine that usually wins has a build that holds, and live traffic needs the cores"
_CLEAR_GAIN = 1.5  # CPU times that are taken minutes apart differ by far less than this.


@dataclass(frozen=True)
class Serving:
    """The bundle that answers the traffic now. Its manifest holds its plan for this machine."""

    folder: Path
    manifest: Manifest


class LiveStrategy(OnnxStrategy):
    def __init__(
        self,
        name: str,
        imported: Imported,
        shapes: Sequence[Shapes],
        spec: ModelSpec,
        folder: Path,
        serving: Serving | None,
        joins_calls: bool,
    ) -> None:
        super().__init__(name, imported, shapes, spec, folder)
        self._serving, self._joins_calls = serving, joins_calls
        self._carried: list[Candidate] = []

    def _shares(self, graph: str) -> bool:
        """Whether the serving bundle has this graph, byte for byte, with the same weights and buckets."""
        if not self._serving or self._serving.manifest.model.buckets != self.model.buckets:
            return False
        files = self._serving.manifest.files
        return all(files.get(name) == _hash_of(self.folder / name) for name in (graph, WEIGHTS_FILE))

    def _new_reference(self) -> Reference:
        if not (serving := self._serving) or not self.spec.samples:
            return super()._new_reference()
        is_known = serving.manifest.haizen == __version__ and serving.manifest.model.rows_are_independent
        source = serving.folder if is_known and self._shares(self.model.task_graph) else None
        return LiveReference(self.folder, self.model, self.task, Path(self.spec.samples), source)

    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        self._carried, evaluation = self._still_serving(), self._without_batches(evaluation)
        second = self._second_choice()
        later = {second: self.engines.pop(second)} if second else {}
        candidates = super().try_builds(checks, evaluation)
        wanted: Precision = "int8" if self.spec.samples else "float32"
        if not second:
            return candidates
        if any(self._would_serve(each) for each in candidates if each.build.precision == wanted):
            return [
                *candidates,
                Candidate(Build(second, wanted, self.model.task_graph), "skipped", _NOT_TRIED),
            ]
        self.engines = later
        return candidates + [c for c in super().try_builds(checks, evaluation) if c not in self._carried]

    def _second_choice(self) -> str | None:
        """Returns an engine that is worth its time only if the others have no build to serve."""
        if not {"onnxruntime", "openvino"} <= self.engines.keys():
            return None
        operators = [node.op_type for node in self._imported.graph.graph.node]
        if operators.count("Conv") > operators.count("MatMul"):
            # Its convolutions are slower in int8, and level in float32, where noise would choose the build.
            return "onnxruntime"
        # OpenVINO's int8 takes long to calibrate and gains little on dense layers. Its bfloat16 may win.
        has_lost = any(each.build.engine == "onnxruntime" for each in self._carried)
        return "openvino" if has_lost and "bfloat16" not in self.engines["openvino"].precisions() else None

    def _would_serve(self, candidate: Candidate) -> bool:
        rate = with_reruns_counted([candidate, *self._carried])[0].per_second or 0
        is_faster = all(rate > WORTHWHILE_GAIN * (each.per_second or 0) for each in self._carried)
        return candidate.outcome == "passed" and is_faster

    def _without_batches(self, evaluation: Evaluation) -> Evaluation:
        """A module's calls are never joined, so no batch size is worth timing."""
        if self._joins_calls:
            return evaluation
        return replace(evaluation, model=replace(evaluation.model, batch_sizes=(1,)))

    def _still_serving(self) -> list[Candidate]:
        """Returns the float32 build that serves, and a variant's plain build, which need no second check."""
        if not self._serving:
            return []
        plan = self._serving.manifest.plan
        if (build := plan.chosen.build).precision != "float32" or not self._shares(build.graph):
            return []
        return [
            replace(each, outcome="passed", reason="")
            for each in plan.candidates
            if each.outcome in ("chosen", "passed") and each.build in (build, replace(build, variant=""))
        ]

    def _float32_candidates(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        return list(self._carried) or super()._float32_candidates(checks, evaluation)

    def choose(self, candidates: Sequence[Candidate], evaluation: Evaluation) -> Sequence[Candidate]:
        if not self._carried:
            return super().choose(candidates, self._without_batches(evaluation))
        passed = [each for each in candidates if each.outcome == "passed"]
        before = max(each.per_second or 0 for each in self._carried)
        rates = [each.per_second or 0 for each in passed if each.build.is_reduced]
        # A module's float32 was timed by CPU time too, though earlier. A model's was timed by the clock.
        is_clear = not self._joins_calls and sum(rate > before / _CLEAR_GAIN for rate in rates) == 1
        if not rates or (is_clear and max(rates) > _CLEAR_GAIN * before):
            return with_verdicts(candidates)
        return with_verdicts(rebenchmarked(candidates, passed, evaluation))


def _hash_of(file: Path) -> str | None:
    return sha256_of(file) if file.exists() else None
