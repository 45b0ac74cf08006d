"""Where `predict` and `bench` send files: a running server, or a model that the command starts."""

import argparse
import asyncio
import contextlib
import json
import string
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, urlsplit

from haizen.cli.options import compile_orders, has_compiling_flags
from haizen.client.connection import Connection
from haizen.core.errors import HaizenError, SetupError
from haizen.core.messages import Request, Result, error_result, header
from haizen.serialization.bodies import as_value
from haizen.server.jobs.batch.answers import content_type_of

Send = Callable[[Request], Awaitable[Result]]


def read_request(file: str, query: str = "") -> Request:
    try:
        body = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}") from error
    return Request(body, [(b"content-type", content_type_of(file))], query.encode())


@contextlib.asynccontextmanager
async def connect(arguments: argparse.Namespace, clients: int = 1) -> AsyncIterator[Send]:
    target: str = arguments.target
    if url := _server_url(target):
        if has_compiling_flags(arguments):
            raise SetupError("the compiling flags need a source; a running server has compiled already")
        with ThreadPoolExecutor(clients) as pool:
            post = _poster(url)
            yield lambda request: asyncio.get_running_loop().run_in_executor(pool, post, request)
        return

    from haizen.app.build import build_server
    from haizen.server.models.snapshots import start_from_a_snapshot
    from haizen.server.scheduler.config import ServerConfig

    (order,) = compile_orders([target], arguments)
    server = build_server(ServerConfig())

    async def send(request: Request) -> Result:
        try:
            result = await deployment.submit(request, deployment.limits.timeout).result
            return await result.whole()
        except HaizenError as error:
            return error_result(error)

    try:
        deployment = await start_from_a_snapshot(server, order, None)
        yield send
    finally:
        await server.stop()


def _server_url(target: str) -> str | None:
    """Returns the URL to post to, or None if the target is a model's source.

    A URL names a server if it has no path, or has /predict in its path.
    """
    if target.startswith(("localhost:", "127.0.0.1:")):
        target = f"http://{target}"
    if not target.startswith(("http://", "https://")):
        return None
    parts = urlsplit(target)
    if not parts.path.strip("/"):
        return parts._replace(path="/predict").geturl()
    return target if "predict" in parts.path.split("/") else None


def _poster(url: str) -> Callable[[Request], Result]:
    connection, given = Connection(url), urlsplit(quote(url, safe=string.punctuation)).query

    def post(request: Request) -> Result:
        query = "&".join(filter(None, (given, request.query.decode())))
        target = f"{connection.path}?{query}" if query else connection.path
        # The client sets no time-out, because the server enforces the deadline, which may be any length.
        return connection.send("POST", target, request.body, request.headers, None)

    return post


def as_json_line(result: Result) -> bytes:
    """Returns the reply as one line of JSON, even if users' code gave text, bytes or several lines."""
    kind, body = header(result.headers, b"content-type"), result.body
    if kind.startswith(b"application/json") and b"\n" not in body.strip():
        return body.strip() + b"\n"
    if kind.startswith(b"application/x-ndjson"):
        return b"[%s]\n" % b",".join(body.splitlines())
    return json.dumps(as_value(body, kind)).encode() + b"\n"
