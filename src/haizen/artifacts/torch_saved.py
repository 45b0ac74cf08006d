"""Tell a file of torch.save, and find the code beside it. The front calls this, so nothing is unpickled."""

import contextlib
from pathlib import Path

from haizen.serialization.zips import names_in

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar")


def is_pickled(path: Path) -> bool:
    """Whether torch.save may have written the file. TorchScript's files have a data.pkl too."""
    members = {member.partition("/")[2] for member in names_in(path) or ()}
    with path.open("rb") as file:
        return file.read(1) == b"\x80" or ("data.pkl" in members and "constants.pkl" not in members)


def code_in(folder: Path) -> list[Path]:
    """Returns the Python files that may define the classes of a whole model in that folder."""
    return [*folder.glob("*.py"), *folder.glob("*/*.py")]


def code_beside(path: Path) -> list[Path]:
    """Returns nothing unless torch.save wrote the file, since no other model runs the code beside it."""
    with contextlib.suppress(OSError):
        if path.name.endswith(_SUFFIXES) and path.is_file() and is_pickled(path):
            return code_in(path.parent)
    return []
