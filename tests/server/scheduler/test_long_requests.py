"""A long request lets short ones pass, with real workers."""

import asyncio
import contextlib
import json

import pytest
import uvloop
from support import HELPERS

from haizen.app.build import build_server
from haizen.core.errors import Cancelled
from haizen.core.messages import JSON_TYPE, Request
from haizen.core.predictor import Launch
from haizen.core.settings import MB, Limits
from haizen.host import cpu
from haizen.server.scheduler.config import ServerConfig


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))
    monkeypatch.setattr(cpu, "cores", lambda: 2)


@contextlib.asynccontextmanager
async def deployed(lanes, is_user_code=False):
    server = build_server(ServerConfig(Limits()))
    deployment = server.add("m").deployment

    def submit(text, count=1, padding=0):
        body = json.dumps({"instances": [text] * count}).encode() + b" " * padding
        return deployment.submit(Request(body, [JSON_TYPE]), 30)

    try:
        launch = Launch("scripted", {"max_batch": 4}, lanes, is_user_code=is_user_code)
        await server.start_workers(deployment, launch, None)
        yield deployment, submit
        assert deployment.batches_running == deployment.budget.in_use == 0
    finally:
        await server.stop()


async def answers(queued):
    return json.loads((await queued.result).body)["predictions"]


@pytest.mark.parametrize(
    ("lanes", "size"), [(1, {"count": 20}), (4, {"count": 20}), (1, {"padding": 2 * MB})]
)
def test_short_requests_pass_long_ones_that_run_and_that_wait(tmp_path, lanes, size):
    async def main():
        async with deployed(lanes) as (deployment, submit):
            long = [submit(f"await {tmp_path}/open", **size) for _ in range(7)]
            for text in "abc":
                assert [each["batch"] for each in await answers(submit(text))] == [[text]]
            assert not any(queued.result.done() for queued in long)
            assert deployment.queue.waiting() == long[min(lanes, 2) :]
            deployment.abandon(long.pop(), Cancelled("the client left"))
            (tmp_path / "open").touch()
            assert [len(await answers(queued)) for queued in long] == [size.get("count", 1)] * 6

    uvloop.run(main())


def test_a_short_request_does_not_wait_for_a_long_one_that_was_taken_into_its_batch(tmp_path):
    async def main():
        async with deployed(1) as (_, submit):
            first, long, short = submit("first"), submit(f"await {tmp_path}/open", 20), submit("short")
            assert (await answers(short))[0]["batch"] == ["short"]
            (tmp_path / "open").touch()
            assert [len(await answers(queued)) for queued in (first, long)] == [1, 20]

    uvloop.run(main())


def test_users_code_is_never_entered_by_a_second_thread(tmp_path):
    async def main():
        async with deployed(1, is_user_code=True) as (deployment, submit):
            long, short = submit(f"await {tmp_path}/open", 20), submit("short")
            await asyncio.sleep(0.3)
            assert deployment.queue.waiting() == [short]
            (tmp_path / "open").touch()
            assert [len(await answers(queued)) for queued in (long, short)] == [20, 1]

    uvloop.run(main())
