"""Tell whether a local source's files have changed."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from haizen.artifacts.kinds import MODEL, YAML_SUFFIXES, kind_for, split_python_source
from haizen.artifacts.relative import file_in, is_a_file_setting, labels_beside
from haizen.artifacts.step_files import paths_of_steps
from haizen.artifacts.torch_saved import code_beside
from haizen.core.model_spec import CompileOrder
from haizen.host.files import cache_key, home_folder

# This file marks a folder that `haizen image` wrote, which may lie beside the model.
CONTEXT_MARK = ".haizen-image"
MAX_FILES = 20_000
_DEPTH_WITHOUT_CODE = 2
LOGS = (".log", ".out", ".err", ".ipynb")  # An open notebook saves itself, as a log does.
CODE_AND_WEIGHTS = (
    ".py", "requirements.txt", ".haizen", ".onnx", ".pt", ".pt2", ".pth", ".ckpt", ".safetensors", ".bin",
    ".pkl", ".joblib", ".npy", ".npz", ".pb", ".h5", ".keras", ".tflite",
)  # fmt: skip

Marks = dict[Path, tuple[int, int]]


def fingerprint_of(order: CompileOrder, of_every_file: bool = False) -> str:
    """Returns a digest of the model's files' times and sizes. It may block, and ignores remote sources."""
    return cache_key(sorted((str(path), mark) for path, mark in model_marks(order, of_every_file).items()))


def model_marks(order: CompileOrder, of_every_file: bool = False) -> Marks:
    """Returns the mtime and size of each of the model's local files.

    Logs and outputs may lie beside code, so there only code and weights count, unless `of_every_file`.
    """
    settings = {key: getattr(order.spec, key) for key in ("detection", "preprocess", "labels")}
    paths = [Path(each) for key, each in settings.items() if is_a_file_setting(key, each)]
    paths += _files_beside(order)
    found = marks_of_files(path.expanduser().absolute() for path in paths)
    for source in filter(None, (order.source, order.spec.artifacts)):
        python = split_python_source(source)
        path = Path(file_in(source)).expanduser().absolute()
        if not os.path.lexists(path):
            continue
        is_a_graph = path.suffix.lower() in YAML_SUFFIXES
        folder = path.parent if python or is_a_graph else path
        found |= marks_of_files(_files_of_steps(source))
        files = itertools.islice(files_under(folder), MAX_FILES) if folder.is_dir() else iter([path])
        is_code = bool(python or is_a_graph or order.spec.command) and not of_every_file
        found |= marks_of_files(each for each in files if not is_code or each.name.endswith(CODE_AND_WEIGHTS))
    return found


def _files_beside(order: CompileOrder) -> list[Path]:
    """Returns the files beside a model's own that its answers depend on. A state_dict runs no code."""
    if kind_for(order) is not MODEL:
        return []
    code = [] if order.spec.architecture else code_beside(Path(order.source).expanduser())
    return [*labels_beside(order.source), *code]


def _files_of_steps(source: str) -> Iterator[Path]:
    """Yields the files that a pipeline's steps name, and the Python files that their code may import."""
    for path in paths_of_steps(source):
        yield from itertools.islice(files_under(path), MAX_FILES) if path.is_dir() else [path]
        if path.suffix == ".py":
            yield from (*path.parent.glob("*.py"), path.with_name("requirements.txt"))


def files_under(root: Path) -> Iterator[Path]:
    """Yields the files under `root`, skipping hidden folders, virtual environments and haizen's own."""
    seen = {home_folder().resolve()}  # Symlinks are followed, and may form a cycle.
    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.resolve() in seen or (here != root and "pyvenv.cfg" in names) or CONTEXT_MARK in names:
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(each for each in folders if each[0] != "." and each != "__pycache__")
        yield from filter(os.path.isfile, (here / each for each in sorted(names)))


def marks_of(order: CompileOrder) -> Marks:
    """Returns the mtime and size of each watched file, quickly enough to poll several times a second."""
    return marks_of_files(_watched(order))


def marks_of_files(paths: Iterable[Path]) -> Marks:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            found[path] = status.st_mtime_ns, status.st_size
    return found


def changed_among(files: Mapping[str, tuple[int, int]]) -> list[str]:
    now = marks_of_files(map(Path, files))
    return [name for name, mark in files.items() if now.get(Path(name)) != mark]


def not_written_to(files: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    """Returns the unchanged files. Call it once the model has answered: a file that has changed by then is
    assumed to be one that the model writes.
    """
    written = set(changed_among(files))
    return {name: mark for name, mark in files.items() if name not in written}


def _watched(order: CompileOrder) -> Iterator[Path]:
    source = order.source
    python = split_python_source(source)
    path = Path(file_in(source)).expanduser().absolute()
    if not path.is_dir():
        yield path
        yield from _files_beside(order)
    yield from _files_of_steps(source)
    if path.suffix.lower() in YAML_SUFFIXES:
        python = str(path), ""  # Code beside a pipeline's YAML is watched as for a Python source.
    if python and path.exists():
        yield path.with_name("requirements.txt")
    elif not path.is_dir():
        return
    for folder, folders, files in os.walk(path.parent if python else path):
        names = [name for name in files if name[0] != "." and (not python or name.endswith(".py"))]
        yield from (Path(folder, name) for name in names)
        # The walk stops at a deep folder with no code, because it may be a large data set.
        is_shallow = len(Path(folder).parts) - len(path.parts) < _DEPTH_WITHOUT_CODE
        is_code = "pyvenv.cfg" not in files and (names or not python or is_shallow)
        folders[:] = [name for name in folders if Path(folder, name) != home_folder()]
        folders[:] = [name for name in folders if is_code and name[0] != "." and name != "__pycache__"]
