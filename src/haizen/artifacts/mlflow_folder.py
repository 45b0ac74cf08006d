"""What an MLflow folder's MLmodel file says."""

import json
import re
from pathlib import Path
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import MLFLOW_FILE
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.serialization.yaml_text import parse_yaml

_A_LIBRARYS = re.compile(r"mlflow\.(?!pyfunc)")  # Such a loader adds nothing to its library's own model.


def python_function(folder: Path, source: str) -> dict[str, Any]:
    match _settings(folder, source):
        case {"flavors": {"python_function": dict(flavor)}}:
            return flavor
    raise SetupError(
        f"{source}: its {MLFLOW_FILE} has no python_function flavor, which MLflow's own server needs too; "
        "give the model's own file"
    )


def refuse_a_model_of_code(files: ModelFiles) -> None:
    """Refuses to compile a custom model, since a file among its artifacts is only a part of what it does."""
    match _settings_among(files):
        case {"flavors": {"python_function": {"loader_module": str(loader)}}} if not _A_LIBRARYS.match(
            loader
        ):
            raise SetupError(
                f"{files.source} is an MLflow model with its own Python code, which can be served but not "
                "compiled; to compile one of its artifacts alone, give that file"
            )


def input_names(files: ModelFiles) -> tuple[str, ...]:
    """Returns the names of the signature's inputs, in order, or nothing if the files name none."""
    match _settings_among(files):
        case {"signature": {"inputs": str(listed)}}:
            try:
                names = [each.get("name") for each in json.loads(listed)]
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise SetupError(
                    f"{files.source}: {MLFLOW_FILE}: its signature's inputs are not a JSON list of objects"
                ) from None
            return () if None in names else tuple(map(str, names))
    return ()


def _settings_among(files: ModelFiles) -> object:
    is_mlflows = files.is_folder and MLFLOW_FILE in files.names
    return _settings(files.path(MLFLOW_FILE).parent, files.source) if is_mlflows else None


def _settings(folder: Path, source: str) -> object:
    try:
        return parse_yaml((folder / MLFLOW_FILE).read_bytes(), MLFLOW_FILE, is_a_model=True)
    except (BadInput, OSError) as error:
        raise SetupError(f"{source}: {MLFLOW_FILE}: {one_line(error)}") from None
