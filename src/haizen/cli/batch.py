"""The command `haizen batch`."""

import argparse
import contextlib
import json
import os
import time
from typing import Any

from haizen.cli.flags import number
from haizen.cli.options import (
    SOURCE_HELP,
    add_answer_arguments,
    add_compile_arguments,
    add_ray_argument,
    add_run_arguments,
    answer_parameters,
    compile_orders,
    has_compiling_flags,
    settings_of,
)
from haizen.cli.remote import add_server_arguments, client_for, show
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import MODEL_NAME, Scaling


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help=f"{SOURCE_HELP}; on a server, also ENDPOINT[@VERSION]"
    )
    parser.add_argument("input", metavar="INPUT", nargs="+", help="local, s3:// or gs://; quote a glob")
    parser.add_argument("-o", "--output", required=True, help="FILE.jsonl, FOLDER/ for pictures, or a video")
    parser.add_argument("--overwrite", action="store_true", help="start afresh, over an output that is there")
    add_answer_arguments(parser)
    parser.add_argument(
        "--workers",
        type=number(int, 1, 1024),
        metavar="N",
        help="for Python code (default: 1), or on Ray (default: one for each node)",
    )
    add_ray_argument(parser, "answer the records on")
    tables = parser.add_argument_group("CSV")
    tables.add_argument("--columns", metavar="A,B", help="the model's columns, by name or from 1")
    tables.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row names them"
    )
    tables.add_argument("--delimiter", default="", metavar="C", help="(default: the one that fits the file)")
    parser.add_argument("--on-server", action="store_true", help="run it as a job on a running server")
    parser.add_argument("--detach", action="store_true", help="start that job, and do not wait for it")
    add_server_arguments(parser)
    add_compile_arguments(parser)
    add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from haizen.host.log import log
    from haizen.server.jobs.batch.messages import EVERY_RECORD_FAILED

    if len(arguments.input) > 1:
        raise SetupError("give one INPUT; put a glob in quotes, so that the shell leaves it alone")
    options = {
        "parameters": answer_parameters(arguments, _json_or_text),
        "columns": tuple(each.strip() for each in arguments.columns.split(",")) if arguments.columns else (),
        "header": arguments.header,
        "delimiter": arguments.delimiter.replace("\\t", "\t"),
        "overwrite": arguments.overwrite,
    }
    if arguments.on_server or arguments.server or arguments.detach:
        if arguments.ray:
            raise SetupError("a job on a server runs where that server's workers do, so leave out --ray")
        job = _on_a_server(arguments, options)
        if arguments.detach:
            return show(arguments, job, lambda: str(job["id"]))
    else:
        job = uvloop.run(_here(compile_orders([arguments.source], arguments)[0], arguments, options))
    notices = "".join(f", {kind}: {count:,}" for kind, count in job.get("notices", {}).items())
    log.info(f"wrote {arguments.output}; records: {job['done']:,}, bad: {job['failed']:,}{notices}")
    if arguments.json:
        print(json.dumps(job, indent=2))
    if job["failed"] == job["done"]:
        raise SetupError(EVERY_RECORD_FAILED)
    return 0


async def _here(
    order: CompileOrder, arguments: argparse.Namespace, options: dict[str, Any]
) -> dict[str, Any]:
    import msgspec

    from haizen.app.build import build_server
    from haizen.artifacts.changes import fingerprint_of
    from haizen.artifacts.identity import files_beside_the_code, remote_fingerprint
    from haizen.artifacts.objects import find_entries, is_remote
    from haizen.cli.progress import job_progress
    from haizen.core import strict
    from haizen.core.specs import BatchOptions
    from haizen.deploy.ray.batch import answerer_on_ray
    from haizen.host.files import cache_key
    from haizen.server.jobs.batch.messages import Order, Progress
    from haizen.server.jobs.run import answerer_of, run_job
    from haizen.server.models.snapshots import start_from_a_snapshot
    from haizen.server.scheduler.config import ServerConfig

    # The shell leaves a ~ as it is inside a quoted glob.
    given, output = map(os.path.expanduser, (arguments.input[0], arguments.output))
    requested = strict.convert({"input": given, "output": output, **options}, BatchOptions)
    if not is_remote(requested.input) and not os.path.exists(requested.input):  # noqa: PTH110 (it never raises)
        find_entries(requested.input)  # This reports a missing input before a compile that may take minutes.
    # The checkpoint's key leaves these settings out, so that a job can resume on other machines or with a
    # longer time-out.
    anywhere = order.spec.without(("resources", "timeout"))
    fingerprint, beside = fingerprint_of(order), files_beside_the_code(order, requested.output)
    model = cache_key(msgspec.json.encode(anywhere), fingerprint)
    server, last = build_server(ServerConfig()), Progress(0, 0, None, {})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop)
        if arguments.ray:
            on_ray = answerer_on_ray(arguments.ray, order, arguments.workers, server)
            answerer = await stack.enter_async_context(on_ray)
        else:
            scaling = arguments.workers and Scaling(arguments.workers, arguments.workers)
            answerer = answerer_of(await start_from_a_snapshot(server, order, scaling))
        job = Order(requested, model, remote_model=remote_fingerprint(order), model_files=beside)
        started = time.monotonic()
        with job_progress() as bar:

            def on_progress(now: Progress) -> None:
                nonlocal last
                last = now
                bar(now.done, now.failed, now.total)

            await run_job(job, answerer, on_progress)
        return {**last._asdict(), "seconds": round(time.monotonic() - started, 3)}


def _on_a_server(arguments: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    from haizen.cli.progress import job_progress
    from haizen.host.log import log

    client, (name, _, version) = client_for(arguments), arguments.source.partition("@")
    places = arguments.input[0], arguments.output
    is_a_file = os.path.exists(name) and name not in {each["name"] for each in client.endpoints()}  # noqa: PTH110
    if MODEL_NAME.fullmatch(name) and not is_a_file:
        if has_compiling_flags(arguments) or arguments.env or arguments.command:
            raise SetupError(
                f"{name} runs as it was deployed; leave out --env, --command and the compiling flags, "
                "or give its source in its place"
            )
        if arguments.workers:
            log.warning(f"{name} runs as it was deployed, so --workers does nothing")
        job = client.start_job(name, *places, version=version or None, **options)
    else:
        settings = settings_of(compile_orders([arguments.source], arguments)[0], arguments)
        job = client.start_job(settings | {"min_workers": arguments.workers}, *places, **options)
    if arguments.detach:
        return job
    log.info(f"job {job['id']} goes on even if you leave; `haizen jobs` shows it")
    with job_progress() as bar:
        job = client.wait_for_job(job["id"], lambda now: bar(now["done"], now["failed"], now["total"]))
        bar(job["done"], job["failed"], job["total"])
    if job["state"] != "succeeded":
        raise SetupError(job["error"] or f"the job was {job['state']}")
    return job
