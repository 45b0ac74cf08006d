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
from haizen.runtime.bundles.manifest import Plan, is_intact, read_manifest, write_manifest

# Linux gives a job a fifth of each core that it shares with a busy lane, and it mostly uses one core. Once a
# build has made the model faster, the next job spends that gain, and gets a third.
_NICENESS, _NICENESS_AFTER_A_GAIN = 6, 3
_NOTE = "Timed beside live traffic, by the CPU time of one core; the rate is that times the cores."


class CompileJob(Struct, frozen=True):
    name: str
    source: str  # A bundle's folder, or an ONNX file.
    output: str  # The new bundle's folder.
    shapes: list[Shapes] = []
    options: ModelSpec = ModelSpec()
    agree_on: dict[str, AgreeOn] | None = None
    plan: Plan | None = None  # What runs the source bundle on this machine.
    joins_calls: bool = False  # True for a compiled model, and false for a handler's module.


def send(compile_job: CompileJob) -> None:
    """Runs a job in a child process, and blocks until some worker has made or refused its output."""
    child.call(run, compile_job, type(None), {cpu.IN_THE_BACKGROUND: "1"})


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="haizen-autotune", daemon=True).start()


def lower_the_priority(has_gained: bool = False) -> None:
    with contextlib.suppress(OSError):
        os.nice(_NICENESS_AFTER_A_GAIN if has_gained and cpu.cores() > 1 else _NICENESS)


def run(compile_job: CompileJob) -> None:
    # A module's int8 is made while float32 serves in place of PyTorch.
    lower_the_priority(has_gained=compile_job.plan is not None and not compile_job.joins_calls)
    log.disabled = True

    output = Path(compile_job.output)
    with build_cache.turn_to_compile(), lock_for(output):
        if not is_intact(output) and not build_cache.refusal_of(output):
            _compile(compile_job, output)


def _compile(compile_job: CompileJob, output: Path) -> None:
    from dataclasses import replace

    import msgspec
    import onnx

    from haizen.compiler.autotune.strategy import LiveStrategy, Serving
    from haizen.compiler.driver import compile_with
    from haizen.compiler.importers.base import Imported
    from haizen.compiler.importers.bundle import portable_part
    from haizen.tasks.tensors.config import TensorsConfig

    source, serving = Path(compile_job.source), None
    if compile_job.plan:
        serving = Serving(source, msgspec.structs.replace(read_manifest(source), plan=compile_job.plan))
    imported = portable_part(source, serving.manifest) if serving else Imported(onnx.load(source))
    if compile_job.agree_on is not None:
        imported = replace(imported, task=TensorsConfig(compile_job.agree_on))
    shapes = _of_those_inputs(compile_job.shapes, {each.name for each in imported.graph.graph.input})
    try:
        with new_folder(output) as partial:
            name, options, joins_calls = compile_job.name, compile_job.options, compile_job.joins_calls
            manifest = compile_with(
                LiveStrategy(name, imported, shapes, options, partial, serving, joins_calls)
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
