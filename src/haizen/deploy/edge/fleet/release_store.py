"""The releases that a device stores. One file records which of them runs, and is replaced atomically."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from haizen.core.errors import SetupError
from haizen.deploy.edge.fleet.release import CARRIED, Release
from haizen.host.files import write_durably
from haizen.host.log import log

FORMAT = 1


class Record(Struct, frozen=True):
    format: int = FORMAT
    current: Release | None = None
    previous: Release | None = None
    decided: int = 0  # No release up to this version is accepted again.
    failure: str = ""  # Why the release `decided` is not running.
    trying: int = 0
    # How often the release `trying` was started. Only a crash or a power loss leaves an attempt undecided.
    attempts: int = 0


class _Versioned(Struct):
    format: int


class ReleaseStore:
    def __init__(self, folder: Path) -> None:
        self._path, self.files = folder / "releases.json", folder / "files"
        self.record = Record()
        try:
            data = self._path.read_bytes()
            if (found := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
                raise SetupError(
                    f"{self._path} has format {found}; this haizen reads up to {FORMAT}. Upgrade it"
                )
            self.record = msgspec.json.decode(data, type=Record)
        except FileNotFoundError:
            pass
        except (ValueError, msgspec.DecodeError) as error:
            log.warning(f"{self._path} is corrupt ({error}), so the device starts from its own group file")

    def change(self, **fields: object) -> None:
        record = msgspec.structs.replace(self.record, **fields)
        try:
            write_durably(self._path, msgspec.json.encode(record))
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None
        self.record = record

    def path_of(self, given: str) -> str:
        return str(self.files / given.removeprefix(CARRIED)) if given.startswith(CARRIED) else given

    def caching(self, sources: Iterable[str]) -> dict[str, str]:
        """Returns variables that cache builds beside a release's file, so both are deleted together."""
        carried = [path for path in map(Path, sources) if path.is_relative_to(self.files)]
        return (
            {"HAIZEN_HOME": str(self.files / carried[0].relative_to(self.files).parts[0] / ".home")}
            if carried
            else {}
        )

    def tidy(self) -> None:
        kept = (self.record.current, self.record.previous)
        needed = {file.sha256 for release in kept if release for file in release.files}
        with contextlib.suppress(OSError):
            for folder in self.files.iterdir():
                if folder.name not in needed:
                    # The folder is renamed first, so that a half-deleted one is never mistaken for whole.
                    shutil.rmtree(
                        folder if folder.suffix else folder.rename(f"{folder}.gone"), ignore_errors=True
                    )
