"""The flag that names a shared state."""

import argparse
import functools
import os

_VARIABLE = "HAIZEN_STATE"


@functools.cache
def state_in_the_environment() -> str | None:
    """It may hold a password, so it is taken out before any command can start a worker."""
    return os.environ.pop(_VARIABLE, "").strip() or None


def add_state_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    state_in_the_environment()  # Every command's flags are added, whichever is run.
    parser.add_argument(
        "--state", metavar="URL", help=f"{purpose} a postgresql:// database (default: {_VARIABLE})"
    )


def state_of(arguments: argparse.Namespace) -> str | None:
    """An empty flag asks for SQLite, whatever the variable says."""
    return state_in_the_environment() if arguments.state is None else arguments.state or None
