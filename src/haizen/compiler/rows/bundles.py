"""What the flags mean for a model of rows, and for its bundle."""

from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.compiler.flags import refuse_picture_flags
from haizen.compiler.importers.base import Recipe, RowsSource
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.targets import target_named
from haizen.host.log import log
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.manifest import Manifest
from haizen.runtime.rows.formats import library_versions
from haizen.tasks.rows.config import RowsConfig


def rows_recipe(order: CompileOrder, found: ModelFiles, source: RowsSource) -> Recipe:
    _check_flags(order, found.source)
    if code := [name for name in found.names if name.endswith(".py")]:
        log.warning(f"{found.source} is served as {source.path.name} alone, without {code[0]}")
    return Recipe([source.path], lambda shapes: source, (repr(library_versions()), *source.column_names))


def stored_rows(order: CompileOrder, source: str, manifest: Manifest) -> Manifest:
    """Checks the flags for a stored bundle of rows, and returns its manifest.

    It needs no new plan, since its one build checks itself whenever it is loaded.
    """
    _check_flags(order, source)
    if order.spec.samples:
        raise SetupError(f"{source} is compiled already; give --samples with the model that it was made from")
    return for_its_target(order, manifest)


def without_the_original(manifest: Manifest) -> Manifest:
    """Drops the original model from the manifest of a bundle that has a graph.

    The exported bundle then needs no library and holds no pickle.
    """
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
    if options.task not in (None, "rows"):
        raise SetupError(f"{source} takes rows, so it cannot do the task {options.task}")
    refuse_picture_flags(options, source)
    if options.batch_sizes or options.input_shapes or options.min_agreement:
        log.info(
            f"{order.name} takes rows, so batch sizes, input shapes and a least agreement do not apply to it"
        )


def for_its_target(order: CompileOrder, manifest: Manifest) -> Manifest:
    if not order.target:
        return manifest
    target, plan = target_named(order.target), manifest.plan
    if plan.chosen.build.graph != bundle.GRAPH_FILE:
        raise SetupError(f"--target needs a graph, and {order.name} has none: {plan.candidates[0].reason}")
    note = f"For {target.name}. Nothing was timed there; each start checks its answers again."
    return replace(manifest, target=target.name, plan=replace(plan, notes=(*plan.notes, note)))
