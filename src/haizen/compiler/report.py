"""The compile report, as text."""

import math
from collections.abc import Sequence

from haizen.compiler.selection.confidence import lower_bound
from haizen.runtime.bundles.manifest import Candidate, Manifest

_HEADINGS = ("build", "latency", "per second", "agreement", "verdict")
_WORDS = {"chosen": "CHOSEN", "passed": "lost", "failed": "FAILED", "skipped": "not tried"}


def render_report(manifest: Manifest) -> str:
    plan = manifest.plan
    machine, task = plan.machine, manifest.model.task.task_name
    tables = [*_table([_HEADINGS, *map(_row, plan.candidates)]), "", *_reduced_table(plan.candidates)]
    title = f"{manifest.model.name} ({task}) on {machine.cpu}, {_count(machine.cores, 'core')}"
    return "\n".join([title, "", *tables, *_explanations(manifest), *plan.notes])


def _row(candidate: Candidate) -> tuple[str, ...]:
    agreement, latency = "-", candidate.latency_ms
    if candidate.judged:
        share = math.floor(1000 * candidate.agreed / candidate.judged) / 10
        agreement = f"{share:.1f}% of {candidate.judged} unseen"
    elif candidate.outcome in ("chosen", "passed") and candidate.build.precision.startswith("float"):
        agreement = "same numbers"
    return (
        candidate.build.name,
        f"{latency:{',.0f' if latency >= 100 else '.3g'}} ms" if latency else "-",
        f"{candidate.per_second:,.1f}" if candidate.per_second else "-",
        agreement,
        f"{'ruled out' if candidate.is_harmless else _WORDS[candidate.outcome]}: {candidate.reason}",
    )


def _explanations(manifest: Manifest) -> list[str]:
    plan = manifest.plan
    chosen, layout = plan.chosen, plan.chosen.layout
    lines = [
        f"It runs {_count(layout.lanes, 'lane')} with batches of up to {layout.max_batch}"
        + (f", packed into runs of {layout.run_tokens} tokens" if layout.run_tokens else "")
        + ("; a lone request gets every core." if layout.wide and layout.lanes > 1 else ".")
    ]
    buckets = manifest.model.buckets
    if len(buckets) > 1 or manifest.model.batch_sizes:
        shapes = (" ".join(str(list(shape)) for shape in dict.fromkeys(each.values())) for each in buckets)
        sizes = ", ".join(map(str, manifest.model.batch_sizes))
        lines.append(f"Buckets: {'; '.join(shapes) or f'batches of {sizes}, of any length'}.")
    if any(candidate.judged for candidate in plan.candidates):
        lines.append(f"Agreement with the reference, pre-processing included: {manifest.agreement}.")
    if chosen.build.is_reduced and chosen.judged:
        guard = chosen.build.guard
        bound = _rounded_down(guard.agreement if guard else lower_bound(chosen.agreed, chosen.judged))
        how = ", judging by how far it moves the samples' gaps" if guard else ""
        lines.append(
            f"On inputs like these, the chosen build agrees on {bound} or more (95% confidence{how})."
        )
    return lines


def _rounded_down(share: float) -> str:
    digits = 2 if share > 0.999 else 1
    return f"{math.floor(share * 100 * 10**digits + 1e-6) / 10**digits:.{digits}f}%"


def _reduced_table(candidates: Sequence[Candidate]) -> list[str]:
    """Returns how often each reduced build runs an instance again, and how far its answers move."""
    measured = [(each, each.moves) for each in candidates if each.moves]
    if not measured:
        return []
    first = measured[0][1]
    typical = "scores move by" if first.of == "scores" else "relative error"
    rows: list[tuple[str, ...]] = [
        ("build", "run again", typical, "one in 10", f"one in {first.rarest_one_in}")
    ]
    for each, moves in measured:
        guard = each.build.guard
        again = f"{guard.share:.1%}, at gaps under {guard.margin:.3g}" if guard and guard.margin else "none"
        sizes = (f"{size:.2g}" for size in (moves.typical, moves.one_in_ten, moves.rarest))
        rows.append((each.build.name, again, *sizes))
    return [*_table(rows), ""]


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
