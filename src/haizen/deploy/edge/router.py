"""Carry each message along the subscriptions that it matches."""

import asyncio
import functools
import time
import zlib
from collections.abc import Callable, Mapping

from haizen.core.errors import HaizenError, NotReady, Overloaded
from haizen.core.messages import Request, Result, error_result
from haizen.deploy.edge.cameras import frame_after
from haizen.deploy.edge.group import BROKER, SHADOW, Subscription, Workload
from haizen.deploy.edge.receipts import Receipt
from haizen.deploy.edge.replies import MOST_WAITING, Replies
from haizen.deploy.edge.topics import reply_topic, wildcards_in
from haizen.deploy.edge.unit import Unit
from haizen.platforms.greengrass.front.shadows import Shadows
from haizen.platforms.greengrass.messages import invocation


class Router:
    def __init__(
        self, workload: Workload, units: Mapping[str, Unit], replies: Replies, shadows: Shadows
    ) -> None:
        self._workload, self._units, self._replies, self._shadows = workload, units, replies, shadows
        # Maps a topic and a checksum to the functions that published that message.
        self._echoes: dict[tuple[str, int], list[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def route(
        self,
        source: str,
        topic: str,
        payload: bytes,
        refusal: HaizenError | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        """Delivers a message to each subscription that it matches.

        Raises a HaizenError if it is bound for the broker and cannot be sent. If `refusal` is given, no model
        or function is called, and that error is the reply.

        `receipt` is held until each answer is in the spool.
        """
        reached, author = set(), self._author_of(topic, payload) if source == BROKER else None
        for each in self._workload.subscriptions:
            wildcards = wildcards_in(each.topic, topic) if each.source == source else None
            if wildcards is None or each.to == author or (each.to, each.reply) in reached:
                continue
            reached.add((each.to, each.reply))
            if each.to == BROKER:
                self._publish(source, topic, payload)
            elif each.to == SHADOW:
                self.announce([] if refusal else self._shadows.on_message(topic, payload))
            elif fill := self._replies.reserve(
                each, each.to, each.reply and reply_topic(each.reply, topic, wildcards), receipt or Receipt()
            ):
                if refusal:
                    fill(error_result(refusal))
                else:
                    self.ask(each.to, self._request(each.to, topic, payload), fill)
        if not reached and source in self._workload.functions and self._workload.unmatched == BROKER:
            self._publish(source, topic, payload)

    def check_room(self, function: str, topic: str, payload: bytes) -> None:
        """Raises a HaizenError if the spool would drop an older message for this one."""
        own = (each for each in self._workload.subscriptions if each.source == function)
        ends = {each.to for each in own if wildcards_in(each.topic, topic) is not None}
        if BROKER in (ends or {self._workload.unmatched}) and not self._replies.has_room(topic, payload):
            raise Overloaded("the spool is full (spool_mb), so the message was not published")

    def _publish(self, source: str, topic: str, payload: bytes) -> None:
        """Publishes a message and remembers its author, so that the broker's echo is not delivered to that
        function, which might answer it for ever.
        """
        self._replies.send(topic, payload, ())
        to_it = (each for each in self._workload.subscriptions if each.source == BROKER and each.to == source)
        if any(wildcards_in(each.topic, topic) is not None for each in to_it):
            self._echoes.setdefault((topic, zlib.crc32(payload)), []).append(source)
            if len(self._echoes) > MOST_WAITING:
                del self._echoes[next(iter(self._echoes))]

    def _author_of(self, topic: str, payload: bytes) -> str | None:
        if not self._echoes or not (authors := self._echoes.get(key := (topic, zlib.crc32(payload)))):
            return None
        return (authors if len(authors) > 1 else self._echoes.pop(key)).pop(0)

    def announce(self, messages: list[tuple[str, bytes]]) -> None:
        for topic, payload in messages:
            try:
                self.route(SHADOW, topic, payload)
            except HaizenError as error:
                self._replies.log_throttle.warn(f"cannot publish a shadow's change: {error}", SHADOW)

    def _request(self, to: str, topic: str, payload: bytes) -> Request:
        return invocation(payload, topic) if to in self._workload.functions else Request(payload, [])

    def ask(
        self, name: str, request: Request, then: Callable[[Result], object] | None = None
    ) -> "asyncio.Task[None]":
        then = then or functools.partial(self._replies.publish, name, None)
        self._tasks.add(task := asyncio.create_task(self._answer(name, request, then)))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, name: str, request: Request, then: Callable[[Result], object]) -> None:
        result = None
        try:
            result = await self._units[name].ask(request)
        finally:  # An unfilled place in the queue would block every later reply.
            then(result or error_result(NotReady(f"{name} was stopped")))

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._tasks and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left)

    async def follow_a_camera(self, subscription: Subscription) -> None:
        """Sends a camera's frames one at a time, so that each is the newest when it is sent."""
        name, to, topic = subscription.source, subscription.to, subscription.topic or subscription.source
        reply = subscription.reply and reply_topic(subscription.reply, topic, [])
        fps, taken_at, is_failing = self._workload.cameras[name].fps, 0, False
        while True:
            frame, taken_at = await frame_after(self._units[name], taken_at)
            started = time.monotonic()
            if frame.status == 200:
                publish = functools.partial(self._replies.publish, to, reply)
                await asyncio.wait([self.ask(to, self._request(to, topic, frame.body), publish)])
            elif not is_failing:
                self._replies.publish(name, reply, frame)
            is_failing = frame.status != 200
            pause = 1 if is_failing else 1 / fps if fps else 0
            await asyncio.sleep(max(0, started + pause - time.monotonic()))
