"""Make a Python file ready to serve. Its code runs only in the worker."""

from pathlib import Path

from haizen.artifacts.kinds import split_python_source
from haizen.artifacts.locate import locate
from haizen.core.errors import SetupError
from haizen.core.model_spec import BUNDLE_KEYS, CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import MAX_CONCURRENCY
from haizen.host.log import log
from haizen.runtime.python.environment import packages_for


def prepare(order: CompileOrder) -> Launch:
    source, attribute = split_python_source(order.source) or (order.source, "")
    files = locate(source, order.spec.refresh)
    if files.is_folder:
        raise SetupError(f"{source} is a folder, not a Python file")
    note_unused_flags(order)
    path = files.path(files.names[0])
    return Launch(
        "function",
        {"file": str(path), "attribute": attribute, "name": order.name},
        lanes=MAX_CONCURRENCY,  # The real number is known only once the file is imported.
        is_user_code=True,
        packages=packages_beside(path),
    )


def packages_beside(file: Path) -> str | None:
    requirements = file.with_name("requirements.txt")
    return packages_for(requirements, str(requirements)) if requirements.is_file() else None


def note_unused_flags(order: CompileOrder) -> None:
    spec = order.spec  # min_agreement is not reported as unused, because autotune applies it.
    if spec.preprocess is not None or spec.exact_decoding:
        flag = "--exact-decoding" if spec.exact_decoding else "--preprocess"
        raise SetupError(f"{order.name} prepares its own inputs, so {flag} does not apply to it")
    for key in spec.given(("labels", "architecture")):
        raise SetupError(f"{order.name} loads and answers by its own code, so --{key} does not apply to it")
    if spec.given(BUNDLE_KEYS).keys() - {"min_agreement"}:
        log.info(f"{order.name} is served as it is, so the compiling flags do not apply to it")
