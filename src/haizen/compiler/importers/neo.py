"""SageMaker Neo's input: an archive with a model, and perhaps model-shapes.json and synset.txt."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.locate import locate
from haizen.artifacts.unpack import inside_wrappers, unpack
from haizen.compiler.importers.input_shapes import read_input_shapes
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes
from haizen.host.files import cache_folder, lock_for, new_folder, sha256_of
from haizen.host.log import log
from haizen.serialization.zips import names_in

SHAPES_FILE, LABELS_FILE = "model-shapes.json", "synset.txt"
_IN_A_ZIP = (".params", ".onnx", ".so", ".pb", ".pt", ".pth", ".tflite", ".keras", ".h5", ".haizen")


def is_an_archive(path: Path) -> bool:
    """Whether a file is a tar, or a zip that holds model files.

    TorchScript, Keras and bundle files are zips too, and may be named .zip, so a zip's members decide.
    """
    if path.suffix == ".zip" and path.is_file():
        return any(name.endswith(_IN_A_ZIP) and name != "model.weights.h5" for name in names_in(path) or ())
    return path.name.endswith((".tar.gz", ".tgz", ".tar"))


def opened(archive: ModelFiles, may_drop_code: bool) -> ModelFiles:
    """Unpacks an archive into the cache, and returns its files."""
    path = archive.path(archive.names[0])
    folder = cache_folder("archives") / sha256_of(path)[:24]
    with lock_for(folder):
        if not folder.is_dir():
            with new_folder(folder) as partial:
                unpack(path, partial / "files", archive.source)
    root = inside_wrappers(folder / "files")
    code = _code_in(root)
    if (root / "MAR-INF").is_dir() or (code and not may_drop_code):
        raise _refusal_of_an_archive(archive.source, has_code=bool(code))
    graphs = sorted(root.rglob("saved_model.pb"))
    return replace(locate(str(graphs[0].parent if len(graphs) == 1 else root)), source=archive.source)


def refuse_a_handler(files: ModelFiles) -> None:
    """Refuses to compile an unpacked archive that has a handler, which a bundle would leave out."""
    has_code = "code/inference.py" in files.names
    has_a_handler = has_code or any(name.startswith("MAR-INF/") for name in files.names)
    # The handler itself may well load the model in its folder.
    is_asked_by_it = (own := os.environ.get("SM_MODEL_DIR")) and Path(own).resolve() == files.root.resolve()
    if has_a_handler and not is_asked_by_it and not files.source.startswith("hf:"):
        raise _refusal_of_an_archive(files.source, has_code)


def _refusal_of_an_archive(source: str, has_code: bool) -> SetupError:
    return SetupError(
        f"{source} is a TorchServe or SageMaker archive, which can be served but not compiled"
        + ("; --target compiles its model without its code" if has_code else "")
    )


def _code_in(root: Path) -> Path | None:
    return min((*root.glob("code/*.py"), *root.glob("*.py")), default=None)


def warn_of_code(files: ModelFiles) -> None:
    if files.is_folder and (code := _code_in(files.root)):
        log.warning(f"the bundle holds the model of {files.source}, and not {code.relative_to(files.root)}")


def without_training_labels(shapes: Sequence[Shapes]) -> Sequence[Shapes]:
    """Drops the shapes of training labels, which MXNet lists as inputs although no answer depends on them."""
    return [
        {name: shape for name, shape in each.items() if not name.endswith("_label")} or each
        for each in shapes
    ]


def shapes_in(files: ModelFiles) -> Sequence[Shapes]:
    if SHAPES_FILE not in files.names:
        return []
    return read_input_shapes(str(files.path(SHAPES_FILE)), f"{files.source}: {SHAPES_FILE}")


def labels_in(files: ModelFiles) -> Path | None:
    return files.path(LABELS_FILE) if LABELS_FILE in files.names else None
