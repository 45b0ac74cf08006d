"""The front's end of a worker, with a fault that only a network can cause."""

import asyncio
import socket
from unittest.mock import Mock

from support import HELPERS

from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.server.scheduler.local_process import LocalProcess
from haizen.server.scheduler.worker import Worker


class BehindAFirewall(LocalProcess):
    """The front's end of its lane can be closed without the worker hearing of it."""

    async def spawn(self, output):
        spawned = await super().spawn(output)
        self.real_lane, *others = spawned.sockets
        lane, self.firewall = socket.socketpair()
        return spawned._replace(sockets=[lane, *others])


def test_a_worker_whose_lane_is_reset_is_ended(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))

    async def cause():
        process = BehindAFirewall(Launch("scripted", {"max_batch": 1}), Limits())
        worker = Worker(process, lambda *_: None, lambda _: None)
        await worker.start(Mock())
        process.firewall.close()
        try:
            async with asyncio.timeout(60):
                return await worker.ended()
        finally:
            await worker.stop()
            process.real_lane.close()

    assert asyncio.run(cause()) == "lost a connection"
