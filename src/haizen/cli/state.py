"""The flag that names a shared state."""

import argparse
import functools
import os

from haizen.core.errors import SetupError

_VARIABLE = "HAIZEN_STATE"


@functools.cache
def state_in_the_environment() -> str | None:
    """Removes HAIZEN_STATE from the environment and returns it.

    The URL may hold a password, so `main` calls this before any command can start a worker.
    """
    return os.environ.pop(_VARIABLE, "").strip() or None


def add_state_argument(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument(
        "--state", metavar="URL", help=f"{purpose} a postgresql:// database (default: {_VARIABLE})"
    )


def state_of(arguments: argparse.Namespace) -> str | None:
    """Returns the shared state's URL. An empty --state asks for SQLite, whatever HAIZEN_STATE says."""
    return state_in_the_environment() if arguments.state is None else arguments.state or None


def check_that_it_has_not_moved(arguments: argparse.Namespace) -> None:
    """Refuses to use a local state that was moved to a database, unless the user asks for it.

    With two states in use, a key that is revoked in one would go on working in the other.
    """
    from haizen.server.state.sqlite import MOVED, Store

    mark = Store().folder / MOVED
    if arguments.state is None and not state_of(arguments) and os.path.exists(mark):  # noqa: PTH110 (it never raises)
        raise SetupError(
            f"this machine's state was moved to {mark.read_text()}; name that with --state or HAIZEN_STATE, "
            'or the old one with --state ""'
        )
