"""Requests a second of haizen's HTTP server, over those of uvicorn with httptools and uvloop.

Each reads the same small body and gives the same tiny reply, in one process, with no routing and no model.
The rounds alternate, and the whole takes under a minute. It needs wrk and uvicorn.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import uvicorn
import uvloop

from haizen.core.messages import Result
from haizen.core.settings import Limits
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.http.connection import Connection, ConnectionSettings

BODY, REPLY = b'{"instances": [[5.1, 3.5, 1.4, 0.2]]}', b'{"predictions": [0]}'
JSON = (b"content-type", b"application/json")


def serve_with_haizen(listening):
    reader = BodyReader(Limits())

    async def handle(exchange):
        exchange.reply(Result(200 if await reader.read(exchange) == BODY else 400, [JSON], REPLY))

    async def serve():
        settings = ConnectionSettings(handle, "http", is_private=False)
        server = await asyncio.get_running_loop().create_server(lambda: Connection(settings), sock=listening)
        await server.serve_forever()

    uvloop.run(serve())


def serve_with_uvicorn(listening):
    headers = [JSON, (b"content-length", b"%d" % len(REPLY))]

    async def app(scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        await send(
            {"type": "http.response.start", "status": 200 if body == BODY else 400, "headers": headers}
        )
        await send({"type": "http.response.body", "body": REPLY})

    without_extras = {"access_log": False, "proxy_headers": False, "server_header": False, "lifespan": "off"}
    config = uvicorn.Config(
        app, http="httptools", loop="uvloop", ws="none", log_level="error", **without_extras
    )
    uvicorn.Server(config).run([listening])


def per_second(url, body_file, clients, seconds):
    options = ["-t1", f"-c{clients}", f"-d{seconds}s", "-s", Path(__file__).with_name("load.lua")]
    printed = subprocess.check_output(["wrk", *options, url, "--", "application/json", body_file])
    figures = json.loads(printed.splitlines()[-1])
    if figures["errors"]:
        raise RuntimeError(f"{url} failed {figures['errors']} requests")
    return figures["per_second"]


def started(serve):
    """Its URL, once it has answered. The process ends with this one."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        multiprocessing.Process(target=serve, args=(listening,), daemon=True).start()
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, BODY, timeout=60) as reply:
        if reply.read() != REPLY:
            raise RuntimeError(f"{serve.__name__} gave another reply")
    return url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=3, help="for each server in each round")
    parser.add_argument("--clients", type=int, default=32)
    given = parser.parse_args()
    urls = {"haizen": started(serve_with_haizen), "uvicorn": started(serve_with_uvicorn)}
    rates = {name: [] for name in urls}
    with tempfile.TemporaryDirectory() as folder:
        (body_file := Path(folder, "body.json")).write_bytes(BODY)
        for number in range(given.rounds):
            for name in sorted(urls, reverse=bool(number % 2)):
                rates[name].append(per_second(urls[name], body_file, given.clients, given.seconds))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):,.0f} requests a second")
    ratios = [ours / theirs for ours, theirs in zip(rates["haizen"], rates["uvicorn"], strict=True)]
    print(f"ratio: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
