"""What old proxies and plain sockets do: HTTP/1.0, half-closing, and encoded bodies."""

import email.utils
import gzip
import http.client
import socket
import time

import pytest
from managed import model
from support import serve, wait_until

MODEL = """
    import asyncio, time
    from pathlib import Path

    def pieces(fails):
        yield "one"
        time.sleep(0.1)
        yield "two"
        if fails:
            raise ValueError("as ordered")

    async def predict(text: str):
        if text.startswith("/"):
            Path(text).write_text("running")
            try:
                await asyncio.sleep(60)
            finally:
                Path(text).write_text("cancelled")
        await asyncio.sleep(0.05)
        return pieces("fail" in text) if text.startswith("stream") else text[:8]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(model(tmp_path_factory.mktemp("framing"), MODEL)) as running:
        running.expects_tracebacks = True
        yield running


def request(body, version="1.1", headers=""):
    head = f"POST /predict HTTP/{version}\r\nContent-Type: text/plain\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def all_that_comes(server, data):
    with server.connect() as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def reply_to(server, data):
    with server.connect() as connection:
        connection.sendall(data)
        (reply := http.client.HTTPResponse(connection)).begin()
        return reply, reply.read()


def test_a_stream_to_an_old_client_is_not_chunked(server):
    reply, body = reply_to(server, request(b"stream", "1.0", "Connection: keep-alive\r\n"))
    assert (body, reply.getheader("transfer-encoding"), reply.getheader("connection")) == (
        b"onetwo",
        None,
        "close",
    )


def test_a_stream_that_fails_does_not_look_whole_to_an_old_client(server):
    with pytest.raises(ConnectionResetError):
        reply_to(server, request(b"stream, then fail", "1.0"))


@pytest.mark.parametrize(
    ("sent", "count", "ending"),
    [
        (request(b"hello"), 1, b"\r\n\r\nhello"),
        (request(b"hello", "1.0"), 1, b"\r\n\r\nhello"),
        (request(b"a" * 900_000), 1, b"\r\n\r\naaaaaaaa"),
        (request(b"stream"), 1, b"3\r\ntwo\r\n0\r\n\r\n"),
        (request(b"first") + request(b"second") + request(b"third"), 3, b"\r\n\r\nthird"),
        (request(b"whole") + b"POST /pre", 1, b"\r\n\r\nwhole"),
    ],
    ids=["one", "old", "large", "stream", "three", "and a half"],
)
def test_a_client_that_half_closes_gets_its_replies(server, sent, count, ending):
    received = all_that_comes(server, sent)
    assert received.startswith(b"HTTP/1.1 200 OK\r\n")
    assert received.endswith(ending)
    assert received.count(b"HTTP/1.1 200 OK\r\n") == count


def test_a_client_may_half_close_in_the_middle_of_a_stream(server):
    with server.connect() as connection:
        connection.sendall(request(b"stream"))
        (reply := http.client.HTTPResponse(connection)).begin()
        assert reply.read(3) == b"one"
        connection.shutdown(socket.SHUT_WR)
        assert reply.read() == b"two"


@pytest.mark.parametrize("half_closes_first", [False, True])
def test_a_client_that_leaves_still_has_its_work_cancelled(server, tmp_path, half_closes_first):
    mark = tmp_path / "mark"
    with server.connect() as connection:
        connection.sendall(request(bytes(mark)))
        wait_until(mark.exists)
        if half_closes_first:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1, socket.MSG_PEEK)
    wait_until(lambda: mark.read_text() == "cancelled")


@pytest.mark.parametrize("path", ["/predict", "/invocations", "/predictions/model", "/v2/models/model/infer"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("Transfer-Encoding: gzip, chunked", 400),
        ("Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked", 400),
        ("Transfer-Encoding: chunked\r\nContent-Encoding: br", 415),
        ("Transfer-Encoding: chunked\r\nContent-Encoding: identity\r\nContent-Encoding: gzip", 415),
    ],
)
def test_compressed_bytes_never_reach_the_model(server, path, headers, status):
    packed = gzip.compress(b"hello")
    head = f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()
    reply, body = reply_to(server, head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed))
    assert reply.status == status
    assert b"encod" in body.lower()


@pytest.mark.parametrize(
    "sent", [request(b"hello"), request(b"stream"), b"GET /none HTTP/1.1\r\n\r\n", b"?\r\n"]
)
def test_every_reply_has_its_date(server, sent):
    before = int(time.time())
    (date,) = reply_to(server, sent)[0].headers.get_all("date")
    assert date.endswith(" GMT")
    assert before <= email.utils.parsedate_to_datetime(date).timestamp() <= time.time()
