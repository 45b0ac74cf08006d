"""How far a job has come, so that it resumes with no record lost or doubled."""

import contextlib
import shutil
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct

from haizen.batch.layout import Layout
from haizen.batch.wire import Order
from haizen.core.errors import SetupError
from haizen.host.files import cache_key, claim_folder, home_folder, new_file
from haizen.sources.objects import exists, is_remote

FORMAT = 1


class Mark(Struct):
    format: int
    job: str = ""  # A digest of its model, input and options.
    done: int = 0
    failed: int = 0
    size: int = 0  # Of the journal, when those were true. What follows may be half a line.
    crc: int = 0  # Of those bytes.
    is_finished: bool = False
    server_job: str = ""


def _crc_of(path: Path, size: int) -> int | None:
    """Of its first `size` bytes, if it has that many."""
    crc = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while size and (chunk := file.read(min(size, 1 << 20))):
            crc, size = zlib.crc32(chunk, crc), size - len(chunk)
        return None if size else crc
    return None


class Checkpoint:
    """It lies beside a local output, and under HAIZEN_HOME for a remote one."""

    def __init__(self, order: Order, layout: Layout) -> None:
        output = order.options.output
        settings = msgspec.structs.replace(order.options, overwrite=False)
        self._job = cache_key(
            order.model, layout.fingerprint, msgspec.json.encode([settings, order.settings])
        )
        if is_remote(output) or order.layout:
            self._path = home_folder() / "state" / "jobs" / f"{cache_key(output, order.settings)}.json"
        else:
            self._path = Path(output).absolute().with_name(f".{Path(output).absolute().name}.haizen-job")
        self.work = self._path.with_name(f"{self._path.name}.work")
        self.work.mkdir(parents=True, exist_ok=True)
        self.journal = layout.journal or self.work / "journal.jsonl"
        if claim_folder(self.work) is None:
            raise SetupError(f"another job is writing {output}")
        try:
            self.mark = self._earlier(layout, order) or self._fresh(layout, order)
        except SetupError:
            with contextlib.suppress(OSError):
                self.work.rmdir()
            raise

    def _earlier(self, layout: Layout, order: Order) -> Mark | None:
        try:
            mark = msgspec.json.decode(self._path.read_bytes(), type=Mark)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        if mark.format > FORMAT:
            raise SetupError(f"{self._path} has job format {mark.format}; this haizen reads up to {FORMAT}")
        is_its_own = bool(order.job) and mark.server_job == order.job
        if mark.job != self._job or (order.options.overwrite and not is_its_own):
            return None
        if mark.is_finished and not all(map(exists, layout.outputs)):
            return None
        is_published = mark.is_finished and not layout.journal
        return mark if is_published or _crc_of(self.journal, mark.size) == mark.crc else None

    def _fresh(self, layout: Layout, order: Order) -> Mark:
        taken = None if order.options.overwrite else next(filter(exists, layout.outputs), None)
        if taken:
            why = (
                "has changed, or is from another model, input or options"
                if self._path.exists()
                else "already exists"
            )
            raise SetupError(f"{taken} {why}; --overwrite replaces it")
        for stale in self.work.iterdir():
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        self.mark = Mark(FORMAT, self._job, server_job=order.job)
        self.save()
        return self.mark

    def save(self) -> None:
        with new_file(self._path) as partial:
            partial.write_bytes(msgspec.json.encode(self.mark))

    def finish(self) -> None:
        """The mark stays, so that running the job again does nothing."""
        self.mark.is_finished = True
        self.save()
        shutil.rmtree(self.work, ignore_errors=True)
