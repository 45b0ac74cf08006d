"""Bad input gets a quick 4xx that names the cause, and touches no other request."""

import base64
import http.client
import json
import random
import struct
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from pictures import JPEG_QUIRKS, picture, png, saved
from support import message_of

JPEG = saved(picture())
# The promise to clients, in seconds.
PATIENCE = 2


def jpeg_declaring(width, height):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", height, width) + JPEG[at + 4 :]


def halved(data):
    return data[: len(data) // 2]


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


BAD_BODIES = {
    "empty": (b"", 400, "empty"),
    "text": (b"hello, is this a cat?", 415, "not an image"),
    "a file's name": (b"cat.jpg", 415, "starts with 'cat.jpg'"),
    "a pdf": (b"%PDF-1.7\n", 415, "not an image"),
    "postscript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", 415, "not an image"),
    "heic": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", 415, "HEIC"),
    "truncated jpeg": (halved(JPEG), 400, "truncated"),
    "truncated jpeg with an end marker": (halved(JPEG) + b"\xff\xd9", 400, "truncated"),
    "a jpeg's first bytes, then zeros": (JPEG[:20] + bytes(20_000_000), 400, "truncated"),
    "truncated jpeg header": (JPEG[:100], 400, "truncated"),
    "truncated padded jpeg": (halved(JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)), 400, "truncated"),
    **{
        f"filled-in jpeg with {name}": (halved(quirk(JPEG)) + b"\xff\xd9", 400, "truncated")
        for name, quirk in JPEG_QUIRKS.items()
    },
    "32-bit tiff": (saved(picture().convert("I"), "TIFF"), 415, "which of its values is white"),
    "truncated progressive jpeg": (halved(saved(picture(), progressive=True)), 400, "truncated"),
    "truncated cmyk jpeg": (halved(saved(picture().convert("CMYK"))) + b"\xff\xd9", 400, "truncated"),
    **{
        f"truncated {format}": (halved(saved(picture(), format)), 400, "truncated")
        for format in ("PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF")
    },
    "jpeg of 30000x30000": (jpeg_declaring(30000, 30000), 413, "30000x30000"),
    "jpeg larger than its data": (jpeg_declaring(9000, 9000), 400, "truncated"),
    "png of 30000x30000": (png(30000, 30000, 8, b"\0" * 99), 413, "30000x30000"),
    "broken json": (b'{"instances": [', 400, "not valid JSON"),
    "deep json": (b"[" * 100_000, 400, "nested too deeply"),
    "no instances": (b'{"instances": []}', 400, "at least one"),
    "a number": (b'{"instances": [7]}', 400, "expected an image"),
    "bad base64": (b'{"b64": "no*such*thing"}', 400, "base64"),
    "a url": (b'{"instances": ["http://127.0.0.1:9/cat.jpg"]}', 400, "never fetches"),
    "a stray key": (json.dumps({"instances": [b64(JPEG)], "topk": 1}).encode(), 400, "'topk'"),
    "one bad instance": (json.dumps({"instances": [b64(JPEG), b64(b"x")]}).encode(), 415, "instance 1:"),
    "too many instances": (json.dumps({"instances": ["AA"] * 1025}).encode(), 413, "limit is 1,024"),
}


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


def test_damaged_files_get_an_answer_or_a_4xx(photo_server):
    chance = random.Random(0)
    for format in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF"):
        whole = saved(picture(64, 48), format)
        for _ in range(40):
            damaged = bytearray(whole)
            for _ in range(3):
                damaged[chance.randrange(min(len(whole), chance.choice((40, 200, 9999))))] = chance.randrange(
                    256
                )
            response = photo_server.post(bytes(damaged))
            assert response.status_code in (200, 400, 413, 415), response.text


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
