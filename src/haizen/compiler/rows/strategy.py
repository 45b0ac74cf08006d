"""Compiles a model of rows to a proven graph, or else bundles the model as it is."""

import functools
import itertools
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from haizen.compiler.driver import Strategy
from haizen.compiler.importers.base import RowsSource
from haizen.compiler.rows.samples import float_types, read_samples
from haizen.compiler.selection.evaluation import Evaluation
from haizen.compiler.selection.timing import least_seconds
from haizen.core.columns import Column, Row, with_names
from haizen.core.errors import HaizenError, SetupError, one_line
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import DEFAULT_SIGNATURE, Signature
from haizen.core.tensor_view import OUTPUT
from haizen.core.tensors import TensorSpec
from haizen.host.quiet import silenced
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Build, Candidate, Layout, Model
from haizen.runtime.rows.drift import profile_rows
from haizen.runtime.rows.formats import PFA, PICKLE, PMML
from haizen.runtime.rows.graph_scorer import GraphScorer
from haizen.runtime.rows.original import NotConvertible, Original
from haizen.runtime.rows.probes import random_rows
from haizen.runtime.rows.row_wise import part_that_may_mix_rows
from haizen.runtime.rows.survey import REFUSALS, Survey, survey
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.rows.config import Coverage, RowsConfig

if TYPE_CHECKING:
    from haizen.compiler.rows.check import Proof

_GRAPH = Build("onnxruntime", "float64", bundle.GRAPH_FILE)
_MAX_BATCH = 256
_OUTPUTS = {
    "number": (TensorSpec(OUTPUT, "float64", (None,)),),
    "integer": (TensorSpec(OUTPUT, "int64", (None,)),),
    "numbers": (TensorSpec(OUTPUT, "float64", (None, None)),),
}


class RowsStrategy(Strategy):
    """Proves its one graph against the original in this process, so it runs no separate Evaluation."""

    agreement = "same numbers"

    def __init__(self, name: str, source: RowsSource, sample_files: Sequence[Path], folder: Path) -> None:
        super().__init__(ModelSpec(), folder)
        self._name, self._format, self._sample_files = name, source.format, sample_files
        self._column_names = source.column_names
        self._stored = f"{bundle.SOURCE_FOLDER}/{source.path.name}"
        (folder / bundle.SOURCE_FOLDER).mkdir()
        with silenced():
            self._original = source.format.open(shutil.copyfile(source.path, folder / self._stored))
        self._graph: GraphScorer | NotConvertible | None = None

    @silenced()
    def ask_the_reference(self) -> list[Check]:
        original, kind, files = self._original, self._format, self._sample_files
        samples = read_samples(files, with_names(original.columns, self._column_names))
        float32_columns, of_its_type = _settle_type(original, files) if kind is PICKLE else ((), [])
        self._survey = found = survey(original, samples)
        # Only requests go by these names. The original is still given an array, as when it was fitted.
        columns = with_names(found.columns, self._column_names)
        if found.columns != original.columns:
            samples = read_samples(files, columns)
        answers = _answers_to(original, samples)
        self.notes += original.notes
        if not found.rows and not original.scores_rows_apart:
            self.notes += _check_some_probe_passes(original)
        mixer = part_that_may_mix_rows(original)
        self._layout = Layout(
            wide=False, max_batch=_MAX_BATCH if found.rows_are_independent and not mixer else 1
        )
        proof = None if kind in (PMML, PFA) else self._prove_a_graph(samples)
        self.notes += of_its_type
        if not proof and kind is PICKLE:
            self.notes.append(
                f"The bundle holds the pickle, so opening it runs code and needs the {original.extra} extra."
            )
        if found.rows and not found.rows_are_independent:
            self.notes.append("Rows are never joined: batched and single answers were not seen to match.")
        elif mixer:
            self.notes.append(f"Requests are never joined, since its {mixer} might mix their rows.")
        if samples:
            self.notes.append(profile_rows(self.folder, columns, samples, answers))
        config = RowsConfig(
            found.answer,
            Classes(original.labels if found.answer == "classes" else (), "none"),
            kind.name,
            self._stored,
            original.extra,
            proof.coverage if proof else None,
            float32_columns,
            getattr(original, "objective", ""),
        )
        graph = bundle.GRAPH_FILE if proof else self._stored
        self.model = Model(
            self._name,
            config,
            _signature(found, columns),
            graph,
            rows_are_independent=found.rows_are_independent,
        )
        return [proof.stored] if proof else []

    def _prove_a_graph(self, samples: Sequence[Row]) -> "Proof | None":
        try:
            self._graph, proof = _proven_graph(self._original, self._survey, samples, self.folder)
        except NotConvertible as reason:
            (self.folder / bundle.GRAPH_FILE).unlink(missing_ok=True)
            self._graph = reason
            return None
        self.notes += [proof.summary, *_uncovered(proof.coverage, self._original.library)]
        return proof

    @silenced()
    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        original, graph = self._original, self._graph
        own = Candidate(Build(original.library, "reference", self._stored), "chosen", layout=self._layout)
        own = _timed(own, original.score, self._survey)
        if graph is None:
            return [replace(own, reason="it is served as it is")]
        if isinstance(graph, NotConvertible):
            return [
                Candidate(_GRAPH, "failed", str(graph), is_harmless=True),
                replace(own, reason="no graph could replace it"),
            ]
        chosen = Candidate(_GRAPH, "chosen", "its answers hold", layout=self._layout)
        return [
            _timed(chosen, graph.score, self._survey),
            replace(own, outcome="passed", reason="the graph needs no library"),
        ]

    def choose(self, candidates: Sequence[Candidate], evaluation: Evaluation) -> Sequence[Candidate]:
        """A proven graph wins whatever its speed, since it needs no library."""
        return candidates


def _signature(found: Survey, columns: tuple[Column, ...]) -> Signature:
    return Signature(
        DEFAULT_SIGNATURE,
        "rows",
        "classes" if found.answer == "classes" else "value",
        outputs=_OUTPUTS.get(found.answer, ()),
        columns=columns,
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
    """Raises SetupError if the model fails on every synthetic row. Returns notes for the report."""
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
    batch = list(itertools.islice(itertools.cycle(found.rows), candidate.layout.max_batch))
    (one,), (whole,) = (least_seconds([functools.partial(score, rows)], 2) for rows in (batch[:1], batch))
    return replace(candidate, latency_ms=1000 * one, per_second=len(batch) / whole)
