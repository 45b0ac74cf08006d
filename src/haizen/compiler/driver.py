"""The steps from a model to a bundle's folder. A strategy supplies what depends on the model's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from haizen.compiler.selection.choice import choose
from haizen.compiler.selection.evaluation import STORED_SAMPLES, Evaluation
from haizen.compiler.selection.targeting import notes_for
from haizen.compiler.selection.workspace import ALL_CHECKS_FILE, clear_after_evaluation
from haizen.core.model_spec import ModelSpec
from haizen.core.settings import DEFAULT_MIN_AGREEMENT
from haizen.core.targets import Target
from haizen.core.version import __version__
from haizen.runtime.bundles.checks import Check, write_checks
from haizen.runtime.bundles.manifest import (
    CHECKS_FILE,
    FORMAT,
    Candidate,
    Machine,
    Manifest,
    Model,
    Plan,
    checksums,
    write_manifest,
)
from haizen.runtime.bundles.samples import note_on_samples
from haizen.tasks.comparator import Comparator


class Strategy(ABC):
    """The part of compilation that depends on the model's format.

    The constructor must write the model into `folder`. The driver then calls each method once, in the order
    in which they are defined.
    """

    model: Model  # A strategy may replace this until `ask_the_reference` returns.
    agreement: str
    comparator = Comparator()

    def __init__(self, spec: ModelSpec, folder: Path, target: Target | None = None) -> None:
        self.spec, self.folder, self.target = spec, folder, target
        self.min_agreement = spec.min_agreement or DEFAULT_MIN_AGREEMENT
        self.notes: list[str] = []  # For the report.

    @abstractmethod
    def ask_the_reference(self) -> list[Check]:
        """Returns synthetic inputs and then samples, each with the answer that a build must give."""

    @abstractmethod
    def try_builds(self, checks: Sequence[Check], evaluation: Evaluation) -> list[Candidate]:
        """Checks and times each build.

        `evaluation` is the reference's Evaluation, and a template for the others.
        """

    def choose(self, candidates: Sequence[Candidate], evaluation: Evaluation) -> Sequence[Candidate]:
        """Returns the candidates, with exactly one marked as chosen."""
        return choose(candidates, evaluation)


def compile_with(strategy: Strategy) -> Manifest:
    """Completes the strategy's folder. The manifest has each file's checksum, so none may change later."""
    checks, folder = strategy.ask_the_reference(), strategy.folder
    write_checks(all_checks := folder / ALL_CHECKS_FILE, checks)
    model, target = strategy.model, strategy.target
    evaluation = Evaluation(
        str(folder), model, model.reference_build, str(all_checks), "agreement", strategy.min_agreement
    )
    candidates = tuple(strategy.choose(strategy.try_builds(checks, evaluation), evaluation))
    clear_after_evaluation(folder, candidates)
    write_checks(folder / CHECKS_FILE, _checks_to_store(strategy, checks, candidates))
    notes = dict.fromkeys([*strategy.notes, *(notes_for(target) if target else ())])
    plan = Plan(Machine.here(), candidates, tuple(notes))
    manifest = Manifest(
        FORMAT, __version__, model, plan, strategy.agreement, checksums(folder), target.name if target else ""
    )
    write_manifest(folder, manifest)
    return manifest


def _checks_to_store(
    strategy: Strategy, checks: Sequence[Check], candidates: Sequence[Candidate]
) -> list[Check]:
    """Returns the checks to keep in the bundle.

    Samples are kept only if it cannot check itself without them.
    """
    made_up = [check for check in checks if not check.is_sample]
    can_tell = any(each.expected is None or strategy.comparator.can_differ(each.expected) for each in made_up)
    needs_samples = not can_tell or any(each.build.error is not None for each in candidates)
    samples = [check for check in checks if check.is_sample][:STORED_SAMPLES] if needs_samples else []
    if samples:
        samples = [] if strategy.spec.keep_samples is False else samples
        strategy.notes.append(note_on_samples(len(samples)))
    return made_up + samples
