"""How a deployment batches, retries and cancels, with real workers and a scripted predictor."""

import asyncio
import contextlib
import json
import random

import pytest
import uvloop
from support import HELPERS

from haizen.app.build import build_server
from haizen.core.errors import Cancelled, HaizenError, WorkerLost
from haizen.core.messages import Request
from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.host import cpu
from haizen.server.scheduler.config import ServerConfig


@pytest.fixture(autouse=True)
def importable_predictor(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))
    monkeypatch.setattr(cpu, "cores", lambda: 4)


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "open"


@contextlib.asynccontextmanager
async def deployed(max_batch=4, lanes=1, workers=1, **limits):
    server = build_server(ServerConfig(Limits(**limits)))
    deployment = server.add("m").deployment
    try:
        launch = Launch("scripted", {"max_batch": max_batch}, lanes, workers)
        await server.start_workers(deployment, launch, None)
        yield deployment, lambda text: deployment.submit(Request(text.encode(), []), 60)
    finally:
        await server.stop()


def run(test):
    uvloop.run(test())


async def reply(queued):
    return json.loads((await queued.result).body)


def test_a_batch_is_what_queued_up_while_the_worker_was_busy(gate):
    @run
    async def _():
        async with deployed() as (_, submit):
            first, *rest = map(submit, [f"await {gate}", *"abcde"])
            gate.touch()
            assert (await reply(first))["alone"]
            replies = [await reply(queued) for queued in rest]
            assert [each["text"] for each in replies] == [*"abcde"]
            assert [each["batch"] for each in replies] == [[*"abcd"]] * 4 + [["e"]]
            assert not replies[0]["alone"]


def test_a_failing_batch_is_retried_in_halves(gate):
    @run
    async def _():
        async with deployed() as (_, submit):
            _, a, b, bad, c = map(submit, [f"await {gate}", "a", "b", "raise", "c"])
            gate.touch()
            assert [(await reply(queued))["batch"] for queued in (a, b, c)] == [["a", "b"], ["a", "b"], ["c"]]
            assert (await bad.result).status == 500
            assert "ValueError: as ordered" in (await reply(bad))["error"]["message"]


def test_after_a_crash_each_victim_is_retried_alone(gate):
    @run
    async def _():
        async with deployed(lanes=2) as (_, submit):
            held = [submit(f"await {gate}") for _ in range(2)]
            a, poison, b = map(submit, ["a", "crash", "b"])
            gate.touch()
            with pytest.raises(WorkerLost, match="exited with status 3"):
                await poison.result
            assert [(await reply(queued))["batch"] for queued in (a, b)] == [["a"], ["b"]]
            assert [(await queued.result).status for queued in held] == [200, 200]


def test_cancellation_reaches_a_request_that_is_running(gate):
    @run
    async def _():
        async with deployed() as (deployment, submit):
            endless, following = submit(f"await {gate}"), submit("next")
            deployment.abandon(endless, Cancelled("the client left"))
            assert (await reply(following))["text"] == "next"
            assert isinstance(endless.result.exception(), Cancelled)


def test_a_long_request_that_makes_progress_is_not_taken_for_hung(gate):
    @run
    async def _():
        async with deployed(hang_timeout=0.5) as (_, submit):
            queued = submit(f"await {gate}")
            await asyncio.sleep(2)
            gate.touch()
            assert (await queued.result).status == 200
            assert not queued.is_suspect


@pytest.mark.parametrize("workers", [1, 2])
def test_in_any_mix_each_request_gets_its_own_outcome(workers):
    @run
    async def _():
        chance = random.Random(workers)
        async with deployed(lanes=2, workers=workers) as (deployment, submit):
            queued_requests, abandoned = {}, set()
            for n in range(600):
                text = f"{chance.choices(['say', 'raise', 'crash'], [200, 5, 1])[0]} {n}"
                queued_requests[text] = submit(text)
                if (
                    chance.random() < 0.1
                    and not queued_requests[victim := chance.choice(list(queued_requests)[-8:])].result.done()
                ):
                    deployment.abandon(queued_requests[victim], Cancelled("the client left"))
                    abandoned.add(victim)
                await asyncio.sleep(chance.choice([0, 0, 0.001]))
            for text, queued in queued_requests.items():
                try:
                    outcome = (await reply(queued)).get("text", "error")
                except HaizenError as error:
                    outcome = type(error)
                expected = {"say": text, "raise": "error", "crash": WorkerLost}[text.split()[0]]
                assert outcome == (Cancelled if text in abandoned else expected)
