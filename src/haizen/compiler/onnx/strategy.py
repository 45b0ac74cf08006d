"""Compile an ONNX graph with its task."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.checking.decoding import redecoded
from haizen.compiler.checking.library_check import check_library
from haizen.compiler.checking.profiling import profile_samples
from haizen.compiler.checking.reference import Reference
from haizen.compiler.checking.samples import Sample, Samples, load_samples
from haizen.compiler.driver import Strategy
from haizen.compiler.early import EARLY_SAMPLES, EarlyBundle
from haizen.compiler.flags import NO_FAST_DECODING, TASK_SETTINGS
from haizen.compiler.importers.base import Imported, as_bare_tensors
from haizen.compiler.importers.labels import NO_CLASSES, Labels
from haizen.compiler.onnx import graph as graphs
from haizen.compiler.onnx.optimised import with_an_optimised_graph
from haizen.compiler.onnx.reduced import ReducedBuilds
from haizen.compiler.selection.buckets import make_buckets
from haizen.compiler.selection.choice import NO_INPUT_RUNS, evaluate, float32_builds
from haizen.compiler.selection.evaluation import Evaluation
from haizen.compiler.selection.targeting import engines_for
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.targets import Target
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Candidate, Model
from haizen.tasks.base import TASKS, compiler_of, create_task
from haizen.tasks.common.text.config import TOKENIZER_FILE
from haizen.tasks.compiling import SavedGraph
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.tensors.config import TensorsConfig

_CHECKED_AGAINST_ORIGINAL = 16


class OnnxStrategy(Strategy):
    def __init__(
        self,
        name: str,
        imported: Imported,
        shapes: Sequence[Shapes],
        spec: ModelSpec,
        folder: Path,
        target: Target | None = None,
    ) -> None:
        super().__init__(spec, folder, target)
        self._imported, self._samples, self.notes = imported, Samples(), list(imported.notes)
        self._early, self.engines = EarlyBundle(), engines_for(target)
        saved = graphs.save_graph(imported.graph, folder)
        saved = dataclasses.replace(saved, asked_shapes=shapes, is_shape_guessed=imported.is_shape_guessed)
        config, graph = self._fitted_config(saved), saved.signature
        self._compiler = compiler = compiler_of(config)
        self.model, task_inputs = Model(name, config, graph), graph.inputs
        if compiler.fold_preprocessing(config, saved):
            task_inputs = graphs.save_task_graph(imported.graph, folder)
            self.model = replace(self.model, task_graph=graphs.TASK_GRAPH_FILE)
        if imported.tokenizer and compiler.family == "text":
            (folder / TOKENIZER_FILE).write_text(imported.tokenizer, encoding="utf-8")
        for file in config.own_files:
            (folder / file).write_bytes(imported.task_files[file])
        if compiler.joins_requests:
            sizes = tuple(sorted(set(spec.batch_sizes)))
            buckets = make_buckets(shapes, sizes, graph, task_inputs, compiler)
            self.model = replace(self.model, buckets=buckets, batch_sizes=sizes)
        self._use(config)

    def _fitted_config(self, saved: SavedGraph) -> TaskConfig:
        config: TaskConfig = self._imported.task
        asked = self.spec.task
        # The library follows the model's files, so it is a valid comparison only if no flag or graph
        # overrules them. To name the task that the files describe overrules nothing.
        is_overruled = asked not in (None, config.task_name) or self.spec.given(TASK_SETTINGS)
        self._library = None if is_overruled else self._imported.library
        try:
            compiler_of(config).check_fits(config, saved.signature)
        except UnknownTask as reason:
            self._library = None
            if not asked:
                config = TensorsConfig()
                self.notes += as_bare_tensors(reason)
        name = asked or config.task_name
        try:
            config, notes = (
                TASKS[name].compiler().fitted(config if config.task_name == name else None, saved, self.spec)
            )
        except UnknownTask as reason:
            cause = self._imported.why_no_task
            raise SetupError(
                f"it cannot do the task {name}, because {reason}{cause and ': '}{cause}"
            ) from None
        self.notes = notes or self.notes
        if labels := self._imported.labels:
            config = self._with_labels(config, labels, saved)
        if self.spec.exact_decoding and not config.has_a_fast_decoder:
            raise SetupError(NO_FAST_DECODING)
        fitted: TaskConfig = config.with_exact_decoding() if self.spec.exact_decoding else config
        return fitted

    def _with_labels(self, config: TaskConfig, labels: Labels, saved: SavedGraph) -> TaskConfig:
        if (known := config.class_names) is None:
            if labels.kind == "flag":
                raise SetupError(f"{NO_CLASSES}, and its task is {config.task_name}")
            return config
        names, note = labels.over(known)
        self.notes.append(note)
        if names == known:
            return config
        try:
            named: TaskConfig = compiler_of(config).with_labels(config, names, saved)
        except UnknownTask as reason:
            raise SetupError(f"{labels.origin} has {len(names)} labels, but {reason}") from None
        return named

    def _use(self, config: TaskConfig) -> None:
        self.model = replace(self.model, task=config)
        self.task = create_task(config, self.model.graph, self.folder)
        self.agreement, self.comparator = self.task.agreement, self.task.comparator

    def ask_the_reference(self) -> list[Check]:
        """Gathers the checks, and lets the samples decide how exactly photos are decoded."""
        if self.spec.samples and self._early.is_wanted:
            self._check_the_first_samples(self.spec.samples)
        checks = self._checks()
        pairs = [(check.expected, check.truth) for check in checks if check.expected and check.truth]
        kept = sum(self.task.agrees(fast, exact) for fast, exact in pairs)
        if not self.model.task.has_a_fast_decoder or kept >= self.min_agreement * len(pairs):
            self._note_the_decoders_agreement(kept / len(pairs) if pairs else 1)
            return self._with_cheaper_decoding(checks)
        self._use(self.model.task.with_exact_decoding())
        self.notes.append(
            f"Fast decoding kept {kept} of {len(pairs)} answers, so photos are decoded exactly."
        )
        return self._checks()

    def _note_the_decoders_agreement(self, agreement: float) -> None:
        if self.model.task.has_a_fast_decoder and agreement < self.model.decoder_agreement:
            self.model = replace(self.model, decoder_agreement=agreement)

    def _with_cheaper_decoding(self, checks: list[Check]) -> list[Check]:
        instances = [sample.instance for sample in self._samples.judged]
        config = self._compiler.with_cheaper_decoding(self.model.task, instances)
        if config == self.model.task:
            return checks
        task, reference = (
            create_task(config, self.model.graph, self.folder),
            functools.cache(self._new_reference),
        )
        found = redecoded(
            task, self._samples, checks, lambda feeds: reference().answer(feeds), self.min_agreement
        )
        if not found:
            return checks
        self._use(config)
        self._note_the_decoders_agreement(found.agreement)
        self._samples = found.samples
        self.notes.append(found.note)
        return found.checks

    def _check_the_first_samples(self, given: str) -> None:
        """Lets a server answer before the other samples are read. It leaves nothing in the final bundle."""
        config, notes = self.model.task, list(self.notes)
        samples = load_samples(given, self.task, self.min_agreement, EARLY_SAMPLES).judged
        self._verified(Reference(self.folder, self.model, self.task), samples, are_all=False)
        self.notes = notes
        self._use(config)

    def _checks(self) -> list[Check]:
        if self.spec.samples:
            self._samples = load_samples(self.spec.samples, self.task, self.min_agreement)
            self.notes += self._samples.notes
        log.info(f"{self.model.name}: getting the reference's answers")
        reference = self._new_reference()
        checks = self._verified(reference, self._samples.judged)
        if self._compiler.joins_requests:
            reason = reference.why_rows_are_not_joined(checks)
            self.notes += [f"Requests are never joined: {reason}."] if reason else []
            self.model = replace(self.model, rows_are_independent=not reason)
            self.model, notes = with_an_optimised_graph(self.model, self.folder, checks)
            self.notes += notes
        return checks

    def _verified(self, reference: Reference, samples: Sequence[Sample], are_all: bool = True) -> list[Check]:
        """Returns the checks, after each step that can refuse the model or change its answers."""
        imported = self._imported
        checks = reference.probe_checks(graphs.inputs_used_as_integers(imported.graph.graph))
        checks = list(map(self._kept, itertools.chain(checks, map(reference.sample_check, samples))))
        answers = [check.expected for check in checks if check.expected]
        config, notes = self._compiler.with_answers(self.model.task, imported.graph, answers)
        self.notes += notes
        if config != self.model.task:
            self._use(config)
        if notes and not are_all:
            return checks  # One more sample could overturn what these answers suggest.
        # Samples decide how far photos may be reduced, so until then they are decoded exactly.
        early = replace(self.model, task=config.with_exact_decoding() if self.spec.samples else config)
        self._early.write(self.folder, early, self.agreement, checks)

        if imported.original:
            with silenced():
                count = reference.check_export(
                    imported.original, imported.framework, checks[:_CHECKED_AGAINST_ORIGINAL]
                )
            self.notes.append(f"The exported graph matches {imported.framework} on {count} inputs.")
        if self._library:
            with silenced():
                self.notes.append(check_library(self._library, reference, self.task))
        self._early.approve()
        return checks

    def _new_reference(self) -> Reference:
        return Reference(self.folder, self.model, self.task)

    def _kept(self, check: Check) -> Check:
        keep = self.comparator.kept
        return Check(check.feeds, check.expected and keep(check.expected), check.truth and keep(check.truth))

    def _float32_candidates(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        builds = float32_builds(self.model, self.engines)
        if not checks:
            return [Candidate(build, "skipped", NO_INPUT_RUNS) for build in builds]
        return [evaluate(replace(evaluation, build=build)) for build in builds]

    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        candidates = self._float32_candidates(checks, evaluation)
        if not self.spec.samples:
            self.notes.append("No --samples, so int8 and bfloat16 were not tried.")
            return candidates
        answered = sum(self.comparator.has_an_answer(each.truth) for each in checks if each.truth is not None)
        reduced = ReducedBuilds(self._imported.graph, self._samples, evaluation, self.target, self.engines)
        candidates += reduced.candidates(answered, self.task.ranks, tuple(candidates))
        self.notes += [
            *reduced.notes,
            profile_samples(self.folder, self.task, checks, self._samples.calibration),
        ]
        return candidates
