"""Vertex AI's models. Each only describes a source; nothing runs until it is deployed."""

import time
from typing import Any

from msgspec import Struct

from haizen.core import strict
from haizen.core.errors import BadInput, Conflict, NotFound
from haizen.core.model_spec import ModelSpec
from haizen.core.redaction import text_without_url_secrets
from haizen.core.specs import checked_name
from haizen.platforms.vertex.front.lists import listed
from haizen.platforms.vertex.front.resources import (
    FailedPrecondition,
    Json,
    Operations,
    id_in,
    new_id,
    parent_of,
    timestamp,
    typed,
)
from haizen.server.control.control import Control
from haizen.server.state.records import EndpointRecord
from haizen.server.transport.calls import HttpCall

_KIND = "vertex.model"
MODEL_LABEL = "vertex.model"  # This label of a version holds the id of the model that it was deployed from.
# This label lists the versions that stay deployed on an endpoint whose trafficSplit is empty.
STOPPED_LABEL = "vertex.stopped"


class _Variable(Struct):
    name: str
    value: str = ""


class _Container(Struct, rename="camel"):
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    predict_route: str = ""
    health_route: str = ""


class _Model(Struct, rename="camel"):
    display_name: str
    artifact_uri: str = ""
    container_spec: _Container | None = None


class _Upload(Struct, rename="camel"):
    model: dict[str, Any]
    model_id: str = ""
    parent_model: str = ""


def spec_of(model: Json) -> ModelSpec:
    given = strict.convert(model, _Model, ignores_others=True)
    container = given.container_spec or _Container()
    if not container.command and not given.artifact_uri:
        raise BadInput(
            "haizen runs no container image; give the model an artifactUri that haizen can serve, "
            "or a containerSpec.command that starts your program on this machine"
        )
    fields: Json = {"source": given.artifact_uri, "env": {each.name: each.value for each in container.env}}
    if given.artifact_uri.startswith("gs://"):
        fields["artifacts"] = given.artifact_uri
    if container.command:
        fields["command"] = [*container.command, *container.args]
        fields |= {
            "health_route": container.health_route or None,
            "predict_route": container.predict_route or None,
        }
    return strict.convert(fields, ModelSpec)


def deployed_on(record: EndpointRecord) -> list[int]:
    """Returns the ids of an endpoint's deployed models, including those stopped for lack of traffic."""
    stopped = record.labels.get(STOPPED_LABEL, ())
    return record.traffic.running or [each.number for each in record.versions if each.number in stopped]


class Models:
    def __init__(self, control: Control) -> None:
        self._control, self._store = control, control.store

    def stored(self, name: str) -> tuple[str, Json]:
        id_, _, version = id_in(name).partition("@")
        if version not in ("", "1", "default") or not (model := self._store.get(_KIND, id_, Json)):
            raise NotFound(f"there is no model {name[-200:]!r}")
        return id_, model

    def _deployed(self, id_: str) -> list[tuple[str, int]]:
        return [
            (name, number)
            for name, record in self._control.records.current.items()
            for number in deployed_on(record)
            if record.numbered(number).labels.get(MODEL_LABEL) == id_
        ]

    def _view(self, parent: str, id_: str, model: Json) -> Json:
        uri = model.get("artifactUri")
        return model | {
            **({"artifactUri": text_without_url_secrets(uri)} if uri else {}),
            "name": f"{parent}/models/{id_}",
            "versionId": "1",
            "versionAliases": ["default"],
            "supportedDeploymentResourcesTypes": ["DEDICATED_RESOURCES", "AUTOMATIC_RESOURCES"],
            "supportedInputStorageFormats": ["jsonl", "csv", "file-list"],
            "supportedOutputStorageFormats": ["jsonl"],
            "deployedModels": [
                {"endpoint": f"{parent}/endpoints/{name}", "deployedModelId": str(number)}
                for name, number in self._deployed(id_)
            ],
        }

    async def upload(self, call: HttpCall) -> Json:
        given = await call.json(_Upload)
        if given.parent_model:
            raise BadInput("a model has one version here; upload another model in place of a parentModel")
        spec_of(given.model)
        id_ = checked_name(given.model_id or new_id(), "a model")
        times = dict.fromkeys(("createTime", "updateTime", "versionCreateTime"), timestamp(time.time()))
        if not await self._store.add(_KIND, id_, given.model | times):
            raise Conflict(f"there is already a model {id_!r}")
        name = f"{parent_of(call)}/models/{id_}"
        return Operations.finished(name, typed("UploadModelResponse", {"model": name, "modelVersionId": "1"}))

    async def get(self, call: HttpCall) -> Json:
        return self._view(parent_of(call), *self.stored(call.parts["id"]))

    async def list(self, call: HttpCall) -> Json:
        views = [self._view(parent_of(call), *each) for each in self._store.all(_KIND, Json).items()]
        return listed(call.parameters, "models", views)

    async def delete(self, call: HttpCall) -> Json:
        await self._store.refresh()
        id_, _ = self.stored(call.parts["id"])
        if deployed := self._deployed(id_):
            raise FailedPrecondition(f"the model is deployed to {deployed[0][0]}; undeploy it first")
        await self._store.remove(_KIND, id_)
        return Operations.finished(parent_of(call), typed("Empty", {}))
