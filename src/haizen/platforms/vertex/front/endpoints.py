"""Vertex AI's endpoints are haizen's, and a deployed model's id is its version's number."""

import functools
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from haizen.core.errors import BadInput, Conflict, NotFound
from haizen.core.model_spec import ModelSpec
from haizen.core.specs import Percent
from haizen.platforms.vertex.front.lists import listed
from haizen.platforms.vertex.front.models import MODEL_LABEL, STOPPED_LABEL, Models, deployed_on, spec_of
from haizen.platforms.vertex.front.resources import (
    FailedPrecondition,
    Json,
    Operations,
    new_id,
    parent_of,
    timestamp,
    typed,
)
from haizen.server.control import changes
from haizen.server.control.control import Control
from haizen.server.control.records import Records
from haizen.server.state.records import EndpointRecord, Snapshot, Traffic, VersionRecord
from haizen.server.transport.calls import HttpCall

_ENDPOINT, _DEPLOYED, _OPERATION = "vertex.endpoint", "vertex.deployed_model", "vertex.operation"
_MODEL_NAME = "vertex.model_name"
_ECHOED = ("displayName", "description", "labels")
_NEW_MODEL = "0"


class _Deploy(Struct, rename="camel"):
    deployed_model: dict[str, Any]
    traffic_split: dict[str, Percent] = {}


class _Undeploy(Struct, rename="camel"):
    deployed_model_id: str
    traffic_split: dict[str, Percent] = {}


class _Endpoint(Struct, rename="camel"):
    display_name: str = ""
    description: str = ""
    labels: dict[str, str] = {}
    traffic_split: dict[str, Percent] = {}


def answered_by(records: Records, parent: str, name: str, number: int) -> Json:
    """Returns the fields with which a prediction names the model that gave it."""
    record = records.current.get(name)
    labels = next((each.labels for each in record.versions if each.number == number), {}) if record else {}
    return {
        "deployedModelId": str(number),
        "model": f"{parent}/models/{labels.get(MODEL_LABEL, name)}",
        "modelDisplayName": labels.get(_MODEL_NAME, name),
        "modelVersionId": "1",
    }


def _stopped(record: EndpointRecord, deployed: list[int]) -> EndpointRecord:
    """Stops all traffic to an endpoint. Its models stay deployed, and start again with the next split."""
    for number in deployed:
        if not record.numbered(number).model.copy:
            raise FailedPrecondition(
                f"the deployed model {number} could not start again; undeploy it instead"
            )
    record = replace(record, labels=record.labels | {STOPPED_LABEL: deployed})
    return changes.with_traffic(record, Traffic(sticky=record.traffic.sticky))


def _split(record: EndpointRecord, split: dict[str, float], deployed: list[int]) -> EndpointRecord:
    """Applies a traffic split. An omitted model stays deployed at 0, and an empty split keeps weights."""
    if not split and deployed and deployed_on(record) and not record.traffic.running:
        return _stopped(record, deployed)
    record = replace(record, labels={k: v for k, v in record.labels.items() if k != STOPPED_LABEL})
    weights = {number: record.traffic.weights.get(number, 0) for number in deployed}
    if split:
        if unknown := split.keys() - set(map(str, deployed)):
            raise BadInput(f"trafficSplit names {min(unknown)[:40]!r}, which is not a deployed model's id")
        weights = {number: split.get(str(number), 0) for number in deployed}
    elif len(weights) == 1:
        weights = dict.fromkeys(weights, 100)
    shadow = record.traffic.shadow
    if shadow and (shadow.version not in weights or weights[shadow.version] == 100):
        shadow = None
    traffic = replace(record.traffic, weights=weights, shadow=shadow) if weights else Traffic()
    return changes.with_traffic(record, traffic)


class Endpoints:
    def __init__(self, control: Control, models: Models, operations: Operations) -> None:
        self._control, self._rollouts = control, control.rollouts
        self._records = control.records
        self._models, self._operations = models, operations
        operations.workers["deploy"] = self._deploy

    def _deployed_model(self, parent: str, name: str, version: VersionRecord) -> Json:
        model = answered_by(self._records, parent, name, version.number)["model"]
        own = {"id": str(version.number), "model": model, "createTime": timestamp(version.created)}
        return {
            "displayName": version.alias,
            **version.labels.get(_DEPLOYED, {}),
            **own,
            "modelVersionId": "1",
        }

    def _view(self, parent: str, name: str) -> Json:
        view: Json = {"name": f"{parent}/endpoints/{name}", "displayName": name}
        if name not in self._records.current and (live := self._control.server.endpoints.get(name)):
            id_ = str(live.deployment.number)
            return view | {"deployedModels": [{"id": id_}], "trafficSplit": {id_: 100}}
        record = self._records.get(name)
        running = map(record.numbered, deployed_on(record))
        return view | {
            **record.labels.get(_ENDPOINT, {}),
            "createTime": timestamp(record.created),
            "updateTime": timestamp(record.changed or record.created),
            "deployedModels": [self._deployed_model(parent, name, each) for each in running],
            "trafficSplit": _whole_percentages(record.traffic.weights),
        }

    async def create(self, call: HttpCall) -> Json:
        given, name = await call.json(_Endpoint), call.parameters.get("endpointId") or new_id()
        echoed = {key: value for key, value in msgspec.to_builtins(given).items() if key in _ECHOED}

        def new(record: EndpointRecord) -> EndpointRecord:
            if self._records.exists(name):
                raise Conflict(f"there is already an endpoint {name!r}")
            return replace(record, labels={_ENDPOINT: echoed})

        await self._control.change(lambda: self._rollouts.relabel(name, new))
        view = self._view(parent_of(call), name)
        return Operations.finished(view["name"], typed("Endpoint", view))

    async def get(self, call: HttpCall) -> Json:
        self._control.server.check_scope(call.parts["id"])
        return self._view(parent_of(call), call.parts["id"])

    async def list(self, call: HttpCall) -> Json:
        names = self._records.names()
        return listed(call.parameters, "endpoints", [self._view(parent_of(call), name) for name in names])

    async def update(self, call: HttpCall) -> Json:
        given, name = await call.json(_Endpoint), call.parts["id"]
        mask = {each.replace("_", "").lower() for each in call.parameters.get("updateMask", "").split(",")}
        if unknown := mask - {each.lower() for each in (*_ECHOED, "trafficSplit")}:
            raise BadInput(
                f"updateMask takes {', '.join(_ECHOED)} and trafficSplit; got {min(unknown)[:60]!r}"
            )
        echoed = {k: v for k, v in msgspec.to_builtins(given).items() if k in _ECHOED and k.lower() in mask}

        def edit(record: EndpointRecord) -> EndpointRecord:
            if "trafficsplit" in mask:
                split, deployed = given.traffic_split, deployed_on(record)
                record = _split(record, split, deployed) if split else _stopped(record, deployed)
            return replace(
                record, labels=record.labels | {_ENDPOINT: record.labels.get(_ENDPOINT, {}) | echoed}
            )

        await self._control.change(lambda: self._rollouts.change(name, edit))
        return self._view(parent_of(call), name)

    async def delete(self, call: HttpCall) -> Json:
        name = call.parts["id"]
        await self._control.store.refresh()
        if self._view(parent_of(call), name)["deployedModels"]:
            raise FailedPrecondition(f"the endpoint {name} has deployed models; undeploy them first")
        await self._control.change(lambda: self._rollouts.undeploy(name))
        return Operations.finished(parent_of(call), typed("Empty", {}))

    async def deploy(self, call: HttpCall) -> Json:
        given, parent, name = await call.json(_Deploy), parent_of(call), call.parts["id"]
        await self._control.change(lambda: self._rollouts.wait_for_its_source(name))
        id_, model = self._models.stored(str(given.deployed_model.get("model", "")))
        labels = {MODEL_LABEL: id_, _MODEL_NAME: model["displayName"], _DEPLOYED: given.deployed_model}
        request = {"parent": parent, "name": name, "split": given.traffic_split, "labels": labels}
        spec = spec_of(model)
        # This dry run refuses a bad split before the operation starts.
        _with_model(request, "", Snapshot("", spec, None), self._records.get(name))
        resource = f"{parent}/endpoints/{name}"
        return await self._operations.start(resource, "deploy", request | {"spec": spec})

    async def _deploy(self, operation: str, request: Json) -> Json:
        name, rollouts = request["name"], self._rollouts

        def made() -> VersionRecord | None:
            return next(
                (e for e in self._records.get(name).versions if e.labels.get(_OPERATION) == operation), None
            )

        def edit(model: Snapshot, record: EndpointRecord) -> EndpointRecord:
            # Meanwhile the endpoint may have been deleted, or another front may have finished the work.
            return record if made() else _with_model(request, operation, model, record)

        if not made():
            await rollouts.add_model(name, msgspec.convert(request["spec"], ModelSpec), edit)
        version = made()
        assert version
        return typed(
            "DeployModelResponse", {"deployedModel": self._deployed_model(request["parent"], name, version)}
        )

    async def undeploy(self, call: HttpCall) -> Json:
        given, name = await call.json(_Undeploy), call.parts["id"]
        await self._control.change(
            lambda: self._rollouts.change(name, functools.partial(_without_model, given))
        )
        return Operations.finished(f"{parent_of(call)}/endpoints/{name}", typed("UndeployModelResponse", {}))


def _with_model(request: Json, operation: str, model: Snapshot, record: EndpointRecord) -> EndpointRecord:
    record = changes.with_version(record, model, labels=request["labels"] | {_OPERATION: operation})
    split = {str(record.last_number) if key == _NEW_MODEL else key: n for key, n in request["split"].items()}
    return _split(record, split, [*deployed_on(record), record.last_number])


def _without_model(given: _Undeploy, record: EndpointRecord) -> EndpointRecord:
    id_, running = given.deployed_model_id, deployed_on(record)
    others = [number for number in running if str(number) != id_]
    if others == running:
        raise NotFound(f"{record.name} has no deployed model {id_[:40]!r}")
    split = dict(given.traffic_split)
    keeps = split.pop(id_, 0) if split else record.traffic.weights.get(int(id_))
    if keeps and others:
        raise FailedPrecondition(f"the deployed model {id_} has traffic; give a trafficSplit without it")
    return _split(record, split, others)


def _whole_percentages(weights: dict[int, float]) -> dict[str, int]:
    """Rounds weights to integers that still add up to 100, so that a client can send them back."""
    whole = {str(number): int(weight) for number, weight in weights.items()}
    for number in sorted(weights, key=lambda each: -(weights[each] % 1))[: 100 - sum(whole.values())]:
        whole[str(number)] += 1
    return whole
