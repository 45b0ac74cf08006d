"""An ordinary client's latency beside more slow and idle ones than the server has descriptors for."""

import asyncio
import contextlib
import resource
import socket
import struct
import sys
import time

import grpc
import uvloop
from light_client import Http, infer_method, infer_request, request_bytes
from results import markdown
from under_test import UnderTest, megabytes, milliseconds, new_folder, started

DESCRIPTORS = 4096
MODELS = """
import numpy as np
from numpy.typing import NDArray

def echo(x: NDArray[np.int64]) -> NDArray[np.int64]:
    return x

def large(size: int) -> bytes:
    return bytes(size)
"""
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_UPLOAD = request_bytes("/predict/echo", b"", {"Content-Length": 10**6})
# What each sends at first and then every second, whether it is for gRPC's port, and its share of the crowd.
KINDS = {
    "none": (b"", b"", False, 0),
    "idle": (b"", b"", False, 1),
    "slow headers": (b"POST /predict/echo HTTP/1.1\r\nX-Slow: ", b"a", False, 1),
    "slow body": (_UPLOAD, b" ", False, 1),
    "never reads its 8 MB": (request_bytes("/predict/large", b"8000000"), b"", False, 0.04),
    "gRPC, silent": (b"", b"", True, 1),
    "gRPC, idle": (_PREFACE, b"", True, 1),
    "gRPC, a slow frame": (_PREFACE + bytes([0, 16, 0, 1, 4, 0, 0, 0, 1]), b"\x83", True, 1),
}


async def limiter(server: UnderTest, kind: str, count: int, held: list[socket.socket]) -> None:
    first, _, is_grpc, share = KINDS[kind]
    for number in range(int(count * share)):
        held.append(
            each := socket.create_connection(("127.0.0.1", server.grpc_port if is_grpc else server.port))
        )
        with contextlib.suppress(OSError):
            each.sendall(first)
        if number % 20 == 0:
            await asyncio.sleep(0.01 / share)


async def drip(held: list[socket.socket], data: bytes) -> None:
    while data:
        await asyncio.sleep(1)
        for number, each in enumerate(held):
            with contextlib.suppress(OSError):
                each.send(data)
            if number % 20 == 0:
                await asyncio.sleep(0.001)


async def is_answered(server: UnderTest, number: int, is_grpc: bool) -> bool:
    """On a new connection, which is what a crowd could keep out."""
    if not is_grpc:
        with contextlib.closing(Http(server.port)) as client:
            return (await client.post("/predict/echo", b"[%d]" % number)).body.strip() == b"[%d]" % number
    own_connection, data = [("grpc.use_local_subchannel_pool", 1)], struct.pack("q", number)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}", own_connection) as channel:
        with contextlib.suppress(grpc.aio.AioRpcError):
            reply = await infer_method(channel)(infer_request("echo", "INT64", [1], data), timeout=10)
            return reply.raw_output_contents[0] == data
    return False


async def beside(server: UnderTest, kind: str, count: int, seconds: float) -> tuple[list[str], bool]:
    held: list[socket.socket] = []
    dripping = asyncio.create_task(drip(held, KINDS[kind][1]))
    await limiter(server, kind, count, held)
    times: dict[bool, list[float]] = {False: [], True: []}
    asked, until = 0, time.monotonic() + seconds
    while (start := time.monotonic()) < until:
        is_grpc, asked = asked % 2 == 1, asked + 1
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(10):
                if await is_answered(server, asked, is_grpc):
                    times[is_grpc].append(time.monotonic() - start)
        await asyncio.sleep(0.01)
    answered, memory = sum(map(len, times.values())), megabytes([server.process], "rss")
    dripping.cancel()
    for each in held:
        each.close()
    latencies = [f"{milliseconds(each, 0.5)} / {milliseconds(each, 0.99)}" for each in times.values()]
    return [kind, f"{len(held):,}", f"{answered} of {asked}", *latencies, f"{memory:.0f}"], answered == asked


def report(count: int, seconds: float) -> bool:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, count + 1000), hard))
    rows = [["crowd", "clients", "others answered", "HTTP, p50 / p99 ms", "gRPC, p50 / p99 ms", "front, MB"]]
    has_passed = True
    for kind in KINDS:
        print(kind, file=sys.stderr)
        with new_folder() as folder:
            (file := folder / "models.py").write_text(MODELS)
            with started(
                folder, f"echo={file}:echo", f"large={file}:large", descriptors=DESCRIPTORS
            ) as server:
                server.wait_until_ready()
                row, is_met = uvloop.run(beside(server, kind, count, seconds))
        rows.append(row)
        has_passed &= is_met
    print(f"{markdown(rows)}\n\nEvery other client was answered: {'met' if has_passed else 'MISSED'}")
    return has_passed
