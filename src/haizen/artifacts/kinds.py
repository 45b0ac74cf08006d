"""Decides which kind of source a model has, and so which function prepares it."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.serialization.text import searchable_text
from haizen.serialization.zips import names_in

_PYTHON = re.compile(r"(.+\.py)(?::([^:/]*))?")


@dataclass(frozen=True)
class Kind:
    noun: str
    prepare: str  # The registered child function that makes a Launch of a CompileOrder.
    is_unpacked: bool = False  # If so, it needs the order's `output` folder while it is served.


MODEL = Kind("a model", "prepare-model")
PYTHON = Kind("Python code", "prepare-python")
ARCHIVE = Kind("a TorchServe or SageMaker archive", "prepare-torchserve", is_unpacked=True)
PROGRAM = Kind("an HTTP program", "prepare-program")
ROUTINE = Kind("a Custom Prediction Routine", "prepare-routine", is_unpacked=True)
MLFLOW = Kind("an MLflow model", "prepare-mlflow")
# A pipeline's `prepare` returns a plan of steps instead of a Launch.
PIPELINE = Kind("a pipeline", "plan-pipeline", is_unpacked=True)

YAML_SUFFIXES = (".yaml", ".yml")
PIPELINE_FILE = "pipeline.yaml"  # This file makes a folder a pipeline.
MLFLOW_FILE = "MLmodel"
_MAKES_A_PIPELINE = re.compile(
    r"^[^#\n]*\bhaizen\.Pipeline\(|^from haizen import (\([^)]*|[^#\n]*)\bPipeline\b", re.MULTILINE
)
ROUTINE_VARIABLES = ("PREDICTOR_MODULE", "HANDLER_MODULE")
_IMPORTS_A_ROUTINES_BASE = re.compile(
    rb"^(from|import) google\.cloud\.aiplatform(\.| import )prediction\b", re.MULTILINE
)


def kind_for(order: CompileOrder) -> Kind:
    """Returns an order's kind. A command or a routine's variables override what the source looks like."""
    if order.spec.command:
        return PROGRAM
    if any(map(order.spec.env.get, ROUTINE_VARIABLES)):
        return ROUTINE
    if python := split_python_source(order.source):
        with contextlib.suppress(OSError):
            if _IMPORTS_A_ROUTINES_BASE.search(Path(python[0]).expanduser().read_bytes()):
                return ROUTINE
    return kind_of(order.source)


def kind_of(source: str) -> Kind:
    if source.startswith("hf:"):
        return MODEL
    if python := split_python_source(source):
        return PIPELINE if _names_a_pipeline(*python) else PYTHON
    path = _path_in(source)
    if path.lower().endswith((*YAML_SUFFIXES, ".war")) or _holds_a_pipeline(path):
        return PIPELINE
    is_archive = path.endswith((".mar", ".tar.gz")) or Path(path, "MAR-INF").expanduser().is_dir()
    return ARCHIVE if is_archive else MLFLOW if _holds_an_mlflow_model(source) else MODEL


def _holds_an_mlflow_model(folder: str) -> bool:
    """A SageMaker handler that was put into such a folder takes precedence."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        root = Path(folder).expanduser()
        scripts = filter(Path.is_file, (root / "inference.py", root / "code/inference.py"))
        return (root / MLFLOW_FILE).is_file() and not any(
            b"model_fn" in each.read_bytes() for each in scripts
        )
    return False


def _holds_a_pipeline(folder: str) -> bool:
    """Checks the contents of pipeline.yaml, since a model may use that name for something else."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        text = searchable_text(Path(folder, PIPELINE_FILE).expanduser().read_bytes())
        has_steps = re.search(r"\bsteps\W?\s*:", text) and re.search(
            r"\b(source|script|python_code\w*)\W?\s*:", text
        )
        return bool(has_steps) and not Path(folder, "MAR-INF").expanduser().exists()
    return False


def _names_a_pipeline(file: str, name: str) -> bool:
    """Whether FILE.py[:NAME] names a pipeline. The functions in such a file can still be served by name."""
    with contextlib.suppress(OSError):
        code = searchable_text(Path(file).expanduser().read_bytes())
        assignment = rf"^{re.escape(name)}\s*(:[^=\n]*)?=[\s(]*(haizen\.)?Pipeline\("
        is_assigned = not name or re.search(assignment, code, re.MULTILINE)
        return bool(is_assigned and _MAKES_A_PIPELINE.search(code))
    return False


def is_tar(source: str) -> bool:
    return _path_in(source).endswith(".tar.gz")


def _path_in(source: str) -> str:
    return urlsplit(source).path if "://" in source else source


def is_fetched(source: str) -> bool:
    """Whether the source is a URL, a bucket address or a name on the Hugging Face Hub."""
    return "://" in source or source.startswith("hf:")


def is_a_path(given: str) -> bool:
    """Whether the text is a local path, rather than a URL, a name on the hub, or JSON."""
    return "://" not in given and not given.lstrip().startswith(("hf:", "{", "["))


def split_python_source(source: str) -> tuple[str, str] | None:
    """For FILE.py[:NAME], the file and the name, which may be empty."""
    found = _PYTHON.fullmatch(source)
    return (found[1], found[2] or "") if found else None


def is_bundle(path: Path) -> bool:
    """Recognises a bundle by its contents, even if it is misnamed or truncated."""
    try:
        if (names := names_in(path)) is not None:
            return "manifest.json" in names
        with path.open("rb") as file:
            return file.read(43)[30:] == b"manifest.json"
    except OSError:
        return False


def refusal_of_a_vendors_file(path: Path) -> SetupError:
    return SetupError(
        f"{path.name} is not a haizen bundle. A file from the RBLN compiler runs only on an NPU, in a "
        "handler, with the vendor's rebel-compiler installed; for this machine, compile it again: "
        "haizen run compile.py"
    )


def default_name(source: str) -> str:
    if source.startswith("hf:"):
        name = source.removeprefix("hf:").partition("@")[0].rpartition("/")[2]
    else:
        path = Path(unquote(urlsplit(source).path)) if "://" in source else Path(os.path.abspath(source))  # noqa: PTH100 (a link keeps its own name)
        name = path.name if path.is_dir() else Path(path.name.partition(".py:")[0].removesuffix(".gz")).stem
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-")[:100] or "model"
