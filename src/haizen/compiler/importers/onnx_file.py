"""An ONNX file, alone or in a folder whose config files name its task."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes


def _load(files: ModelFiles, name: str, with_weights: bool) -> onnx.ModelProto:
    try:
        model = onnx.load(files.path(name), format="protobuf", load_external_data=with_weights)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise SetupError(f"{files.source} is corrupt or not an ONNX model: {one_line(error)}") from error
    if not model.graph.output:
        raise SetupError(f"{files.source} is corrupt or not an ONNX model: it has no outputs")
    return model


def external_files(files: ModelFiles, name: str) -> list[Path]:
    """The files that hold a graph's weights, fetched if need be."""
    tensors = _load(files, name, with_weights=False).graph.initializer
    external = filter(external_data_helper.uses_external_data, tensors)
    paths = []
    for location in sorted({external_data_helper.ExternalDataInfo(tensor).location for tensor in external}):
        relative = PurePosixPath(name).parent / location
        if relative.is_absolute() or ".." in relative.parts:
            raise SetupError(f"{files.source} keeps weights outside its own folder: {location!r}")
        path = files.path(str(relative)) if str(relative) in files.names else files.root / relative
        if not path.is_file():
            raise SetupError(f"{files.source} keeps its weights in {location!r}, which is not beside it")
        paths.append(path)
    return paths


def import_onnx(files: ModelFiles, name: str, shapes: Sequence[Shapes]) -> Imported:
    # Imported late, since `external_files` runs at every start.
    from haizen.compiler.importers.onnx_task import with_its_task

    return with_its_task(Imported(_load(files, name, with_weights=True)), files)
