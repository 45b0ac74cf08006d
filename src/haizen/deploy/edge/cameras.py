"""The agent's side of a camera."""

import dataclasses

from haizen.core import strict
from haizen.core.messages import Request, Result, header
from haizen.core.predictor import Launch
from haizen.deploy.edge.group import Camera
from haizen.deploy.edge.unit import LIMITS, Unit
from haizen.server.scheduler.server import Server

NOTHING_NEW = 204
TAKEN_AT = b"taken-at"
_CALLERS_AT_ONCE = 8


def camera_unit(server: Server, name: str, camera: Camera) -> Unit:
    arguments = {"camera": strict.plain(camera)}
    launch = Launch("camera", arguments, _CALLERS_AT_ONCE, is_user_code=True)
    limits = dataclasses.replace(LIMITS, load_timeout=60, timeout=30)
    return Unit(server, name, limits, lambda deployment: server.start_workers(deployment, launch, None))


async def frame_after(camera: Unit, taken_at: int) -> tuple[Result, int]:
    """Waits for a frame later than `taken_at`, or for a failure, and returns it with its time."""
    while (result := await camera.ask(Request(b"%d" % taken_at, [], codec="verbatim"))).status == NOTHING_NEW:
        pass
    return result, int(header(result.headers, TAKEN_AT) or taken_at)
