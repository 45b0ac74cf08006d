"""HTTP/1.1 as it is on the wire, for what the usual clients hide."""

import http.client
import json
import socket

import psutil
import pytest
from support import serve

MODEL = """
from pathlib import Path

def predict(text: str):
    if text.startswith("/"):
        Path(text).touch()
    if text == "large":
        return "a" * 20_000_000
    if text.startswith("stream"):
        return iter(["one", "", "two"])
    return {"size": len(text), "start": text[:8]}
"""
POST = b"POST /predict HTTP/1.1\r\nContent-Type: text/plain\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
LIVE = b"GET /health/live HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (file := tmp_path_factory.mktemp("http") / "model.py").write_text(MODEL)
    with serve(file, "--max-body-mb", "8") as running:
        yield running


class Wire:
    """One connection, whose replies Python's own parser reads in turn."""

    def __init__(self, server):
        self.socket = server.connect()
        self.send, self._stream = self.socket.sendall, self.socket.makefile("rb")
        self.readline, self.read, self.flush = self._stream.readline, self._stream.read, self._stream.flush

    def makefile(self, mode):
        return self

    def close(self):
        """The parser closes its file after each reply."""

    def reply(self, method="POST"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response.status, response.headers, response.read()

    def is_closed(self):
        return self.read(1) == b""


@pytest.fixture
def wire(server):
    made = Wire(server)
    with made.socket, made._stream:
        yield made


def post(body, headers=b""):
    return POST + headers + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def test_a_request_may_arrive_a_byte_at_a_time(wire):
    for byte in post(b"hello") + CHUNKED + b"2\r\nab\r\n1;note=1\r\nc\r\n0\r\n\r\n":
        wire.send(bytes([byte]))
    assert [json.loads(wire.reply()[2])["start"] for _ in range(2)] == ["hello", "abc"]


def test_a_head_request_gets_the_headers_of_a_get_and_no_body(wire):
    wire.send(LIVE.replace(b"GET", b"HEAD") + LIVE)
    (_, headers, nothing), (status, _, body) = wire.reply("HEAD"), wire.reply()
    assert (nothing, status, int(headers["content-length"])) == (b"", 200, len(body))


@pytest.mark.parametrize(
    "sent", [LIVE.replace(b"1.1", b"1.0"), post(b"a", b"Connection: close\r\n") + LIVE], ids=["1.0", "close"]
)
def test_a_connection_ends_with_the_request_that_asked_for_that(wire, sent):
    wire.send(sent)
    status, headers, _ = wire.reply()
    assert (status, headers["connection"]) == (200, "close")
    assert wire.is_closed()


def test_a_client_that_waits_for_leave_to_send_gets_it_once(wire):
    wire.send(post(b"abcd", b"Expect: 100-Continue\r\n")[:-4])
    assert (wire.readline(), wire.readline()) == (b"HTTP/1.1 100 Continue\r\n", b"\r\n")
    wire.send(b"ab")
    wire.send(b"cd")
    assert wire.readline() == b"HTTP/1.1 200 OK\r\n"


def test_a_body_that_is_refused_is_not_asked_for(wire):
    wire.send(POST + b"Expect: 100-continue\r\nContent-Length: 9000000\r\n\r\n")
    assert wire.readline().startswith(b"HTTP/1.1 413")


def test_a_client_that_is_refused_while_it_sends_can_finish_and_read_why(server, wire, tmp_path):
    wire.send(post(b"a" * 9_000_000) + post(bytes(tmp_path / "ran")))
    status, headers, body = wire.reply()
    assert (status, headers["connection"]) == (413, "close")
    assert b"--max-body-mb" in body
    assert wire.is_closed()
    assert server.post("later").status_code == 200
    assert not (tmp_path / "ran").exists()


def test_a_client_may_send_a_large_request_before_it_reads_a_large_reply(wire):
    wire.send(post(b"large"))
    assert wire.socket.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    wire.send(post(b"b" * 7_900_000) + LIVE)
    large, second, live = (wire.reply() for _ in range(3))
    assert len(large[2]) >= 20_000_000
    assert (json.loads(second[2])["size"], live[0]) == (7_900_000, 200)


def test_large_bodies_and_streams_keep_their_places_in_a_pipeline(wire):
    wire.send(post(b"stream") + post(b"b" * 900_000) + LIVE + post(b"c" * 700_000))
    streamed, large, live, last = (wire.reply()[2] for _ in range(4))
    assert streamed.index(b"one") < streamed.index(b"two")
    assert [json.loads(each).get("size") for each in (large, live, last)] == [900_000, None, 700_000]


def test_a_trailer_is_no_header(wire):
    wire.send(CHUNKED + b"1\r\na\r\n0\r\nContent-Encoding: gzip\r\n\r\n")
    assert wire.reply()[0] == 200


def test_trailers_are_bounded_as_headers_are(wire):
    wire.send(CHUNKED + b"1\r\na\r\n0\r\nLong: ")
    wire.send(b"a" * 100_000)
    wire.socket.settimeout(0.5)
    for _ in range(20):
        try:
            assert wire.socket.recv(12) == b"HTTP/1.1 431"
            return
        except TimeoutError:
            wire.send(b"a" * 10_000)
    pytest.fail("it went on reading")


def test_a_body_in_tiny_chunks_takes_about_its_own_size(server, wire):
    front = psutil.Process(server.process.pid)
    before = front.memory_info().rss
    wire.send(CHUNKED + b"2\r\nab\r\n" * 450_000)
    assert server.status_of("/health/live") == 200
    assert front.memory_info().rss - before < 10_000_000
    wire.send(b"0\r\n\r\n")
    assert json.loads(wire.reply()[2]) == {"size": 900_000, "start": "abababab"}


@pytest.mark.parametrize(
    "sent",
    [
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        post(b"caf") + "é au lait".encode(),
        "GET /café HTTP/1.1\r\n\r\n".encode(),
    ],
    ids=["two lengths", "length and chunks", "a length that is too short", "an unescaped path"],
)
def test_what_could_be_read_in_two_ways_is_refused(wire, sent):
    wire.send(sent)
    status, _, body = wire.reply()
    assert (status, json.loads(body)["error"]["code"]) == (400, "bad_input")
    assert wire.is_closed()


@pytest.mark.parametrize(
    ("bad", "status"),
    [
        (POST + b"no colon\r\n\r\n", 400),
        (POST + b"X-Long: %s\r\n\r\n" % (b"a" * 70_000), 431),
        (CHUNKED + b"zz\r\n", 400),
        (post(b"caf") + "é au lait".encode(), 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
    ],
    ids=["a header", "long headers", "a chunk", "a length that is too short", "a tunnel"],
)
def test_a_refusal_waits_for_the_replies_before_it(wire, bad, status):
    wire.send(post(b"first") + post(b"stream") + bad)
    first, second, refusal = (wire.reply() for _ in range(3))
    assert (json.loads(first[2])["start"], second[0], refusal[0]) == ("first", 200, status)
    assert wire.is_closed()


def test_a_request_that_is_refused_for_what_follows_its_body_does_not_run(server, wire, tmp_path):
    wire.send(post(bytes(tmp_path / "ran")) + b"-too")
    assert wire.reply()[0] == 400
    assert server.post("later").status_code == 200
    assert not (tmp_path / "ran").exists()


def test_every_offer_of_h2c_in_a_pipeline_is_declined(wire):
    wire.send(b"".join(post(text, b"Connection: Upgrade\r\nUpgrade: h2c\r\n") for text in (b"a", b"b", b"c")))
    assert [json.loads(wire.reply()[2])["start"] for _ in range(3)] == ["a", "b", "c"]
