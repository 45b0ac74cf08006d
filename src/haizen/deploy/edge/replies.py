"""Publishes replies in the order of their messages, since only that order says which each answers."""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, error_result, notices_in
from haizen.deploy.edge.connection import MOST_UNACKNOWLEDGED, UserProperties
from haizen.deploy.edge.receipts import Receipt, Release
from haizen.host.log import LogThrottle

Send = Callable[[str, bytes, UserProperties], bool]  # It returns False if the message is lost.

MOST_WAITING = MOST_UNACKNOWLEDGED


@dataclass(slots=True)
class _Place:
    name: str
    topic: str | None
    release: Release
    result: Result | None = None


class Replies:
    def __init__(self, send: Send, has_room: Callable[[str, bytes], bool]) -> None:
        self.send, self.has_room, self.log_throttle = send, has_room, LogThrottle(quiet_seconds=10)
        self._lines: defaultdict[Hashable, deque[_Place]] = defaultdict(deque)

    def reserve(
        self, key: Hashable, name: str, topic: str | None, receipt: Receipt
    ) -> Callable[[Result], None] | None:
        """Reserves the next place in the queue of `key`, and returns the function that fills it with a
        result. Returns None if that queue is full.
        """
        if not topic:
            release = receipt.hold()
            return lambda result: release(self.publish(name, None, result))
        if len(line := self._lines[key]) >= MOST_WAITING:
            self.log_throttle.warn(
                f"{name}: {MOST_WAITING:,} replies wait for one, so messages are ignored", name
            )
            return None
        line.append(place := _Place(name, topic, receipt.hold()))

        def fill(result: Result) -> None:
            place.result = result
            while line and (ready := line[0].result):
                first = line.popleft()
                first.release(self.publish(first.name, first.topic, ready))

        return fill

    def publish(self, name: str, topic: str | None, result: Result) -> bool:
        """Returns False if the reply is lost because the spool could not be written."""
        if result.status >= 500 or (result.status >= 400 and not topic):
            self.log_throttle.warn(cause := f"{name}: {message_of(result)}", cause)
        if not topic or not result.body:
            return True
        notices = [
            (key.decode(), value.decode(errors="replace")) for key, value in notices_in(result.headers)
        ]
        for key, value in notices:  # Notices are logged too, since MQTT 3.1.1 cannot carry them.
            self.log_throttle.warn(
                f"{name}: an answer to {topic} has the notice {key}: {value}", f"{name} {key}"
            )
        try:
            return self.send(topic, result.body, notices)
        except HaizenError as error:
            self.log_throttle.warn(f"{name}: cannot publish an answer: {error}", name)
            with contextlib.suppress(HaizenError):
                return self.send(topic, error_result(error).body, ())
        return True


def message_of(result: Result) -> str:
    """Returns an error reply's message, or the start of its body if a handler used its own format."""
    try:
        return str(json.loads(result.body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return repr(result.body[:200])[2:-1]
