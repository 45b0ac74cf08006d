"""Inspect users' code by reading it. Nothing here imports or runs it."""

import ast
from pathlib import Path

from haizen.app.inspection.report import Inspection
from haizen.artifacts.mlflow_folder import python_function
from haizen.core.errors import SetupError
from haizen.platforms.sagemaker.handlers import hooks_in
from haizen.platforms.torchserve.archive import Archive
from haizen.platforms.torchserve.launch import spec_for
from haizen.runtime.python.discover import LOADERS, USUAL_NAMES
from haizen.tasks.config_files import is_installed

_NOT_RUN = "Its code was not run, so what it imports and loads was not checked."
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def inspect_python(path: Path, wanted: str, noun: str) -> Inspection:
    try:
        module = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise SetupError(f"{path.name} is not valid Python: {error}") from None
    defined = {
        node.name: node
        for node in module.body
        if isinstance(node, _Function | ast.ClassDef) and (node.name == wanted or node.name[0] != "_")
    }
    # A decorator or an import may also choose what is served, and only running the file shows those.
    names = [wanted] if wanted else [name for name in defined if name in USUAL_NAMES] or list(defined)
    entries = {
        label: each for name in names if name in defined for label, each in _callables(defined[name]).items()
    }
    return Inspection(
        format=noun,
        inputs=tuple(f"{label}({_arguments(each)})" for label, each in entries.items()),
        outputs=tuple(
            ast.unparse(each.returns) for each in entries.values() if each.returns and len(entries) == 1
        ),
        notes=(_NOT_RUN, *_requirements_in(path.with_name("requirements.txt"))),
    )


def _callables(node: _Function | ast.ClassDef) -> dict[str, _Function]:
    if not isinstance(node, ast.ClassDef):
        return {node.name: node}
    methods = {each.name: each for each in node.body if isinstance(each, _Function)}
    public = [name for name in methods if name == "__call__" or (name[0] != "_" and name not in LOADERS)]
    return {
        f"{node.name}.{name}": methods[name] for name in (["predict"] if "predict" in methods else public)
    }


def _arguments(function: _Function) -> str:
    return ast.unparse(function.args).removeprefix("self, ")


def inspect_torchserve(archive: Archive, name: str) -> Inspection:
    handler = spec_for(archive, name, archive.field("handler")).handler
    requirements = archive.field("requirementsFile")
    files = [each for key in ("serializedFile", "modelFile") if (each := archive.field(key))]
    return Inspection(
        format=f"a TorchServe archive of {archive.field('modelName') or name} {archive.version}"
        + f", with {' and '.join(files)}" * bool(files),
        inputs=(f"whatever its handler, {handler}, takes",),
        routes=(f"POST /predictions/{name}",),
        notes=(
            _NOT_RUN,
            "PyTorch comes from the torch extra, or from the archive's own requirements.",
            *(_requirements_in(Path(archive.folder, requirements)) if requirements else ()),
            *archive.warnings(),
        ),
    )


def inspect_sagemaker(handler: Path, name: str) -> Inspection:
    hooks = ", ".join(sorted(hooks_in(handler))) or "no hook of its own"
    return Inspection(
        format="a SageMaker model with a handler",
        inputs=(f"whatever {handler.name} takes, which defines {hooks}",),
        routes=(f"POST /endpoints/{name}/invocations",),
        notes=(_NOT_RUN, *_requirements_in(handler.with_name("requirements.txt"))),
    )


def inspect_mlflow(folder: Path, source: str) -> Inspection:
    loader = python_function(folder, source).get("loader_module")
    has_requirements = (folder / "requirements.txt").is_file()
    return Inspection(
        format=f"an MLflow model, which {loader} loads",
        inputs=("MLflow's dataframe_split, dataframe_records or inputs",),
        routes=("POST /invocations",),
        # Its own requirements.txt may supply MLflow in place of the extra.
        extra=None if has_requirements else "mlflow",
        is_extra_installed=has_requirements or is_installed("mlflow", "pandas"),
        notes=(_NOT_RUN, *_requirements_in(folder / "requirements.txt")),
    )


def _requirements_in(path: Path) -> tuple[str, ...]:
    """The file's lines are not shown, since an index's address may hold a password."""
    return (f"The packages in its {path.name} are installed when it first starts.",) * path.is_file()
