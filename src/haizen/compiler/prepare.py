"""The compiler's entry points. Each runs in a process that exits, and reuses what is cached."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import MODEL, is_tar, kind_for
from haizen.artifacts.locate import locate
from haizen.artifacts.versions import list_versions
from haizen.compiler import neo
from haizen.compiler.amending import amended
from haizen.compiler.buckets import read_input_shapes
from haizen.compiler.detection_settings import Settings, read_detection
from haizen.compiler.importers.base import Imported, Recipe
from haizen.compiler.importers.detect import MXNET_SYMBOL, bundle_in, find_recipe, rows_model_in
from haizen.compiler.preprocessing import NO_FAST_DECODING, Preprocessing, read_preprocessing
from haizen.compiler.report import render_report
from haizen.compiler.reshapes import with_reshapes
from haizen.compiler.rows.prepare import compiled_rows, stored_rows, without_the_original
from haizen.compiler.samples import sample_files
from haizen.compiler.tensorflow.formats import TensorFlowSource
from haizen.core.errors import HaizenError, SetupError
from haizen.core.model_spec import BUNDLE_KEYS, CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.core.targets import Target, target_named
from haizen.core.tensors import Shapes
from haizen.core.version import __version__
from haizen.host import cpu
from haizen.host.files import cache_folder, cache_key, lock_for, new_file, new_folder, sha256_of
from haizen.host.log import log
from haizen.host.quiet import silenced
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.archive import unpack_archive, write_archive
from haizen.runtime.bundles.manifest import Machine, Manifest, Plan
from haizen.tasks.config import (
    TOKENIZER_FILE,
    ClassifyImageConfig,
    DetectConfig,
    ImageToImageConfig,
    RowsConfig,
)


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

    `is_whole` is for a copy that must answer all that its source does.
    """
    folder, manifest, _ = _compiled(order, is_for_tensors)
    manifest = manifest if is_whole else without_the_original(manifest)
    written = write_archive(folder, manifest, Path(order.output), bool(order.spec.keep_samples))
    return {"text": render_report(written), "json": msgspec.json.encode(written.plan).decode()}


def labels_file(order: CompileOrder) -> Path | None:
    """The source's synset.txt."""
    return neo.labels_in(_files_of(_at_its_highest_version(order))[0])


def _compiled(order: CompileOrder, is_for_tensors: bool) -> tuple[Path, Manifest, bool]:
    """The bundle's folder, its manifest with the plan for this machine, and whether that plan is new."""
    order, detection = _with_its_detection(_at_its_highest_version(order))
    options, target = order.spec, target_named(order.target) if order.target else None
    samples = sample_files(options.samples) if options.samples else []
    shapes: Sequence[Shapes] = read_input_shapes(options.input_shapes)
    files, is_as_for_neo = _files_of(order)
    shapes = shapes or (neo.shapes_in(files) if is_as_for_neo else [])
    if _is_mxnet(files):
        shapes = neo.without_training_labels(shapes)
    if target:
        neo.warn_of_code(files)
    elif not is_for_tensors:
        neo.refuse_a_handler(files)
    labels = neo.labels_in(files) if (is_as_for_neo or options.preprocess) and not options.task else None
    preprocessing = _preprocessing_of(options, has_labels=bool(labels))
    if archive := bundle_in(files):
        unpacked = unpack_archive(archive, files.source)
        stored = bundle.read_manifest(unpacked)
        if isinstance(stored.model.task, RowsConfig):
            _refuse_picture_flags(options, files.source)
            return unpacked, stored_rows(order, files.source, stored), False
        is_the_same_detector = options.task == "detect" and isinstance(stored.model.task, DetectConfig)
        has_a_new_task = bool(options.task or preprocessing) and not is_the_same_detector
        if options.task == "image-to-image" and isinstance(stored.model.task, ImageToImageConfig):
            options = options.changed(pixel_range=options.pixel_range or stored.model.task.pixel_range)
            order = replace(order, spec=options)
        is_for_it = order.target.lower() in ("", stored.target)
        if is_for_it and not (
            samples or options.input_shapes or options.batch_sizes or has_a_new_task or detection
        ):
            if options.exact_decoding and not isinstance(
                stored.model.task, ClassifyImageConfig | DetectConfig
            ):
                raise SetupError(f"{files.source}: {NO_FAST_DECODING}")
            unpacked, stored = amended(unpacked, stored, options.exact_decoding)
            plan, is_new = _plan_for_here(unpacked, stored, options.min_agreement)
            return unpacked, msgspec.structs.replace(stored, plan=plan), is_new
        if preprocessing and isinstance(task := stored.model.task, ClassifyImageConfig):
            shapes = shapes or [{stored.model.graph.inputs[0].name: (1, 3, *task.image.crop)}]
            options = options.changed(exact_decoding=options.exact_decoding or not task.image.fast)
            order = replace(order, spec=options)
        recipe = Recipe([archive], lambda shapes: portable_part(unpacked, stored, has_a_new_task))
        target = target or (target_named(stored.target) if stored.target else None)
        if stored.model.reference:
            recipe = find_recipe(locate(str(unpacked / stored.model.reference.graph)))
    elif of_rows := rows_model_in(files):
        _refuse_picture_flags(options, files.source)
        return compiled_rows(order, files, *of_rows, samples)
    else:
        recipe = with_reshapes(find_recipe(files), order.reshapes)
    if target:
        recipe = replace(
            recipe, convert=functools.partial(_as_onnx, recipe), depends_on=(*recipe.depends_on, target.name)
        )
    if labels or preprocessing:
        recipe = Recipe(
            [*recipe.files, *filter(None, [labels])],
            functools.partial(_labelled, recipe, labels, preprocessing, is_for_tensors),
            (*recipe.depends_on, repr((preprocessing, is_for_tensors))),
        )

    key = cache_key(
        __version__,
        Machine.here(),
        [(path.suffix, sha256_of(path)) for path in (*recipe.files, *samples)],
        shapes,
        *recipe.depends_on,
        *["quick"] * cpu.is_timing_quick(),
        # What these three files hold is in the key already, wherever they lie.
        options.changed(
            samples=None, input_shapes=None, preprocess=None, keep_samples=options.keep_samples is not False
        ).given(BUNDLE_KEYS),
    )
    folder = cache_folder("builds") / key
    with lock_for(folder):
        is_new = not bundle.is_intact(folder)
        if is_new:
            _compile(order, files.source, recipe, shapes, folder, target)
    manifest = bundle.read_manifest(folder)
    named = msgspec.structs.replace(manifest, model=msgspec.structs.replace(manifest.model, name=order.name))
    return folder, named, is_new


def _at_its_highest_version(order: CompileOrder) -> CompileOrder:
    if kind_for(order) is not MODEL or not (versions := list_versions(order.source)):
        return order
    highest = versions[max(versions)]
    return replace(order.changed(source=highest.source), reshapes=highest.reshapes)


def _with_its_detection(order: CompileOrder) -> tuple[CompileOrder, Settings]:
    """The file is read once, so that what is compiled is what the cache's key says."""
    if order.spec.detection is None:
        return order, {}
    if order.spec.task not in (None, "detect"):
        raise SetupError(f"--detection holds the settings of --task detect, not of {order.spec.task}")
    settings = read_detection(order.spec.detection_text)
    return order.changed(task="detect", detection=json.dumps(settings)), settings


def _preprocessing_of(options: ModelSpec, has_labels: bool) -> Preprocessing | None:
    if options.task != "image-to-image" and (
        options.max_megapixels or (options.pixel_range and not has_labels)
    ):
        raise SetupError("a pixel range and a largest size are settings of --task image-to-image")
    if options.task and options.preprocess is not None:
        raise SetupError(f"--preprocess is for an image classifier, and not for --task {options.task}")
    return None if options.task else read_preprocessing(options.preprocess, options.pixel_range)


def _refuse_picture_flags(options: ModelSpec, source: str) -> None:
    """For a model that is known to be no image classifier."""
    if options.preprocess is not None:
        raise SetupError(f"{source}: --preprocess is for an image classifier, and this is not served as one")
    if options.exact_decoding:
        raise SetupError(f"{source}: {NO_FAST_DECODING}")


def _files_of(order: CompileOrder) -> tuple[ModelFiles, bool]:
    """Also whether the files that Neo reads beside a model count."""
    if (kind := kind_for(order)) is not MODEL and not is_tar(order.source):
        raise SetupError(f"{order.source} is {kind.noun}, which can be served but not compiled")
    files = locate(order.source, order.spec.refresh)
    if not files.is_folder and neo.is_an_archive(files.path(files.names[0])):
        return neo.opened(files, may_drop_code=bool(order.target)), True
    return files, bool(order.target) or _is_mxnet(files)


def _is_mxnet(files: ModelFiles) -> bool:
    return any(name.endswith(MXNET_SYMBOL) for name in files.names)


def _as_onnx(recipe: Recipe, shapes: Sequence[Shapes]) -> Imported:
    if isinstance(imported := recipe.convert(shapes), Imported):
        return imported
    from haizen.compiler.tensorflow.to_onnx import import_tensorflow

    return import_tensorflow(imported, shapes)


def _labelled(
    recipe: Recipe,
    labels: Path | None,
    preprocessing: Preprocessing | None,
    is_for_tensors: bool,
    shapes: Sequence[Shapes],
) -> Imported | TensorFlowSource:
    from haizen.compiler.importers.labelled import Unsaid, with_labels

    if not isinstance(imported := recipe.convert(shapes), Imported):
        return imported
    try:
        return with_labels(imported, labels, shapes, preprocessing)
    except Unsaid as reason:
        if not is_for_tensors:
            raise
        return replace(imported, notes=(*imported.notes, f"Served as bare tensors, since {reason}."))


def _compile(
    order: CompileOrder,
    source: str,
    recipe: Recipe,
    shapes: Sequence[Shapes],
    folder: Path,
    target: Target | None,
) -> None:
    from haizen.compiler.picture_sizes import EXAMPLE_SHAPES

    examples = EXAMPLE_SHAPES if order.spec.task else []
    if {"width", "height"} <= (detection := read_detection(order.spec.detection_text)).keys():
        examples = [{"image": (1, 3, detection["height"], detection["width"])}]
    with silenced():
        imported = recipe.convert(shapes or examples)
    if isinstance(imported, TensorFlowSource):
        _refuse_picture_flags(order.spec, source)
    if order.spec.task and isinstance(imported, TensorFlowSource):
        raise SetupError(
            f"{source}: {order.spec.task} needs ONNX or PyTorch; tf2onnx converts a TensorFlow model"
        )
    try:
        with new_folder(folder) as partial:
            if isinstance(imported, TensorFlowSource):
                from haizen.compiler.tensorflow.compile import TensorFlowCompilation

                TensorFlowCompilation(order.name, imported, shapes, order.spec, partial).run()
            else:
                from haizen.compiler.compile import Compilation

                Compilation(order.name, imported, shapes, order.spec, partial, target).run()
    except HaizenError as error:
        raise SetupError(f"{source}: {error}") from error


def portable_part(folder: Path, manifest: Manifest, has_a_new_task: bool = False) -> Imported:
    import onnx

    tokenizer = (folder / TOKENIZER_FILE).read_text("utf-8") if TOKENIZER_FILE in manifest.files else None
    graph, task = onnx.load(folder / bundle.GRAPH_FILE), manifest.model.task
    if not has_a_new_task:
        return Imported(graph, task, tokenizer)
    return Imported(graph, classes=task.classes if isinstance(task, ClassifyImageConfig) else None)


def _plan_for_here(folder: Path, manifest: Manifest, min_agreement: float | None) -> tuple[Plan, bool]:
    chosen = manifest.plan.chosen
    too_loose = chosen.build.is_reduced and chosen.falls_short_of(min_agreement)
    if (manifest.haizen, manifest.plan.machine) == (__version__, Machine.here()) and not too_loose:
        return manifest.plan, False
    key = cache_key(__version__, folder.name, Machine.here(), min_agreement, cpu.is_timing_quick())
    path = cache_folder("plans") / f"{key}.json"
    with lock_for(path):
        is_new = not path.exists()
        if is_new:
            from haizen.compiler.recheck import recheck

            with new_file(path) as partial:
                partial.write_bytes(msgspec.json.encode(recheck(folder, manifest, min_agreement)))
    return msgspec.json.decode(path.read_bytes(), type=Plan), is_new
