"""From a module and some of its calls to a float32 bundle in the cache."""

import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from haizen.compiler.autotune import build_cache, compile_job
from haizen.compiler.autotune.modules.calls import Arguments, LeftAlone
from haizen.compiler.autotune.modules.code import hashes_of
from haizen.compiler.autotune.modules.forking import fork
from haizen.compiler.autotune.modules.state import State
from haizen.core.errors import SetupError
from haizen.core.version import __version__
from haizen.host import cpu
from haizen.host.files import cache_key, new_file, new_folder
from haizen.runtime.bundles.manifest import MANIFEST_FILE, Machine, is_intact

_GRAPH = "exported.onnx"


def key_of(form: Hashable) -> str:
    return cache_key(form)


def _folder_of_the_structure(state: State) -> Path:
    machine = __version__, torch.__version__, Machine.here(), cpu.is_timing_quick()
    return build_cache.learnt_folder() / cache_key(*machine, state.structure(), hashes_of(state.classes))


def cached(state: State) -> Iterator[tuple[str, Path]]:
    """Yields each form's key with the newest cached bundle that was proved for it."""
    # This test avoids hashing the weights when nothing is cached.
    if (structure := _folder_of_the_structure(state)).is_dir():
        proofs = (structure / cache_key(state.weights())).glob("*.proved")
        folders = [each.with_suffix("") for each in sorted(proofs, key=lambda each: each.stat().st_mtime)]
        newest = {folder.name.partition("-")[0]: folder for folder in folders}
        yield from ((key, folder) for key, folder in newest.items() if is_intact(folder))


def start(
    name: str, module: Any, forward: Callable[..., Any], state: State, calls: Sequence[Arguments]
) -> Callable[[], Path]:
    """Starts compiling the module as it is now, in a forked process.

    Returns a function that waits for the bundle's folder, or raises LeftAlone.
    """
    by_axis = [zip(*shapes, strict=True) for shapes in zip(*[call.shapes for call in calls], strict=True)]
    fixed = [[sizes[0] if len(set(sizes)) == 1 else None for sizes in axes] for axes in by_axis]
    reads = state.reads

    def export() -> str:
        from haizen.compiler.autotune.modules.export import export

        folder = _folder_of_the_structure(state) / cache_key(state.weights())
        folder /= f"{key_of(calls[0].form)}-{cache_key(fixed, sorted(reads.items()))}"
        if not (_exported(folder).exists() or is_intact(folder) or build_cache.refusal_of(folder)):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with new_file(build_cache.beside(folder, "reads")) as partial:
                partial.write_bytes(msgspec.json.encode(reads))
            try:
                with new_folder(_exported(folder)) as partial:
                    export(module, forward, calls, partial / _GRAPH)
            except LeftAlone as reason:
                build_cache.refuse(folder, build_cache.Refusal(str(reason)))
        return str(folder)

    exported = fork(export)

    def finish() -> Path:
        try:
            folder = Path(exported())
            if _exported(folder).exists():
                _compile(name, folder, calls)
        except SetupError as error:
            raise LeftAlone(str(error)) from None
        if refusal := build_cache.refusal_of(folder):
            raise LeftAlone(refusal.state)
        if not (folder / MANIFEST_FILE).exists():
            raise LeftAlone("its build is gone from the cache")
        return folder

    return finish


def _exported(folder: Path) -> Path:
    return build_cache.beside(folder, "exported")


def _compile(name: str, folder: Path, calls: Sequence[Arguments]) -> None:
    ((usual, _),) = Counter(call.shapes for call in calls).most_common(1)
    shapes = dict(zip(calls[0].feeds(), usual, strict=True))
    try:
        compile_job.send(compile_job.CompileJob(name, str(_exported(folder) / _GRAPH), str(folder), [shapes]))
    finally:
        shutil.rmtree(_exported(folder), ignore_errors=True)
