"""What all of Vertex AI's resources share: names, times, lists and long-running operations."""

import datetime
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from haizen.core.errors import BadInput, HaizenError, NotFound, SetupError
from haizen.host.log import log
from haizen.platforms.vertex.common import rpc_status
from haizen.server.control.control import Control
from haizen.server.control.durable_tasks import DurableTasks
from haizen.server.state.base import StateUnavailable
from haizen.server.transport.calls import HttpCall

Json = dict[str, Any]
PARENT = "/v1/projects/{project}/locations/{location}"
_OPERATION = "vertex.operation"
_OPERATIONS_KEPT = 1000


class FailedPrecondition(BadInput):
    code = "failed_precondition"


def parent_of(call: HttpCall) -> str:
    """Echoes the request's project and location, which all lead to the same resources."""
    return f"projects/{call.parts['project']}/locations/{call.parts['location']}"


def new_id() -> str:
    return str(10**17 + secrets.randbelow(9 * 10**17))


def id_in(name: str) -> str:
    return name.rpartition("/")[2]


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


def typed(message: str, fields: Json) -> Json:
    package = "google.protobuf" if message == "Empty" else "google.cloud.aiplatform.v1"
    return {"@type": f"type.googleapis.com/{package}.{message}", **fields}


class Operations:
    """Long-running operations. Each is stored before it is acknowledged, so it survives a restart."""

    def __init__(self, control: Control) -> None:
        self._store = control.store
        # Maps a kind to its function, which takes an operation's id and request and must be idempotent.
        self.workers: dict[str, Callable[[str, Json], Awaitable[Json]]] = {}
        self._unsaved: dict[str, Json] = {}
        self._durable_tasks = DurableTasks(control, "operation", self._unfinished, self._run)

    @staticmethod
    def finished(resource: str, response: Json) -> Json:
        """Returns an operation that is already done. It is not stored, since clients do not poll those."""
        return {"name": f"{resource}/operations/{new_id()}", "done": True, "response": response}

    async def start(self, resource: str, kind: str, request: Json) -> Json:
        id_ = new_id()
        operation = {"name": f"{resource}/operations/{id_}", "done": False}
        await self._store.add(_OPERATION, id_, operation | {"kind": kind, "request": request})
        self._durable_tasks.start(id_)
        return operation

    async def get(self, call: HttpCall) -> Json:
        id_ = call.parts["id"]
        if not (found := self._unsaved.get(id_) or self._store.get(_OPERATION, id_, Json)):
            raise NotFound(f"there is no operation {id_[:100]!r}")
        return {name: value for name, value in found.items() if name not in ("kind", "request")}

    def _unfinished(self) -> dict[str, Json]:
        stored = self._store.all(_OPERATION, Json) | self._unsaved
        return {id_: operation for id_, operation in stored.items() if not operation["done"]}

    async def _run(self, id_: str, operation: Json) -> None:
        try:
            outcome = {"response": await self.workers[operation["kind"]](id_, operation["request"])}
        except StateUnavailable:
            raise
        except HaizenError as error:
            code = 9 if isinstance(error, SetupError | FailedPrecondition) else rpc_status(error.status)[1]
            outcome = {"error": {"code": code, "message": str(error)}}
        done = {"name": operation["name"], "done": True} | outcome
        try:
            await self._store.update(_OPERATION, id_, Json, lambda _: done)
            finished = [each for each, stored in self._store.all(_OPERATION, Json).items() if stored["done"]]
            for each in finished[:-_OPERATIONS_KEPT]:
                await self._store.remove(_OPERATION, each)
        except StateUnavailable:
            raise
        except HaizenError as error:
            self._unsaved[id_] = done
            log.warning(error)
