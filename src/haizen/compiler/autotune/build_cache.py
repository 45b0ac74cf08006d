"""Where autotuned builds are cached, and the verdicts that one worker leaves there for the others."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from filelock import FileLock

from haizen.host.files import cache_folder, new_file

_STARTED = time.time()


class Refusal(msgspec.Struct, frozen=True):
    state: str
    plan: dict[str, Any] | None = None
    is_a_fallback: bool = False


def learnt_folder() -> Path:
    return cache_folder("learnt")


def turn_to_compile() -> FileLock:
    """Returns the lock that allows one compilation at a time on a machine, to spare memory and CPU."""
    return FileLock(learnt_folder() / "compiling.lock", poll_interval=0.25)


def refuse(build: Path, refusal: Refusal) -> None:
    build.parent.mkdir(parents=True, exist_ok=True)
    with new_file(_refusal_file(build)) as partial:
        partial.write_bytes(msgspec.json.encode(refusal))


def refusal_of(build: Path, however_old: bool = False) -> Refusal | None:
    """Returns the recorded refusal of a build, if there is one.

    A refusal from before this worker started counts only with `however_old`, since the traffic or the
    available memory may have changed.
    """
    try:
        if however_old or _refusal_file(build).stat().st_mtime >= _STARTED:
            return msgspec.json.decode(_refusal_file(build).read_bytes(), type=Refusal)
    except (OSError, msgspec.DecodeError):
        pass
    return None


def _refusal_file(build: Path) -> Path:
    return beside(build, "refused")


def beside(build: Path, what: str) -> Path:
    """Returns the path of a file about a build. It is beside the bundle, whose checksums forbid additions."""
    return build.with_name(f"{build.name}.{what}")


def mark(file: Path, is_so: bool) -> None:
    with contextlib.suppress(OSError):  # If this fails, the next start only repeats the check.
        file.touch() if is_so else file.unlink()


def note_in_use(name: str, subject: str, build: Path | None) -> None:
    """Records which build now serves a model's subject, so that `haizen export` can find it."""
    link = _links_of(name) / f"={quote(subject, safe='')}"
    if build is None:
        link.unlink(missing_ok=True)
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    with new_file(link) as partial:
        partial.write_bytes(os.fsencode(build))


def last_in_use(name: str) -> dict[str, Path]:
    links = sorted(_links_of(name).glob("=*"))
    return {unquote(link.name[1:]): Path(os.fsdecode(link.read_bytes())) for link in links}


def _links_of(name: str) -> Path:
    return learnt_folder() / "in-use" / f"={quote(name, safe='')}"
