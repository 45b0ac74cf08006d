"""The front's end of a batch job. Another process handles the files, and this answers its requests."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from haizen.core.errors import HaizenError, NotReady, SetupError
from haizen.core.messages import Request, Result, error_result
from haizen.core.predictor import Signature
from haizen.host.lifetime import be_nice, describe_exit, kill_group
from haizen.host.log import log
from haizen.server.jobs.batch import messages
from haizen.server.scheduler.channels import Channel
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.subprocesses import start_subprocess

# This callback takes a record's answer or error, or a string that says why the whole job must stop.
OnAnswer = Callable[[Result | str], None]


class Answerer(NamedTuple):
    signature: Signature
    window: int  # How many requests may be in flight at once.
    body_limit: int
    ask: Callable[[Request, OnAnswer], None]


async def run_job(
    order: messages.Order,
    answerer: Answerer,
    on_progress: Callable[[messages.Progress], None],
    niceness: int = 0,
) -> None:
    """Runs a job to its end. Cancelling this kills the job's process, and the job can later resume."""
    run = _Run(answerer, on_progress)
    process, run.channel = await start_subprocess("haizen.server.jobs.batch", run.on_message)
    exited = asyncio.ensure_future(process.wait())
    try:
        be_nice(process.pid, niceness)
        start = messages.Start(order, answerer.signature, answerer.window, answerer.body_limit)
        run.channel.send(msgspec.json.encode(start))
        await asyncio.wait([run.ended, exited], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        # A process that exited may have left its last message in the socket.
        await asyncio.wait([run.ended], timeout=0.5)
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
    def __init__(self, answerer: Answerer, on_progress: Callable[[messages.Progress], None]) -> None:
        self._ask, self._on_progress = answerer.ask, on_progress
        self.channel: Channel
        # Its result is why the job failed, or empty.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def on_message(self, message: tuple[Any, ...]) -> None:
        kind, *content = message
        if kind == messages.ASK:
            self._ask(Request(*content[1]), functools.partial(self._on_answer, content[0]))
        elif kind == messages.PROGRESS:
            self._on_progress(messages.Progress(*content))
        elif kind == messages.NOTE:
            log.info(content[0])
        elif kind == messages.WARNING:
            log.warning(content[0])
        else:
            self._end(content[0])

    def _end(self, problem: str) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)

    def _on_answer(self, number: int, answer: Result | str) -> None:
        if isinstance(answer, str):
            self._end(answer)
        elif not self.ended.done():
            self.channel.send((number, answer[:4]))


def answerer_of(deployment: Deployment) -> Answerer:
    description, limits = deployment.described(), deployment.limits
    # A 503 from a program means that it is not ready. From a TorchServe handler, it means that one record
    # failed.
    is_a_program = description.signatures[0].reads_instances

    def ask(request: Request, on_answer: OnAnswer) -> None:
        try:
            job = deployment.submit_in_the_background(request)
        except HaizenError as error:
            on_answer(str(error))
        else:
            job.result.add_done_callback(functools.partial(settle, on_answer))

    def settle(on_answer: OnAnswer, outcome: "asyncio.Future[Result]") -> None:
        error = outcome.exception()
        if isinstance(error, NotReady):
            on_answer(str(error))
        elif isinstance(error, HaizenError):
            on_answer(error_result(error))
        elif (result := outcome.result()).status == NotReady.status and is_a_program:
            on_answer(f"the program is not ready: {result.body[:200].decode(errors='replace').strip()}")
        elif result.rest:
            asyncio.ensure_future(result.whole()).add_done_callback(functools.partial(settle, on_answer))
        else:
            on_answer(result)

    lanes = sum(replica.free_lanes for replica in deployment.pool.ready)
    # The window is wide enough that no lane waits for a record, even while a slow record holds up the output.
    window = min(4 * max(lanes, 1) * description.max_batch + 4, limits.queue_requests)
    return Answerer(description.signatures[0], window, limits.body_bytes, ask)
