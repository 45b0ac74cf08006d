"""From an imported model to a bundle's folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler import graph as graphs
from haizen.compiler.activation import fitted_to_the_graph
from haizen.compiler.buckets import make_buckets
from haizen.compiler.detection import detect_task
from haizen.compiler.detection_settings import read_detection
from haizen.compiler.evaluation import STORED_SAMPLES, Evaluation
from haizen.compiler.importers.base import Imported, UnknownTask, as_bare_tensors
from haizen.compiler.library_check import check_library
from haizen.compiler.picture_sizes import picture_task
from haizen.compiler.preprocessing import NO_FAST_DECODING
from haizen.compiler.profiling import profile_samples
from haizen.compiler.reference import Reference
from haizen.compiler.samples import MIN_CALIBRATION, Samples, load_samples, needed_to_judge
from haizen.compiler.selection import choose, evaluate, float32_builds
from haizen.compiler.targeting import engines_for, notes_for
from haizen.compiler.workspace import ALL_CHECKS_FILE, clear_after_evaluation, folder_of
from haizen.core.errors import SetupError, one_line
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.settings import DEFAULT_MIN_AGREEMENT
from haizen.core.targets import Target
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import Check, write_checks
from haizen.runtime.bundles.comparator import comparator_for
from haizen.runtime.bundles.manifest import Build, Candidate, Model
from haizen.runtime.bundles.samples import note_on_samples
from haizen.runtime.bundles.sealing import seal
from haizen.tasks.base import Task, create_task
from haizen.tasks.config import (
    TOKENIZER_FILE,
    ClassifyImageConfig,
    ClassifyTextConfig,
    DetectConfig,
    EmbedConfig,
    ImageToImageConfig,
    TensorsConfig,
    with_exact_decoding,
)

_CHECKED_AGAINST_ORIGINAL = 16
_SPARED_CONVOLUTIONS = 5  # A ResNet's stem and first block.
_FORMATS = {ImageToImageConfig: bundle.IMAGE_TO_IMAGE_FORMAT, DetectConfig: bundle.DETECT_FORMAT}


class Compilation:
    def __init__(
        self,
        name: str,
        imported: Imported,
        shapes: Sequence[Shapes],
        options: ModelSpec,
        folder: Path,
        target: Target | None = None,
    ) -> None:
        self._target, self._engines = target, engines_for(target)
        self._imported, self._options, self._folder = imported, options, folder
        self._min_agreement = options.min_agreement or DEFAULT_MIN_AGREEMENT
        self._notes = list(imported.notes)
        self._model, self._task = self._save_model(name, shapes)

    def run(self) -> None:
        samples, checks = self._with_a_decoder_that_holds(*self._ask_the_reference())
        all_checks = self._folder / ALL_CHECKS_FILE
        write_checks(all_checks, checks)
        builds = float32_builds(self._model, self._engines)
        evaluation = Evaluation(
            str(self._folder), self._model, builds[0], str(all_checks), "agreement", self._min_agreement
        )
        if checks:
            candidates = [evaluate(replace(evaluation, build=build)) for build in builds]
        else:
            reason = "no made-up input runs on this graph; give --input-shapes or --samples"
            candidates = [Candidate(build, "skipped", reason) for build in builds]
        if self._options.samples:
            candidates += self._reduced_candidates(samples, evaluation, checks)
            self._notes.append(profile_samples(self._folder, self._model, checks, samples.calibration))
        else:
            self._notes.append("No --samples, so int8 and bfloat16 were not tried.")
        decided = choose(candidates, evaluation)
        clear_after_evaluation(self._folder, decided)
        self._store(decided, checks)

    def _save_model(self, name: str, shapes: Sequence[Shapes]) -> tuple[Model, Task]:
        imported, folder = self._imported, self._folder
        graph = graphs.save_graph(imported.graph, folder)
        config, task_graph, task_inputs = imported.task, bundle.GRAPH_FILE, graph.inputs
        try:
            graphs.check_task_fits(config, graph)
        except UnknownTask as reason:
            config = TensorsConfig()
            self._notes += as_bare_tensors(reason)
        if self._options.task == "detect" or (isinstance(config, DetectConfig) and not self._options.task):
            return self._save_detector(name, graph)
        if self._options.task and not isinstance(config, ImageToImageConfig):
            config, note = picture_task(imported.graph, graph, folder, self._options)
            self._notes = [note]
        if self._options.exact_decoding:
            if not isinstance(config, ClassifyImageConfig):
                raise SetupError(NO_FAST_DECODING)
            config = with_exact_decoding(config)
        if isinstance(config, ImageToImageConfig):  # It runs each picture alone, at that picture's size.
            return Model(name, config, graph), create_task(config, graph, folder)
        if isinstance(config, ClassifyImageConfig):
            task_graph = graphs.TASK_GRAPH_FILE
            task_inputs = (graphs.save_image_graph(imported.graph, config.image, folder),)
        elif imported.tokenizer and not isinstance(config, TensorsConfig):
            (folder / TOKENIZER_FILE).write_text(imported.tokenizer, encoding="utf-8")
        task = create_task(config, graph, folder)
        sizes = tuple(sorted(set(self._options.batch_sizes)))
        buckets = make_buckets(shapes, sizes, graph, task_inputs, task.signature.takes)
        return Model(name, config, graph, task_graph, buckets, sizes), task

    def _save_detector(self, name: str, graph: Signature) -> tuple[Model, Task]:
        """It runs each picture alone, since outputs may have no batch axis, and inputs no common size."""
        imported, folder = self._imported, self._folder
        known = imported.task if isinstance(imported.task, DetectConfig) else None
        config, note = detect_task(graph, folder, read_detection(self._options.detection_text), known)
        config = replace(config, fast=config.fast and not self._options.exact_decoding)
        self._notes = [note] + ["A detector runs each picture alone."] * bool(self._options.batch_sizes)
        graphs.save_image_graph(imported.graph, config, folder)
        return Model(name, config, graph, graphs.TASK_GRAPH_FILE), create_task(config, graph, folder)

    def _ask_the_reference(self) -> tuple[Samples, list[Check]]:
        samples = Samples()
        if self._options.samples:
            samples = load_samples(self._options.samples, self._task, self._min_agreement)
            self._notes += samples.notes
        log.info(f"{self._model.name}: getting the reference's answers")
        reference = Reference(self._folder, self._model, self._task)
        checks = reference.probe_checks(graphs.inputs_used_as_integers(self._imported.graph.graph))
        checks += map(reference.sample_check, samples.judged)
        self._fit_the_activation(checks)

        if original := self._imported.original:
            framework = self._imported.framework
            with silenced():
                count = reference.check_export(original, framework, checks[:_CHECKED_AGAINST_ORIGINAL])
            self._notes.append(f"The exported graph matches {framework} on {count} inputs.")
        self._check_the_library(reference)
        if not isinstance(self._model.task, ImageToImageConfig | DetectConfig):
            reason = reference.why_rows_are_not_joined(checks)
            self._notes += [f"Requests are never joined: {reason}."] if reason else []
            self._model = replace(self._model, rows_are_independent=not reason)
        return samples, checks

    def _fit_the_activation(self, checks: Sequence[Check]) -> None:
        config = self._model.task
        if not isinstance(config, ClassifyImageConfig | ClassifyTextConfig):
            return
        classes = fitted_to_the_graph(config.classes, self._imported.graph, checks)
        if classes.activation != config.classes.activation:
            self._notes.append("The graph ends in an activation of its own, so no other is applied.")
        self._model = replace(self._model, task=replace(config, classes=classes))
        self._task = create_task(self._model.task, self._model.graph, self._folder)

    def _check_the_library(self, reference: Reference) -> None:
        """Unless a flag has changed the task, or the graph did not fit it."""
        library, config = self._imported.library, self._model.task
        if library and not self._options.task and not isinstance(config, TensorsConfig):
            with silenced():
                self._notes.append(check_library(library, config, reference, self._task))

    def _with_a_decoder_that_holds(
        self, samples: Samples, checks: list[Check]
    ) -> tuple[Samples, list[Check]]:
        """Fall back to exact decoding if the fast decoder alone changes too many answers."""
        pairs = [(check.expected, check.truth) for check in checks if check.expected and check.truth]
        kept = sum(self._task.agrees(fast, exact) for fast, exact in pairs)
        is_resized = isinstance(self._model.task, ClassifyImageConfig | DetectConfig)
        if not is_resized or kept >= self._min_agreement * len(pairs):
            return samples, checks
        self._model = replace(self._model, task=with_exact_decoding(self._model.task))
        self._task = create_task(self._model.task, self._model.graph, self._folder)
        self._notes.append(
            f"Fast decoding kept {kept} of {len(pairs)} answers, so photos are decoded exactly."
        )
        return self._ask_the_reference()

    def _reduced_candidates(
        self, samples: Samples, evaluation: Evaluation, checks: Sequence[Check]
    ) -> list[Candidate]:
        needed = needed_to_judge(self._min_agreement)
        held = len(samples.calibration) + len(samples.judged)
        comparator = comparator_for(self._task)
        answered = sum(comparator.has_an_answer(check.truth) for check in checks if check.truth is not None)
        if samples.calibration:
            self._notes.append(f"{len(samples.calibration)} samples calibrated int8; the others judged.")
        candidates = []
        for name, engine in self._engines.items():
            for precision in engine.precisions():
                build = Build(name, precision, self._model.task_graph)
                least = needed + (MIN_CALIBRATION if precision == "int8" else 0)
                if not build.is_reduced:
                    continue
                if held < least:
                    reason = f"too few samples to judge: {held} distinct, and it needs {least}"
                    candidates.append(Candidate(build, "skipped", reason))
                    continue
                if answered < needed:
                    reason = f"too few samples to judge: {answered} hold an object, and it needs {needed}"
                    candidates.append(Candidate(build, "skipped", reason))
                    continue
                on_trial = replace(evaluation, build=build)
                candidates.append(
                    self._int8(on_trial, samples) if precision == "int8" else evaluate(on_trial)
                )
        if not any(each.outcome == "passed" and each.build.precision == "int8" for each in candidates):
            return [self._second_try(each, evaluation, samples) for each in candidates]
        return candidates

    def _second_try(self, first: Candidate, evaluation: Evaluation, samples: Samples) -> Candidate:
        """A convolutional network's first layers are little of its time, and much of int8's error."""
        convolutions = sum(node.op_type == "Conv" for node in self._imported.graph.graph.node)
        has_disagreed = first.build.precision == "int8" and first.falls_short_of(self._min_agreement)
        if not has_disagreed or convolutions < 3 * _SPARED_CONVOLUTIONS:
            return first
        self._notes.append(
            f"{first.build.name} agreed on {first.agreed} of {first.judged}, so it was made again with its "
            f"first {_SPARED_CONVOLUTIONS} convolutions in float32."
        )
        build = replace(first.build, graph=self._model.task_graph)
        return self._int8(replace(evaluation, build=build), samples, _SPARED_CONVOLUTIONS)

    def _int8(self, evaluation: Evaluation, samples: Samples, spared: int = 0) -> Candidate:
        build = evaluation.build
        log.info(f"{self._model.name}: calibrating {build.name} on {len(samples.calibration)} samples")
        folder, engine = folder_of(build, self._folder), self._engines[build.engine]
        if self._target and self._target.architecture == "x86_64":
            spared = max(spared, 1)  # It may have no VNNI; see `cpu.int8_sums_saturate`.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        calibration = [sample.feeds for sample in samples.calibration]
        try:
            with silenced():
                path = engine.quantize(self._folder / build.graph, calibration, folder, spared)
        except Exception as error:
            return Candidate(build, "failed", f"cannot quantise: {one_line(error, 160)}")
        quantized = replace(build, graph=path.relative_to(self._folder).as_posix())
        return evaluate(replace(evaluation, build=quantized))

    def _store(self, candidates: tuple[Candidate, ...], checks: list[Check]) -> None:
        stored = [check for check in checks if not check.is_sample]
        comparator = comparator_for(self._task)
        can_tell = any(check.expected is None or comparator.can_differ(check.expected) for check in stored)
        needs_samples = not can_tell or any(c.build.error is not None for c in candidates)
        kept = [check for check in checks if check.is_sample][:STORED_SAMPLES] if needs_samples else []
        if kept:
            kept = [] if self._options.keep_samples is False else kept
            stored += kept
            self._notes.append(note_on_samples(len(kept)))
        write_checks(self._folder / bundle.CHECKS_FILE, stored)
        self._notes += notes_for(self._target) if self._target else []
        form = _FORMATS.get(type(self._model.task), bundle.ONNX_FORMAT)
        if isinstance(task := self._model.task, EmbedConfig) and task.dimensions:
            form = bundle.SHORTENED_EMBEDDING_FORMAT
        target = self._target.name if self._target else ""
        notes = dict.fromkeys(self._notes)
        seal(self._folder, form, self._model, candidates, notes, self._task.agreement, target)
