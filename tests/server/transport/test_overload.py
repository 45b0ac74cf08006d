"""More requests than a model can answer, and clients that are slow or idle."""

import asyncio
import contextlib
import http.client
import resource
import select
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest
from support import HAIZEN, free_port, message_of, serve, wait_until

from haizen.protocols.protos import inference

MODELS = """
import pathlib, time

def nap(order: str) -> str:
    while order.startswith("/") and not pathlib.Path(order).exists():
        time.sleep(0.01)
    time.sleep(0.1)
    return order

def length(body: bytes) -> int:
    return len(body)

def large(size: int) -> bytes:
    return bytes(size)

def stream(count: int):
    for _ in range(count):
        yield bytes(10_000)
"""
DESCRIPTORS, CROWD = 1024, 1300
STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("overload") / "models.py").write_text(MODELS)
    return file


@pytest.fixture(scope="module")
def limited(file):
    """The command, with few descriptors."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    (program := file.with_name("haizen")).write_text(
        f'#!/bin/sh\nulimit -n {DESCRIPTORS}\nexec "{HAIZEN}" "$@"\n'
    )
    program.chmod(0o755)
    return program


@pytest.fixture(scope="module")
def server(file, limited):
    models = (f"{name}={file}:{name}" for name in ("nap", "length", "large", "stream"))
    limits = "--max-queue-mb", 8, "--max-body-mb", 5, "--max-wait", 4
    with serve(*models, *limits, program=limited, grpc=True) as server:
        yield server


def request(name, body, length=None):
    head = (
        f"POST /predict/{name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    )
    return head.encode() + body


@contextlib.contextmanager
def connections(port, count, sent):
    with contextlib.ExitStack() as opened:
        held = []
        for _ in range(count):
            held.append(opened.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30)))
            with contextlib.suppress(ConnectionError):
                held[-1].sendall(sent)
        yield held


def reply_on(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response.status, response.read()


def over_grpc(server, name, text, timeout=30):
    """On a connection of its own."""
    inputs = [
        {"name": "order", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [text.encode()]}}
    ]
    with grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        sent = inference.ModelInferRequest(model_name=name, inputs=inputs).SerializeToString()
        return infer(sent, timeout=timeout, wait_for_ready=True)


def queued(server):
    return server.metric("haizen_queue_requests", endpoint="nap")


@contextlib.contextmanager
def backlog(server, gate, count):
    """So many wait behind one that does not end, at a model whose pace is known."""
    with connections(server.port, 7, request("nap", b"pace")) as held:
        assert {reply_on(each) for each in held} == {(200, b"pace")}
    with connections(server.port, count + 1, request("nap", bytes(gate))):
        wait_until(lambda: queued(server) == count)
        yield
    gate.touch()
    wait_until(lambda: not queued(server))


def test_a_request_that_would_miss_its_deadline_is_refused_at_once(server, tmp_path):
    with backlog(server, tmp_path / "gate", 12):
        refusal = server.post("x", "/predict/nap", headers={"X-Request-Timeout": "1"})
        assert "this one's time-out is 1 s" in message_of(refusal, 429)
        assert refusal.headers["retry-after"] == "1"
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            over_grpc(server, "nap", "x", timeout=1)
        with connections(server.port, 1, request("nap", b"patient")):
            wait_until(lambda: queued(server) == 13)


def test_max_wait_bounds_the_queue_and_a_refusal_keeps_its_connection(server, tmp_path):
    with backlog(server, tmp_path / "gate", 1), connections(server.port, 45, request("nap", b"x")) as held:
        status, body = reply_on(held[-1])
        assert (status, b"the limit is 4 s (--max-wait)" in body) == (429, True)
        assert 1 < queued(server) <= 41
        held[-1].sendall(request("length", b"abc"))
        assert reply_on(held[-1]) == (200, b"3\n")


def test_clients_that_give_up_unannounced_are_soon_refused_instead(server):
    outcomes, is_over = [], threading.Event()

    def ask_and_give_up():
        with connections(server.port, 1, request("nap", b"x")) as (connection,):
            connection.settimeout(1)
            try:
                outcomes.append(reply_on(connection))
            except TimeoutError:
                outcomes.append((None, b""))

    def has_recovered():
        first = next(
            (n for n, (_, body) in enumerate(outcomes) if b"giving up sooner" in body), len(outcomes)
        )
        return outcomes[first:].count((200, b"x")) >= 10

    def arrive(threads):
        while not is_over.wait(0.03):
            threads.submit(ask_and_give_up)

    with ThreadPoolExecutor(60) as threads:
        threads.submit(arrive, threads)
        try:
            wait_until(has_recovered)
        finally:
            is_over.set()
    assert {status for status, _ in outcomes} == {200, 429, None}


@pytest.mark.parametrize(
    ("is_grpc", "sent"),
    [
        pytest.param(False, b"", id="idle"),
        pytest.param(False, b"GET /health/live HTTP/1.1\r\n\r\n", id="idle after a reply"),
        pytest.param(False, b"POST /predict/length HTTP/1.1\r\nX-Slow: ", id="slow headers"),
        pytest.param(False, request("length", b"x", 1000), id="slow body"),
        pytest.param(True, b"", id="silent on gRPC"),
        pytest.param(True, HTTP2_PREFACE + bytes([0, 16, 0, 1, 4, 0, 0, 0, 1]), id="slow on gRPC"),
    ],
)
def test_more_slow_clients_than_descriptors_keep_nobody_out(server, tmp_path, is_grpc, sent):
    gate, port = tmp_path / "gate", int(server.grpc_address.rpartition(":")[2]) if is_grpc else server.port
    with (
        ThreadPoolExecutor(2) as threads,
        connections(server.port, 1, request("nap", bytes(gate))) as (patient,),
    ):
        wait_until(lambda: server.metric("haizen_queue_requests") == 0)
        patient_over_grpc = threads.submit(over_grpc, server, "nap", str(gate))
        wait_until(lambda: queued(server) == 1)
        with connections(port, CROWD, sent):
            assert httpx.post(f"{server.url}/predict/length", content="abc", timeout=30).text == "3\n"
            gate.touch()
            assert b"newcomer" in over_grpc(server, "nap", "newcomer")
            assert reply_on(patient) == (200, bytes(gate))
            assert bytes(gate) in patient_over_grpc.result()
    wait_until(lambda: psutil.Process(server.process.pid).num_fds() < 200)


@pytest.mark.parametrize("method", [STREAM_INFER, "/grpc.health.v1.Health/Watch"])
def test_grpc_calls_that_stay_silent_keep_nobody_out(server, method):
    """The port takes 234 connections, and gRPC closes none that has a call open."""
    ends, calls = threading.Event(), []
    with contextlib.ExitStack() as stack:
        for _ in range(130):
            channel = grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)])
            sent = iter(ends.wait, True) if method == STREAM_INFER else iter([b""])
            calls.append(stack.enter_context(channel).stream_stream(method)(sent, wait_for_ready=True))
            if method != STREAM_INFER:
                next(calls[-1])  # The client shows a call's end only once its replies are read.
        stack.callback(ends.set)
        wait_until(lambda: sum(not each.done() for each in calls) <= 117)
        assert {each.code() for each in calls if each.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert b"newcomer" in over_grpc(server, "nap", "newcomer")


def test_a_worker_can_be_replaced_while_clients_want_every_descriptor(server):
    with connections(server.port, CROWD, b""):
        server.children()[1].kill()
        for name in ("nap", "length"):
            assert httpx.post(f"{server.url}/predict/{name}", content="1", timeout=30).text.strip() == "1"
    wait_until(lambda: httpx.get(f"{server.url}/health/ready").status_code == 200)


@contextlib.contextmanager
def over_tls(program, model, folder):
    """The process, its port, and a context that trusts it."""
    certificate, key, port = folder / "cert.pem", folder / "key.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    command = [program, "serve", model, "--port", str(port), "--tls-cert", certificate, "--tls-key", key]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"ready at" in line for line in process.stderr)
            yield process, port, ssl.create_default_context(cafile=certificate)
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


def test_silent_clients_of_a_tls_port_keep_nobody_out(file, limited, tmp_path):
    def is_answered():
        with contextlib.suppress(httpx.TransportError):
            return (
                httpx.post(f"https://127.0.0.1:{port}/predict", content="abc", verify=trusted).text == "3\n"
            )

    with (
        over_tls(limited, f"{file}:length", tmp_path) as (_, port, trusted),
        connections(port, CROWD, b""),
    ):
        wait_until(is_answered, seconds=20)  # A handshake's own time-out is 30 s.


def test_tls_handshakes_that_are_unfinished_at_sigterm_do_not_keep_the_server_up(file, tmp_path):
    gate = tmp_path / "gate"
    with (
        over_tls(HAIZEN, f"nap={file}:nap", tmp_path) as (process, port, trusted),
        connections(port, 4, b"") as (late, _silent, busy, idle),
        trusted.wrap_socket(busy, server_hostname="127.0.0.1") as busy,
        trusted.wrap_socket(idle, server_hostname="127.0.0.1") as idle,
    ):
        busy.sendall(request("nap", bytes(gate)))
        idle.sendall(b"GET /health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reply_on(idle)[0] == 200
        process.terminate()
        assert idle.recv(1) == b""
        idle.close()
        with (
            pytest.raises((ConnectionError, ssl.SSLError)),
            trusted.wrap_socket(late, server_hostname="127.0.0.1") as secured,
        ):
            secured.sendall(b"GET /health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n")
            reply_on(secured)
        gate.touch()
        assert reply_on(busy) == (200, bytes(gate))
        busy.close()
        assert process.wait(20) == 0


def test_stalled_uploads_give_their_memory_to_one_that_moves(server):
    with connections(server.port, 2, request("length", bytes(3_900_000), 5_000_000)) as stalled:
        time.sleep(1.5)  # Until they count as slow.
        assert httpx.post(f"{server.url}/predict/length", content=bytes(4_000_000)).text == "4000000\n"
        dropped = wait_until(lambda: select.select(stalled, [], [], 0)[0])
        status, body = reply_on(dropped[0])
        assert (status, b"too slowly" in body) == (408, True)


def test_replies_that_nobody_reads_are_bounded(server):
    def is_cut_off(connection):
        try:
            return len(reply_on(connection)[1]) != 40_000_000
        except (http.client.IncompleteRead, ConnectionError):
            return True

    def answered():
        return server.metric("haizen_requests_total", endpoint="large", status="200")

    with connections(server.port, 10, request("large", b"40000000")) as held:
        wait_until(lambda: answered() == 10)
        time.sleep(1.5)  # Until they count as slow.
        assert len(server.post("1000000", "/predict/large").content) == 1_000_000
        assert 3 <= sum(map(is_cut_off, held)) <= 4  # Six or seven fit in 256 MB.


def test_streams_that_have_ended_unread_are_bounded_too(server):
    def is_cut_off(connection):
        try:
            return len(reply_on(connection)[1]) != 900_000
        except (http.client.IncompleteRead, ConnectionError):
            return True

    def still_open():
        theirs = psutil.Process(server.process.pid).net_connections()
        return {each.raddr for each in theirs} & {each.getsockname() for each in held}

    with connections(server.port, 280, b"") as held:
        for each in held:
            each.sendall(request("stream", b"90"))
            assert each.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        wait_until(lambda: len(still_open()) <= 256)
        assert 24 <= sum(map(is_cut_off, held)) <= 50


def test_a_stream_that_is_not_read_gives_its_lane_to_a_request_that_waits(server):
    with connections(server.port, 1, request("stream", b"1000000")) as (stalled,):
        assert stalled.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        other = server.post(
            "3", "/predict/stream", headers={"X-Request-Timeout": "20"}
        )  # It could stall for 30.
        assert other.content == bytes(30_000)
        with pytest.raises(http.client.IncompleteRead):
            reply_on(stalled)


def test_a_stream_that_is_read_in_real_time_is_not_dropped_for_another(server):
    with ThreadPoolExecutor(1) as threads, connections(server.port, 1, request("stream", b"500")) as (held,):
        (reply := http.client.HTTPResponse(held)).begin()
        other, size = threads.submit(server.post, "3", "/predict/stream"), 0
        for _ in range(100):  # 48 kB/s, as for speech.
            size += len(reply.read(4800))
            time.sleep(0.1)
        assert (size + len(reply.read()), other.result().content) == (5_000_000, bytes(30_000))


def test_grpc_streams_that_idle_or_are_not_read_hold_up_nobody(server):
    is_open, is_over = threading.Event(), threading.Event()

    def only(count):
        inputs = [
            {"name": "count", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [count]}}
        ]
        return iter([inference.ModelInferRequest(model_name="stream", inputs=inputs).SerializeToString()])

    async def idle_streams():
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            calls = [channel.stream_stream(STREAM_INFER)() for _ in range(1500)]
            await calls[-1].write(next(only(1)))
            assert await calls[-1].read()
            is_open.set()
            await asyncio.to_thread(is_over.wait)

    with ThreadPoolExecutor(1) as threads, grpc.insecure_channel(server.grpc_address) as channel:
        idle = threads.submit(asyncio.run, idle_streams())
        try:
            assert is_open.wait(60)
            next(stalled := channel.stream_stream(STREAM_INFER)(only(1_000_000)))
            other = list(channel.stream_stream(STREAM_INFER)(only(3), timeout=25))  # It could stall for 30.
            assert [each.count(bytes(10_000)) for each in other] == [1, 1, 1]
            assert b"stopped reading" in list(stalled)[-1]
        finally:
            is_over.set()
        idle.result()


def test_a_reader_may_pause_for_longer_than_a_client_that_sends_only_empty_lines(server):
    def is_open(connection):
        theirs = psutil.Process(server.process.pid).net_connections()
        return any(each.raddr == connection.getsockname() for each in theirs)

    with connections(server.port, 1, request("large", b"20000000")) as (unread,), server.connect() as blank:
        blank.sendall(request("length", b"abc"))
        assert reply_on(blank) == (200, b"3\n")
        blank.sendall(b"\r\n")
        assert is_open(unread) and is_open(blank)
        wait_until(lambda: not is_open(blank), seconds=70, lasts=True)
        time.sleep(11)  # Two more looks for stalled clients.
        assert reply_on(unread) == (200, bytes(20_000_000))
