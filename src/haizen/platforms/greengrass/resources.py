"""Unpack a function's code and models. It runs in a process that exits."""

import contextlib
import re
import shutil
from pathlib import Path

from haizen.artifacts.kinds import is_bundle
from haizen.artifacts.locate import locate
from haizen.artifacts.unpack import inside_wrappers, unpack
from haizen.compiler.importers.neo import LABELS_FILE, SHAPES_FILE
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.platforms.greengrass.messages import Prepared, Wanted
from haizen.runtime.python.environment import packages_for
from haizen.serialization.synset import as_synset

_ARCHIVES = (".zip", ".tar.gz", ".tgz", ".tar")
_USUAL_HANDLERS = ("handler", "function_handler", "lambda_handler")
_IMPORTS_DLR = re.compile(rb"^\s*(from|import) (.*, *)?dlr\b", re.MULTILINE)


def prepare(wanted: Wanted) -> Prepared:
    folder = Path(wanted.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if wanted.code.endswith(".py"):
        script = locate(wanted.code)
        code, scripts = script.root, [script.path(script.names[0])]
    else:
        code = _as_a_folder(wanted.code, folder / "code")
        is_at_the_top = (code / wanted.handler.partition(".")[0]).is_dir() and bool(wanted.handler)
        code = code if is_at_the_top else inside_wrappers(code)
        scripts = sorted(code.glob("*.py"))
    handler = _checked(wanted.handler, code, wanted.code) if wanted.handler else _found(scripts, wanted.code)

    models = {
        place: str(_as_a_folder(source, folder / f"model-{number}"))
        for number, (place, source) in enumerate(wanted.models.items())
    }
    for path in wanted.volumes.values():
        if not Path(path).exists():
            raise SetupError(f"its volume {path} does not exist")
    everything = scripts if wanted.code.endswith(".py") else filter(Path.is_file, code.rglob("*.py"))
    if models and any(_IMPORTS_DLR.search(script.read_bytes()) for script in everything):
        _compile_ahead(list(models.values()))
    requirements = code / "requirements.txt"
    has_requirements = requirements.is_file() and not wanted.code.endswith((".py", *_ARCHIVES))
    packages = packages_for(requirements, str(requirements)) if has_requirements else None
    return Prepared(str(code), handler, models | wanted.volumes, str(folder), packages)


def _as_a_folder(source: str, new: Path) -> Path:
    files = locate(source)
    paths = [files.path(name) for name in files.names]
    if files.is_folder:
        return files.root
    if paths[0].name.endswith(_ARCHIVES) and not is_bundle(paths[0]):
        unpack(paths[0], new, files.source)
        return new
    new.mkdir()
    if not is_bundle(paths[0]):
        (new / paths[0].name).symlink_to(paths[0])
        return new
    from haizen.runtime.bundles.archive import manifest_in

    (new / f"{paths[0].stem.lstrip('.')}.haizen").symlink_to(paths[0])
    if labels := manifest_in(paths[0], files.source).model.labels:
        (new / LABELS_FILE).write_text(as_synset(labels))
    return new


def _checked(handler: str, code: Path, origin: str) -> str:
    module = handler.replace("/", ".").rpartition(".")[0]
    if not module:
        raise SetupError(f"its handler must be MODULE.FUNCTION, such as inference.handler; got {handler!r}")
    path = code.joinpath(*module.split("."))
    if not path.is_dir() and not any(path.parent.glob(f"{path.name}.*")):
        raise SetupError(f"its handler is {handler}, but {origin} has no {path.relative_to(code)}.py")
    return handler.replace("/", ".")


def _found(scripts: list[Path], origin: str) -> str:
    found = [
        f"{script.stem}.{name}"
        for script in scripts
        for name in _USUAL_HANDLERS
        if re.search(rb"^def %s\(" % name.encode(), script.read_bytes(), re.MULTILINE)
    ]
    if len(found) != 1:
        listed = (
            f"has several: {', '.join(found)}" if found else f"defines none of: {', '.join(_USUAL_HANDLERS)}"
        )
        raise SetupError(f"it needs `handler`, as MODULE.FUNCTION, since {origin} {listed}")
    return found[0]


def order_for(path: Path, shapes: str | None = None) -> CompileOrder:
    """Returns the compile order for `dlr`. A bundle ignores model-shapes.json, as it is already compiled."""
    if not shapes and (listed := path / SHAPES_FILE).is_file() and not any(path.glob("*.haizen")):
        shapes = str(listed)
    return CompileOrder("model", ModelSpec(source=str(path), input_shapes=shapes))


def compile_for_dlr(order: CompileOrder) -> Launch:
    """Compiles for raw tensors, since the function does the model's pre-processing itself."""
    from haizen.compiler.prepare import prepare as compile_for_here

    return compile_for_here(order, is_for_tensors=True)


def _compile_ahead(folders: list[str]) -> None:
    """Compiles the models now, so that no call's timeout has to cover it. Failures are ignored here, since
    `dlr` reports them if the code loads that model.
    """
    for folder in folders:
        with contextlib.suppress(SetupError):
            compile_for_dlr(order_for(Path(folder)))
