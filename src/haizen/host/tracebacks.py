"""Tracebacks of users' code, without the server's own frames."""

import os
import sys
import traceback
from pathlib import Path

from haizen.core.errors import one_line
from haizen.host.quiet import debugging

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen ")
# This maps each snapshot folder that holds running code to the user's original folder. Both end with a slash.
ORIGINAL_FOLDERS: dict[str, str] = {}


def _with_original_paths(text: str) -> str:
    for copy, original in ORIGINAL_FOLDERS.items():
        text = text.replace(copy, original)
    return text


def print_user_traceback(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = shown
    while link and not debugging():
        # Only haizen's frames above the user's code are dropped. The frames below it may explain the error.
        theirs = (n for n, frame in enumerate(link.stack) if not frame.filename.startswith(_OURS))
        del link.stack[: next(theirs, len(link.stack))]
        link = link.__cause__ or link.__context__
    sys.stderr.write(_with_original_paths("".join(shown.format())))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}" if str(error) else type(error).__name__
