"""`haizen edge --check`: what can be known of a group without running it."""

import contextlib
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.connection import Connection
from haizen.deploy.edge.fleet.release import public_keys
from haizen.deploy.edge.group import Group
from haizen.deploy.edge.group_file import on_this_device


async def check(group: Group, broker: Broker, base: Path) -> None:
    def existing(path: str, noun: str = "file or folder") -> str:
        if not Path(path).exists():
            raise SetupError(f"there is no {noun} at {path}")
        return path

    workload = on_this_device(group, group.name, base)
    workload.with_files(existing)
    for camera in workload.cameras.values():
        if camera.source.startswith("/"):
            existing(camera.source, "camera, video or folder")
    public_keys(group.fleet.keys if group.fleet else ())
    with contextlib.closing(Connection(broker, group.name, keeps_session=group.keep_session)) as connection:
        # Queued messages are left unacknowledged, so that the agent still receives them later.
        connection.on_delivery = lambda delivery: None
        await connection.open()
        # A retained message would stay in the session too, and the agent would answer it twice.
        await connection.subscribe(workload.patterns, wants_retained=False)
