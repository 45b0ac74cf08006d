"""Make an HTTP program or a Custom Prediction Routine ready to serve. Its code runs only in the worker."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import split_python_source
from haizen.artifacts.locate import locate
from haizen.artifacts.relative import file_in
from haizen.core.errors import MissingExtra
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import START_SECONDS
from haizen.host.variables import whole_number
from haizen.runtime.python.environment import packages_for
from haizen.runtime.python.prepare import note_unused_flags

_CONCURRENCY = 8


def prepare_program(order: CompileOrder) -> Launch:
    run, (folder, _) = order.spec, _files(order)
    arguments = {
        "command": run.command_words,
        "folder": str(folder),
        "name": order.name,
        "health_route": run.health_route,
        "predict_route": run.predict_route,
        "start_timeout": run.start_timeout or START_SECONDS,
    }
    return _launch(order, "vertex-program", arguments, folder, run.concurrency or _CONCURRENCY)


def prepare_routine(order: CompileOrder) -> Launch:
    folder, file = _files(order)
    attribute = (split_python_source(order.source) or ("", ""))[1]
    arguments = {"folder": str(folder), "file": file, "attribute": attribute, "work": order.output}
    launch = _launch(order, "vertex-routine", arguments, folder, order.spec.concurrency or 1)
    if not launch.packages and not _has_googles_library():
        raise MissingExtra(f"{order.source}, a Custom Prediction Routine,", "vertex")
    return dataclasses.replace(launch, workers=whole_number("VERTEX_CPR_WEB_CONCURRENCY", 1024) or 1)


def _has_googles_library() -> bool:
    return all(
        map(importlib.util.find_spec, ("google", "google.cloud", "google.cloud.aiplatform", "fastapi"))
    )


def _files(order: CompileOrder) -> tuple[Path, str]:
    """Returns the source's folder, and the name of its file if the source is a single file."""
    files = locate(file_in(order.source), order.spec.refresh)
    for name in files.names:
        files.fetch(name)
    return files.root, "" if files.is_folder else files.names[0]


def _launch(
    order: CompileOrder, predictor: str, arguments: dict[str, Any], folder: Path, lanes: int
) -> Launch:
    note_unused_flags(order)
    artifacts, requirements = order.spec.artifacts or str(folder), folder / "requirements.txt"
    if not artifacts.startswith("gs://"):
        artifacts = str(locate(artifacts).root)
    return Launch(
        predictor,
        arguments,
        lanes,
        is_user_code=True,
        packages=packages_for(requirements, str(requirements)) if requirements.is_file() else None,
        environment={"AIP_STORAGE_URI": order.spec.env.get("AIP_STORAGE_URI", artifacts)},
    )
