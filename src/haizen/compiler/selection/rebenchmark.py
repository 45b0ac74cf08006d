"""Time the leading builds again, side by side. Runs in a process of its own.

Separate evaluations are minutes apart, and a shared machine's speed drifts by more than close builds differ.
"""

import math
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from haizen.compiler.selection import text_timing, timing
from haizen.host import cpu
from haizen.host.quiet import silenced
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.loading import with_its_spares
from haizen.runtime.bundles.manifest import Candidate, Model
from haizen.tasks.base import create_task


class Rebenchmark(Struct, frozen=True):
    folder: str
    model: Model
    checks: str
    candidates: tuple[Candidate, ...]


def run_rebenchmark(rebenchmark: Rebenchmark) -> list[Candidate]:
    with silenced():
        folder, model = Path(rebenchmark.folder), rebenchmark.model
        task = create_task(model.task, model.graph, folder)
        rivals = [
            (with_its_spares(folder, model, each.build, each.layout, cpu.cores(), task), each.layout)
            for each in rebenchmark.candidates
        ]
        checks = read_checks(Path(rebenchmark.checks))
        mix = text_timing.mixed_inputs(checks) if text_timing.reads_text(checks, rivals[0][0]) else ()
        speeds = timing.side_by_side(rivals, timing.typical_inputs(checks), mix)
    return [
        replace(candidate, latency_ms=min(1000 * latency, candidate.latency_ms or math.inf), per_second=rate)
        for candidate, (latency, rate) in zip(rebenchmark.candidates, speeds, strict=True)
    ]
