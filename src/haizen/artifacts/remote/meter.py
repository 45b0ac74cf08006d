"""Show a download's progress to the user, and report it to whoever waits for the model."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from haizen.core.settings import MB
from haizen.host.log import log
from haizen.host.progress import Progress, report

_REPORT_SECONDS = 0.25


@contextmanager
def metered(name: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes that have arrived so far."""
    next_report_at = 0.0

    def on_chunk(done: int) -> None:
        nonlocal next_report_at
        show(done)
        if time.monotonic() >= next_report_at or done == total:
            next_report_at = time.monotonic() + _REPORT_SECONDS
            report(Progress("downloading", name, done, total))

    with _display(name, done, total) as show:
        on_chunk(done)
        yield on_chunk


@contextmanager
def _display(name: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal, or else logs a line every few seconds. A small file shows nothing."""
    if total is not None and total < MB:
        yield lambda done: None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
        ) as bar:
            task = bar.add_task(name, total=total, completed=done)
            yield lambda done: bar.update(task, completed=done)
    else:
        next_line_at = 0.0

        def show(done: int) -> None:
            nonlocal next_line_at
            if time.monotonic() >= next_line_at or done == total:
                next_line_at = time.monotonic() + 5
                log.info(f"downloading {name}: {done / MB:.0f}{f' of {total / MB:.0f}' if total else ''} MB")

        yield show
