"""Tell users' own code from libraries', and name the code that a module is made of."""

import functools
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import Path

from haizen.host.files import cache_folder, sha256_of

_OUR_FOLDER = Path(__file__).parents[3]


@functools.cache
def _libraries() -> tuple[str, ...]:
    """Returns the folders of library code.

    Packages that are shipped beside a handler count as its own code.
    """
    installed = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    installed.append(str(cache_folder("environments")))
    return tuple(f"{each}/" for each in (*installed, sysconfig.get_path("stdlib"), _OUR_FOLDER))


def _file_of(name: str | None) -> str:
    module = sys.modules.get(name or "")
    # getattr is avoided because it makes a lazy module import everything.
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return file if isinstance(file, str) and file.startswith("/") else ""


def is_users(module: str | None) -> bool:
    return bool(file := _file_of(module)) and not file.startswith(_libraries())


def hashes_of(classes: Iterable[type]) -> list[str]:
    """Returns the hashes of these classes' source files and of all the user's modules.

    Any of the user's files may hold a function that the classes call.
    """
    names = {kind.__module__ for kind in classes} | set(filter(is_users, list(sys.modules)))
    files = [Path(file) for name in names if (file := _file_of(name))]
    return sorted(sha256_of(file) for file in files if file.is_file())
