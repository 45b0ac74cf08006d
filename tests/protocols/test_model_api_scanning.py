"""The front finds the same `model` that a parser would, and lets other requests run meanwhile."""

import asyncio
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded

from haizen.core.errors import BadInput
from haizen.protocols.model_apis.front import scanning
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER

TEXTS = st.lists(st.sampled_from(["model", '"model":', '"', "\\", "{", "]", ",", "é"]), max_size=6).map(
    "".join
)
VALUES = st.recursive(
    st.none() | TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3)
)
MEMBERS = st.dictionaries(TEXTS.filter("model".__ne__), VALUES, max_size=3)


def model_in(body):
    return asyncio.run(scanning.model_in(body))


@seeded(200)
@given(MEMBERS, st.sampled_from([{}, {"model": None}, {"model": 'a"\\é'}]), MEMBERS, st.integers(1, 20))
def test_only_the_outermost_key_counts_wherever_the_pieces_end(before, named, after, piece_bytes):
    body = {"a": [{"model": "nested"}], "b": "model", **before, **named, **after}
    with mock.patch.object(scanning, "_PIECE_BYTES", piece_bytes):
        for options in ({"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}):
            assert model_in(json.dumps(body, **options).encode()) == (named.get("model") or "")


@pytest.mark.parametrize("value", [b"1", b'["a"]', b'"\xff"', b'"\\ud800"', b'"%s"' % (b"a" * 1025), b'"a'])
def test_what_is_no_name_is_refused(value):
    with pytest.raises(BadInput, match="model must be the name of an endpoint"):
        model_in(b'{"model": %s}' % value)


def test_a_large_body_neither_holds_the_event_loop_nor_escapes_the_budget():
    async def turns_during(body):
        scan, turns = asyncio.create_task(scanning.model_in(body)), 0
        before = CONNECTION_LIMITER.arriving_bytes
        while not scan.done():
            turns += CONNECTION_LIMITER.arriving_bytes == before + len(body)
            await asyncio.sleep(0)
        assert CONNECTION_LIMITER.arriving_bytes == before
        return turns, scan.result()

    turns, name = asyncio.run(turns_during(b'{"input": "%s", "model": "m"}' % (b"a" * 10_000_000)))
    assert (turns > 100, name) == (True, "m")
    with pytest.raises(BadInput, match="over 100,000 times"):
        model_in(json.dumps({"input": ["model"] * 100_001, "model": "m"}).encode())
