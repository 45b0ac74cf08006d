"""Inspect a model that haizen compiles. Every decision is made by the compiler's own functions."""

import contextlib
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from haizen.app.inspection.report import Inspection
from haizen.app.inspection.tasks import with_a_named_task, with_a_task
from haizen.artifacts.files import ModelFiles
from haizen.artifacts.preview import bytes_to_fetch
from haizen.compiler.importers.base import as_bare_tensors, has_torch
from haizen.compiler.importers.detect import bundle_in, find_recipe, rows_model_in
from haizen.compiler.importers.labels import given_labels, labels_among
from haizen.compiler.importers.purposes import architecture_of, plain_name, takes
from haizen.compiler.importers.refusals import refuse_another_librarys_format, task_by_config
from haizen.compiler.importers.selection import Selection, select
from haizen.core.errors import MissingExtra
from haizen.core.model_spec import CompileOrder
from haizen.runtime.bundles.archive import manifest_in
from haizen.runtime.rows.formats import FORMATS, PICKLE, Format
from haizen.tasks.common.classes.recognition import UnknownPreprocessing
from haizen.tasks.config_files import is_installed, read_config
from haizen.tasks.embed.recognition import dense_weights_in
from haizen.tasks.rows.config import RowsConfig

_CONVERTED = {".params": "an MXNet model", ".zip": "a DL4J model"}  # A base install converts these to ONNX.
_FRAMEWORKS = ("torch", "transformers", "sentence_transformers", "timm", "tensorflow", "ai_edge_litert")


def inspect_model(order: CompileOrder, files: ModelFiles) -> Inspection:
    """Raises NotFetched if only a file that is not on this machine can tell what the source is."""
    if not files.is_folder:
        refuse_another_librarys_format(files)
    if archive := bundle_in(files):
        return _bundle(archive, files)
    if rows := rows_model_in(files):
        return _rows(rows[1])
    selection = select(files) if files.is_folder and not order.spec.architecture else None
    if selection and (selection.importer != "onnx" or not _is_here(files, selection.model)):
        return _by_its_config(files, selection)
    is_installed_here = True
    try:
        find_recipe(files)
    except MissingExtra:
        is_installed_here = False
    # What a base install makes of the source shows which extra it needs, and imports no framework.
    with _without_frameworks():
        try:
            recipe = find_recipe(files)
        except MissingExtra as missing:
            return _of_a_framework(files, missing, is_installed_here)
        return _by_its_graph(order, {path.suffix for path in recipe.files})


def _is_here(files: ModelFiles, names: Iterable[str]) -> bool:
    return not bytes_to_fetch(files, _with_their_data(files, names)) and all(
        (files.root / name).exists() for name in names
    )


def _with_their_data(files: ModelFiles, names: Iterable[str]) -> list[str]:
    """Adds the files in which exporters put an ONNX graph's weights. Only the graph names them for sure."""
    return [name for name in files.names if name.startswith(tuple(names))]


def _bundle(archive: Path, files: ModelFiles) -> Inspection:
    manifest = manifest_in(archive, files.source)
    model, plan = manifest.model, manifest.plan
    made = f"Compiled by haizen {manifest.haizen} on {plan.machine.cpu}, as {plan.chosen.build.name}."
    found = Inspection(format="a haizen bundle", notes=(made,))
    if model.reference:
        found = replace(found, extra="tensorflow", is_extra_installed=is_installed("tensorflow"))
    elif isinstance(model.task, RowsConfig) and not model.task.coverage:
        found = _with_its_extra(found, FORMATS[model.task.format])
    if files.spec.task not in (None, model.task.task_name):
        return _as_named(found, files)
    return _with_given_labels(with_a_task(found, model.task, model.graph), files)


def _rows(kind: Format) -> Inspection:
    note = "Its columns are read when it is compiled."
    note += " That unpickles it, which can run any code in it; inspecting does not." * (kind is PICKLE)
    return with_a_named_task(_with_its_extra(Inspection(format=kind.noun, notes=(note,)), kind), "rows")


def _with_its_extra(found: Inspection, kind: Format) -> Inspection:
    return replace(found, extra=kind.extra or None, is_extra_installed=is_installed(*kind.modules))


def _by_its_config(files: ModelFiles, selection: Selection) -> Inspection:
    config, importer = read_config(files, "config.json"), selection.importer
    name = plain_name(config.get("architecture")) or architecture_of(config)
    how = {"onnx": "an ONNX graph", "resnet": "weights", "encoder": "weights"}.get(
        importer, f"{importer} weights"
    )
    wanted = [*selection.settings, *_with_their_data(files, selection.model), *dense_weights_in(files)]
    place = selection.model[0] if len(selection.model) == 1 else f"{len(selection.model)} files"
    found = Inspection(
        format=f"{how}{name and f' of {name}'}, in {place}",
        download_bytes=bytes_to_fetch(files, wanted),
    )
    if selection.why_torch:
        note = f"PyTorch exports its graph, because {selection.why_torch}."
        found = replace(found, extra="torch", is_extra_installed=has_torch(importer), notes=(note,))
    task, reason = task_by_config(files, is_a_graph=importer == "onnx")
    if isinstance(reason, UnknownPreprocessing) and files.spec.preprocess:
        found = replace(found, labels=reason.classes.labels)
    if files.spec.task not in (None, task.task_name) or (
        files.spec.preprocess and task.task_name == "tensors"
    ):
        return _as_named(found, files)
    if task.task_name == "tensors" and not files.spec.task:
        notes = list(as_bare_tensors(reason) if reason else ())
        if takes(files) == "text" and config.get("architectures") and name.endswith("Model"):
            notes.append("--task embed --pooling mean makes it an embedding, if it was trained so.")
        found = replace(found, notes=(*found.notes, *notes))
    return _with_given_labels(_with_labels_beside(with_a_task(found, task, None), files), files)


def _of_a_framework(files: ModelFiles, missing: MissingExtra, is_installed_here: bool) -> Inspection:
    found = Inspection(
        format=missing.needed_for.removeprefix(f"{files.source}, ").removesuffix(","),
        extra=missing.extra,
        is_extra_installed=is_installed_here,
        notes=("Only its framework can read its inputs and outputs; `haizen compile` does that.",),
    )
    return (
        _with_labels_beside(_as_named(found, files), files)
        if files.spec.task or files.spec.preprocess
        else with_a_named_task(found, "tensors")
    )


def _as_named(found: Inspection, files: ModelFiles) -> Inspection:
    """Describes the task that the flags ask for, where only the graph can show whether it fits."""
    spec = files.spec
    note = "The flags are checked against the graph when it is compiled."
    found = replace(
        found, preprocessing=spec.given(("preprocess", "pixel_range")), notes=(*found.notes, note)
    )
    return _with_given_labels(with_a_named_task(found, spec.task or "classify-image"), files)


def _with_given_labels(found: Inspection, files: ModelFiles) -> Inspection:
    given = given_labels(files.spec.labels)
    return replace(found, labels=given.names()) if given else found


def _with_labels_beside(found: Inspection, files: ModelFiles) -> Inspection:
    has_classes = found.labels or found.task in ("classify-image", "segment")
    beside = labels_among(files) if has_classes and not files.spec.labels else None
    return replace(found, labels=beside.over(found.labels)[0]) if beside else found


def _by_its_graph(order: CompileOrder, suffixes: set[str]) -> Inspection:
    """Imports the model and fits its task, which are the first two steps of a compile."""
    from haizen.compiler.prepare import compilation_of

    with tempfile.TemporaryDirectory() as scratch:
        strategy = compilation_of(order.changed(refresh=False)).strategy(Path(scratch))
    noun = next((noun for suffix, noun in _CONVERTED.items() if suffix in suffixes), "an ONNX graph")
    return with_a_task(
        Inspection(format=noun, notes=tuple(strategy.notes)), strategy.model.task, strategy.model.graph
    )


@contextlib.contextmanager
def _without_frameworks() -> Iterator[None]:
    """Makes the frameworks look uninstalled, as None in `sys.modules` does, so that none can be imported."""
    loaded = {name: sys.modules[name] for name in _FRAMEWORKS if name in sys.modules}
    sys.modules.update(dict.fromkeys(_FRAMEWORKS))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in _FRAMEWORKS:
            del sys.modules[name]
        sys.modules.update(loaded)
