"""Check and time a bundle's builds again, on another machine or in another release than its own."""

from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.independence.verdict import why_rows_may_mix
from haizen.compiler.selection.choice import choose, evaluate, float32_builds
from haizen.compiler.selection.evaluation import Evaluation
from haizen.compiler.selection.targeting import engines_on_the_device
from haizen.core.version import __version__
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.manifest import CHECKS_FILE, Candidate, Machine, Manifest, Plan, passing_builds
from haizen.runtime.bundles.samples import note_on_samples
from haizen.runtime.engines.base import installed_engines


def recheck(folder: Path, manifest: Manifest, min_agreement: float | None) -> Plan:
    here, there, model = Machine.here(), manifest.plan.machine, manifest.model
    checks = read_checks(folder / CHECKS_FILE)
    notes = [f"Compiled on {there.cpu} with {there.cores} cores; checked and timed again here."]
    # Another release may have judged row independence by answers alone, so the structure is checked again. A
    # verdict of this release holds on every machine.
    traces_rows = model.rows_are_independent and manifest.haizen != __version__
    if traces_rows and (why := why_rows_may_mix(folder, model, model.reference_build, checks)):
        model = replace(model, rows_are_independent=False)
        notes.append(f"Requests are never joined: {why}.")
    stored = sum(check.is_sample for check in checks)
    same_kind = here.computes_like(there)
    builds = float32_builds(model, engines_on_the_device() if manifest.target else installed_engines())
    if model.reference:
        runnable = [build for build in passing_builds(manifest.plan) if build.engine in installed_engines()]
        builds = [model.reference, *runnable]
    evaluation = Evaluation(
        str(folder),
        model,
        builds[0],
        str(folder / CHECKS_FILE),
        "nothing" if same_kind else "error",
        traces_rows=traces_rows,
    )

    candidates = [evaluate(replace(evaluation, build=build)) for build in builds] if checks else []
    for before in manifest.plan.candidates:
        build, engine = before.build, installed_engines().get(before.build.engine)
        if not build.is_reduced or before.outcome not in ("chosen", "passed"):
            continue
        if engine is None or build.precision not in engine.precisions():
            candidates.append(Candidate(build, "skipped", "this machine cannot run it"))
        elif before.falls_short_of(min_agreement):
            candidates.append(before.held_to(min_agreement))
        elif not stored and not same_kind:
            candidates.append(
                Candidate(build, "skipped", "the bundle holds no samples to check it on this CPU")
            )
        else:
            # The stored samples are too few to judge agreement, so the original figures are kept.
            after = evaluate(replace(evaluation, build=build))
            after = replace(after, agreed=before.agreed, judged=before.judged, moves=before.moves)
            # A wider guard holds only the agreement for which the bundle was compiled.
            candidates.append(after.held_to(min_agreement))

    if stored:
        notes += [
            note_on_samples(stored),
            "The agreement of int8 and bfloat16 was judged when it was compiled; on another kind of CPU they "
            "pass only if their error on its samples has not grown.",
        ]
    return Plan(here, choose(candidates, evaluation), tuple(notes))
