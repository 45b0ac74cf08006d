"""A job's progress: a bar on a terminal, and elsewhere a line every few seconds."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from haizen.host.log import log

_LINE_SECONDS = 5

Show = Callable[
    [int, int, int | None], None
]  # Takes the records done, the bad ones among them, and the total.


@contextlib.contextmanager
def job_progress() -> Iterator[Show]:
    if not sys.stderr.isatty():
        next_line_at = time.monotonic() + _LINE_SECONDS

        def show(done: int, failed: int, total: int | None) -> None:
            nonlocal next_line_at
            if time.monotonic() >= next_line_at:
                next_line_at = time.monotonic() + _LINE_SECONDS
                log.info(f"{done:,}{f' of {total:,}' if total else ''} records, {failed:,} bad")

        yield show
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, failed, total: bar.update(
            task, completed=done, total=total, description=f"{failed:,} bad"
        )
