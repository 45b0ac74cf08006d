"""The two ways to run a step: in the pipeline's own worker (Fused), or in separate workers (Separate)."""

import functools
import queue
import select
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from haizen.core.bare_graph import IN_A_STEP, advise_on_raw_input
from haizen.core.errors import Cancelled, HaizenError, NotReady
from haizen.core.predictor import Call, Description, Predictor
from haizen.host.sockets import short_path
from haizen.runtime import framing
from haizen.runtime.pipelines.graph import Node
from haizen.runtime.pipelines.packing import error_in, pack, unpack
from haizen.runtime.pipelines.values import instance_of, value_of
from haizen.runtime.python.detaching import detach
from haizen.runtime.worker.batch_trace import BATCH_TRACE

_POLL_SECONDS = 0.1
_ITEMS_AT_ONCE = 64  # The most items of one list that are queued at a separate step at once.


@dataclass(slots=True)
class Asker:
    """The request that a step works for."""

    is_wanted: Callable[[], bool]
    notices: dict[str, str]
    alone: bool = True


class Runner(Protocol):
    description: Description
    width: int  # How many requests the runner can work on at once.

    def run(self, items: Sequence[Any], parameters: Mapping[str, Any], asker: Asker) -> list[Any]:
        """Returns a value for each item.

        An error caused by one item must be a HaizenError whose `item` attribute is that item's position.
        """
        ...


def _at(error: HaizenError, position: int) -> HaizenError:
    error.__dict__["item"] = position
    return error


@functools.cache
def _room_for(code: int, width: int) -> "threading.Lock | threading.Semaphore":
    return threading.Lock() if width == 1 else threading.Semaphore(width)


class Fused:
    def __init__(self, node: Node, predictor: Predictor, lanes: int) -> None:
        self._predictor, self._keeps_bytes = predictor, node.keeps_bytes
        self.description = description = predictor.description
        self.width = description.lanes or lanes
        self._signature = description.signatures[0]
        self._is_user_code = bool(node.launch and node.launch.is_user_code)
        # Steps that use the same function share one concurrency limit.
        self._room = _room_for(id(getattr(predictor, "function", predictor)), self.width)

    def run(self, items: Sequence[Any], parameters: Mapping[str, Any], asker: Asker) -> list[Any]:
        # Polling `is_wanted` counts as progress, so waiting here is not reported as a hang. If the step is
        # stuck, the lane that is running it reports that.
        while not self._room.acquire(timeout=_POLL_SECONDS):
            if not asker.is_wanted():
                raise Cancelled("the client left")
        try:
            size, values = self.description.max_batch, []
            for start in range(0, len(items), size):
                values += self._group(items[start : start + size], start, parameters, asker)
            return values
        finally:
            self._room.release()

    def _group(
        self, items: Sequence[Any], start: int, parameters: Mapping[str, Any], asker: Asker
    ) -> list[Any]:
        signature = self._signature
        try:
            instances = [instance_of(each, signature) for each in items]
            call = Call(signature, instances, parameters, asker.is_wanted, asker.notices)
            (answers,) = self._predictor.predict([call], asker.alone)
            if isinstance(answers, Exception):
                raise answers
            for position in range(len(answers)) if self._is_user_code else ():
                detach(answers, position, items)
            return [value_of(each, signature, self._keeps_bytes) for each in answers]
        except HaizenError as error:
            if len(items) == 1 or self.description.retry == "never":
                advise_on_raw_input(error, self.description, IN_A_STEP)
                raise _at(error, start) if len(items) == 1 else error from None
        return [self._group([each], start + n, parameters, asker)[0] for n, each in enumerate(items)]


class Separate:
    def __init__(self, node: Node, description: Description, width: int, link: str) -> None:
        self.description, self.width = description, width
        self._node, self._link = node, link
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()

    def run(self, items: Sequence[Any], parameters: Mapping[str, Any], asker: Asker) -> list[Any]:
        values: list[Any] = []
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            group = items[start : start + _ITEMS_AT_ONCE]
            bodies = [pack([each, parameters, self._node.keeps_bytes]) for each in group]
            for status, body in self._ask(bodies, asker):
                if status != 200:
                    raise _at(error_in(status, body), len(values))
                value, notices = unpack(body)
                values.append(value)
                asker.notices.update(notices)
        return values

    def _ask(self, bodies: list[bytes], asker: Asker) -> Any:
        """Sends the bodies to the step through the front, and waits for the replies.

        Closing the connection cancels the work.
        """
        connection, batch_trace = self._connection(), BATCH_TRACE.get()
        try:
            connection.sendall(
                framing.frame((self._node.name, bodies, batch_trace.ticket if batch_trace else 0))
            )
            waiting = select.poll()
            waiting.register(connection, select.POLLIN)
            while not waiting.poll(_POLL_SECONDS * 1000):
                if not asker.is_wanted():
                    raise Cancelled("the client left")
            with connection.makefile("rb") as stream:
                if (replies := next(framing.read_frames(stream), None)) is None:
                    raise NotReady("it is shutting down")
        except BaseException:
            connection.close()
            raise
        self._idle.put(connection)
        return replies

    def _connection(self) -> socket.socket:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            connection = socket.socket(socket.AF_UNIX)
        with short_path(self._link) as address:
            connection.connect(address)
        return connection
