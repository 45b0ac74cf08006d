"""What an MLflow folder's MLmodel file says."""

import re
from pathlib import Path
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import MLFLOW_FILE
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.serialization.yaml_text import parse_yaml

_A_LIBRARYS = re.compile(r"mlflow\.(?!pyfunc)")  # Such a loader adds nothing to its library's own model.


def python_function(folder: Path, source: str) -> dict[str, Any]:
    match _flavors(folder, source):
        case {"python_function": dict(flavor)}:
            return flavor
    raise SetupError(
        f"{source}: its {MLFLOW_FILE} has no python_function flavor, which MLflow's own server needs too; "
        "give the model's own file"
    )


def refuse_a_model_of_code(files: ModelFiles) -> None:
    """Refuses to compile a custom model, since a file among its artifacts is only a part of what it does."""
    if not files.is_folder or MLFLOW_FILE not in files.names:
        return
    match _flavors(files.path(MLFLOW_FILE).parent, files.source):
        case {"python_function": {"loader_module": str(loader)}} if not _A_LIBRARYS.match(loader):
            raise SetupError(
                f"{files.source} is an MLflow model with its own Python code, which can be served but not "
                "compiled; to compile one of its artifacts alone, give that file"
            )


def _flavors(folder: Path, source: str) -> object:
    try:
        settings = parse_yaml((folder / MLFLOW_FILE).read_bytes(), MLFLOW_FILE, is_a_model=True)
    except (BadInput, OSError) as error:
        raise SetupError(f"{source}: {MLFLOW_FILE}: {one_line(error)}") from None
    return settings.get("flavors") if isinstance(settings, dict) else None
