"""Compiles beside live traffic, where every second of CPU time is taken from clients.

Builds pass the same checks as in any compile. What is left out is work whose outcome is already known.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from haizen.compiler.autotune.sample import answer_file
from haizen.compiler.checking.reference import Reference
from haizen.compiler.checking.samples import Sample
from haizen.compiler.importers.base import Imported
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.compiler.selection.choice import rebenchmarked, with_verdicts
from haizen.compiler.selection.evaluation import Evaluation
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Shapes
from haizen.host.files import sha256_of
from haizen.modalities.tensor.numpy_files import write_npz
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import WEIGHTS_FILE, Build, Candidate, Manifest
from haizen.runtime.engines.base import Engine

# ONNX Runtime's convolutions are level with OpenVINO's in float32, so timing both would let noise choose. In
# int8 they are slower.
_FOR_CONVOLUTIONS, _ON_THE_CPU = "openvino", "onnxruntime"
_NOT_TRIED = f"not tried beside live traffic, since {_FOR_CONVOLUTIONS} holds for this convolutional network"


class LiveStrategy(OnnxStrategy):
    def __init__(
        self,
        name: str,
        imported: Imported,
        shapes: Sequence[Shapes],
        spec: ModelSpec,
        folder: Path,
        serving: Manifest | None,
        joins_calls: bool,
    ) -> None:
        """`serving` is the bundle that answers the traffic now, with its plan for this machine."""
        super().__init__(name, imported, shapes, spec, folder)
        self._serving, self._joins_calls = serving, joins_calls
        self._carried: list[Candidate] = []

    def _sample_check(self, reference: Reference, sample: Sample) -> Check:
        """Takes the answer that float32 gave the sample's client, where the worker kept it."""
        if self.task.signature.takes == "tensors" and self.spec.samples:
            feeds = {spec.name: sample.feeds[spec.name] for spec in self.model.graph.inputs}
            if (file := answer_file(Path(self.spec.samples), write_npz(feeds))).exists():
                answer = dict(np.load(io.BytesIO(file.read_bytes())))
                return Check(sample.feeds, answer, answer)
        return super()._sample_check(reference, sample)

    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        self._carried = self._still_serving()
        wanted = "int8" if self.spec.samples else "float32"
        first, *later = self._rounds()
        self.engines = first
        candidates = super().try_builds(checks, self._without_batches(evaluation))
        for self.engines in later:
            if any(each.outcome == "passed" and each.build.precision == wanted for each in candidates):
                untried = (Build(name, wanted, self.model.task_graph) for name in self.engines)  # type: ignore[arg-type]
                candidates += [Candidate(build, "skipped", _NOT_TRIED) for build in untried]
            else:
                more = super().try_builds(checks, self._without_batches(evaluation))
                candidates += [each for each in more if each not in self._carried]
        return candidates

    def _rounds(self) -> Iterator[dict[str, Engine]]:
        """Yields the engines to try first, and then any that are tried only if those have no build."""
        engines, operators = dict(self.engines), [node.op_type for node in self._imported.graph.graph.node]
        is_convolutional = operators.count("Conv") > operators.count("MatMul")
        has_a_second = is_convolutional and {_FOR_CONVOLUTIONS, _ON_THE_CPU} <= engines.keys()
        later = [{_ON_THE_CPU: engines.pop(_ON_THE_CPU)}] if has_a_second else []
        yield from (engines, *later)

    def _without_batches(self, evaluation: Evaluation) -> Evaluation:
        """A module's calls are never joined, so no batch size is worth timing."""
        model = evaluation.model
        return (
            evaluation if self._joins_calls else replace(evaluation, model=replace(model, batch_sizes=(1,)))
        )

    def _still_serving(self) -> list[Candidate]:
        """Returns the serving float32 build, and a variant's plain build, if this bundle has their files."""
        if not (serving := self._serving) or serving.model.buckets != self.model.buckets:
            return []
        build = serving.plan.chosen.build
        if build.precision != "float32":
            return []
        if any(
            serving.files.get(name) != _hash_of(self.folder / name) for name in (build.graph, WEIGHTS_FILE)
        ):
            return []
        return [
            replace(each, outcome="passed", reason="")
            for each in serving.plan.candidates
            if each.outcome in ("chosen", "passed") and each.build in (build, replace(build, variant=""))
        ]

    def _float32_candidates(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        return list(self._carried) or super()._float32_candidates(checks, evaluation)

    def choose(self, candidates: Sequence[Candidate], evaluation: Evaluation) -> Sequence[Candidate]:
        if not self._carried:
            return super().choose(candidates, self._without_batches(evaluation))
        passed = [each for each in candidates if each.outcome == "passed"]
        # The carried rates are from another time, and perhaps by the wall clock, so they are taken again.
        has_a_rival = len(passed) > len(self._carried)
        return with_verdicts(rebenchmarked(candidates, passed, evaluation) if has_a_rival else candidates)


def _hash_of(file: Path) -> str | None:
    return sha256_of(file) if file.exists() else None
