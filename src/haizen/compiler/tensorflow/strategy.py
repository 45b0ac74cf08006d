"""Compile a TensorFlow model. Only the default signature is compiled."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from haizen.compiler.checking.profiling import profile_samples
from haizen.compiler.checking.reference import Reference
from haizen.compiler.checking.samples import load_samples
from haizen.compiler.driver import Strategy
from haizen.compiler.importers.base import TensorFlowSource
from haizen.compiler.selection.buckets import make_buckets
from haizen.compiler.selection.choice import NO_INPUT_RUNS, evaluate
from haizen.compiler.selection.evaluation import Evaluation, run_evaluation
from haizen.compiler.selection.workspace import folder_of
from haizen.compiler.tensorflow import analysis
from haizen.compiler.tensorflow.cut import HEAVY, Cut, NothingToCut, cut
from haizen.compiler.tensorflow.importing import store
from haizen.core.errors import SetupError, one_line
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Build, Candidate, Model
from haizen.runtime.engines.base import installed_engines
from haizen.runtime.engines.tensorflow import saved_model
from haizen.runtime.engines.wired import Wiring
from haizen.tasks.comparator import difference
from haizen.tasks.tensors.config import TensorsConfig
from haizen.tasks.tensors.task import bare_task

_REST_FILE = "rest.pb"
_STATEFUL = "a signature changes the model's state, which a copy would not follow"
_ONNX_OPSET = 17
_MIN_MS_TO_CUT = 0.15  # Below this, the trips between two engines cost more than either could save.


class TensorFlowStrategy(Strategy):
    def __init__(
        self,
        name: str,
        source: TensorFlowSource,
        shapes: Sequence[Shapes],
        spec: ModelSpec,
        folder: Path,
    ) -> None:
        super().__init__(spec, folder)
        log.info(f"{name}: loading the {source.format}")
        with silenced():
            self._stored = stored = store(source, folder)
        self.notes, default = stored.notes, stored.signatures[0]
        self._task = bare_task(default)
        self.agreement = self._task.agreement
        sizes = tuple(sorted(set(self.spec.batch_sizes)))
        buckets = (
            make_buckets(shapes, sizes, default, default.inputs, self._task.compiler())
            if default.inputs
            else ()
        )
        self.model = Model(
            name,
            TensorsConfig(),
            default,
            stored.reference.graph,
            buckets,
            sizes,
            reference=stored.reference,
            other_signatures=tuple(stored.signatures[1:]),
        )
        self._operations: list[set[str]] = [set()]
        if stored.reference.engine == "tensorflow":
            self._loaded = saved_model((folder / stored.reference.graph).parent)
            self._operations = [analysis.operations_of(self._loaded.meta_graph, s) for s in stored.signatures]
        self._is_stateful = any(map(analysis.changes_state, self._operations))

    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        # The reference is evaluated in this process, which has already loaded it.
        reference = run_evaluation(evaluation)
        if checks:
            may_cut = (reference.latency_ms or 0) > _MIN_MS_TO_CUT and not self._operations[0].isdisjoint(
                HEAVY
            )
            candidates = [self._best_try(evaluation, name, may_cut) for name in installed_engines()]
        else:
            reason = _STATEFUL if self._is_stateful else NO_INPUT_RUNS
            candidates = [
                Candidate(Build(name, "float32", ""), "skipped", reason) for name in installed_engines()
            ]
        if others := [signature.name for signature in self.model.other_signatures]:
            self.notes.append(f"The reference runs the other signatures: {', '.join(others)}.")
        if self.spec.samples:
            self.notes.append("int8 and bfloat16 are not tried for TensorFlow models.")
            self.notes.append(profile_samples(self.folder, self._task, checks))
        return [reference, *candidates]

    def ask_the_reference(self) -> list[Check]:
        model = self.model
        if self._is_stateful or not model.graph.inputs:  # Even a warm-up would change a stateful model.
            return []
        samples = []
        if self.spec.samples:
            loaded = load_samples(self.spec.samples, self._task, self.min_agreement)
            samples = [*loaded.calibration, *loaded.judged]
            self.notes += loaded.notes
        log.info(f"{model.name}: getting the reference's answers")
        with silenced():
            reference = Reference(self.folder, model, self._task)
            checks = reference.probe_checks(
                analysis.inputs_used_as_integers(model.graph, self._operations[0])
            )
            checks += map(reference.sample_check, samples)
            self._check_the_export(checks)
            reason = reference.why_rows_are_not_joined(checks)
        self.notes += [f"Requests are never joined: {reason}."] if reason else []
        self.model = replace(model, rows_are_independent=not reason)
        return checks

    def _check_the_export(self, checks: Sequence[Check]) -> None:
        pairs = [(check.feeds, check.expected) for check in checks if check.expected][:8]
        if original := self._stored.original:
            for feeds, exported in pairs:
                if found := difference(exported, {k: np.asarray(v) for k, v in original(feeds).items()}):
                    raise SetupError(f"the export does not answer as Keras does: {found}")
            self.notes.append(f"The exported graph matches Keras on {len(pairs)} inputs.")

    def _best_try(self, evaluation: Evaluation, engine: str, may_cut: bool) -> Candidate:
        """Evaluates the whole model if the engine can read it, and failing that, its numeric middle."""
        reads_tensorflow = getattr(installed_engines()[engine], "reads_tensorflow", False)
        build = Build(engine, "float32", self._stored.reference.graph)
        first = Candidate(build, "skipped", "the model has no stretch of heavy arithmetic to give it")
        if self._stored.reference.engine == "litert":
            inputs, outputs = (
                tuple((spec.node, spec.name) for spec in side)
                for side in (self.model.graph.inputs, self.model.graph.outputs)
            )
            build = replace(build, wiring=Wiring(inputs, outputs))
            first = replace(first, reason="it does not read TFLite")
        if reads_tensorflow:
            first = evaluate(replace(evaluation, build=build))
        if first.outcome == "passed" or not may_cut:
            return first
        try:
            with silenced():
                build = self._write_the_middle(engine, reads_tensorflow)
        except NothingToCut:
            return first
        except Exception as error:
            return (
                first
                if reads_tensorflow
                else Candidate(build, "failed", f"cannot convert: {one_line(error, 160)}", is_harmless=True)
            )
        second = evaluate(replace(evaluation, build=build))
        if second.outcome == "passed":
            why = " It cannot run the model as a whole." if reads_tensorflow else ""
            self.notes.append(f"{build.name} runs the model's numeric middle, and TensorFlow the rest.{why}")
        return second

    @functools.cached_property
    def _cut(self) -> Cut:
        parts = cut(self._loaded, self.model.graph)
        (self.folder / _REST_FILE).write_bytes(parts.rest.SerializeToString())
        return parts

    def _write_the_middle(self, engine: str, reads_tensorflow: bool) -> Build:
        parts, build = self._cut, Build(engine, "float32", "")
        path = folder_of(build, self.folder) / ("middle.pb" if reads_tensorflow else "middle.onnx")
        path.parent.mkdir(parents=True)
        if reads_tensorflow:
            path.write_bytes(parts.middle.SerializeToString())
        else:
            from tf2onnx.convert import from_graph_def

            inputs, outputs = ([name for name, _ in side] for side in (parts.inputs, parts.outputs))
            from_graph_def(
                parts.middle,
                input_names=inputs,
                output_names=outputs,
                opset=_ONNX_OPSET,
                output_path=str(path),
            )
        wiring = Wiring(parts.inputs, parts.outputs, _REST_FILE, parts.assertions)
        return replace(build, graph=path.relative_to(self.folder).as_posix(), wiring=wiring)
