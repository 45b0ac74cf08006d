"""Compile beside live traffic, in a process of low priority."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from haizen.compiler.autotune import build_cache
from haizen.core.model_spec import ModelSpec
from haizen.core.settings import AgreeOn
from haizen.core.tensors import Shapes
from haizen.host import child, cpu
from haizen.host.files import lock_for, new_folder
from haizen.host.log import log

NICENESS = 10
_NOTE = "Timed beside live traffic, by the CPU time of one core; the rate is that times the cores."


class CompileJob(Struct, frozen=True):
    name: str
    source: str  # A bundle's folder, or an ONNX file.
    output: str  # The new bundle's folder.
    shapes: list[Shapes] = []
    options: ModelSpec = ModelSpec()
    agree_on: dict[str, AgreeOn] | None = None


def send(compile_job: CompileJob) -> None:
    """Runs a job in a child process, and blocks until some worker has made or refused its output."""
    child.call(run, compile_job, type(None), {cpu.IN_THE_BACKGROUND: "1"})


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="haizen-autotune", daemon=True).start()


def lower_the_priority() -> None:
    with contextlib.suppress(OSError):
        os.nice(max(0, NICENESS - os.nice(0)))


def run(compile_job: CompileJob) -> None:
    lower_the_priority()
    log.disabled = True
    from haizen.runtime.bundles.manifest import is_intact

    output = Path(compile_job.output)
    with build_cache.turn_to_compile(), lock_for(output):
        if not is_intact(output) and not build_cache.refusal_of(output):
            _compile(compile_job, output)


def _compile(compile_job: CompileJob, output: Path) -> None:
    from dataclasses import replace

    import msgspec
    import onnx

    from haizen.compiler.driver import compile_with
    from haizen.compiler.importers.base import Imported
    from haizen.compiler.importers.bundle import portable_part
    from haizen.compiler.onnx.strategy import OnnxStrategy
    from haizen.runtime.bundles.manifest import read_manifest, write_manifest
    from haizen.tasks.tensors.config import TensorsConfig

    source = Path(compile_job.source)
    imported = (
        portable_part(source, read_manifest(source)) if source.is_dir() else Imported(onnx.load(source))
    )
    if compile_job.agree_on is not None:
        imported = replace(imported, task=TensorsConfig(compile_job.agree_on))
    shapes = _of_those_inputs(compile_job.shapes, {each.name for each in imported.graph.graph.input})
    try:
        with new_folder(output) as partial:
            manifest = compile_with(
                OnnxStrategy(compile_job.name, imported, shapes, compile_job.options, partial)
            )
            notes = [note for note in manifest.plan.notes if "--samples" not in note]
            plan = msgspec.structs.replace(manifest.plan, notes=(*notes, _NOTE))
            write_manifest(partial, msgspec.structs.replace(manifest, plan=plan))
    except Exception as error:
        shutil.rmtree(output, ignore_errors=True)
        build_cache.refuse(output, build_cache.Refusal(child.explain(error)))


def _of_those_inputs(shapes: list[Shapes], inputs: set[str]) -> list[Shapes]:
    """Keeps only the graph's inputs, since an exporter drops any input that the model ignores."""
    return [{name: shape for name, shape in each.items() if name in inputs} for each in shapes]
