"""The seam between a job's driver, which keeps order and resumes, and its input and output formats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result
from haizen.core.registry import Registry
from haizen.server.jobs.batch.messages import Start


@dataclass(slots=True)
class Record:
    name: Any  # How the output identifies the record.
    # This may run on another thread. A HaizenError fails only the record, but a SetupError stops the job.
    request: Callable[[], Request]
    is_remote: bool = False  # A remote record is fetched ahead of time.
    is_wrapped: bool = False  # Whether the record's answer is the only item of "predictions".
    file_name: str = ""  # The file name for the record's picture, if the answer is one.


class Layout(Protocol):
    """One format of a job's input and output.

    Its constructor takes a `Start` and a function that shows the user a note, and must check all that it can
    before any record runs.
    """

    total: int | None
    fingerprint: str  # A digest of the input.
    # The file that gets one line for each record. With None, the driver chooses one and passes it to
    # `publish`.
    journal: Path | None
    outputs: list[str]  # The outputs, which must not exist yet unless the job may overwrite them.

    def records(self, skip: int) -> Iterator[Record]: ...

    def line(self, record: Record, outcome: Result | HaizenError, work: Path) -> tuple[Any, bool]:
        """Returns the record's line, and whether it failed. The folder `work` lasts until the job is done."""
        ...

    def sync(self) -> None:
        """Flushes to the disk any other files that `line` has written."""
        ...

    def check_output(self, journal: Path, work: Path) -> None:
        """Raises SetupError if a file that `line` wrote has gone."""
        ...

    def publish(self, journal: Path, work: Path) -> None:
        """Writes the final output. It must be safe to repeat, since the process may be killed meanwhile."""
        ...


LAYOUTS = Registry[Callable[[Start, Callable[[str], None]], Layout]]("job_layouts")


def layout_for(start: Start, note: Callable[[str], None]) -> Layout:
    return LAYOUTS[start.order.layout or "native"](start, note)
