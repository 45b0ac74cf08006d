"""Evaluates builds one at a time, and chooses among those that pass."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.selection.evaluation import Evaluation, run_evaluation
from haizen.compiler.selection.guarding import with_reruns_counted
from haizen.compiler.selection.rebenchmark import Rebenchmark, run_rebenchmark
from haizen.compiler.selection.timing import WORTHWHILE_GAIN
from haizen.core.errors import SetupError
from haizen.host import child, cpu
from haizen.host.log import log
from haizen.host.progress import Progress, report
from haizen.runtime.bundles.manifest import Build, Candidate, Model
from haizen.runtime.engines.base import variants_of

NO_INPUT_RUNS = "no made-up input runs on this graph; give --input-shapes or --samples"
# These are shares of the best rate. A build above the first is benchmarked again. Builds above the second
# count as tied, and latency decides between them.
_IN_REACH = 0.55
_LEVEL = 0.97
_WORTH_THE_MEMORY = 1.03  # A variant's rate is divided by this, since it takes more memory.


def float32_builds(model: Model, engines: Iterable[str]) -> list[Build]:
    return [model.build_for(engine, "float32") for engine in engines]


def evaluate(evaluation: Evaluation) -> Candidate:
    """Evaluates a build in its own process, so that an engine that crashes fails only that build."""
    report(Progress("compiling", evaluation.build.name))
    log.info(f"{evaluation.model.name}: checking and timing {evaluation.build.name}")
    try:
        return child.call(run_evaluation, evaluation, Candidate)
    except SetupError as error:
        return Candidate(evaluation.build, "failed", f"it crashed: {error}")


def choose(candidates: Sequence[Candidate], template: Evaluation) -> tuple[Candidate, ...]:
    """Mark the winner, and say of each that passed why it lost."""
    candidates = [each for candidate in candidates for each in _with_a_plainer_one(candidate, template)]
    if not any(c.outcome == "passed" and not c.build.is_reduced for c in candidates):
        fallback = evaluate(replace(template, build=template.model.reference_build))
        if fallback.outcome != "passed":
            raise SetupError(f"no build of the model works: {fallback.reason}")
        candidates = [*candidates, fallback]

    candidates = [*candidates, *_evaluated_variants(candidates, template)]
    return with_verdicts(_after_a_rebenchmark(candidates, template))


def _with_a_plainer_one(candidate: Candidate, template: Evaluation) -> list[Candidate]:
    """If an engine fails on a transformer's rewritten graph, evaluates it on the graph as it was."""
    build, model = candidate.build, template.model
    is_rewritten = model.optimised_graph and build.graph == model.optimised_graph
    if candidate.outcome != "failed" or build.is_reduced or not is_rewritten:
        return [candidate]
    plain = evaluate(replace(template, build=Build(build.engine, build.precision, model.task_graph)))
    if candidate.is_harmless or plain.outcome == "failed":
        return [plain]
    return [replace(candidate, reason=f"with its attention rewritten, {candidate.reason}"), plain]


def with_verdicts(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Chooses by the rates that the candidates already have, which must not yet count a guard's reruns."""
    candidates = with_reruns_counted(candidates)
    passed = [candidate for candidate in candidates if candidate.outcome == "passed"]
    level = [candidate for candidate in passed if _merit(candidate) >= _LEVEL * max(map(_merit, passed))]
    winner = min(level, key=lambda each: (each.build.is_reduced, each.build.variant, each.latency_ms or 0))
    return tuple(_with_verdict(candidate, winner, len(passed) > 1) for candidate in candidates)


def _evaluated_variants(candidates: Sequence[Candidate], template: Evaluation) -> Iterator[Candidate]:
    """Evaluates the engines' variants of the float32 builds that passed.

    They are skipped if the graph has no fixed shapes, or if a reduced build is too far ahead for them to
    catch.
    """
    model, candidates = template.model, with_reruns_counted(candidates)
    plain = [each for each in candidates if each.outcome == "passed" and each.build.precision == "float32"]
    is_in_reach = max(map(_merit, plain), default=0) > _IN_REACH * max(map(_merit, candidates))
    for each in plain if is_in_reach and model.buckets and not model.reference else ():
        for name, variant in variants_of(each.build.engine).items():
            if variant.suits(Path(template.folder, each.build.graph), model.buckets[0]):
                yield evaluate(replace(template, build=replace(each.build, variant=name)))


def _merit(candidate: Candidate) -> float:
    # Reduced precision changes some answers, so it has to be clearly faster.
    build = candidate.build
    handicap = WORTHWHILE_GAIN if build.is_reduced else _WORTH_THE_MEMORY if build.variant else 1
    return (candidate.per_second or 0) / handicap


def _after_a_rebenchmark(candidates: Sequence[Candidate], template: Evaluation) -> Sequence[Candidate]:
    merits = list(map(_merit, with_reruns_counted(candidates)))
    leaders = tuple(
        each
        for each, merit in zip(candidates, merits, strict=True)
        if each.outcome == "passed" and merit > _IN_REACH * max(merits)
    )
    if len(leaders) < 2 or cpu.is_timing_quick():
        return candidates
    return rebenchmarked(candidates, leaders, template)


def rebenchmarked(
    candidates: Sequence[Candidate], leaders: Sequence[Candidate], template: Evaluation
) -> Sequence[Candidate]:
    """Returns the candidates, with the `leaders` among them timed again side by side."""
    log.info(f"{template.model.name}: timing the leading builds side by side")
    try:
        rebenchmark = Rebenchmark(template.folder, template.model, template.checks, tuple(leaders))
        retimed = {each.build: each for each in child.call(run_rebenchmark, rebenchmark, list[Candidate])}
    except SetupError:
        # The builds may not fit in memory together. The timings from their evaluations then stand.
        return candidates
    return [retimed.get(candidate.build, candidate) for candidate in candidates]


def _with_verdict(candidate: Candidate, winner: Candidate, had_rivals: bool) -> Candidate:
    if candidate.outcome != "passed":
        return candidate
    if candidate is winner:
        unoptimised = winner.build.precision == "reference" and not had_rivals
        reason = "no optimised build was shown to match it" if unoptimised else "the fastest that holds"
        return replace(candidate, outcome="chosen", reason=reason)
    share = (candidate.per_second or 0) / (winner.per_second or 1)
    if share >= 1 and candidate.build.is_reduced and not winner.build.is_reduced:
        return replace(candidate, reason="too little faster to be worth any changed answer")
    if share >= 1 and candidate.build.variant:
        return replace(candidate, reason="too little faster to be worth its memory")
    if share >= 1:
        return replace(candidate, reason="level under load, and slower for a lone request")
    return replace(candidate, reason=f"slower: {share:.2f}x the chosen build")
