"""gRPC's messages that are still arriving share one budget with HTTP's bodies."""

import contextlib
import select
import socket
import threading

import psutil
import pytest
from managed import model
from support import library, serve, wait_until

grpc = library("grpc")

MB = 1_000_000
METHOD = "/grpc.health.v1.Health/Check"
PADDED = b"\x12\x80\x80\x80\x02" + bytes(4 << 20)  # A request with one unknown field.
SERVING = b"\x08\x01"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    file = model(tmp_path_factory.mktemp("budget"), "def predict(x: bytes):\n    return len(x)")
    with serve(file, "--max-body-mb", 5, "--max-queue-mb", 12, grpc=True) as running:
        yield running


@contextlib.contextmanager
def stalled_call(server):
    """A real client's call, through a relay that holds back the end of its message until it is told to."""
    goes_on, has_stalled = threading.Event(), threading.Event()

    def relay():
        with contextlib.suppress(OSError), listener.accept()[0] as client, socket.socket() as upstream:
            upstream.connect(("127.0.0.1", int(server.grpc_address.rpartition(":")[2])))
            sent = 0
            while True:
                if is_held := sent > 3.5 * MB and not goes_on.is_set():
                    has_stalled.set()
                for source in select.select([upstream] + [client] * (not is_held), [], [], 0.02)[0]:
                    if not (data := source.recv(65536)):
                        return
                    sent += len(data) * (source is client)
                    (upstream if source is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay, daemon=True)).start()
        with grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}") as channel:
            call = channel.unary_unary(METHOD).future(PADDED, timeout=60)
            call.go_on = goes_on.set
            wait_until(lambda: has_stalled.is_set() or call.done())
            yield call
            goes_on.set()
    thread.join()


def test_messages_beyond_the_budget_are_refused_and_their_memory_is_freed(server):
    front = psutil.Process(server.process.pid)
    with contextlib.ExitStack() as stack:
        before, calls = front.memory_info().rss, []
        for _ in range(30):
            calls.append(stack.enter_context(stalled_call(server)))
            wait_until(lambda: sum(not each.done() for each in calls) <= 3)
        assert front.memory_info().rss - before < 60 * MB  # They sent 105 MB.
        refused, kept = [each for each in calls if each.done()], [each for each in calls if not each.done()]
        assert {each.code() for each in refused} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        for each in kept:
            each.go_on()
        assert {each.result() for each in kept} == {SERVING}


def test_a_stalled_message_gives_way_to_a_body_over_http(server):
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(stalled_call(server)) for _ in range(3)]
        # They count once they have been looked at, and are dropped once they are slow.
        wait_until(lambda: server.post(bytes(4_900_000)).status_code == 200 and any(e.done() for e in calls))


def test_messages_that_have_arrived_do_not_count_against_an_idle_stream(server):
    ends = threading.Event()
    with grpc.insecure_channel(server.grpc_address) as channel:
        reflect = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        streams = [reflect(iter(ends.wait, True)) for _ in range(8)]
        assert {channel.unary_unary(METHOD)(PADDED) for _ in range(40)} == {SERVING}
        ends.set()
        assert [list(each) for each in streams] == [[]] * 8
