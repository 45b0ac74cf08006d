"""Recognise TensorFlow's formats. Nothing here imports TensorFlow."""

import importlib.util
from pathlib import Path

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Recipe, TensorFlowFormat, TensorFlowSource
from haizen.core.errors import MissingExtra, SetupError
from haizen.runtime.engines.base import distribution_version

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".tflite", ".pb")
_PARTS = ("variables", "assets")


def saved_model_recipe(files: ModelFiles, graph: str) -> Recipe:
    """`graph` is the saved_model.pb among the files."""
    root = files.path(graph).parent
    for name in files.names:
        if (files.root / name).is_relative_to(root / _PARTS[0]) or _PARTS[1] in Path(name).parts:
            files.path(name)
    parts = sorted(file for part in _PARTS for file in (root / part).rglob("*") if file.is_file())
    names = (Path(graph).name, *(file.relative_to(root).as_posix() for file in parts))
    return _recipe(files, TensorFlowSource("SavedModel", root, names))


def file_recipe(files: ModelFiles, name: str, start: bytes, zip_members: set[str]) -> Recipe | None:
    path = files.path(name)
    found: TensorFlowFormat
    if path.name in GRAPH_FILES:
        return saved_model_recipe(files, name)
    if start[4:8] == b"TFL3":
        found = "TFLite model"
    elif start.startswith(b"\x89HDF") or {"config.json", "metadata.json"} <= zip_members:
        found = "Keras model"
    elif path.suffix == ".pb" and start.startswith(b"\n"):
        found = "frozen graph"
    elif path.suffix in FILE_SUFFIXES[:-1] and start and not start.startswith(b"version https://git-lfs"):
        raise SetupError(f"{files.source} is corrupt, or is not the {path.suffix} model that its name says")
    else:
        return None
    return _recipe(files, TensorFlowSource(found, path.parent, (path.name,)))


def _recipe(files: ModelFiles, source: TensorFlowSource) -> Recipe:
    if not importlib.util.find_spec("ai_edge_litert" if source.format == "TFLite model" else "tensorflow"):
        raise MissingExtra(f"{files.source}, a {source.format},", "tensorflow")
    libraries = [("tensorflow", "tensorflow-cpu"), ("keras",), ("ai-edge-litert",), ("tf2onnx",)]
    return Recipe(
        [source.root / name for name in source.names],
        lambda shapes: source,
        (*source.names[1:], *(str(distribution_version(*names)) for names in libraries)),
    )
