"""Bad input gets a quick 4xx that names the cause, and touches no other request."""

import http.client
import random
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from bad_photos import BAD_BODIES, JPEG
from pictures import picture, saved
from support import message_of

# The promise to clients, in seconds.
PATIENCE = 2


@pytest.mark.parametrize("case", BAD_BODIES)
def test_bad_bodies(case, photo_server):
    body, status, cause = BAD_BODIES[case]
    assert cause in message_of(photo_server.post(body, timeout=PATIENCE), status)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"params": {"top_k": "0"}}, 400, "top_k"),
        ({"params": {"top_k": "²"}}, 400, "top_k"),
        ({"params": {"signature": "nope"}}, 400, "classify, graph"),
        ({"headers": {"X-Request-Timeout": "nan"}}, 400, "X-Request-Timeout"),
        ({"headers": {"Content-Encoding": "gzip"}}, 415, "gzip"),
        ({"path": "/predict/tyni"}, 404, "tiny"),
        ({"path": "/predictions"}, 404, "/docs"),
        ({"path": "/metrics"}, 405, "GET"),
        ({"headers": {"Host": "rebound.example"}}, 403, "--allow-host"),
        ({"headers": {"Origin": "https://pages.example"}}, 403, "pages.example"),
    ],
)
def test_bad_requests(options, status, cause, photo_server):
    assert cause in message_of(photo_server.post(JPEG, **options), status)


def test_a_cut_off_form(photo_server):
    body = b'--x\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n' + JPEG
    response = photo_server.post(body, headers={"Content-Type": "multipart/form-data; boundary=x"})
    assert "truncated" in message_of(response, 400)


def test_a_200_mb_body_is_refused_before_it_is_sent(photo_server):
    with photo_server.connect() as connection:
        connection.settimeout(PATIENCE)
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000000\r\n\r\n")
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status, b"limit of 100 MB" in response.read()) == (413, True)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_all_200_mb_before_reading_still_sees_why(chunked, photo_server):
    body = (bytes(1_000_000) for _ in range(200)) if chunked else bytes(200_000_000)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(urllib.request.Request(f"{photo_server.url}/predict", body))
    assert (refusal.value.code, b"limit of 100 MB" in refusal.value.read()) == (413, True)


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_long_headers(photo_server, ending):
    with photo_server.connect() as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nX-Long: " + b"a" * 65_600 + ending)
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


def test_a_request_that_stops_arriving_gets_408(photo_server):
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 7\r\n\r\n"
    connections = {sent: photo_server.connect() for sent in (b"", head[:30], head, head + b"abc")}
    for sent, connection in connections.items():
        connection.sendall(sent)
    for sent, connection in connections.items():
        connection.settimeout(60)
        assert connection.recv(12) == (b"HTTP/1.1 408" if sent else b"")
        connection.close()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF"])
def test_damaged_files_get_an_answer_or_a_4xx(photo_server, format):
    chance, whole, answered = random.Random(0), saved(picture(64, 48), format), 0
    expected = photo_server.answer(whole)
    for _ in range(40):
        damaged = bytearray(whole)
        for _ in range(3):
            place = chance.randrange(min(len(whole), chance.choice((40, 200, 9999))))
            damaged[place] = chance.randrange(256)
        response = photo_server.post(bytes(damaged))
        if response.status_code == 200:
            assert len(response.json()) == len(expected)
            answered += 1
        else:
            assert response.status_code in (400, 413, 415), response.text
            assert message_of(response, response.status_code)
    assert answered < 40
    assert answered or format == "PNG"  # Its checksums show any damage.
    assert photo_server.answer(whole)[0] == pytest.approx(expected[0], abs=1e-5)


def test_bad_neighbours_change_no_answer(photo_server):
    photos = [saved(picture(seed=seed)) for seed in range(20)]
    expected = {photo: photo_server.answer(photo)[0] for photo in photos}
    statuses = {body: status for body, status, _ in BAD_BODIES.values()}
    bodies = photos * 10 + list(statuses) * 5
    random.Random(0).shuffle(bodies)
    with ThreadPoolExecutor(32) as pool:
        for body, response in zip(bodies, pool.map(photo_server.post, bodies), strict=True):
            assert response.status_code == statuses.get(body, 200)
            if body in expected:
                assert response.json()[0] == pytest.approx(expected[body], abs=1e-5)
    assert photo_server.metric("haizen_worker_restarts_total") == 0
