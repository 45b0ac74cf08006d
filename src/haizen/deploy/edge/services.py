"""What a function's `greengrasssdk` and `camera` ask of the agent."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput, HaizenError, NotFound, NotReady
from haizen.core.strict import hint
from haizen.deploy.edge.cameras import frame_after
from haizen.deploy.edge.group import Workload
from haizen.deploy.edge.replies import message_of
from haizen.deploy.edge.router import Router
from haizen.deploy.edge.topics import BrokerLimits
from haizen.deploy.edge.unit import Unit
from haizen.platforms.greengrass.front.shadows import Shadows
from haizen.platforms.greengrass.messages import function_name, invocation
from haizen.runtime import framing

_FIRST_FRAME_SECONDS = 10


class Services:
    def __init__(
        self, caller: str, workload: Workload, units: Mapping[str, Unit], router: Router, shadows: Shadows
    ) -> None:
        self._caller, self._workload, self._units = caller, workload, units
        self._router, self._shadows = router, shadows

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        operations: dict[str, Any] = {
            "publish": self._publish, "invoke": self._invoke, "shadow": self._shadow, "photo": self._photo,
        }  # fmt: skip
        buffer = bytearray()
        with contextlib.suppress(ConnectionError, asyncio.CancelledError), contextlib.closing(writer):
            while chunk := await reader.read(1 << 20):
                buffer += chunk
                for operation, arguments in framing.take_frames(buffer):
                    try:
                        outcome = True, await operations[operation](*arguments)
                    except HaizenError as error:
                        outcome = False, str(error)
                    writer.write(framing.frame(outcome))
                    await writer.drain()

    async def _publish(self, topic: str, payload: bytes, is_all_or_nothing: bool) -> None:
        BrokerLimits().check_message(topic)
        if is_all_or_nothing:
            self._router.check_room(self._caller, topic, payload)
        self._router.route(self._caller, topic, payload)

    async def _invoke(
        self, given: str, payload: bytes, context: dict[str, Any], waits: bool
    ) -> tuple[bytes, str]:
        """Returns the function's reply, and Lambda's error type, which is empty on success."""
        name, functions = function_name(given), self._workload.functions
        if name not in functions:
            raise NotFound(f"the group has no function {name[:100]!r}; {hint(name, functions, 'functions')}")

        request = invocation(payload, None, context)
        if not waits:
            self._router.ask(name, request)
            return b"", ""
        if (result := await self._units[name].ask(request)).status < 400:
            return result.body, ""
        return json.dumps({"errorMessage": message_of(result)}).encode(), "Unhandled"

    async def _shadow(self, verb: str, thing: str, payload: bytes) -> bytes:
        answer, announcements = self._shadows.act(verb, thing, payload)
        self._router.announce(announcements)
        return answer

    async def _photo(self) -> bytes:
        cameras, name = list(self._workload.cameras), self._workload.functions[self._caller].camera
        if not name and len(cameras) != 1:
            advice = f"name one in functions.{self._caller}.camera" if cameras else "add one under `cameras`"
            raise BadInput(f"the group has {len(cameras) or 'no'} cameras; {advice}")
        name = name or cameras[0]
        seconds = min(_FIRST_FRAME_SECONDS, self._workload.functions[self._caller].timeout / 2)
        try:
            async with asyncio.timeout(seconds):
                frame, _ = await frame_after(self._units[name], 0)
        except TimeoutError:
            raise NotReady(f"the camera {name} has given no picture") from None
        if frame.status != 200:
            raise NotReady(message_of(frame))
        return frame.body
