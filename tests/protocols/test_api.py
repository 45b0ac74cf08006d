"""Health, metrics, OpenAPI and the listener."""

import json
from pathlib import Path

import pytest
from models import save_graph
from pictures import picture, saved
from support import library, serve

from haizen.core.errors import Forbidden, SetupError
from haizen.server.transport.host_guard import Access, HostGuard
from haizen.server.transport.http.reply_head import reply_head
from haizen.server.transport.routing import Profile, Route


def test_health(photo_server):
    assert photo_server.get("/health/live").json() == {"status": "live"}
    assert photo_server.get("/health/ready").json() == {"status": "ready", "models": {"tiny": "ready"}}
    assert photo_server.client.head("/health/ready").status_code == 200


def test_metrics_count_each_status(photo_server):
    def counts():
        statuses = [
            photo_server.metric("haizen_requests_total", endpoint="tiny", status=s) for s in ("200", "415")
        ]
        return [*statuses, photo_server.metric("haizen_request_seconds_count")]

    before = counts()
    for body in (saved(picture()), saved(picture()), b"text"):
        photo_server.post(body, "/predict/tiny")
    assert [after - start for after, start in zip(counts(), before, strict=True)] == [2, 1, 3]
    assert photo_server.metric("haizen_workers") == photo_server.metric("haizen_build_info") == 1


def test_openapi_is_valid_and_describes_real_replies(photo_server):
    document = photo_server.get("/openapi.json").json()
    library("openapi_spec_validator").validate(document)
    reply = document["paths"]["/predict"]["post"]["responses"]["200"]["content"]["application/json"]
    library("jsonschema").validate(photo_server.answer(saved(picture())), reply["schema"])


def test_a_models_own_names_stay_text_on_the_docs_page(tmp_path):
    graph = '(float[N] "<script>x") => (float[N] y) { y = Neg("<script>x") }'
    with serve(save_graph(tmp_path / "m.onnx", graph)) as server:
        page = server.get("/docs").text
        library("openapi_spec_validator").validate(server.get("/openapi.json").json())
    assert "&lt;script&gt;x" in page
    assert "<script" not in page


def test_the_front_loads_no_engine_and_no_array_library(photo_server):
    mapped = Path(f"/proc/{photo_server.process.pid}/maps").read_text()
    assert [name for name in ("onnx", "openvino", "numpy", "PIL", "torch") if f"/{name}" in mapped] == []


def test_pipelined_requests_are_answered_in_order(photo_server):
    with photo_server.send_raw(saved(picture())) as connection:
        connection.sendall(b"GET /health/live HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    bodies = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies]
    assert bodies == [photo_server.answer(saved(picture())), {"status": "live"}]


def test_a_duplicate_route_fails_start_up():
    routes = [Route("GET", "/models/{name}", None), Route("GET", "/models/{model}", None)]
    with pytest.raises(SetupError, match="two routes claim GET /models/"):
        Profile(routes, HostGuard(True, Access()))


@pytest.mark.parametrize(
    ("on_loopback", "allowed", "host", "origin", "admitted"),
    [
        (True, [], "localhost:8080", "http://localhost:8080", True),
        (True, [], "[::1]:8080", "", True),
        (True, [], "localhost.example", "", False),
        (True, [], "localhost:8080", "http://localhost:3000", False),
        (True, [], "localhost:8080", "null", False),
        (True, ["ml.example"], "ML.example", "https://ml.example", True),
        (True, ["*"], "any.example", "", True),
        (False, [], "service.cluster", "", True),
        (False, [], "service.cluster", "https://pages.example", False),
        (False, ["ml.example"], "other.example", "", False),
    ],
)
def test_host_and_origin(on_loopback, allowed, host, origin, admitted):
    try:
        HostGuard(on_loopback, Access(allowed)).check(
            [(b"host", host.encode()), (b"origin", origin.encode())]
        )
    except Forbidden:
        assert not admitted
    else:
        assert admitted


def test_a_large_body_is_not_counted_against_the_next_requests_headers(photo_server):
    body = saved(picture()).ljust(70_000)
    with photo_server.connect() as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nContent-Length: 70000\r\n\r\n" + body + b"GET /health/li"
        )
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("pair", [(b"x-a", b"1\r\nset-cookie: b"), (b"x-a: 1\r\nx-b", b"2"), (b"", b"1")])
def test_no_header_can_become_two(pair):
    with pytest.raises(ValueError, match="HTTP does not allow"):
        reply_head(200, [pair], 0, closes=False)


def test_only_the_server_says_how_long_a_reply_is():
    given = [(b"Content-Length", b"1"), (b"Transfer-Encoding", b"chunked"), (b"Connection", b"close")]
    given.append((b"X-Own", b"a"))
    status, date, rest = reply_head(200, given, 5, closes=False).split(b"\r\n", 2)
    assert (status, date[:6], rest) == (
        b"HTTP/1.1 200 OK",
        b"date: ",
        b"x-own: a\r\ncontent-length: 5\r\n\r\n",
    )
