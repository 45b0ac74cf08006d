"""Make an MLflow model's folder ready to serve."""

import importlib.util
from pathlib import Path
from typing import Any

from haizen.artifacts.locate import locate
from haizen.artifacts.mlflow_folder import python_function
from haizen.compiler import prepare as compiler
from haizen.core.errors import MissingExtra, SetupError, one_line
from haizen.core.model_spec import BUNDLE_KEYS, CompileOrder
from haizen.core.predictor import Launch
from haizen.host.log import log
from haizen.runtime.python.environment import packages_for
from haizen.runtime.python.prepare import note_unused_flags

# For each of these loaders, the model is one file that haizen compiles, and these keys may name it.
_COMPILED = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm", "mlflow.onnx")
_FILE_KEYS = ("model_path", "data")


def prepare(order: CompileOrder) -> Launch:
    """MLflow itself answers its own bodies. A model that compiles also answers every other protocol."""
    folder = locate(order.source).root
    flavor = python_function(folder, order.source)
    compiled = _compiled(order, folder, flavor)
    try:
        packages = _packages(folder, order.source)
    except SetupError as error:
        if not compiled:
            raise
        log.warning(f"{order.name} does not answer MLflow's bodies on /invocations: {one_line(error)}")
        return compiled
    arguments = {"folder": str(folder), "compiled": compiled and [compiled.predictor, compiled.arguments]}
    return Launch(
        "mlflow", arguments, compiled.lanes if compiled else 1, is_user_code=True, packages=packages
    )


def _compiled(order: CompileOrder, folder: Path, flavor: dict[str, Any]) -> Launch | None:
    names = [str(flavor[key]) for key in _FILE_KEYS if flavor.get(key)]
    if flavor.get("loader_module") not in _COMPILED or not names or not (folder / names[0]).is_file():
        note_unused_flags(order)
        return None
    try:
        return compiler.prepare(order.changed(source=str(folder / names[0])))
    except SetupError as error:
        if order.spec.given(BUNDLE_KEYS).keys() - {"keep_samples"}:
            raise
        log.info(f"{order.name} is not compiled, so MLflow answers all its requests: {one_line(error)}")
        return None


def _packages(folder: Path, source: str) -> str | None:
    """Installs the versions that the model was saved with. Any MLflow that is here stands in for its own."""
    requirements, is_here = (
        folder / "requirements.txt",
        all(map(importlib.util.find_spec, ("mlflow", "pandas"))),
    )
    packages = None
    if requirements.is_file():
        provided = ("mlflow", "mlflow-skinny") if is_here else ()
        packages = packages_for(requirements, f"{source}: {requirements.name}", provided)
    if not is_here and not (packages and Path(packages, "mlflow").is_dir()):
        raise MissingExtra(f"{source}, an MLflow model,", "mlflow")
    return packages
