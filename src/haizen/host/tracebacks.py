"""Tracebacks of users' code, without the server's own frames."""

import os
import sys
import traceback
from pathlib import Path

from haizen.core.errors import one_line
from haizen.host.quiet import debugging

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen ")


def print_user_traceback(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = shown
    while link and not debugging():
        # Only the frames that lead into their code go: those that it calls may explain the error.
        theirs = (n for n, frame in enumerate(link.stack) if not frame.filename.startswith(_OURS))
        del link.stack[: next(theirs, len(link.stack))]
        link = link.__cause__ or link.__context__
    sys.stderr.write("".join(shown.format()))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}" if str(error) else type(error).__name__
