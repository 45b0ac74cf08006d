"""The front's end of a batch job. Another process has its files, and this answers its requests."""

import asyncio
import functools
import socket
import subprocess
from collections.abc import Callable
from typing import Any

import msgspec

from haizen.batch import wire
from haizen.core.errors import HaizenError, NotReady, SetupError
from haizen.core.messages import Request, Result, error_result
from haizen.host.lifetime import be_nice, describe_exit, kill_group, python_command
from haizen.host.quiet import say
from haizen.serving.channels import Channel
from haizen.serving.deployment import Deployment

_SEND_BUFFER_BYTES = 4 << 20


async def run_job(
    order: wire.Order, deployment: Deployment, on_progress: Callable[[wire.Progress], None], niceness: int = 0
) -> None:
    """Cancelling it ends the job where it is, as a kill would."""
    run, loop, description = _Run(deployment, on_progress), asyncio.get_running_loop(), deployment.described()
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    with theirs:
        _, run.channel = await loop.create_unix_connection(lambda: Channel(run.on_message), sock=ours)
        process = await asyncio.create_subprocess_exec(
            *python_command("haizen.batch", str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    exited = asyncio.ensure_future(process.wait())
    try:
        be_nice(process.pid, niceness)
        lanes = sum(replica.free_lanes for replica in deployment.pool.ready)
        # Enough that a lane never waits for the next record, even behind a slow one that holds up the order.
        window = min(4 * max(lanes, 1) * description.max_batch + 4, deployment.limits.queue_requests)
        start = wire.Start(order, description.signatures[0], window, deployment.limits.body_bytes)
        run.channel.send(msgspec.json.encode(start))
        await asyncio.wait([run.ended, exited], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        await asyncio.wait([run.ended], timeout=0.5)  # Its last words may still be in the socket.
        if not run.ended.done():
            raise SetupError(f"the process that reads the job's input {describe_exit(exited.result())}")
        if problem := run.ended.result():
            raise SetupError(problem)
    finally:
        run.ended.cancel()
        if process.returncode is None:
            kill_group(process.pid)
        run.channel.transport.abort()
        await exited


class _Run:
    def __init__(self, deployment: Deployment, on_progress: Callable[[wire.Progress], None]) -> None:
        self._deployment, self._on_progress = deployment, on_progress
        # A TorchServe handler answers 503 for a record that it fails on, and a program for its own state.
        self._is_a_program = deployment.described().signatures[0].reads_instances
        self.channel: Channel
        self.ended: asyncio.Future[str] = (
            asyncio.get_running_loop().create_future()
        )  # With why, if it failed.

    def on_message(self, message: tuple[Any, ...]) -> None:
        kind, *content = message
        if kind == wire.ASK:
            self._ask(content[0], Request(*content[1]))
        elif kind == wire.PROGRESS:
            self._on_progress(wire.Progress(*content))
        elif kind == wire.NOTE:
            say(content[0])
        else:
            self._end(content[0])

    def _end(self, problem: str) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)

    def _ask(self, number: int, request: Request) -> None:
        try:
            job = self._deployment.submit_in_the_background(request)
        except HaizenError as error:
            self._end(str(error))
        else:
            job.result.add_done_callback(functools.partial(self._answer, number))

    def _answer(self, number: int, outcome: "asyncio.Future[Result]") -> None:
        error = outcome.exception()
        if isinstance(error, NotReady):  # No record is at fault, so none may be marked as bad.
            self._end(str(error))
        elif isinstance(error, HaizenError):
            self._send(number, error_result(error))
        elif outcome.result().status == NotReady.status and self._is_a_program:
            self._end(
                f"the program is not ready: {outcome.result().body[:200].decode(errors='replace').strip()}"
            )
        elif outcome.result().rest:
            joining = asyncio.ensure_future(outcome.result().whole())
            joining.add_done_callback(functools.partial(self._answer, number))
        else:
            self._send(number, outcome.result())

    def _send(self, number: int, result: Result) -> None:
        if not self.ended.done():
            self.channel.send((number, result[:4]))
