"""Make and judge the builds of lower precision, int8 and bfloat16."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from msgspec.structs import replace

from haizen.compiler.checking.samples import MIN_CALIBRATION, Samples, needed_to_judge
from haizen.compiler.int8 import building as dense
from haizen.compiler.selection.choice import evaluate
from haizen.compiler.selection.evaluation import Evaluation
from haizen.compiler.selection.guarding import with_reruns_counted
from haizen.compiler.selection.timing import WORTHWHILE_GAIN
from haizen.compiler.selection.workspace import folder_of
from haizen.core.errors import one_line
from haizen.core.targets import Target
from haizen.host import cpu
from haizen.host.log import log
from haizen.host.progress import Progress, report
from haizen.host.quiet import silenced
from haizen.runtime.bundles.manifest import Build, Candidate
from haizen.runtime.engines.base import Engine, Precision

_SPARED_CONVOLUTIONS = 5  # A ResNet's stem and first block.
# Finding a transformer's worst layers is slow, and they cost much in float32, so reruns must cost more.
_SHARE_WORTH_A_SEARCH = 0.2
_WORTH_FLOAT32S_MEMORY = 1.25  # A guard holds weights that are four times the size of int8's.


def _share_worth_a_retry() -> float:
    """Beside live traffic a second try doubles the wait for int8, so it must be likely to be faster."""
    return 0.15 if cpu.is_in_the_background() else 0


class ReducedBuilds:
    def __init__(
        self,
        graph: onnx.ModelProto,
        samples: Samples,
        evaluation: Evaluation,
        target: Target | None,
        engines: Mapping[str, Engine],
    ) -> None:
        self._graph, self._samples, self._evaluation, self._target = graph, samples, evaluation, target
        self._model, self._folder, self._engines = evaluation.model, Path(evaluation.folder), engines
        self.notes: list[str] = []

    def candidates(self, answered: int, ranks: bool, float32: Sequence[Candidate]) -> list[Candidate]:
        """Makes and evaluates each reduced build.

        `answered` counts the judged samples on which agreement means something, such as the photos in which a
        detector finds an object. `float32` are the builds on which a guard could run instances again.
        """
        self._float32 = float32
        samples, needed = self._samples, needed_to_judge(self._evaluation.min_agreement, ranks)
        held = len(samples.calibration) + len(samples.judged)
        if held >= needed + MIN_CALIBRATION and not samples.calibration:
            # The samples were split before the reference's answers showed that the task ranks.
            needed = needed_to_judge(self._evaluation.min_agreement)
        if samples.calibration:
            self.notes.append(f"{len(samples.calibration)} samples calibrated int8; the others judged.")
        candidates = []
        for name, engine in self._engines.items():
            for precision in engine.precisions():
                build = self._source(name, precision)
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
                candidates.append(
                    self._int8(build)
                    if precision == "int8"
                    else evaluate(replace(self._evaluation, build=build))
                )
        has_passed = any(each.outcome == "passed" and each.build.precision == "int8" for each in candidates)
        return [
            self._second_try(each)
            if not has_passed or each.outcome == "passed" or self._is_dense(each.build)
            else each
            for each in candidates
        ]

    def _source(self, engine: str, precision: Precision) -> Build:
        """Returns the build of the graph to start from. That is not one on which float32 has failed."""
        failed = {(each.build.engine, each.build.graph) for each in self._float32 if each.outcome == "failed"}
        build = self._model.build_for(engine, precision)
        return Build(engine, precision, self._model.task_graph) if (engine, build.graph) in failed else build

    def _is_dense(self, build: Build) -> bool:
        return dense.suits(build, self._graph.graph)

    def _rate(self, candidate: Candidate) -> float:
        return with_reruns_counted([candidate, *self._float32])[0].per_second or 0

    def _second_try(self, first: Candidate) -> Candidate:
        """Retries an int8 build that disagreed or needs a guard, with some of its layers left in float32.

        A network's first convolutions take little of its time but cause much of int8's error. Among dense
        layers, the worst are found by measuring.
        """
        build, guard, is_dense = first.build, first.build.guard, self._is_dense(first.build)
        convolutions = sum(node.op_type == "Conv" for node in self._graph.graph.node)
        least_share = _SHARE_WORTH_A_SEARCH if is_dense else _share_worth_a_retry()
        is_guarded = first.outcome == "passed" and guard is not None and guard.share > least_share
        if (
            build.precision != "int8"
            or not (is_guarded or first.falls_short_of(self._evaluation.min_agreement))
            or not (is_dense or convolutions >= 3 * _SPARED_CONVOLUTIONS)
        ):
            return first
        source, folder = self._source(build.engine, "int8"), folder_of(build, self._folder)
        aside = folder.rename(folder.with_name(f"{folder.name}-first"))
        second, change = (self._with_the_worst_spared if is_dense else self._with_the_stem_spared)(source)
        # The second moves scores less, so the first must be clearly faster.
        needs_float32 = second and second.build.guard and second.build.guard.margin
        gain = WORTHWHILE_GAIN if needs_float32 else _WORTH_FLOAT32S_MEMORY
        if second is None or (is_guarded and self._rate(first) > gain * self._rate(second)):
            shutil.rmtree(folder)
            aside.rename(folder)
            return first
        shutil.rmtree(aside)
        why = (
            f"ran {guard.share:.1%} again"
            if guard and is_guarded
            else f"agreed on {first.agreed} of {first.judged}"
        )
        self.notes.append(f"{build.name} {why}, so it was made again with {change}.")
        return second

    def _with_the_stem_spared(self, build: Build) -> tuple[Candidate, str]:
        change = f"its first {_SPARED_CONVOLUTIONS} convolutions in float32"
        return self._int8(build, _SPARED_CONVOLUTIONS), change

    def _with_the_worst_spared(self, build: Build) -> tuple[Candidate | None, str]:
        log.info(f"{self._model.name}: finding the layers that {build.name} should leave in float32")
        (folder := folder_of(build, self._folder)).mkdir()
        try:
            with silenced():
                spared = self._dense(build).spare_the_worst(folder, self._evaluation.min_agreement)
        except Exception as error:
            self.notes.append(f"The layers of {build.name} could not be measured: {one_line(error, 160)}")
            return None, ""
        if not spared:
            return None, ""
        change = (
            f"{spared.layers} of its layers in float32, which do {spared.share_of_the_work:.0%} of the work"
        )
        return self._evaluated(build, spared.graph), change

    def _dense(self, build: Build) -> dense.DenseBuilder:
        calibration = [sample.feeds for sample in self._samples.calibration]
        return dense.DenseBuilder(self._folder, self._model, build, calibration)

    def _int8(self, build: Build, spared: int = 0) -> Candidate:
        samples = self._samples
        report(Progress("compiling", build.name))
        log.info(f"{self._model.name}: calibrating {build.name} on {len(samples.calibration)} samples")
        folder, engine = folder_of(build, self._folder), self._engines[build.engine]
        if self._target and self._target.architecture == "x86_64":
            spared = max(spared, 1)  # The target may lack VNNI; see `cpu.int8_sums_saturate`.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        calibration = [sample.feeds for sample in samples.calibration]
        try:
            with silenced():
                if self._is_dense(build):
                    path = self._dense(build).quantize(folder)
                else:
                    path = engine.quantize(self._folder / build.graph, calibration, folder, spared)
        except Exception as error:
            return Candidate(build, "failed", f"cannot quantise: {one_line(error, 160)}", is_harmless=True)
        return self._evaluated(build, path)

    def _evaluated(self, build: Build, path: Path) -> Candidate:
        quantized = replace(build, graph=path.relative_to(self._folder).as_posix())
        return evaluate(replace(self._evaluation, build=quantized))
