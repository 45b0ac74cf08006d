"""A batch spreads over idle lanes and gives them back, with real workers."""

import asyncio
import contextlib
import json

import pytest
import uvloop
from support import HELPERS

from haizen.app.build import build_server
from haizen.core.errors import Cancelled, WorkerLost
from haizen.core.messages import JSON_TYPE, Request
from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.host import cpu
from haizen.server.scheduler.config import ServerConfig


class Models:
    """Two models that share a budget of cores. A piece of a request waits for the file of its name."""

    def __init__(self, folder, own, other):
        self._folder, self.own, self.other = folder, own, other

    def submit(self, texts, deployment=None):
        return (deployment or self.own).submit(Request(json.dumps(texts).encode(), [JSON_TYPE]), 60)

    def spread(self, names):
        return self.submit([f"spread {self._folder / name}" for name in names])

    def finish(self, names):
        for name in names:
            (self._folder / name).touch()

    async def have_started(self, names):
        """Waits for these pieces, and checks that no other has started."""
        async with asyncio.timeout(30):
            while not all((self._folder / f"{name}.started").exists() for name in names):
                await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        assert {file.stem for file in self._folder.glob("*.started")} == set(names)


@pytest.fixture
def models(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))

    @contextlib.asynccontextmanager
    async def started(cores, has_another=False, batch_bytes=None, max_batch=4, **limits):
        monkeypatch.setattr(cpu, "cores", lambda: cores)
        server = build_server(ServerConfig(Limits(**limits)))
        own, other = (server.add(name).deployment for name in ("own", "other"))
        launch = Launch("scripted", {"max_batch": max_batch, "batch_bytes": batch_bytes}, cores)
        try:
            for each in (own, other)[: 1 + has_another]:
                await server.start_workers(each, launch, None)
            yield Models(tmp_path, own, other)
            async with asyncio.timeout(30):
                while any(each.free_lanes < cores for each in own.pool.ready):
                    await asyncio.sleep(0.005)
            assert (own.batches_running, own.budget.in_use, own.budget.lending.borrowers) == (0, 0, {})
        finally:
            await server.stop()

    return started


async def answers(queued):
    return json.loads((await queued.result).body)["predictions"]


def test_a_request_uses_the_idle_cores_and_yields_them_to_any_model(models, tmp_path):
    async def main():
        async with models(3, has_another=True) as served:
            large = served.spread("abcdefgh")
            await served.have_started("abc")
            # Every lane is in the middle of a piece, and a short request still does not wait.
            assert (await answers(served.submit(["short"])))[0]["batch"] == ["short"]
            others = [served.submit([f"await {tmp_path}/other"], served.other) for _ in range(2)]
            # A cancellation follows the recalls on their socket, so its effect shows that they have arrived.
            served.own.abandon(last := served.submit([f"await {tmp_path}/never"]), Cancelled("it left"))
            assert last.result.exception()
            while served.own.batches_running > 1:
                await asyncio.sleep(0.005)
            served.finish("abc")
            await served.have_started("abcd")
            served.finish(["other"])
            await asyncio.gather(*map(answers, others))
            await served.have_started("abcdef")
            served.finish("defgh")
            found = await answers(large)
            assert len({each["thread"] for each in found}) == 3
            assert not any(each["alone"] for each in found)

    uvloop.run(main())


def test_a_waiting_request_gets_its_lane_back_and_a_failure_stays_with_its_own(models):
    async def main():
        async with models(2) as served:
            failing = served.spread(["a", "raise", *"bcde"])
            await served.have_started(["a", "raise"])
            waiting = served.spread("vwxyz")
            served.finish(["raise"])
            await served.have_started(["a", "raise", "v"])
            served.finish("a")
            assert b"as ordered" in (await failing.result).body
            await served.have_started(["a", "raise", "v", "w"])
            # Both lanes stop working for a client that has left.
            served.own.abandon(waiting, Cancelled("the client left"))
            with pytest.raises(Cancelled):
                await waiting.result

    uvloop.run(main())


def test_a_piece_that_hangs_on_a_lent_lane_fails_its_request_without_a_retry(models):
    async def main():
        async with models(2, hang_timeout=1) as served:
            hanging = served.spread(["a", "hang"])
            await served.have_started(["a", "hang"])
            served.finish("a")
            with pytest.raises(WorkerLost, match="was running this request made no progress"):
                await hanging.result

    uvloop.run(main())


def test_text_batches_are_shared_among_the_lanes_and_bounded_in_bytes(models, tmp_path):
    async def main():
        async with models(2, batch_bytes=1000, max_batch=64) as served:

            async def batch_sizes(gate, texts):
                busy = [served.submit([f"await {tmp_path / gate}"]) for _ in range(2)]
                waiting = [served.submit([text]) for text in texts]
                served.finish([gate])
                await asyncio.gather(*map(answers, busy))
                return [len((await answers(queued))[0]["batch"]) for queued in waiting]

            assert (await batch_sizes("short", ["query"] * 30))[0] == 11
            assert set(await batch_sizes("long", ["p" * 400] * 30)) <= {1, 2}
            # A few paragraphs are long even though far more texts would fit in a batch.
            documents = [served.submit([f"await {tmp_path}/documents", *["p" * 200] * 7]) for _ in range(4)]
            assert (await answers(served.submit(["query"])))[0]["batch"] == ["query"]
            served.finish(["documents"])
            assert {len((await answers(queued))[0]["batch"]) for queued in documents} == {1}

    uvloop.run(main())
