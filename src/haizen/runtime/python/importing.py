"""Import a user's file, and report what goes wrong in their code as theirs."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import SetupError, one_line
from haizen.host.tracebacks import print_user_traceback, summary


def import_file(path: Path) -> ModuleType:
    """Imports a file under its own name if that is free, so that its siblings and pickles find the module."""
    for known in (path.stem, f"haizen_user_{path.stem}"):  # Several steps of a pipeline may use one file.
        if getattr(sys.modules.get(known), "__file__", None) == str(path):
            return sys.modules[known]
    guard_snapshot(path)
    name = path.stem if path.stem not in sys.modules else f"haizen_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.argv = [str(path)]
    spec.loader.exec_module(module)
    return module


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Prints the user's own traceback, and raises one line that starts with `what`."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{what}: {one_line(error)}") from None
    except (Exception, SystemExit) as error:
        print_user_traceback(error)
        raise SetupError(f"{what}: {summary(error)}") from None
