"""Check one build against the reference and, if it holds, time it. Runs in a process of its own."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from haizen.compiler.independence.verdict import why_rows_may_mix
from haizen.compiler.selection import text_timing, timing
from haizen.compiler.selection.guarding import ALLOWED_ERROR_GROWTH, with_its_guard
from haizen.core.errors import one_line
from haizen.core.tensors import Tensors
from haizen.host import cpu
from haizen.host.quiet import silenced
from haizen.runtime.bundles.checks import Check, read_checks
from haizen.runtime.bundles.loading import LoadedBuild, with_its_spares
from haizen.runtime.bundles.manifest import Build, Candidate, Layout, Model
from haizen.runtime.engines.base import Unsuited
from haizen.tasks.base import create_task
from haizen.tasks.comparator import Comparator, difference

STORED_SAMPLES = 32
_SAME_ERROR = 1.01  # Other kernels may round a little differently.
_CHECKED_IN_PACKS, _ALLOWED_GROWTH_IN_PACKS = 12, 1.5


class Evaluation(Struct, frozen=True):
    folder: str
    model: Model
    build: Build
    checks: str
    # What a build of reduced precision must show: its agreement on many samples, or, on a new kind of
    # CPU, no more error on the stored samples than it had where it was judged. "nothing" only times it.
    must_show: Literal["agreement", "error", "nothing"] = "agreement"
    min_agreement: float = 1.0
    traces_rows: bool = True  # If false, the build's `mixes_rows` is trusted and not worked out again.


class _Failed(Exception):
    """The build gives wrong answers, which shows a fault in its engine or in haizen."""


class _RuledOut(Exception):
    """The build cannot be used, although nothing is broken."""


def run_evaluation(evaluation: Evaluation) -> Candidate:
    candidate = Candidate(evaluation.build, "passed")
    try:
        with silenced():
            folder, model, cores = Path(evaluation.folder), evaluation.model, cpu.cores()
            task = create_task(model.task, model.graph, folder)
            checks = read_checks(Path(evaluation.checks))
            evaluation = replace(
                evaluation, build=replace(evaluation.build, mixes_rows=_mixes_rows(evaluation, checks))
            )
            candidate, layout = Candidate(evaluation.build, "passed"), Layout(cores, buckets=model.buckets)
            build = with_its_spares(folder, model, evaluation.build, layout, cores, task)
            _check_that_it_loads(build, model)
            _check_refusals(build, checks)
            checks = [check for check in checks if check.expected is not None]
            # Alternating `alone` checks both kinds of session.
            keep = task.comparator.kept
            numbers = [keep(build.run([each.feeds], alone=n % 2 == 0)[0]) for n, each in enumerate(checks)]
            candidate = _with_agreement(candidate, build, checks, numbers)
            if evaluation.build.is_reduced and evaluation.must_show == "agreement":
                candidate = with_its_guard(candidate, model, task, checks, numbers, evaluation.min_agreement)
            candidate = _judge(evaluation, candidate, checks, numbers, task.comparator)
            if (
                evaluation.build.variant
            ):  # Each of its sessions is another graph, so each must see every bucket.
                probes = [(n, check) for n, check in enumerate(checks) if not check.is_sample]
                others = [build.run([check.feeds], alone=n % 2 == 1)[0] for n, check in probes]
                _check_the_numbers([check for _, check in probes], others, task.comparator)
            if evaluation.build.is_reduced:
                errors = _check_errors(checks, numbers, task.comparator)
                candidate = replace(candidate, build=replace(candidate.build, check_errors=errors))
            return _timed(candidate, build, model, checks, numbers)
    except (_RuledOut, Unsuited) as reason:
        return replace(candidate, outcome="failed", reason=str(reason), is_harmless=True)
    except _Failed as failure:
        return replace(candidate, outcome="failed", reason=str(failure))
    except Exception as error:
        return replace(candidate, outcome="failed", reason=f"it does not run: {one_line(error, 160)}")


def _mixes_rows(evaluation: Evaluation, checks: Sequence[Check]) -> bool:
    """Whether the build mixes rows, as dynamic quantisation can. OpenVINO's int8 has only fixed scales."""
    model, build = evaluation.model, evaluation.build
    is_another_graph = build.is_reduced and build.graph != model.task_graph and build.graph.endswith(".onnx")
    # A graph that packs has no axis of rows to follow, so whatever reduces it must work token by token.
    if build.packs or not (evaluation.traces_rows and model.rows_are_independent and is_another_graph):
        return build.mixes_rows
    return why_rows_may_mix(Path(evaluation.folder), model, build, checks) is not None


def _check_errors(
    checks: Sequence[Check], numbers: Sequence[Tensors], comparator: Comparator
) -> tuple[float | None, ...]:
    """Returns the error on each check that a bundle may store: the synthetic ones, then some samples."""
    count = sum(not check.is_sample for check in checks) + STORED_SAMPLES
    pairs = zip(checks[:count], numbers, strict=False)
    errors = (comparator.error([found], [check.expected or {}]) for check, found in pairs)
    return tuple(round(error, 4) if math.isfinite(error) else None for error in errors)


def _check_that_it_loads(build: LoadedBuild, model: Model) -> None:
    """Checks that the build has all the model's inputs.

    An engine that reads another framework's file may fold an input into a constant.
    """
    try:
        session = build.runner.session(0 if build.runner.buckets else None, alone=True)
    except (Unsuited, OSError, MemoryError):
        raise
    except Exception as error:  # Each engine lacks some operators and types, and words that in its own way.
        raise _RuledOut(f"the engine cannot load this graph: {one_line(error, 160)}") from error
    found = getattr(session, "inputs", None)
    for spec in model.graph.inputs if model.reference else ():
        if found is not None and spec.name not in found:
            raise _RuledOut(f"its signature differs: it has no input {spec.name!r}")


def _check_refusals(build: LoadedBuild, checks: Sequence[Check]) -> None:
    for check in checks:
        if check.expected is None:
            try:
                build.run([check.feeds])
            except Exception:
                continue
            raise _RuledOut("it answers an out-of-range input that the reference refuses")


def _with_agreement(
    candidate: Candidate, build: LoadedBuild, checks: Sequence[Check], numbers: Sequence[Tensors]
) -> Candidate:
    comparator, verdicts = build.task.comparator, []
    for check, found in zip(checks, numbers, strict=True):
        if check.truth is None:
            continue
        # Agreeing on an empty answer is not counted, since a broken detector also finds nothing.
        if not (agrees := build.task.agrees(found, check.truth)) or comparator.has_an_answer(check.truth):
            verdicts.append(bool(agrees))  # A task may return a NumPy bool, which JSON cannot hold.
    return replace(candidate, agreed=sum(verdicts), judged=len(verdicts))


def _check_the_numbers(checks: Sequence[Check], numbers: Sequence[Tensors], comparator: Comparator) -> None:
    for check, found in zip(checks, numbers, strict=True):
        if differs := comparator.difference(found, check.expected or {}):
            raise _Failed(differs)


def _judge(
    evaluation: Evaluation,
    candidate: Candidate,
    checks: Sequence[Check],
    numbers: Sequence[Tensors],
    comparator: Comparator,
) -> Candidate:
    pairs = [
        (found, check.expected or {}, check.is_sample) for check, found in zip(checks, numbers, strict=True)
    ]
    if evaluation.build.precision == "float32":
        _check_the_numbers(checks, numbers, comparator)
        if pairs and not any(comparator.can_differ(expected) for _, expected, _ in pairs):
            raise _RuledOut("no check holds a box to compare; give --samples with objects in them")
    if not evaluation.build.is_reduced or evaluation.must_show == "nothing":
        return candidate

    stored = [pair for pair in pairs if pair[2]][:STORED_SAMPLES]
    error = comparator.error([found for found, _, _ in stored], [expected for _, expected, _ in stored])
    if evaluation.must_show == "error":
        before = evaluation.build.error or 0
        if not error <= before * ALLOWED_ERROR_GROWTH + 1e-4:
            raise _RuledOut(
                f"its error on the stored samples is {error:.3g} on this CPU, and was {before:.3g}"
            )
        if (guard := candidate.build.guard) and error > before * _SAME_ERROR:
            if not guard.wider:
                raise _RuledOut(
                    "its error is larger on this CPU, and no margin was shown to make up for that"
                )
            return replace(
                candidate, build=replace(candidate.build, guard=replace(guard.wider, wider=guard.wider))
            )
        return candidate
    if candidate.falls_short_of(wanted := evaluation.min_agreement):
        if candidate.build.guard:
            raise _RuledOut(f"these samples do not show {100 * wanted:g}%, even with half of them run again")
        raise _RuledOut(f"its agreement is under {wanted:.1%}")
    if not error < float("inf"):
        raise _Failed("some of its numbers are not finite, or have another shape")
    return replace(candidate, build=replace(candidate.build, error=error))


def _timed(
    candidate: Candidate,
    build: LoadedBuild,
    model: Model,
    checks: Sequence[Check],
    numbers: Sequence[Tensors],
) -> Candidate:
    if not checks:
        return candidate
    wanted = [size for size in model.batch_sizes or timing.SEARCHED_BATCH_SIZES if size > 1]
    sizes = wanted if model.rows_are_independent and not candidate.build.mixes_rows else []
    speed = _measured(build, checks, sizes)
    if speed.run_tokens or (speed.max_batch > 1 and candidate.build.is_reduced and build.task.padding):
        packer = build.with_max_batch(speed.max_batch, speed.run_tokens)
        are_alike = _packs_alike(candidate.build, packer, checks, numbers)
    else:
        tried = [size for size in sizes if size <= speed.max_batch]
        are_alike = all(_batches_alike(build.with_max_batch(size), size, checks, numbers) for size in tried)
    speed = speed if are_alike else _measured(build, checks, ())
    # Only a client that sends tensors can fill a bucket above the largest batch that the server forms.
    buckets = [
        shapes
        for shapes in model.buckets
        if build.task.signature.takes == "tensors" or next(iter(shapes.values()))[0] <= speed.max_batch
    ]
    return replace(
        candidate,
        latency_ms=speed.latency * 1000,
        per_second=speed.per_second,
        layout=Layout(speed.lanes, speed.wide, speed.max_batch, tuple(buckets), speed.run_tokens),
    )


def _measured(build: LoadedBuild, checks: Sequence[Check], sizes: Sequence[int]) -> timing.Speed:
    if text_timing.reads_text(checks, build):
        return text_timing.measure(build, checks, sizes)
    return timing.measure(build, timing.typical_inputs(checks), cpu.cores(), sizes)


def _packs_alike(
    build: Build, packer: LoadedBuild, checks: Sequence[Check], numbers: Sequence[Tensors]
) -> bool:
    """Whether texts of mixed lengths that share runs get the reference's answers.

    Padding changes softmax's rounding, which a reduced build magnifies to about its own error. So such a
    build is held only to the error that it has on the same texts alone.
    """
    comparator = packer.task.comparator
    for some, alone in ((checks[: _CHECKED_IN_PACKS * (1 + build.is_reduced)], False), (checks[:5], True)):
        found = list(map(comparator.kept, packer.run_all([check.feeds for check in some], alone)))
        if not build.is_reduced:
            _check_the_numbers(some, found, comparator)
        elif not alone:
            expected = [check.expected or {} for check in some]
            error, usual = (comparator.error(each, expected) for each in (found, numbers[: len(some)]))
            if not error <= usual * _ALLOWED_GROWTH_IN_PACKS + 1e-4:
                return False
    return True


def _batches_alike(
    build: LoadedBuild, size: int, checks: Sequence[Check], numbers: Sequence[Tensors]
) -> bool:
    """Whether batched answers match single ones. They do not if int8 takes its ranges from the batch."""
    pairs = list(itertools.islice(itertools.cycle(zip(checks, numbers, strict=True)), 2 * size + 3))
    for some, alone in ((pairs, False), (pairs[:size], True)):
        batched = map(build.task.comparator.kept, build.run_all([check.feeds for check, _ in some], alone))
        if any(difference(found, single) for found, (_, single) in zip(batched, some, strict=True)):
            return False
    return True
