"""The seam between a job's driver, which keeps order and resumes, and the form of its input and output."""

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
    name: Any  # What the output calls it.
    # It may run on another thread. A HaizenError makes the record bad, unless it is a SetupError.
    request: Callable[[], Request]
    is_remote: bool = False  # Worth fetching ahead.
    is_wrapped: bool = False  # Its answer is the one item of "predictions".
    file_name: str = ""  # For its picture.


class Layout(Protocol):
    """Made from a Start and a function that tells the user something. It checks all that it can at once."""

    total: int | None
    fingerprint: str  # Of the input.
    # Where one line for each record goes. None leaves that to the driver, for `publish` to read.
    journal: Path | None
    outputs: list[str]  # What must not be there yet, unless it may be overwritten.

    def records(self, skip: int) -> Iterator[Record]: ...

    def line(self, record: Record, outcome: Result | HaizenError, work: Path) -> tuple[Any, bool]:
        """Its line, and whether it failed. `work` is a folder that lasts until the job is done."""
        ...

    def sync(self) -> None:
        """Puts on the disk whatever else `line` has written."""
        ...

    def check_output(self, journal: Path, work: Path) -> None:
        """Raises SetupError if a file that `line` wrote has gone."""
        ...

    def publish(self, journal: Path, work: Path) -> None:
        """It may be killed and called again."""
        ...


LAYOUTS = Registry[Callable[[Start, Callable[[str], None]], Layout]]("job_layouts")


def layout_for(start: Start, note: Callable[[str], None]) -> Layout:
    return LAYOUTS[start.order.layout or "native"](start, note)
