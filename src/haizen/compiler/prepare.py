"""The compiler's entry points. Each runs in a process that exits, and reuses what is cached."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import MLFLOW, MODEL, is_tar, kind_for
from haizen.artifacts.locate import locate
from haizen.artifacts.mlflow_folder import input_names, refuse_a_model_of_code
from haizen.artifacts.versions import list_versions
from haizen.compiler.amending import amended
from haizen.compiler.cache import plan_for_here
from haizen.compiler.checking.samples import sample_files
from haizen.compiler.compilation import Compilation
from haizen.compiler.flags import (
    EMBEDDING_SETTINGS,
    NO_FAST_DECODING,
    TASK_SETTINGS,
    may_classify_images,
    preprocessing_of,
    with_the_implied_task,
)
from haizen.compiler.importers import neo
from haizen.compiler.importers.base import Imported, Recipe, RowsSource, Source, TensorFlowSource
from haizen.compiler.importers.bundle import portable_part
from haizen.compiler.importers.dense_weights import with_dense_weights
from haizen.compiler.importers.detect import MXNET_SYMBOL, bundle_in, find_recipe, rows_model_in
from haizen.compiler.importers.input_shapes import read_input_shapes
from haizen.compiler.importers.labels import Labels, given_labels, labels_among
from haizen.compiler.importers.reshapes import with_reshapes
from haizen.compiler.importers.selection import check_before_fetching
from haizen.compiler.report import render_report
from haizen.compiler.rows.bundles import for_its_target, rows_recipe, stored_rows, without_the_original
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.core.targets import target_named
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.archive import unpack_archive, write_archive
from haizen.runtime.bundles.manifest import Manifest
from haizen.tasks.common.images.preprocessing import Preprocessing
from haizen.tasks.rows.config import RowsConfig


def prepare(order: CompileOrder, is_for_tensors: bool = False) -> Launch:
    """Make a source ready to serve on this machine.

    `is_for_tensors` is for a caller that prepares the graph's inputs itself, as Neo's runtime does.
    """
    folder, manifest, is_new = _compiled(order, is_for_tensors)
    plan = manifest.plan
    if is_new:
        log.info(render_report(manifest))
    if isinstance(manifest.model.task, RowsConfig):
        return Launch("rows", {"folder": str(folder)})
    arguments = {"folder": str(folder), "plan": msgspec.to_builtins(plan)}
    return Launch("bundle", arguments, plan.chosen.layout.lanes)


def write_bundle(order: CompileOrder, is_whole: bool = False, is_for_tensors: bool = False) -> dict[str, str]:
    """Write `order.output`, and return the report as "text" and as "json".

    With `is_whole`, a bundle of rows keeps its original model, so it answers every row that its source does.
    """
    folder, manifest, _ = _compiled(order, is_for_tensors)
    manifest = manifest if is_whole else without_the_original(manifest)
    written = write_archive(folder, manifest, Path(order.output), bool(order.spec.keep_samples))
    return {"text": render_report(written), "json": msgspec.json.encode(written.plan).decode()}


def labels_file(order: CompileOrder) -> Path | None:
    """The source's synset.txt."""
    return neo.labels_in(_files_of(_at_its_highest_version(order))[0])


def compilation_of(order: CompileOrder) -> Compilation:
    """Returns what `prepare` would compile. The source must be neither a bundle nor a model of rows."""
    job = _job_for(order, is_for_tensors=False)
    assert isinstance(job, Compilation)
    return job


def _compiled(order: CompileOrder, is_for_tensors: bool) -> tuple[Path, Manifest, bool]:
    """The bundle's folder, its manifest with the plan for this machine, and whether that plan is new."""
    job = _job_for(order, is_for_tensors)
    return job.result() if isinstance(job, Compilation) else job


def _job_for(order: CompileOrder, is_for_tensors: bool) -> Compilation | tuple[Path, Manifest, bool]:
    """Returns the graph to compile, or else the finished result for a bundle or a model of rows."""
    order = with_the_implied_task(_at_its_highest_version(order))
    spec, target = order.spec, target_named(order.target) if order.target else None
    samples = sample_files(spec.samples) if spec.samples else []
    shapes: Sequence[Shapes] = read_input_shapes(spec.input_shapes)
    labels = given_labels(spec.labels)
    files, is_as_for_neo = _files_of(order)
    files = replace(files, spec=spec)
    refuse_a_model_of_code(files)
    shapes = shapes or (neo.shapes_in(files) if is_as_for_neo else [])
    if _is_mxnet(files):
        shapes = neo.without_training_labels(shapes)
    if target:
        neo.warn_of_code(files)
    elif not is_for_tensors:
        neo.refuse_a_handler(files)
    reads_a_synset = not labels and (is_as_for_neo or spec.preprocess) and may_classify_images(spec)
    if reads_a_synset and (synset := neo.labels_in(files)):
        labels = Labels.read(synset, "synset")
    preprocessing = preprocessing_of(spec, has_labels=bool(labels))
    if archive := bundle_in(files):
        unpacked = unpack_archive(archive, files.source)
        stored = bundle.read_manifest(unpacked)
        task = stored.model.task
        if isinstance(task, RowsConfig):
            return unpacked, stored_rows(order, files.source, stored), False
        has_a_new_task = bool(preprocessing) or spec.task not in (None, task.task_name)
        is_changed = has_a_new_task or spec.given(("samples", "input_shapes", "batch_sizes", *TASK_SETTINGS))
        is_changed = is_changed or spec.given(EMBEDDING_SETTINGS)
        names = labels.names() if labels and labels.kind == "flag" else ()
        names_fit = not names or len(names) == len(stored.model.labels) == len(task.class_names or ())
        if order.target.lower() in ("", stored.target) and not is_changed and names_fit:
            return _as_it_is(unpacked, stored, spec, files.source, names)
        if preprocessing and task.input_shape:  # The bundle keeps its input size and its decoder.
            shapes = shapes or [{stored.model.graph.inputs[0].name: task.input_shape}]
            spec = spec.changed(exact_decoding=spec.exact_decoding or task == task.with_exact_decoding())
        recipe = Recipe([archive], lambda shapes: portable_part(unpacked, stored, has_a_new_task))
        target = target or (target_named(stored.target) if stored.target else None)
        if stored.model.reference:
            recipe = find_recipe(locate(str(unpacked / stored.model.reference.graph)))
    elif of_rows := rows_model_in(files):
        recipe = rows_recipe(order, files, RowsSource(*of_rows, input_names(files)))
        job = Compilation(
            order.name, files.source, recipe, ModelSpec(), (), samples
        )  # No other flag changes its bundle.
        folder, manifest, is_new = job.result()
        return folder, for_its_target(order, manifest), is_new
    else:
        recipe = with_reshapes(with_dense_weights(find_recipe(files), files), order.reshapes)
        labels = labels or labels_among(files, recipe.files[0])
    if target:
        recipe = replace(
            recipe, convert=functools.partial(_as_onnx, recipe), depends_on=(*recipe.depends_on, target.name)
        )
    if labels or preprocessing or spec.task == "classify-image":
        recipe = Recipe(
            recipe.files,
            functools.partial(_labelled, recipe, spec, labels, preprocessing, is_for_tensors),
            (*recipe.depends_on, repr((labels and labels.key, preprocessing, is_for_tensors))),
        )
    return Compilation(order.name, files.source, recipe, spec, shapes, samples, target)


def _as_it_is(
    folder: Path, stored: Manifest, spec: ModelSpec, source: str, labels: tuple[str, ...]
) -> tuple[Path, Manifest, bool]:
    if spec.exact_decoding and not stored.model.task.has_a_fast_decoder:
        raise SetupError(f"{source}: {NO_FAST_DECODING}")
    is_too_coarse = (spec.min_agreement or 0) > stored.model.decoder_agreement + 1e-9
    if is_too_coarse and stored.model.task != stored.model.task.with_exact_decoding():
        log.info(
            f"{source}: its samples did not show that fast decoding meets this --min-agreement, so photos "
            "are decoded exactly; give --samples to judge it again"
        )
    folder, stored = amended(folder, stored, spec.exact_decoding or is_too_coarse, labels)
    plan, is_new = plan_for_here(folder, stored, spec.min_agreement)
    return folder, msgspec.structs.replace(stored, plan=plan), is_new


def _at_its_highest_version(order: CompileOrder) -> CompileOrder:
    if kind_for(order) is not MODEL or not (versions := list_versions(order.source)):
        return order
    highest = versions[max(versions)]
    return replace(order.changed(source=highest.source), reshapes=highest.reshapes)


def _files_of(order: CompileOrder) -> tuple[ModelFiles, bool]:
    """Returns the source's files, and whether Neo's model-shapes.json and synset.txt among them apply."""
    if (kind := kind_for(order)) not in (MODEL, MLFLOW) and not is_tar(order.source):
        raise SetupError(f"{order.source} is {kind.noun}, which can be served but not compiled")
    check_before_fetching(order.spec)
    files = locate(order.source, order.spec.refresh)
    if not files.is_folder and neo.is_an_archive(files.path(files.names[0])):
        return neo.opened(files, may_drop_code=bool(order.target)), True
    return files, bool(order.target) or _is_mxnet(files)


def _is_mxnet(files: ModelFiles) -> bool:
    return any(name.endswith(MXNET_SYMBOL) for name in files.names)


def _as_onnx(recipe: Recipe, shapes: Sequence[Shapes]) -> Source:
    if not isinstance(imported := recipe.convert(shapes), TensorFlowSource):
        return imported
    from haizen.compiler.tensorflow.to_onnx import import_tensorflow

    return import_tensorflow(imported, shapes)


def _labelled(
    recipe: Recipe,
    spec: ModelSpec,
    labels: Labels | None,
    preprocessing: Preprocessing | None,
    is_for_tensors: bool,
    shapes: Sequence[Shapes],
) -> Source:
    from haizen.compiler.importers.labelled import Unsaid, with_labels

    if not isinstance(imported := recipe.convert(shapes), Imported):
        return imported
    if not may_classify_images(spec):
        return replace(imported, labels=labels)
    try:
        return with_labels(imported, labels, shapes, preprocessing, is_named=spec.task is not None)
    except Unsaid as reason:
        if not is_for_tensors:
            raise
        return replace(imported, notes=(*imported.notes, f"Served as bare tensors, since {reason}."))
