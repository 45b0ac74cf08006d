"""Load from wrk or from timed clients, in alternating rounds."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import httptools
from servers import Server

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
MODELS = WORK / "models"

T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    files: list[Path]
    content_type: str = "image/jpeg"

    def as_sent_to(self, server: Server) -> tuple[list[Path], str]:
        if not server.multipart:
            return self.files, self.content_type
        files = [MODELS / "multipart" / file.name for file in self.files]
        return files, "multipart/form-data; boundary=haizenbenchmark"


def turns(contenders: Iterable[T], rounds: int, title: str) -> Iterator[T]:
    """Yields each contender once in each round, in alternating order, so that drift favours none."""
    order = list(contenders)
    for turn in range(rounds):
        print(f"{title}, round {turn + 1} of {rounds}", file=sys.stderr)
        yield from order[:: -1 if turn % 2 else 1]


def answers_of(server: Server, workload: Workload) -> list:
    with ThreadPoolExecutor(workload.clients) as pool:
        return list(
            pool.map(lambda file: json.loads(server.post(file, workload.content_type)), workload.files)
        )


def run_wrk(server: Server, workload: Workload, seconds: int, memory: list[float] | None = None) -> dict:
    files, content_type = workload.as_sent_to(server)
    options = ["-t1", f"-c{workload.clients}", f"-d{seconds}s", "--timeout", "120s", "-s", HERE / "load.lua"]
    options += ["-H", f"Authorization: Bearer {server.key}"] if server.key else []
    wrk = subprocess.Popen(["wrk", *options, server.url, "--", content_type, *files], stdout=subprocess.PIPE)
    while memory is not None and wrk.poll() is None:
        memory.append(server.megabytes())
        time.sleep(0.5)
    figures = json.loads(wrk.communicate()[0].splitlines()[-1])
    if figures["errors"]:
        raise RuntimeError(f"{server.name} failed {figures['errors']} requests of {workload.name}")
    server.post(files[0], content_type)  # Waits out what wrk left in the queue.
    return figures


class _Reply:
    is_complete = False

    def on_message_complete(self) -> None:
        self.is_complete = True


def _ask_in_turn(
    server: Server, requests: Iterator[bytes], times: list[float], stop: threading.Event
) -> None:
    """This uses a bare socket, because the client's CPU is taken from the server."""
    address, reply = urlsplit(server.url), _Reply()
    parser = httptools.HttpResponseParser(reply)
    with socket.create_connection((address.hostname, address.port), timeout=120) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not stop.is_set():
            reply.is_complete = False
            connection.sendall(next(requests))
            while not reply.is_complete:
                if not (data := connection.recv(1 << 17)):
                    raise RuntimeError(f"{server.name} closed a connection")
                parser.feed_data(data)
            if parser.get_status_code() != 200:
                raise RuntimeError(f"{server.name} answered {parser.get_status_code()}: {data[-300:]!r}")
            if not stop.is_set():
                times.append(time.monotonic())


@dataclass
class Clients:
    """Clients that never rest. `times` has the moments of each one's answers."""

    times: list[list[float]]
    _stop: threading.Event

    def run_until(self, moment: float) -> None:
        if self._stop.wait(max(0, moment - time.monotonic())):
            raise RuntimeError("a request failed")


@contextlib.contextmanager
def steady_clients(server: Server, workload: Workload) -> Iterator[Clients]:
    address, stop = urlsplit(server.url), threading.Event()
    head = (
        f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: {workload.content_type}\r\n"
    )
    head += f"Authorization: Bearer {server.key}\r\n" if server.key else ""
    bodies = (file.read_bytes() for file in workload.files)
    requests = itertools.cycle(
        [f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in bodies]
    )
    clients = Clients([[] for _ in range(workload.clients)], stop)
    with ThreadPoolExecutor(workload.clients) as pool:
        running = [pool.submit(_ask_in_turn, server, requests, times, stop) for times in clients.times]
        for each in running:
            each.add_done_callback(lambda _: stop.set())
        try:
            yield clients
        finally:
            stop.set()
            for each in running:
                each.result()


def steady_rate(server: Server, workload: Workload, seconds: float) -> float:
    """Requests a second, from the time between each client's first answer and its last.

    wrk counts answers, and so drops the work in progress, which is much of a short turn of slow requests.
    """
    with steady_clients(server, workload) as clients:
        clients.run_until(time.monotonic() + seconds)
        while min(map(len, clients.times)) < 2:
            clients.run_until(time.monotonic() + 0.05)
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in clients.times)
