"""Converts the output of `aws greengrass get-*-definition-version` to the keys of a group file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.platforms.greengrass.messages import function_name
from haizen.serialization.text import parse_json

Json = dict[str, Any]

_ENDS = {"cloud": "broker", "GGShadowService": "shadow"}
_GREENGRASS_TIMEOUT = 3
_LEAST_MEMORY_MB = 64  # Python and the worker use part of a function's limit.


class _Policy(Struct, rename="pascal"):
    resource_id: str


class _Environment(Struct, rename="pascal"):
    variables: dict[str, str] = {}
    resource_access_policies: list[_Policy] = []


class _Configuration(Struct, rename="pascal"):
    executable: str = ""
    pinned: bool = False
    timeout: int = 0
    memory_size: int = 0  # In KB.
    encoding_type: str = "json"
    environment: _Environment | None = None


class _Function(Struct, rename="pascal"):
    function_arn: str
    function_configuration: _Configuration | None = None


class _Subscription(Struct, rename="pascal"):
    source: str
    subject: str
    target: str


class _Resource(Struct, rename="pascal"):
    id: str
    resource_data_container: dict[str, Json]


class _Thing(Struct, rename="pascal"):
    thing_arn: str


class _Definitions(Struct, rename="pascal"):
    functions: list[_Function] = []
    subscriptions: list[_Subscription] = []
    resources: list[_Resource] = []
    cores: list[_Thing] = []
    devices: list[_Thing] = []
    connectors: list[Json] = []


_LISTS = tuple(name.title() for name in _Definitions.__struct_fields__)


def read_export(path: Path) -> tuple[Json, list[str]]:
    """Returns the group, and notes on what its owner must still do or know."""
    found: dict[str, list[Any]] = {}
    for file in sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]:
        try:
            lists = list(_lists_in(parse_json(file.read_bytes())))
            for key, entries in lists:
                strict.convert({key: entries}, _Definitions, ignores_others=True)
                found.setdefault(key, []).extend(entries)
        except (BadInput, RecursionError) as error:
            raise SetupError(f"{file}: {error}") from None
    definitions = strict.convert(found, _Definitions, ignores_others=True)
    if not definitions.functions:
        raise SetupError(
            f"{path} has no Functions; save what `aws greengrass get-function-definition-version` prints"
        )
    translation = _Translation(definitions)
    return translation.group(), list(dict.fromkeys(translation.notes))


def _lists_in(value: Any) -> Iterator[tuple[str, list[Any]]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in pairs:
        if key in _LISTS and isinstance(item, list):
            yield key, item
        else:
            yield from _lists_in(item)


class _Translation:
    def __init__(self, definitions: _Definitions) -> None:
        self._given = definitions
        self._resources = {each.id: each.resource_data_container for each in definitions.resources}
        self.notes = [
            "Set `broker`: for AWS IoT Core, mqtts://YOUR-ENDPOINT, with the core's certificate under `tls`."
        ]

    def group(self) -> Json:
        given, functions = self._given, dict[str, Json]()
        for each in given.functions:
            name = function_name(each.function_arn)
            if ":::function:GG" in each.function_arn:
                self.notes.append(f"{name} is part of Greengrass itself, and is left out.")
            elif name in functions:
                raise SetupError(
                    f"the function {name[:100]} is defined twice; export one version of the group"
                )
            else:
                functions[name] = self._function(name, each.function_configuration or _Configuration())
        if given.connectors:
            self.notes.append("Connectors are not supported, and are left out with their subscriptions.")
        routes = [route for each in given.subscriptions if (route := self._subscription(each, functions))]
        named = (
            {"name": re.sub(r"[^\w.-]", "-", given.cores[0].thing_arn.rpartition("/")[2])}
            if given.cores
            else {}
        )
        # Greengrass delivers a function's message only where a subscription says so.
        return {
            "broker": "mqtt://127.0.0.1:1883",
            **named,
            "unmatched": "drop",
            "functions": functions,
            "subscriptions": routes,
        }

    def _function(self, name: str, given: _Configuration) -> Json:
        self.notes.append(f"{name}: an export holds no code; put its deployment package here as {name}.zip.")
        environment = given.environment or _Environment()
        function: Json = {"code": f"{name}.zip"}
        if re.fullmatch(r"[\w./]+\.(?!py$)\w+", given.executable):
            function["handler"] = given.executable
        function |= {"pinned": given.pinned, "timeout": given.timeout or _GREENGRASS_TIMEOUT}
        if given.memory_size:
            function["memory_mb"] = max(_LEAST_MEMORY_MB, round(given.memory_size * 1024 / 1e6))
        if given.encoding_type == "binary":
            function["encoding"] = "binary"
        if environment.variables:
            function["env"] = environment.variables
        for policy in environment.resource_access_policies:
            if policy.resource_id not in self._resources:
                raise SetupError(
                    f"{name} uses the resource {policy.resource_id[:100]}, which the export does not define"
                )
            for kind, resource in self._resources[policy.resource_id].items():
                self._attach(name, function, kind, resource)
        return function

    def _attach(self, name: str, function: Json, kind: str, resource: Json) -> None:
        place, source = resource.get("DestinationPath"), resource.get("SourcePath")
        if kind == "LocalDeviceResourceData":
            self.notes.append(f"{name}: the agent's user needs access to {source}.")
        elif kind == "LocalVolumeResourceData":
            function.setdefault("volumes", {})[str(place)] = source
        elif kind.endswith("MachineLearningModelResourceData"):
            function.setdefault("models", {})[str(place)] = resource.get("S3Uri") or "model.tar.gz"
            job = resource.get("SageMakerJobArn")
            self.notes += [f"{name}: put the model of {job} here as model.tar.gz."] * bool(job)
            self.notes.append(f"{name}: if Neo compiled the model at {place}, name the original instead.")
        else:
            self.notes.append(f"{name}: its {kind} is not supported, and is left out.")

    def _subscription(self, given: _Subscription, functions: dict[str, Json]) -> Json | None:
        def end(arn: str) -> str | None:
            if ":thing/" in arn:
                self.notes.append(
                    f"{arn.rpartition('/')[2]} must connect to the broker; the agent is not one."
                )
                return "broker"
            return _ENDS.get(arn) or (function_name(arn) if function_name(arn) in functions else None)

        source, target = end(given.source), end(given.target)
        if source and target and (source != target or source in functions):
            return {"from": source, "topic": given.subject, "to": target}
        self.notes.append(
            f"The subscription from {given.source} to {given.target} on {given.subject} is left out."
        )
        return None
