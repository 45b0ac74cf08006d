"""How far a job has come, so that it resumes with no record lost or doubled."""

import contextlib
import os
import shutil
import zlib
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from haizen.artifacts.changes import changed_among, not_written_to
from haizen.artifacts.objects import exists, is_remote
from haizen.artifacts.remote.buckets import digest_of, live_listing
from haizen.core.errors import SetupError
from haizen.host.files import cache_key, claim_folder, new_file, private_folder
from haizen.server.jobs.batch.layout import Layout
from haizen.server.jobs.batch.messages import Order

FORMAT = 1
_Files = dict[str, tuple[int, int]]  # This maps each file's path to its modification time and size.


class Mark(Struct):
    format: int
    job: str = ""  # A digest of the job's model, input and options.
    done: int = 0
    failed: int = 0
    size: int = 0  # The journal's size at those counts. Anything after it may be half a line.
    crc: int = 0  # The CRC of the journal's first `size` bytes.
    is_finished: bool = False
    server_job: str = ""
    remote_model: str = ""  # See `Order.remote_model`. It is empty if an earlier haizen began the job.
    published: str = ""  # A digest of a remote output, as the job left it.
    # This is set when the job finishes. Until then the list is in the work folder, where it is written only
    # once.
    model_files: _Files = {}
    notices: dict[str, int] = {}
    unseen_columns: dict[str, int] = {}


def _crc_of(path: Path, size: int) -> int | None:
    """Returns the CRC of the file's first `size` bytes, or None if the file is shorter or missing."""
    crc = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while size and (chunk := file.read(min(size, 1 << 20))):
            crc, size = zlib.crc32(chunk, crc), size - len(chunk)
        return None if size else crc
    return None


def _has_its_lines(journal: Path, mark: Mark, is_whole: bool) -> bool:
    return _crc_of(journal, mark.size) == mark.crc and not (is_whole and journal.stat().st_size > mark.size)


class Checkpoint:
    """A job's saved progress. It is beside a local native output, and otherwise under HAIZEN_HOME."""

    def __init__(self, order: Order, layout: Layout) -> None:
        self._order, self._layout, output = order, layout, order.options.output
        settings = msgspec.structs.replace(order.options, overwrite=False)
        self._job = cache_key(
            order.model, layout.fingerprint, msgspec.json.encode([settings, order.settings])
        )
        if is_remote(output) or order.layout:
            self._path = private_folder("state", "jobs") / f"{cache_key(output, order.settings)}.json"
        else:
            self._path = Path(output).absolute().with_name(f".{Path(output).absolute().name}.haizen-job")
        self.work = self._path.with_name(f"{self._path.name}.work")
        self.work.mkdir(parents=True, exist_ok=True)
        self.journal = layout.journal or self.work / "journal.jsonl"
        self._model_files = self.work / "model-files.json"
        if claim_folder(self.work) is None:
            raise SetupError(f"another job is writing {output}")
        try:
            earlier = self._earlier()
            if not earlier:
                self._check_the_output_is_free()
            # If every record so far failed, the job starts again, since the cause may have been fixed.
            self.mark = earlier if earlier and earlier.failed < earlier.done else self._fresh()
        except SetupError:
            with contextlib.suppress(OSError):
                self.work.rmdir()
            raise

    def _earlier(self) -> Mark | None:
        order, layout = self._order, self._layout
        try:
            mark = msgspec.json.decode(self._path.read_bytes(), type=Mark)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        if mark.format > FORMAT:
            raise SetupError(f"{self._path} has job format {mark.format}; this haizen reads up to {FORMAT}")
        is_its_own = bool(order.job) and mark.server_job == order.job
        if mark.job != self._job or (order.options.overwrite and not is_its_own):
            return None
        if mark.remote_model not in ("", order.remote_model):
            return None
        mark.remote_model = order.remote_model
        if mark.is_finished and not all(map(exists, layout.outputs)):
            return None
        is_published = mark.is_finished and not layout.journal
        if is_published and mark.published not in ("", self._published()):
            return None
        if not is_published and not _has_its_lines(self.journal, mark, mark.is_finished):
            return None
        if mark.failed < mark.done and (changed := changed_among(mark.model_files or self._noted_files())):
            raise SetupError(
                f"{changed[0]} lies beside the model's code, and has changed since the job began; "
                "--overwrite starts afresh"
            )
        if mark.is_finished and not is_published:
            layout.check_output(self.journal, self.work)
        return mark

    def _noted_files(self) -> _Files:
        path = self._model_files
        return msgspec.json.decode(path.read_bytes(), type=_Files) if path.exists() else {}

    def _published(self) -> str:
        remote = filter(is_remote, self._layout.outputs)
        return cache_key([digest_of(live_listing(each, limit=None)) for each in remote])

    def _check_the_output_is_free(self) -> None:
        if not self._order.options.overwrite and (taken := next(filter(exists, self._layout.outputs), None)):
            why = (
                "has changed, or is from another model, input or options"
                if self._path.exists()
                else "already exists"
            )
            raise SetupError(f"{taken} {why}; --overwrite replaces it")

    def _fresh(self) -> Mark:
        for stale in self.work.iterdir():
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        self.mark = Mark(FORMAT, self._job, server_job=self._order.job, remote_model=self._order.remote_model)
        self.save()
        return self.mark

    def save(self) -> None:
        if self.mark.done and self._order.model_files and not self._model_files.exists():
            with new_file(self._model_files) as partial:
                partial.write_bytes(msgspec.json.encode(not_written_to(self._order.model_files)))
        with new_file(self._path) as partial:
            partial.write_bytes(msgspec.json.encode(self.mark))

    def check_the_journal(self, opened: BinaryIO) -> None:
        """Checks that the journal is in place, since writes succeed even after it is moved or emptied."""
        status = os.fstat(opened.fileno())
        is_in_place = self.journal.exists() and os.path.samestat(status, self.journal.stat())
        if not is_in_place or status.st_size != self.mark.size:
            raise self._disturbed()

    def check_the_output(self) -> None:
        if not _has_its_lines(self.journal, self.mark, is_whole=True):
            raise self._disturbed()
        self._layout.check_output(self.journal, self.work)

    def _disturbed(self) -> SetupError:
        return SetupError(f"{self.journal} was moved, deleted or changed while the job was writing it")

    def finish(self) -> None:
        """Marks the job as finished. The checkpoint stays, so that running the job again does nothing."""
        if not self.mark.is_finished:
            self.mark.is_finished, self.mark.published = True, self._published()
            self.mark.model_files = self._noted_files()
            self.save()
        shutil.rmtree(self.work, ignore_errors=True)
