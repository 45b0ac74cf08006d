"""From a model of rows to a bundle's folder: a proven graph, or else the model as it is."""

import itertools
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from haizen.compiler.rows.samples import float_types, read_samples
from haizen.core.columns import Row
from haizen.core.errors import HaizenError, SetupError, one_line
from haizen.core.predictor import DEFAULT_SIGNATURE, Signature
from haizen.core.tensor_view import OUTPUT
from haizen.core.tensors import TensorSpec
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import write_checks
from haizen.runtime.bundles.manifest import Build, Candidate, Layout, Model
from haizen.runtime.bundles.sealing import seal
from haizen.runtime.rows.drift import profile_rows
from haizen.runtime.rows.formats import PFA, PICKLE, PMML, Format
from haizen.runtime.rows.graph_scorer import GraphScorer
from haizen.runtime.rows.original import NotConvertible, Original
from haizen.runtime.rows.probes import random_rows
from haizen.runtime.rows.row_wise import part_that_may_mix_rows
from haizen.runtime.rows.survey import REFUSALS, Survey, survey
from haizen.tasks.config import Classes, Coverage, RowsConfig

if TYPE_CHECKING:
    from haizen.compiler.rows.check import Proof

_GRAPH = Build("onnxruntime", "float64", bundle.GRAPH_FILE)
_MAX_BATCH = 256
_TIMED_SECONDS = 0.03
_OUTPUTS = {
    "number": (TensorSpec(OUTPUT, "float64", (None,)),),
    "integer": (TensorSpec(OUTPUT, "int64", (None,)),),
    "numbers": (TensorSpec(OUTPUT, "float64", (None, None)),),
}


def compile_rows(name: str, path: Path, kind: Format, sample_files: Sequence[Path], folder: Path) -> None:
    stored = f"{bundle.SOURCE_FOLDER}/{path.name}"
    (folder / bundle.SOURCE_FOLDER).mkdir()
    original = kind.open(shutil.copyfile(path, folder / stored))
    samples = read_samples(sample_files, original.columns)
    float32_columns, of_its_type = _settle_type(original, sample_files) if kind is PICKLE else ((), [])
    found = survey(original, samples)
    if found.columns != original.columns:
        samples = read_samples(sample_files, found.columns)
    answers = _answers_to(original, samples)
    notes = list(original.notes)
    if not found.rows and not original.scores_rows_apart:
        notes += _check_some_probe_passes(original)
    mixer = part_that_may_mix_rows(original)
    layout = Layout(wide=False, max_batch=_MAX_BATCH if found.rows_are_independent and not mixer else 1)
    own = _timed(
        Candidate(Build(original.library, "reference", stored), "chosen", layout=layout),
        original.score,
        found,
    )
    proof, candidates = None, [replace(own, reason="it is served as it is")]
    if kind not in (PMML, PFA):
        try:
            graph, proof = _proven_graph(original, found, samples, folder)
        except NotConvertible as reason:
            (folder / bundle.GRAPH_FILE).unlink(missing_ok=True)
            candidates = [
                Candidate(_GRAPH, "failed", str(reason)),
                replace(own, reason="no graph could replace it"),
            ]
        else:
            chosen = Candidate(_GRAPH, "chosen", "its answers hold", layout=layout)
            spare = replace(own, outcome="passed", reason="the graph needs no library")
            candidates = [_timed(chosen, graph.score, found), spare]
            notes += [proof.summary, *_uncovered(proof.coverage, original.library)]
    notes += of_its_type
    if not proof and kind is PICKLE:
        notes.append(
            f"The bundle holds the pickle, so opening it runs code and needs the {original.extra} extra."
        )
    if found.rows and not found.rows_are_independent:
        notes.append("Rows are never joined: batched and single answers were not seen to match.")
    elif mixer:
        notes.append(f"Requests are never joined, since its {mixer} might mix their rows.")
    if samples:
        notes.append(profile_rows(folder, found.columns, samples, answers))
    write_checks(folder / bundle.CHECKS_FILE, [proof.stored] if proof else [])
    config = RowsConfig(
        found.answer,
        Classes(original.labels if found.answer == "classes" else (), "none"),
        kind.name,
        stored,
        original.extra,
        proof.coverage if proof else None,
        float32_columns,
        getattr(original, "objective", ""),
    )
    model = Model(
        name,
        config,
        _signature(found),
        bundle.GRAPH_FILE if proof else stored,
        rows_are_independent=found.rows_are_independent,
    )
    seal(folder, bundle.ROWS_FORMAT, model, candidates, notes, "same numbers")


def _signature(found: Survey) -> Signature:
    return Signature(
        DEFAULT_SIGNATURE,
        "rows",
        "classes" if found.answer == "classes" else "value",
        outputs=_OUTPUTS.get(found.answer, ()),
        columns=found.columns,
    )


def _settle_type(original: Original, sample_files: Sequence[Path]) -> tuple[tuple[int, ...], list[str]]:
    from haizen.compiler.rows.fitted_type import settle_type
    from haizen.runtime.rows.boosters import Booster
    from haizen.runtime.rows.estimator import Estimator

    assert isinstance(original, Estimator)
    # A booster alone compares the numbers as they come.
    notes = [] if isinstance(original, Booster) else settle_type(original, float_types(sample_files))
    return tuple(sorted(original.float32_columns)), notes


def _check_some_probe_passes(original: Original) -> list[str]:
    """Returns notes for the report."""
    cause = ""
    for row in random_rows(original.columns, 32):
        try:
            original.score([row])
        except REFUSALS as error:
            cause = one_line(error, 240)
        else:
            return []
    if not cause:
        return []
    advice = "--samples gives it real rows to try"
    if any(each.is_used and each.kind == "value" for each in original.columns):
        # No row can be made up for a column of unknown kind, so failing one says nothing of the model.
        return [f"It has not been seen to answer: made-up rows do not fit its columns ({cause}); {advice}."]
    raise SetupError(f"it fails on every row that was tried ({cause}); {advice}")


def _answers_to(original: Original, samples: Sequence[Row]) -> list[Any]:
    try:
        return original.score(samples) if samples else []
    except HaizenError as error:
        raise SetupError(f"--samples: {error}") from None


def _proven_graph(
    original: Original, found: Survey, samples: Sequence[Row], folder: Path
) -> tuple[GraphScorer, "Proof"]:
    from haizen.compiler.rows.check import Checker
    from haizen.compiler.rows.to_onnx import convert
    from haizen.runtime.rows.estimator import Estimator

    assert isinstance(original, Estimator)
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = convert(original)
            if not found.rows:
                raise NotConvertible("it refuses most made-up rows, so no graph can be checked")
            if found.answer == "value" or not found.rows_are_independent:
                raise NotConvertible("its answers are not numbers that depend on one row alone")
            (folder / bundle.GRAPH_FILE).write_bytes(converted.graph.SerializeToString())
            graph = GraphScorer(folder / bundle.GRAPH_FILE, found.columns, found.answer)
            return graph, Checker(original, converted, graph).prove(samples)
    except (NotConvertible, OSError):
        raise
    except Exception as error:  # A library's internals may change, and the model still runs as it is.
        raise NotConvertible(
            f"it cannot be converted ({type(error).__name__}: {one_line(error, 160)})"
        ) from error


def _uncovered(coverage: Coverage, library: str) -> list[str]:
    kinds = ["a missing value"] * (not coverage.missing) + ["an unseen category"] * (not coverage.unseen)
    listed = " or ".join([*kinds, f"a number beyond {coverage.largest:.3g}"])
    return [f"A row with {listed} goes to {library}; a .haizen file has only the graph, and refuses it."]


def _timed(candidate: Candidate, score: Callable[[Sequence[Row]], list[Any]], found: Survey) -> Candidate:
    if not found.rows:
        return candidate

    def seconds(rows: Sequence[Row]) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times) < _TIMED_SECONDS:
            start = time.perf_counter()
            score(rows)
            times.append(time.perf_counter() - start)
        return min(times)

    batch = list(itertools.islice(itertools.cycle(found.rows), candidate.layout.max_batch))
    return replace(candidate, latency_ms=1000 * seconds(batch[:1]), per_second=len(batch) / seconds(batch))
