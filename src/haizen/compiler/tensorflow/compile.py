"""From a TensorFlow model to a bundle's folder. Only the default signature is compiled."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from haizen.compiler.buckets import make_buckets
from haizen.compiler.evaluation import STORED_SAMPLES, Evaluation, run_evaluation
from haizen.compiler.profiling import profile_samples
from haizen.compiler.reference import Reference
from haizen.compiler.samples import load_samples
from haizen.compiler.selection import choose, evaluate
from haizen.compiler.tensorflow import analysis
from haizen.compiler.tensorflow.cut import HEAVY, Cut, NothingToCut, cut
from haizen.compiler.tensorflow.formats import TensorFlowSource
from haizen.compiler.tensorflow.importing import store
from haizen.compiler.workspace import ALL_CHECKS_FILE, clear_after_evaluation, folder_of
from haizen.core.errors import SetupError, one_line
from haizen.core.model_spec import ModelSpec
from haizen.core.settings import DEFAULT_MIN_AGREEMENT
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import Check, write_checks
from haizen.runtime.bundles.compare import difference
from haizen.runtime.bundles.manifest import Build, Candidate, Model
from haizen.runtime.bundles.samples import note_on_samples
from haizen.runtime.bundles.sealing import seal
from haizen.runtime.engines.base import installed_engines
from haizen.runtime.engines.tensorflow import saved_model
from haizen.runtime.engines.wired import Wiring
from haizen.tasks.config import TensorsConfig
from haizen.tasks.tensors import BareTensors

_REST_FILE = "rest.pb"
_ONNX_OPSET = 17
_MIN_MS_TO_CUT = 0.15  # Below this, the trips between two engines cost more than either could save.


class TensorFlowCompilation:
    def __init__(
        self,
        name: str,
        source: TensorFlowSource,
        shapes: Sequence[Shapes],
        options: ModelSpec,
        folder: Path,
    ) -> None:
        self._options, self._folder = options, folder
        log.info(f"{name}: loading the {source.format}")
        with silenced():
            self._stored = stored = store(source, folder)
        self._notes, default = stored.notes, stored.signatures[0]
        self._task = BareTensors(default)
        sizes = tuple(sorted(set(options.batch_sizes)))
        buckets = make_buckets(shapes, sizes, default, default.inputs, "tensors") if default.inputs else ()
        self._model = Model(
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

    def run(self) -> None:
        is_stateful = any(map(analysis.changes_state, self._operations))
        # Even a warm-up would change what a stateful model answers.
        checks = [] if is_stateful or not self._model.graph.inputs else self._ask_the_reference()
        write_checks(all_checks := self._folder / ALL_CHECKS_FILE, checks)
        evaluation = Evaluation(str(self._folder), self._model, self._stored.reference, str(all_checks))
        reference = run_evaluation(evaluation)  # In this process, which has it loaded.
        if checks:
            may_cut = (reference.latency_ms or 0) > _MIN_MS_TO_CUT and not self._operations[0].isdisjoint(
                HEAVY
            )
            candidates = [self._best_try(evaluation, name, may_cut) for name in installed_engines()]
        else:
            reason = (
                "a signature changes the model's state, which a copy would not follow"
                if is_stateful
                else "no made-up input runs on this graph; give --input-shapes or --samples"
            )
            candidates = [
                Candidate(Build(name, "float32", ""), "skipped", reason) for name in installed_engines()
            ]
        decided = choose([reference, *candidates], evaluation)
        clear_after_evaluation(self._folder, decided)
        self._store(decided, checks)

    def _ask_the_reference(self) -> list[Check]:
        model, options = self._model, self._options
        samples = []
        if options.samples:
            loaded = load_samples(options.samples, self._task, options.min_agreement or DEFAULT_MIN_AGREEMENT)
            samples = [*loaded.calibration, *loaded.judged]
            self._notes += loaded.notes
        log.info(f"{model.name}: getting the reference's answers")
        with silenced():
            reference = Reference(self._folder, model, self._task)
            checks = reference.probe_checks(
                analysis.inputs_used_as_integers(model.graph, self._operations[0])
            )
            checks += map(reference.sample_check, samples)
            self._check_the_export(checks)
            reason = reference.why_rows_are_not_joined(checks)
        self._notes += [f"Requests are never joined: {reason}."] if reason else []
        self._model = replace(model, rows_are_independent=not reason)
        return checks

    def _check_the_export(self, checks: Sequence[Check]) -> None:
        pairs = [(check.feeds, check.expected) for check in checks if check.expected][:8]
        if original := self._stored.original:
            for feeds, exported in pairs:
                if found := difference(exported, {k: np.asarray(v) for k, v in original(feeds).items()}):
                    raise SetupError(f"the export does not answer as Keras does: {found}")
            self._notes.append(f"The exported graph matches Keras on {len(pairs)} inputs.")

    def _best_try(self, evaluation: Evaluation, engine: str, may_cut: bool) -> Candidate:
        """The model as it is, where the engine reads it; failing that, its numeric middle."""
        reads_tensorflow = getattr(installed_engines()[engine], "reads_tensorflow", False)
        build = Build(engine, "float32", self._stored.reference.graph)
        first = Candidate(build, "skipped", "the model has no stretch of heavy arithmetic to give it")
        if self._stored.reference.engine == "litert":
            inputs, outputs = (
                tuple((spec.node, spec.name) for spec in side)
                for side in (self._model.graph.inputs, self._model.graph.outputs)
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
                else Candidate(build, "failed", f"cannot convert: {one_line(error, 160)}")
            )
        second = evaluate(replace(evaluation, build=build))
        if second.outcome == "passed":
            why = " It failed on the model as a whole." if reads_tensorflow else ""
            self._notes.append(f"{build.name} runs the model's numeric middle, and TensorFlow the rest.{why}")
        return second

    @functools.cached_property
    def _cut(self) -> Cut:
        parts = cut(self._loaded, self._model.graph)
        (self._folder / _REST_FILE).write_bytes(parts.rest.SerializeToString())
        return parts

    def _write_the_middle(self, engine: str, reads_tensorflow: bool) -> Build:
        parts, build = self._cut, Build(engine, "float32", "")
        path = folder_of(build, self._folder) / ("middle.pb" if reads_tensorflow else "middle.onnx")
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
        return replace(build, graph=path.relative_to(self._folder).as_posix(), wiring=wiring)

    def _store(self, candidates: tuple[Candidate, ...], checks: list[Check]) -> None:
        stored = [check for check in checks if not check.is_sample]
        if not stored and checks and self._options.keep_samples is not False:
            stored = checks[:STORED_SAMPLES]
            self._notes.append(note_on_samples(len(stored)))
        write_checks(self._folder / bundle.CHECKS_FILE, stored)
        if others := [signature.name for signature in self._model.other_signatures]:
            self._notes.append(f"The reference runs the other signatures: {', '.join(others)}.")
        if self._options.samples:
            self._notes.append("int8 and bfloat16 are not tried for TensorFlow models.")
            self._notes.append(profile_samples(self._folder, self._model, checks))
        seal(
            self._folder, bundle.TENSORFLOW_FORMAT, self._model, candidates, self._notes, self._task.agreement
        )
