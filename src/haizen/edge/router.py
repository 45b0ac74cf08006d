"""Carry each message along the subscriptions that it matches."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, error_result
from haizen.edge.cameras import frame_after
from haizen.edge.complaints import Complaints
from haizen.edge.group import BROKER, SHADOW, Subscription, Workload
from haizen.edge.topics import reply_topic, wildcards_in
from haizen.edge.unit import Unit
from haizen.platforms.greengrass.front.shadows import Shadows
from haizen.platforms.greengrass.wire import invocation

Send = Callable[[str, bytes], None]


class Router:
    def __init__(self, workload: Workload, units: Mapping[str, Unit], send: Send, shadows: Shadows) -> None:
        self._workload, self._units, self._send, self._shadows = workload, units, send, shadows
        self._tasks: set[asyncio.Task[Any]] = set()
        self._latest: dict[Subscription, asyncio.Task[None]] = {}
        self._complaints = Complaints()

    def route(self, source: str, topic: str, payload: bytes) -> None:
        """Raises a HaizenError if it is bound for the broker and cannot go."""
        reached = set()
        for each in self._workload.subscriptions:
            wildcards = wildcards_in(each.topic, topic) if each.source == source else None
            if wildcards is None or (each.to, each.reply) in reached:
                continue
            reached.add((each.to, each.reply))
            if each.to == BROKER:
                self._send(topic, payload)
            elif each.to == SHADOW:
                self.announce(self._shadows.on_message(topic, payload))
            else:
                reply = each.reply and reply_topic(each.reply, topic, wildcards)
                self._latest[each] = self.start(
                    self._answer(each.to, topic, payload, reply, self._latest.get(each))
                )
        if not reached and source in self._workload.functions and self._workload.unmatched == BROKER:
            self._send(topic, payload)

    def announce(self, messages: list[tuple[str, bytes]]) -> None:
        for topic, payload in messages:
            try:
                self.route(SHADOW, topic, payload)
            except HaizenError as error:
                self._complaints.say(SHADOW, f"cannot publish a shadow's change: {error}")

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._tasks and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left)

    async def _answer(
        self,
        to: str,
        topic: str,
        payload: bytes,
        reply: str | None,
        earlier: "asyncio.Task[None] | None" = None,
    ) -> None:
        request = invocation(payload, topic) if to in self._workload.functions else Request(payload, [])
        result = await self._units[to].ask(request)
        if reply and earlier and not earlier.done():  # A reply's place is all that says what it answers.
            await asyncio.wait([earlier])
        self.reply(to, reply, result)

    def reply(self, name: str, topic: str | None, result: Result) -> None:
        if result.status >= 500 or (result.status >= 400 and not topic):
            self._complaints.say(cause := f"{name}: {message_of(result)}", cause)
        if not topic or not result.body:
            return
        try:
            self._send(topic, result.body)
        except HaizenError as error:
            self._complaints.say(name, f"{name}: cannot publish an answer: {error}")
            with contextlib.suppress(HaizenError):
                self._send(topic, error_result(error).body)

    async def follow_a_camera(self, subscription: Subscription) -> None:
        """One frame at a time, so that each is the newest when its turn comes."""
        name, topic = subscription.source, subscription.topic or subscription.source
        reply = subscription.reply and reply_topic(subscription.reply, topic, [])
        fps, taken_at, is_failing = self._workload.cameras[name].fps, 0, False
        while True:
            frame, taken_at = await frame_after(self._units[name], taken_at)
            started = time.monotonic()
            if frame.status == 200:
                await asyncio.wait([self.start(self._answer(subscription.to, topic, frame.body, reply))])
            elif not is_failing:
                self.reply(name, reply, frame)
            is_failing = frame.status != 200
            pause = 1 if is_failing else 1 / fps if fps else 0
            await asyncio.sleep(max(0, started + pause - time.monotonic()))


def message_of(result: Result) -> str:
    """A handler may have its own form for errors."""
    try:
        return str(json.loads(result.body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return repr(result.body[:200])[2:-1]
