"""Generators."""

import httpx
import pytest
from support import ROOT, library, message_of, serve, wait_until

SOURCE = """
import asyncio, itertools, pathlib, time
import haizen

def gated(gate: str):
    yield "first\\nline"
    while not pathlib.Path(gate).exists():
        time.sleep(0.01)
    yield " second"

def counted(count: int):
    for number in range(abs(count)):
        yield {"n": number}
    if count <= 0:
        raise haizen.BadInput("it ran out")

def endless(mark: str):
    try:
        for count in itertools.count():
            pathlib.Path(mark + ".count").write_text(str(count))
            yield "x" * 10_000
    finally:
        pathlib.Path(mark).touch()

async def sleeping(mark: str):
    try:
        yield "x"
        await asyncio.sleep(600)
    finally:
        pathlib.Path(mark).touch()
"""
EVENTS = {"Accept": "text/event-stream"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (file := tmp_path_factory.mktemp("streams") / "streams.py").write_text(SOURCE)
    with serve(*(f"{name}={file}:{name}" for name in ("gated", "counted", "endless", "sleeping"))) as server:
        yield server


def test_a_chunk_arrives_before_the_next_is_made(server, tmp_path):
    with server.client.stream("POST", "/predict/gated", content=str(tmp_path / "gate")) as reply:
        chunks = reply.iter_text()
        assert next(chunks) == "first\nline"
        (tmp_path / "gate").touch()
        assert list(chunks) == [" second"]


def test_events_on_request_and_lines_of_json_otherwise(server, tmp_path):
    reply = server.post(str(tmp_path), "/predict/gated", headers=EVENTS)
    assert reply.headers["content-type"] == "text/event-stream"
    assert reply.text == "data: first\ndata: line\n\ndata:  second\n\n"
    assert server.post("2", "/predict/counted").text == '{"n":0}\n{"n":1}\n'
    assert server.answer(None, "/predict/counted", json={"instances": [1]}) == {"predictions": [[{"n": 0}]]}


def test_a_stream_that_fails_never_looks_complete(server):
    assert message_of(server.post("0", "/predict/counted"), 400) == "it ran out"
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        server.post("-1", "/predict/counted")
    last = server.post("-1", "/predict/counted", headers=EVENTS).text.split("\n\n")[-2]
    assert last == 'event: error\ndata: {"error": {"code": "bad_input", "message": "it ran out"}}'


@pytest.mark.parametrize("name", ["endless", "sleeping"])
def test_it_stops_when_its_client_leaves(server, tmp_path, name):
    with server.client.stream("POST", f"/predict/{name}", content=str(tmp_path / "stopped")) as reply:
        chunks = reply.iter_bytes()
        next(chunks)
        assert not (tmp_path / "stopped").exists()
    wait_until((tmp_path / "stopped").exists)


def test_it_waits_for_a_client_that_does_not_read(server, tmp_path):
    counts = []

    def has_paused():
        counts.append((tmp_path / "mark.count").read_text())
        return counts[-1] and counts[-25:] == counts[-1:] * 25

    with server.client.stream("POST", "/predict/endless", content=str(tmp_path / "mark")):
        wait_until(has_paused)
        assert int(counts[-1]) < 5000


@pytest.mark.slow
def test_the_distilgpt2_example_writes_what_transformers_does():
    transformers, name, prompt = library("transformers"), "distilbert/distilgpt2", "Once upon a time"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(prompt, return_tensors="pt")
    made = transformers.AutoModelForCausalLM.from_pretrained(name).generate(
        **tokens, max_new_tokens=12, do_sample=False
    )
    with serve(ROOT / "examples" / "stream_text.py") as server:
        assert prompt + server.post(prompt, "/predict?max_tokens=12").text == tokenizer.decode(made[0])
        assert server.post(prompt, "/predict?max_tokens=12", headers=EVENTS).text.count("\n\n") == 12
        assert "leaves room for 1020" in message_of(server.post(prompt, "/predict?max_tokens=2000"), 400)
