"""An ONNX file, alone or in a folder whose config files name its task."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes

_SHARED_STORE_MARK = ".huggingface-shared-blobs"


def external_files(files: ModelFiles, name: str) -> list[Path]:
    """The files that hold a graph's weights, fetched if need be."""
    locations = {info.location for _, info in _external_tensors(files, _without_weights(files, name))}
    return [_file_at(files, name, location) for location in sorted(locations)]


def import_onnx(files: ModelFiles, name: str, shapes: Sequence[Shapes]) -> Imported:
    # Imported late, since `external_files` runs at every start.
    from haizen.compiler.importers.fixed_batch.freeing import StaysFixed, with_a_free_batch
    from haizen.compiler.importers.onnx_task import with_its_task

    model = _without_weights(files, name)
    _load_weights(files, name, model)
    try:
        model, notes = with_a_free_batch(model)
    except StaysFixed as reason:
        imported = with_its_task(Imported(model), files)
        note = f"{str(reason)[0].upper()}{str(reason)[1:]}."
        return replace(
            imported, notes=(*imported.notes, note), why_no_task=imported.why_no_task or str(reason)
        )
    imported = with_its_task(Imported(model), files)
    return replace(imported, notes=(*imported.notes, *notes))


def _corrupt(files: ModelFiles, cause: str) -> SetupError:
    return SetupError(f"{files.source} is corrupt or not an ONNX model: {cause}")


def _without_weights(files: ModelFiles, name: str) -> onnx.ModelProto:
    try:
        model = onnx.load(files.path(name), format="protobuf", load_external_data=False)
    except (DecodeError, ValueError) as error:
        raise _corrupt(files, one_line(error)) from error
    if not model.graph.output:
        raise _corrupt(files, "it has no outputs")
    return model


def _load_weights(files: ModelFiles, name: str, model: onnx.ModelProto) -> None:
    """Reads the external weights into the graph. ONNX's own reader would refuse any link."""
    for tensor, info in _external_tensors(files, model):
        path, start = _file_at(files, name, info.location), info.offset or 0
        left = path.stat().st_size - start
        if start < 0 or not 0 <= (length := left if info.length is None else info.length) <= left:
            raise _corrupt(files, f"{info.location!r} ends before the weights of {tensor.name!r}")
        with path.open("rb") as file:
            file.seek(start)
            tensor.raw_data = file.read(length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _file_at(files: ModelFiles, name: str, location: str) -> Path:
    """Returns a file of weights.

    A model from a stranger could name any file of this machine, directly or through a link, and then answer
    with its bytes. So the file must really lie in the graph's folder or, if the graph is a link itself, as in
    the hub's cache, in the folder of the graph's own file or in that cache's shared store.
    """
    relative = PurePosixPath(name).parent / location
    if relative.is_absolute() or ".." in relative.parts or "\0" in location:
        raise SetupError(f"{files.source} keeps weights outside its own folder: {location!r}")
    path = files.path(str(relative)) if str(relative) in files.names else files.root / relative
    if not path.is_file():
        raise SetupError(f"{files.source} keeps its weights in {location!r}, which is not beside it")
    homes = (files.root.resolve(), (files.root / name).resolve().parent, *_shared_stores(files.root))
    if not any(map(path.resolve().is_relative_to, homes)):
        raise SetupError(
            f"{files.source} keeps its weights in {location!r}, a link that leads out of the graph's folder; "
            "copy the file there, or make the graph a link into the same folder as its weights"
        )
    return path


def _shared_stores(folder: Path) -> Iterator[Path]:
    """Yields the store of any hub cache around the folder, where each large file has its own subfolder.

    The mark lies above the model's folder, so the model's own files cannot supply it.
    """
    for cache in folder.resolve().parents:
        if os.path.isfile(cache / "blobs" / _SHARED_STORE_MARK):  # noqa: PTH113 (it never raises)
            yield (cache / "blobs").resolve()


def _external_tensors(
    files: ModelFiles, model: onnx.ModelProto
) -> list[tuple[onnx.TensorProto, ExternalDataInfo]]:
    tensors = [
        *_tensors_of(model.graph),
        *(each for own in model.functions for each in _tensors_in(own.node)),
    ]
    try:
        return [(each, ExternalDataInfo(each)) for each in tensors if uses_external_data(each)]
    except ValueError as error:
        raise _corrupt(files, one_line(error)) from error


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (part for each in graph.sparse_initializer for part in (each.values, each.indices))
    yield from _tensors_in(graph.node)


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (each for node in nodes for each in node.attribute):
        yield from (
            attribute.t,
            *attribute.tensors,
            attribute.sparse_tensor.values,
            attribute.sparse_tensor.indices,
        )
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_of(graph)
