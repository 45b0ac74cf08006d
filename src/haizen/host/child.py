"""Call a function in a process that exits, so that its memory, threads and crashes stay there."""

import asyncio
import contextlib
import os
import pkgutil
import subprocess
import sys
import traceback
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from haizen.core.errors import HaizenError, SetupError, one_line
from haizen.core.redaction import text_without_url_secrets
from haizen.core.registry import Registry
from haizen.host.lifetime import describe_exit, die_with, kill_group, python_command
from haizen.host.memory import collect_garbage_rarely
from haizen.host.progress import Progress, listening, report
from haizen.host.quiet import debugging, disable_telemetry

T = TypeVar("T")
Function = Callable[[Any], object]

CHILD_FUNCTIONS = Registry[Function]("child_functions")


def call(function: Function | str, argument: object, returns: type[T], env: Mapping[str, str] = {}) -> T:
    """Calls `function(argument)` in a child process, and converts its result to `returns`.

    The argument is decoded to the type that the function's parameter is annotated with. A caller that must
    not import the function gives its name in `CHILD_FUNCTIONS`.
    """
    finished = subprocess.run(
        _command(function),
        input=msgspec.json.encode(argument),
        stdout=subprocess.PIPE,
        env={**os.environ, **env},
        process_group=0,
    )
    return _read_reply(finished.stdout.rpartition(b"\n")[2], finished.returncode, returns)


async def call_async(
    function: Function | str, argument: object, returns: type[T], env: Mapping[str, str] = {}
) -> T:
    """Works like `call`, and passes on the child's progress reports. Cancelling it kills the child."""
    process = await asyncio.create_subprocess_exec(
        *_command(function),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **env},
        start_new_session=True,
        limit=sys.maxsize,
    )
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(msgspec.json.encode(argument))
        process.stdin.close()
        # Only progress reports end with a newline.
        while (output := await process.stdout.readline()).endswith(b"\n"):
            report(msgspec.json.decode(output, type=Progress))
        await process.wait()
    finally:
        if process.returncode is None:
            kill_group(process.pid)
        code = await process.wait()
    return _read_reply(output, code, returns)


def _command(function: Function | str) -> list[str]:
    if isinstance(function, str):
        return python_command(__name__, CHILD_FUNCTIONS.reference(function))
    return python_command(__name__, f"{function.__module__}:{function.__name__}")


def _read_reply(output: bytes, code: int, returns: type[T]) -> T:
    if code or not output:
        raise SetupError(f"the process that prepares the model {describe_exit(code)}")
    reply = msgspec.json.decode(output)
    if "error" in reply:
        raise SetupError(reply["error"])
    return msgspec.convert(reply["value"], returns, str_keys=True)


def _main() -> None:
    die_with(int(sys.argv[1]))
    collect_garbage_rarely()
    disable_telemetry()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not mix with the reply.

    def tell(progress: Progress) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(replies.fileno(), msgspec.json.encode(progress) + b"\n")

    try:
        function = pkgutil.resolve_name(sys.argv[2])
        argument_type = next(iter(typing.get_type_hints(function).values()))
        with listening(tell):
            reply = {"value": function(msgspec.json.decode(sys.stdin.buffer.read(), type=argument_type))}
    except Exception as error:
        if debugging():
            traceback.print_exc()
        reply = {"error": explain(error)}
    # If the parent is killed, its pipes close before this process is killed too.
    with contextlib.suppress(BrokenPipeError):
        replies.write(msgspec.json.encode(reply))
        replies.flush()
    sys.stdout.flush()
    os._exit(0)  # Engines can be slow to tear down, and nothing is left to save.


def explain(error: Exception) -> str:
    """Returns a one-line message for any failure that happens outside a request."""
    if isinstance(error, HaizenError):
        return one_line(error)
    if isinstance(error, OSError) and error.strerror:
        name = text_without_url_secrets(f"{error.filename}: ") if error.filename else ""
        return name + error.strerror
    return f"{type(error).__name__}: {one_line(error)} (HAIZEN_DEBUG=1 shows the traceback)"


if __name__ == "__main__":
    _main()
