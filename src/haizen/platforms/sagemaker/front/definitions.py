"""SageMaker's models and endpoint configurations. They only describe; an endpoint or a job runs them."""

import time
from typing import Annotated, Any

from msgspec import Meta, Struct

from haizen.core import strict
from haizen.core.model_spec import ModelSpec
from haizen.core.redaction import text_without_url_secrets
from haizen.core.specs import Declaration, checked_name
from haizen.platforms.sagemaker.front.aws import Invalid, arn
from haizen.server.control.changes import checked_alias
from haizen.server.state.base import State

Json = dict[str, Any]
_NOUNS = {"Model": "model", "EndpointConfig": "endpoint configuration"}
_ARN_KINDS = {"Model": "model", "EndpointConfig": "endpoint-config"}


class _Container(Struct, rename="pascal"):
    model_data_url: str = ""
    model_data_source: dict[str, dict[str, Any]] = {}
    environment: dict[str, str] = {}
    mode: str = "SingleModel"


class _Model(Struct, rename="pascal"):
    primary_container: _Container | None = None
    containers: list[_Container] = []


class _Variant(Struct, rename="pascal"):
    variant_name: str
    model_name: str
    initial_variant_weight: Annotated[float, Meta(ge=0, le=1e12)] = 1


class _Config(Struct, rename="pascal"):
    production_variants: Annotated[list[_Variant], Meta(min_length=1, max_length=10)]
    shadow_production_variants: Annotated[list[_Variant], Meta(max_length=1)] = []
    async_inference_config: Any = None
    data_capture_config: dict[str, Any] = {}


def name_in(given: Json, key: str) -> str:
    if not isinstance(given.get(key), str):
        raise Invalid(f"{key} is required")
    return checked_name(given[key], "a resource")


def page_of(given: Json, key: str, title: str, described: list[Json]) -> Json:
    """Returns one page of a list. An unknown filter is refused, since scripts delete what they list."""
    if unknown := given.keys() - {
        "NameContains",
        "StatusEquals",
        "MaxResults",
        "NextToken",
        "SortBy",
        "SortOrder",
    }:
        raise Invalid(f"{min(unknown)} is not supported in a list")
    found = [
        each
        for each in described
        if str(given.get("NameContains", "")) in each[f"{key}Name"]
        and given.get("StatusEquals") in (None, each.get(f"{key}Status"))
    ]
    orders = {"Name": f"{key}Name", "Status": f"{key}Status", "CreationTime": "CreationTime"}
    if not (order := orders.get(str(given.get("SortBy", "CreationTime")))):
        raise Invalid(f"SortBy takes {', '.join(orders)}")
    found.sort(key=lambda each: each.get(order, ""), reverse=given.get("SortOrder") != "Ascending")
    start, count = str(given.get("NextToken", 0)), str(given.get("MaxResults", len(found)))
    if not all(text.isascii() and text.isdigit() and len(text) < 10 for text in (start, count)):
        raise Invalid("MaxResults must be a whole number, and NextToken one that a list gave")
    end = int(start) + int(count)
    return {title: found[int(start) : end]} | ({"NextToken": str(end)} if end < len(found) else {})


def _without_url_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_url_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_url_secrets, value))
    return text_without_url_secrets(value) if isinstance(value, str) else value


class Definitions:
    """Stores models and endpoint configurations. Each method's `kind` is "Model" or "EndpointConfig"."""

    def __init__(self, store: State) -> None:
        self._store = store

    async def create(self, kind: str, given: Json) -> Json:
        name = name_in(given, f"{kind}Name")
        where = arn(_ARN_KINDS[kind], name)

        def new(earlier: Json | None) -> Json:
            if earlier:
                raise Invalid(f'Cannot create already existing {_NOUNS[kind]} "{where}".')
            _spec_of(given) if kind == "Model" else self.declaration_of(given)
            return given | {f"{kind}Arn": where, "CreationTime": time.time()}

        await self._store.update(f"sagemaker.{kind}", name, Json, new)
        return {f"{kind}Arn": where}

    async def describe(self, kind: str, given: Json) -> Json:
        return dict(_without_url_secrets(self.find(kind, given)))

    def find(self, kind: str, given: Json) -> Json:
        name = name_in(given, f"{kind}Name")
        if not (found := self._store.get(f"sagemaker.{kind}", name, Json)):
            raise Invalid(f'Could not find {_NOUNS[kind]} "{name}".')
        return found

    async def delete(self, kind: str, given: Json) -> Json:
        await self._store.remove(f"sagemaker.{kind}", self.find(kind, given)[f"{kind}Name"])
        return {}

    async def list(self, kind: str, given: Json) -> Json:
        return page_of(given, kind, f"{kind}s", [*self._store.all(f"sagemaker.{kind}", Json).values()])

    def spec(self, model: str) -> ModelSpec:
        return _spec_of(self.find("Model", {"ModelName": model}))

    def declaration_of(self, given: Json) -> tuple[Declaration, float]:
        """Returns a configuration's declaration, and the sum of its weights, which need not be 100."""
        config = strict.convert(given, _Config, ignores_others=True)
        if config.async_inference_config or config.data_capture_config.get("EnableCapture"):
            raise Invalid("AsyncInferenceConfig and DataCaptureConfig are not supported")
        variants, shadows = config.production_variants, config.shadow_production_variants
        if not (total := sum(each.initial_variant_weight for each in variants)):
            raise Invalid("the variants' weights are all 0")
        shares = {
            each.variant_name: {"weight": 100 * each.initial_variant_weight / total} for each in variants
        }
        shares |= {
            e.variant_name: {"shadow": min(100, 100 * e.initial_variant_weight / total)} for e in shadows
        }
        if len(shares) < len(variants + shadows):
            raise Invalid("two variants have one name")
        versions = {
            checked_alias(each.variant_name): strict.plain(self.spec(each.model_name))
            | shares[each.variant_name]
            for each in variants + shadows
        }
        return strict.convert({"versions": versions}, Declaration), total


def _spec_of(given: Json) -> ModelSpec:
    """Returns a model's spec. The image is ignored, since the archive's layout says how to serve it."""
    model = strict.convert(given, _Model, ignores_others=True)
    containers = [model.primary_container] if model.primary_container else model.containers
    if len(containers) != 1 or containers[0].mode != "SingleModel":
        raise Invalid("a model must have one container, in the mode SingleModel")
    (container,) = containers
    source = container.model_data_url or container.model_data_source.get("S3DataSource", {}).get("S3Uri")
    if not source:
        raise Invalid("haizen runs no container image, so the model needs a ModelDataUrl")
    # People overwrite an archive and then update the endpoint, so each update fetches it again.
    return strict.convert({"source": source, "env": container.environment, "refresh": True}, ModelSpec)
