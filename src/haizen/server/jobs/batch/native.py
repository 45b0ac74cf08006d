"""The layout of `haizen batch`: JSON Lines, a folder of pictures, or a video. See docs/deploy/batch.md."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from haizen.artifacts.objects import Entry, exists, find_entries, is_remote, local_copy, upload
from haizen.artifacts.remote import buckets
from haizen.core.errors import HaizenError, ModelError, SetupError
from haizen.core.messages import Result
from haizen.host.files import new_file
from haizen.server.jobs.batch.answers import PICTURE_SUFFIXES, Asker, picture_in, prediction_in
from haizen.server.jobs.batch.inputs import VIDEOS, Input, fingerprint_of, open_input, suffix_of
from haizen.server.jobs.batch.layout import Record
from haizen.server.jobs.batch.messages import Start
from haizen.server.jobs.batch.notices import notices_field
from haizen.server.jobs.batch.video import Video

_LINES_IN_A_FOLDER = "predictions.jsonl"
_LINES = (".jsonl", ".ndjson", ".json", ".txt", ".out")


def _has_lines(address: str) -> bool:
    return exists(address) if is_remote(address) else Path(address).exists()


def _gone(picture: str) -> SetupError:
    return SetupError(f"{picture} was written and has gone; --overwrite starts afresh")


class NativeLayout:
    def __init__(self, start: Start, note: Callable[[str], None]) -> None:
        options = start.order.options
        self._output = output = options.output.rstrip("/")
        is_special = os.path.exists(output) and not (Path(output).is_file() or Path(output).is_dir())  # noqa: PTH110
        if (
            output in ("", "-")
            or output.startswith("/dev/std")
            or is_special
            or ("://" in output and not is_remote(output))
        ):
            raise SetupError(f"the output must be a file, a folder, s3:// or gs://; got {options.output!r}")
        is_folder = options.output.endswith("/") or Path(output).is_dir() or not suffix_of(output)
        self._kind = "folder" if is_folder else "video" if suffix_of(output) in VIDEOS else "lines"
        if self._kind == "lines" and suffix_of(output) not in _LINES:
            raise SetupError(f"the output is JSON Lines, a folder or a video; name it .jsonl, not {output}")
        self._lines = {"folder": f"{output}/{_LINES_IN_A_FOLDER}", "video": f"{output}.jsonl"}.get(
            self._kind, output
        )
        self.journal = None if is_remote(output) else Path(self._lines)
        self.outputs = [output] if self._kind == "lines" else [self._lines, output]
        self._unsynced: list[Path] = []
        self._is_in_place = self._kind == "folder" and bool(self.journal)

        entries = self._without_the_output(find_entries(options.input), options.input)
        self.fingerprint = fingerprint_of(entries)
        # Adding a suffix to one input's name must not give another input's name.
        self._taken = {each.name for each in entries}
        if len(entries) == 1 and suffix_of(entries[0].address) in VIDEOS:
            self._video = Video(local_copy(entries[0]), entries[0].address)
            is_drawn = self._kind == "video" and start.signature.schema.picture == "on request"
            asker = Asker(start.signature, options.parameters | ({"draw": True} if is_drawn else {}))
            self._input = Input(self._video.total, functools.partial(self._video.records, asker))
        elif self._kind == "video":
            raise SetupError(f"a video is written only from a video, and {options.input} is not one")
        else:
            self._input = open_input(entries, start, note)
        if self._kind == "video" and (
            start.signature.schema.picture == "never"
            and start.signature.takes not in ("arguments", "request")
        ):
            raise SetupError(
                f"a video needs a model that gives pictures, and this one gives {start.signature.gives}"
            )
        if self._kind == "video" and start.signature.schema.picture_holds_indices:
            raise SetupError(
                "a video would change this model's class indices; write a folder, with --parameter draw=true"
            )
        if self._input.total == 0:
            raise SetupError(f"{options.input} has no record")
        self.total = self._input.total

    def _without_the_output(self, entries: list[Entry], given: str) -> list[Entry]:
        """Leaves out the output, which a resumed job would find if it lies inside the input's folder."""
        place = str if is_remote(self._output) else os.path.realpath
        output, lines = place(self._output), place(self._lines)
        kept = [
            each
            for each in entries
            if (found := place(each.address)) not in (output, lines) and not found.startswith(f"{output}/")
        ]
        # A folder that this job has begun to fill has its predictions.jsonl. Any other holds the user's own
        # files.
        if not kept or (len(kept) < len(entries) and self._kind == "folder" and not _has_lines(self._lines)):
            raise SetupError(f"the output, {self._output}, would overwrite the input, {given}")
        return kept

    def records(self, skip: int) -> Iterator[Record]:
        return self._input.records(skip)

    def line(self, record: Record, outcome: Result | HaizenError, work: Path) -> tuple[Any, bool]:
        try:
            if isinstance(outcome, HaizenError):
                raise outcome
            picture = None if self._kind == "lines" else picture_in(outcome, record.is_wrapped)
            prediction = (
                self._save(record, *picture, work) if picture else prediction_in(outcome, record.is_wrapped)
            )
            if self._kind == "video" and not picture:
                raise ModelError("the model's answer is not a picture")
        except HaizenError as error:
            if self._kind == "folder":
                self._remove_an_earlier_picture(record)
            return {"input": record.name, "error": {"code": error.code, "message": str(error)}}, True
        return {"input": record.name, "prediction": prediction} | notices_field(outcome), False

    def _remove_an_earlier_picture(self, record: Record) -> None:
        """Removes a failed record's picture from an earlier job, which would pass for this job's answer.

        This does not depend on --overwrite, because a job that began with that flag may resume without it.
        """
        for name in {self._name_for(record, suffix) for suffix in PICTURE_SUFFIXES}:
            address = f"{self._output}/{name}"
            if self._is_in_place and os.path.isfile(address):  # noqa: PTH113 (it never raises)
                Path(address).unlink()
            elif not self._is_in_place and name in self._earlier_objects:
                buckets.service_of(address).delete(address)

    @functools.cached_property
    def _earlier_objects(self) -> set[str]:
        return set(buckets.live_listing(f"{self._output}/", limit=None))

    def _name_for(self, record: Record, suffix: str) -> str:
        name = record.file_name
        if self._kind == "folder" and suffix_of(name).replace(".jpeg", ".jpg") != suffix:
            name += suffix
            while name in self._taken:
                name += suffix
        return name

    def _folder_of_pictures(self, work: Path) -> Path:
        return Path(self._output) if self._is_in_place else work / "pictures"

    def _save(self, record: Record, data: bytes, suffix: str, work: Path) -> dict[str, str]:
        name = self._name_for(record, suffix)
        path = self._folder_of_pictures(work) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self._unsynced.append(path)
        return {"file": f"{self._output}/{name}" if self._kind == "folder" else self._output}

    def sync(self) -> None:
        for path in self._unsynced:
            if not path.is_file():
                raise _gone(str(path))
            with path.open("rb") as file:
                os.fsync(file.fileno())
        self._unsynced.clear()

    def check_output(self, journal: Path, work: Path) -> None:
        if self._kind != "folder":  # Writing a video already fails if a frame is missing.
            return
        folder, start = self._folder_of_pictures(work), f"{self._output}/"
        with journal.open("rb") as lines:
            for line in lines:
                prediction = json.loads(line).get("prediction") if b'"file"' in line else None
                file = prediction.get("file") if isinstance(prediction, dict) else None
                if (
                    isinstance(file, str)
                    and file.startswith(start)
                    and not (folder / file.removeprefix(start)).is_file()
                ):
                    raise _gone(file)

    def publish(self, journal: Path, work: Path) -> None:
        pictures, output = work / "pictures", self._output
        if self._kind == "video":
            with new_file(Path(output) if self.journal else work / "video") as partial:
                self._video.write(journal, pictures, partial, suffix_of(output))
        if self.journal:
            return
        if self._kind == "video":
            upload(work / "video", output)
        for path in filter(Path.is_file, pictures.rglob("*")) if self._kind == "folder" else ():
            upload(path, f"{output}/{path.relative_to(pictures).as_posix()}")
        upload(journal, self._lines)
