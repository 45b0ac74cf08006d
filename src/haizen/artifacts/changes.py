"""Tell whether a local source's files have changed."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from haizen.artifacts.kinds import YAML_SUFFIXES, split_python_source
from haizen.artifacts.relative import file_in, is_a_file_setting
from haizen.artifacts.step_files import paths_of_steps
from haizen.core.model_spec import CompileOrder
from haizen.host.files import cache_key, home_folder

CONTEXT_MARK = ".haizen-image"  # In a folder that `haizen image` wrote, perhaps beside the model.
MAX_FILES = 20_000
_DEPTH_WITHOUT_CODE = 2
LOGS = (".log", ".out", ".err", ".ipynb")  # An open notebook saves itself.
CODE_AND_WEIGHTS = (
    ".py", "requirements.txt", ".haizen", ".onnx", ".pt", ".pt2", ".pth", ".safetensors", ".bin", ".pkl",
    ".joblib", ".npy", ".npz", ".pb", ".h5", ".keras", ".tflite",
)  # fmt: skip

Marks = dict[Path, tuple[int, int]]


def fingerprint_of(order: CompileOrder, of_every_file: bool = False) -> str:
    """It may block. A remote source counts as unchanged."""
    return cache_key(sorted((str(path), mark) for path, mark in model_marks(order, of_every_file).items()))


def model_marks(order: CompileOrder, of_every_file: bool = False) -> Marks:
    """Beside code there may be logs and outputs, so only code and weights count unless all are asked for."""
    settings = {"detection": order.spec.detection_text, "preprocess": order.spec.preprocess}
    paths = [Path(each or "") for key, each in settings.items() if is_a_file_setting(key, each)]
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


def _files_of_steps(source: str) -> Iterator[Path]:
    """Wherever they are. The code beside a step's counts too, since it may be imported."""
    for path in paths_of_steps(source):
        yield from itertools.islice(files_under(path), MAX_FILES) if path.is_dir() else [path]
        if path.suffix == ".py":
            yield from (*path.parent.glob("*.py"), path.with_name("requirements.txt"))


def files_under(root: Path) -> Iterator[Path]:
    """All that may be a model's: no hidden folder, virtual environment, or file of haizen's own."""
    seen = {home_folder().resolve()}  # Links are followed, and may lead in a circle.
    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.resolve() in seen or (here != root and "pyvenv.cfg" in names) or CONTEXT_MARK in names:
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(each for each in folders if each[0] != "." and each != "__pycache__")
        yield from filter(os.path.isfile, (here / each for each in sorted(names)))


def marks_of(source: str) -> Marks:
    """Quick enough to ask several times a second."""
    return marks_of_files(_watched(source))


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
    """Ask once a model has answered. Files that changed by then are taken to be ones that it writes."""
    written = set(changed_among(files))
    return {name: mark for name, mark in files.items() if name not in written}


def _watched(source: str) -> Iterator[Path]:
    python = split_python_source(source)
    path = Path(file_in(source)).expanduser().absolute()
    if not path.is_dir():
        yield path
    yield from _files_of_steps(source)
    if path.suffix.lower() in YAML_SUFFIXES:
        python = str(path), ""  # The code beside it counts, as it does beside a Python file.
    if python and path.exists():
        yield path.with_name("requirements.txt")
    elif not path.is_dir():
        return
    for folder, folders, files in os.walk(path.parent if python else path):
        names = [name for name in files if name[0] != "." and (not python or name.endswith(".py"))]
        yield from (Path(folder, name) for name in names)
        # Deep down, a folder with no code is taken to lead to none: it may be a large data set.
        is_shallow = len(Path(folder).parts) - len(path.parts) < _DEPTH_WITHOUT_CODE
        is_code = "pyvenv.cfg" not in files and (names or not python or is_shallow)
        folders[:] = [name for name in folders if Path(folder, name) != home_folder()]
        folders[:] = [name for name in folders if is_code and name[0] != "." and name != "__pycache__"]
