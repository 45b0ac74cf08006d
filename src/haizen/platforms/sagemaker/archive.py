"""Unpack a model.tar.gz, and find its handler and its models wherever they were put."""

import os
from collections.abc import Iterator
from pathlib import Path

from haizen.artifacts.kinds import MODEL, kind_of
from haizen.artifacts.locate import locate
from haizen.artifacts.snapshots.guard import check_snapshot
from haizen.artifacts.unpack import inside_wrappers, unpack
from haizen.artifacts.versions import is_version
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.host.log import log
from haizen.platforms.sagemaker import handlers
from haizen.platforms.sagemaker.messages import Archive
from haizen.platforms.sagemaker.settings import base_folder, is_multi_model

_NOT_THE_USERS = ("__MACOSX", "__pycache__", "site-packages", "variables")
_FETCHED_CODE = ".code"
_LAYOUT = "a handler belongs at code/inference.py, at the top of the archive"


def open_archive(order: CompileOrder) -> Archive:
    files, scratch = locate(order.source, order.spec.refresh), Path(order.output)
    top, origin = files.root, files.source
    check_snapshot(top)
    if not files.is_folder:
        unpack(files.path(files.names[0]), top := scratch, origin)
    root = inside_wrappers(top)
    root = root.parent if root.name == "MAR-INF" else root
    # The archive holds a TorchServe model or a pipeline.
    if (kind_of_its_files := kind_of(str(root))) is not MODEL:
        return Archive("other", origin, "" if kind_of_its_files is kind_of(order.source) else str(root))
    found = list(_files_under(top))
    models = _saved_models(top, found, origin)
    script = _script_in(root, found, origin) or _script_elsewhere(scratch, origin)
    if script is None:
        if models:
            return Archive("tensorflow", origin, str(root), models=models)
        is_torch = not (root / "config.json").exists() and any(
            p.suffix in (".pt", ".pth") for p in root.iterdir()
        )
        is_a_version = not is_torch and root != top and is_version(root.name)
        return Archive("toolkit" if is_torch else "other", origin, str(root.parent if is_a_version else root))
    hooks = handlers.hooks_in(script)
    is_toolkit = "model_fn" in hooks or (hooks.isdisjoint(handlers.TENSORFLOW_HOOKS) and not models)
    if not is_toolkit and not models:
        raise SetupError(
            f"{origin} has a TensorFlow handler but no SavedModel; one belongs at NAME/1/saved_model.pb"
        )
    kind, served = ("toolkit", {}) if is_toolkit else ("tensorflow", models)
    return Archive(kind, origin, str(root), str(script), _packages(script.parent, origin), served)  # type: ignore[arg-type]


def _files_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        skipped = (*_NOT_THE_USERS, "lib") if Path(folder).name == "code" else _NOT_THE_USERS
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")


def _saved_models(top: Path, found: list[Path], origin: str) -> dict[str, dict[int, str]]:
    """Finds the SavedModels by name and version. Unlike SageMaker, this needs no numbered folder."""
    models: dict[str, dict[int, str]] = {}
    for folder in (path.parent for path in found if path.name in ("saved_model.pb", "saved_model.pbtxt")):
        is_numbered = folder != top and is_version(folder.name)
        base, number = (folder.parent, int(folder.name)) if is_numbered else (folder, 1)
        versions = models.setdefault("model" if base == top else base.name, {})
        if versions.setdefault(number, str(folder)) != str(folder):
            places = (Path(each).relative_to(top) for each in (versions[number], folder))
            raise SetupError(
                f"{origin} has version {number} of one model twice: {' and '.join(map(str, places))}"
            )
    default = os.environ.get("SAGEMAKER_TFS_DEFAULT_MODEL_NAME")
    if default and len(models) > 1 and default not in models:
        raise SetupError(
            f"SAGEMAKER_TFS_DEFAULT_MODEL_NAME is {default!r}, but {origin} has: {', '.join(models)}"
        )
    return dict(sorted(models.items(), key=lambda item: item[0] != default))


def _script_in(root: Path, found: list[Path], origin: str) -> Path | None:
    program = handlers.program()
    if (root / "code" / program).is_file():
        return root / "code" / program
    named = [path for path in found if path.name == Path(program).name]
    if len(named) == 1:
        log.warning(f"{origin}: using {named[0].relative_to(root)}; SageMaker looks only for code/{program}")
        return named[0]
    if named:
        listed = ", ".join(str(path.relative_to(root)) for path in named[:5])
        raise SetupError(f"{origin} has several handlers ({listed}); {_LAYOUT}")
    for path in found:
        if path.suffix == ".py" and (hooks := handlers.hooks_in(path)):
            raise SetupError(
                f"{origin} has no {program}, but {path.relative_to(root)} has {min(hooks)}; {_LAYOUT}, "
                "unless SAGEMAKER_PROGRAM names it"
            )
    return None


def _script_elsewhere(scratch: Path, origin: str) -> Path | None:
    """Finds the script in SAGEMAKER_SUBMIT_DIRECTORY, or in a multi-model container's shared code."""
    program, given = (
        handlers.program(),
        os.environ.get("SAGEMAKER_SUBMIT_DIRECTORY", "").removeprefix("file://"),
    )
    places = []
    if given.startswith("s3://") or (given and Path(given).exists()):
        files = locate(given)
        places.append(files.root if files.is_folder else scratch / _FETCHED_CODE)
        if not files.is_folder:
            unpack(files.path(files.names[0]), scratch / _FETCHED_CODE, files.source)
    if is_multi_model():
        places += [base_folder() / "models" / "code", base_folder() / "code"]
    script = next((place / program for place in places if (place / program).is_file()), None)
    if script is None and os.environ.get("SAGEMAKER_PROGRAM"):
        raise SetupError(f"SAGEMAKER_PROGRAM names {program}, which is not in {origin}; {_LAYOUT}")
    return script


def _packages(code: Path, origin: str) -> str | None:
    from haizen.runtime.python.environment import packages_for

    requirements = code / "requirements.txt"
    if not requirements.is_file():
        return None
    if (code / "lib").is_dir():
        log.warning(f"{origin} has code/lib, so code/requirements.txt is not installed, as on SageMaker")
        return None
    return packages_for(requirements, f"{origin}: code/requirements.txt")
