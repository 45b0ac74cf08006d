"""Overload, deadlines, dying workers and signals, against the real command."""

import asyncio
import http.client
import json
import signal
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import httpx
import pytest
from models import counter, tiny_resnet
from pictures import picture, saved
from support import is_gone, message_of, serve, wait_until

from haizen.host.lifetime import python_command
from haizen.runtime.framing import frame

A_MOMENT, FOREVER = 1_500_000, 10**15


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return counter(tmp_path_factory.mktemp("counter") / "counter.onnx")


def count_to(n):
    return json.dumps({"n": n}).encode()


def counted(n):
    return {"outputs": {"total": n}}


def occupy(server):
    """Fill every lane with a request that does not end, and return the sockets, the last of them queued."""
    connections = []
    while not server.metric("haizen_queue_requests"):
        connections.append(server.send_raw(count_to(FOREVER)))
        wait_until(
            lambda: (
                server.metric("haizen_batch_size_sum") + server.metric("haizen_queue_requests")
                == len(connections)
            )
        )
    return connections


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def test_a_burst_gets_answers_or_429(model):
    async def burst(url):
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=None), timeout=120) as client:
            return await asyncio.gather(*(client.post(url, content=count_to(50_000 + n)) for n in range(400)))

    with serve(model, "--max-queue", 16) as server:
        responses = asyncio.run(burst(f"{server.url}/predict"))
    assert Counter(response.status_code for response in responses).keys() == {200, 429}
    for n, response in enumerate(responses):
        if response.status_code == 200:
            assert response.json() == counted(50_000 + n)
        else:
            assert response.headers["retry-after"] == "1"


def test_the_queue_is_bounded_in_bytes(model):
    with serve(model, "--max-queue-mb", 1) as server:
        held = [*occupy(server), server.send_raw(count_to(1).ljust(600_000))]
        wait_until(lambda: server.metric("haizen_queue_bytes") > 600_000)
        assert "MB waiting" in message_of(server.post(count_to(1).ljust(600_000)), 429)
        assert all(connection.fileno() > 0 for connection in held)


@pytest.mark.parametrize("padding", [0, 3_000_000])
def test_a_request_whose_client_has_left_is_not_run(model, padding):
    with serve(model) as server:
        *running, waiting = occupy(server)
        another = server.send_raw(count_to(1).ljust(padding))
        wait_until(lambda: server.metric("haizen_queue_requests") == 2)
        waiting.close()
        another.close()
        wait_until(lambda: server.metric("haizen_requests_total", status="499") == 2)
        assert server.metric("haizen_queue_requests") == server.metric("haizen_queue_bytes") == 0
        assert server.metric("haizen_batch_size_sum") == len(running)


def test_deadlines(model):
    with serve(model, "--timeout", 2) as server:
        held = occupy(server)
        response = server.post(count_to(1), headers={"X-Request-Timeout": "0.1"})
        assert "within 0.1 s; the request was still waiting" in message_of(response, 504)
        status, body = reply_on(held[0])
        assert (status, "within 2 s; the request was still running" in body["error"]["message"]) == (
            504,
            True,
        )


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_replaced_and_its_requests_are_answered(model, fault):
    with serve(model) as server, ThreadPoolExecutor(4) as pool:
        (worker,) = server.children()
        replies = [pool.submit(server.answer, count_to(A_MOMENT + n)) for n in range(4)]
        wait_until(lambda: server.metric("haizen_batch_size_sum"))
        worker.send_signal(fault)
        assert [reply.result() for reply in replies] == [counted(A_MOMENT + n) for n in range(4)]
        assert is_gone(worker)
        assert len(server.children()) == server.metric("haizen_worker_restarts_total") == 1


def test_a_request_that_hangs_its_worker_fails_alone(model):
    with serve(model, "--hang-timeout", 1) as server, ThreadPoolExecutor(4) as pool:
        hung = pool.submit(server.post, count_to(FOREVER))
        while not hung.done():
            assert server.answer(count_to(7)) == counted(7)
        assert "--hang-timeout" in message_of(hung.result(), 500)
        assert server.answer(count_to(7)) == counted(7)
        assert server.metric("haizen_worker_restarts_total") == 1


def test_a_stuck_model_does_not_hold_up_another(model):
    with serve(f"stuck={model}", f"free={model}") as server, ThreadPoolExecutor(70) as pool:
        for _ in range(70):
            pool.submit(server.post, count_to(FOREVER), "/predict/stuck", headers={"X-Request-Timeout": "3"})
        wait_until(lambda: server.metric("haizen_queue_requests", endpoint="stuck"))
        assert server.answer(count_to(7), "/predict/free", headers={"X-Request-Timeout": "2"}) == counted(7)


@pytest.mark.parametrize("request_to_stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_what_is_in_flight_and_leaves_no_process(model, request_to_stop):
    with serve(model) as server:
        workers = server.children()
        connections = [server.send_raw(count_to(A_MOMENT + n)) for n in range(4)]
        wait_until(
            lambda: server.metric("haizen_batch_size_sum") + server.metric("haizen_queue_requests") == 4
        )
        server.process.send_signal(request_to_stop)
        assert list(map(reply_on, connections)) == [(200, counted(A_MOMENT + n)) for n in range(4)]
        assert server.process.wait(30) == 0
        assert all(map(is_gone, workers))


def test_a_second_signal_does_not_wait(model):
    with serve(model) as server:
        workers, held = server.children(), occupy(server)
        server.process.terminate()
        time.sleep(0.5)
        assert server.process.poll() is None
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert all(map(is_gone, workers))
        assert held


def test_a_killed_front_leaves_no_process_even_a_stopped_one(model):
    with serve(f"a={model}", f"b={model}") as server:
        workers = server.children()
        workers[0].suspend()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)), seconds=5)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_while_compiling_it_is_live_but_not_ready_and_can_be_ended(tmp_path, ending):
    model, env = tiny_resnet(tmp_path / "model"), {"HAIZEN_HOME": str(tmp_path / "home")}
    with serve(model, until="/health/live", env=env) as server:
        compilers = wait_until(lambda: len(found := server.children()) == 2 and found)
        assert server.get("/health/ready").status_code == 503
        server.process.send_signal(ending)
        wait_until(lambda: server.process.poll() is not None and all(map(is_gone, compilers)), seconds=10)
    with serve(model, env=env) as server:
        assert len(server.answer(saved(picture()))) == 5


def test_a_worker_that_cannot_come_back_is_said_and_retried(model, tmp_path):
    with serve(model, env={"HAIZEN_HOME": str(tmp_path)}) as server:
        builds = tmp_path / "cache" / "builds"
        builds.rename(tmp_path / "away")
        server.children()[0].kill()
        wait_until(lambda: server.status_of("/health/ready") == 503)
        assert "has no worker" in message_of(server.post(count_to(7)), 503)
        (tmp_path / "away").rename(builds)
        wait_until(lambda: server.status_of("/health/ready") == 200)
        assert server.answer(count_to(7)) == counted(7)


def test_a_client_that_leaves_with_two_requests_in_its_pipeline(model):
    with serve(model) as server:
        with server.send_raw(count_to(A_MOMENT)) as connection:
            connection.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
        wait_until(lambda: server.metric("haizen_requests_total"))
        assert server.answer(count_to(7)) == counted(7)


@pytest.mark.parametrize("order", [b"", frame(("builtins:open", {}, {}, False, ""))])
def test_a_worker_whose_front_has_gone_leaves_quietly(order):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            ours.sendall(order)
        command = python_command("haizen.runtime.worker", str(theirs.fileno()))
        assert subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True).stderr == b""


def test_a_child_whose_parent_has_gone_leaves_quietly():
    command = python_command("haizen.host.child", "haizen.host.files:sha256_of")
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
        child.stdout.close()
        child.stdin.close()
        assert child.stderr.read() == b""
