"""Compile a model of rows, or take it from the cache."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import HaizenError, MissingExtra, SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.targets import target_named
from haizen.core.version import __version__
from haizen.host.files import cache_folder, cache_key, lock_for, new_folder, sha256_of
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.manifest import Machine, Manifest
from haizen.runtime.rows.formats import PFA, Format, library_versions
from haizen.tasks.config import RowsConfig


def compiled_rows(
    order: CompileOrder, found: ModelFiles, path: Path, kind: Format, samples: Sequence[Path]
) -> tuple[Path, Manifest, bool]:
    """The bundle's folder, its manifest, and whether it is new."""
    source = found.source
    _check_flags(order, source)
    if code := [name for name in found.names if name.endswith(".py")]:
        log.warning(f"{source} is served as {path.name} alone, without {code[0]}")
    files = [(each.suffix, sha256_of(each)) for each in (path, *samples)]
    folder = cache_folder("builds") / cache_key(__version__, Machine.here(), files, library_versions())
    with lock_for(folder):
        is_new = not bundle.is_intact(folder)
        if is_new:
            from haizen.compiler.rows.compile import compile_rows

            try:
                with silenced(), new_folder(folder) as partial:
                    compile_rows(order.name, path, kind, samples, partial)
            except HaizenError as error:
                is_named = isinstance(error, MissingExtra) or kind is PFA
                raise SetupError(str(error) if is_named else f"{source}: {error}") from error
    manifest = bundle.read_manifest(folder)
    return (
        folder,
        _for_its_target(order, replace(manifest, model=replace(manifest.model, name=order.name))),
        is_new,
    )


def stored_rows(order: CompileOrder, source: str, manifest: Manifest) -> Manifest:
    """A bundle of rows has one build, which checks itself whenever it is loaded."""
    _check_flags(order, source)
    if order.spec.samples:
        raise SetupError(f"{source} is compiled already; give --samples with the model that it was made from")
    return _for_its_target(order, manifest)


def without_the_original(manifest: Manifest) -> Manifest:
    """For a bundle that leaves this machine. With a graph, it then needs no library and holds no pickle."""
    config = manifest.model.task
    if not isinstance(config, RowsConfig) or not config.coverage:
        return manifest
    return replace(
        manifest,
        model=replace(manifest.model, task=replace(config, original="", extra="")),
        files={name: digest for name, digest in manifest.files.items() if name != config.original},
    )


def _check_flags(order: CompileOrder, source: str) -> None:
    options = order.spec
    if options.task:
        raise SetupError(f"{source} takes rows, so it cannot do the task {options.task}")
    if options.batch_sizes or options.input_shapes or options.min_agreement:
        log.info(
            f"{order.name} takes rows, so batch sizes, input shapes and a least agreement do not apply to it"
        )


def _for_its_target(order: CompileOrder, manifest: Manifest) -> Manifest:
    if not order.target:
        return manifest
    target, plan = target_named(order.target), manifest.plan
    if plan.chosen.build.graph != bundle.GRAPH_FILE:
        raise SetupError(f"--target needs a graph, and {order.name} has none: {plan.candidates[0].reason}")
    note = f"For {target.name}. Nothing was timed there; each start checks its answers again."
    return replace(manifest, target=target.name, plan=replace(plan, notes=(*plan.notes, note)))
