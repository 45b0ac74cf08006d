"""SageMaker's endpoints are haizen's, and a variant is a version with that alias."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from haizen.core import strict
from haizen.core.errors import HaizenError
from haizen.core.specs import Declaration
from haizen.host.log import log
from haizen.platforms.sagemaker.front.aws import Invalid, arn
from haizen.platforms.sagemaker.front.definitions import Definitions, Json, name_in, page_of
from haizen.platforms.sagemaker.messages import ONLY_VARIANT
from haizen.server.control import changes
from haizen.server.control.control import Control
from haizen.server.control.durable_tasks import DurableTasks
from haizen.server.state.base import StateUnavailable
from haizen.server.state.records import EndpointRecord

# These labels of a record hold the current configuration's name, the sum of its weights, a pending update,
# and the reason why the last update failed.
_CONFIG, _TOTAL, _PENDING, _FAILURE = (
    f"sagemaker.{each}" for each in ("config", "total", "pending", "failure")
)


class _Weight(Struct, rename="pascal"):
    variant_name: str
    desired_weight: Annotated[float, Meta(ge=0, le=1e12)] | None = None


class _Weights(Struct, rename="pascal"):
    desired_weights_and_capacities: list[_Weight]


def _labelled(record: EndpointRecord, labels: Json) -> EndpointRecord:
    """Returns the record with these labels set. A value of None removes a label."""
    return replace(record, labels={k: v for k, v in (record.labels | labels).items() if v is not None})


def _variant_name(record: EndpointRecord, number: int) -> str:
    is_alone = record.traffic.running == [number]
    return record.numbered(number).alias or (ONLY_VARIANT if is_alone else str(number))


def _durable_task(record: EndpointRecord) -> str:
    """Names an update's task. The creation time keeps a re-created endpoint from waiting on the old one."""
    return f"{record.name} (made at {record.created})"


class Endpoints:
    def __init__(self, control: Control, definitions: Definitions) -> None:
        self._control, self._rollouts, self._definitions = control, control.rollouts, definitions
        self._records = control.records
        self._durable_tasks = DurableTasks(control, "update of", self._pending, self._apply)

    def _existing(self, given: Json) -> str:
        if not self._records.exists(name := name_in(given, "EndpointName")):
            raise Invalid(f'Could not find endpoint "{name}".')
        return name

    async def create(self, given: Json) -> Json:
        name = name_in(given, "EndpointName")

        def check() -> None:
            if self._records.exists(name):
                raise Invalid(f'Cannot create already existing endpoint "{arn("endpoint", name)}".')

        return await self._accept(name, given, check)

    async def update(self, given: Json) -> Json:
        await self._rollouts.wait_for_its_source(name := self._existing(given))
        return await self._accept(name, given, lambda: self._check_it_is_settled(self._records.get(name)))

    def _check_it_is_settled(self, record: EndpointRecord) -> None:
        if _PENDING in record.labels:
            raise Invalid(f'Cannot update in-progress endpoint "{arn("endpoint", record.name)}".')

    async def _accept(self, name: str, given: Json, check: Callable[[], None]) -> Json:
        """Stores the update before acknowledging it, so that it continues after a restart."""

        def edit(record: EndpointRecord) -> EndpointRecord:
            check()
            config = self._definitions.find("EndpointConfig", given)
            declaration, total = self._definitions.declaration_of(config)
            pending = {
                "config": config["EndpointConfigName"],
                "total": total,
                "declaration": strict.plain(declaration),
            }
            return _labelled(record, {_PENDING: pending, _FAILURE: None})

        self._durable_tasks.start(_durable_task(await self._rollouts.relabel(name, edit)))
        return {"EndpointArn": arn("endpoint", name)}

    def _pending(self) -> dict[str, EndpointRecord]:
        return {
            _durable_task(each): each for each in self._records.current.values() if _PENDING in each.labels
        }

    async def _apply(self, durable_task: str, accepted: EndpointRecord) -> None:
        name, pending = accepted.name, accepted.labels[_PENDING]

        def settle(record: EndpointRecord) -> EndpointRecord:
            if record.created != accepted.created:
                raise Invalid("the endpoint was deleted")
            # The versions are labelled too, so that a rollback restores its configuration's name.
            versions = tuple(
                replace(each, labels={_CONFIG: pending["config"]})
                if each.number in record.traffic.running
                else each
                for each in record.versions
            )
            settled = {_PENDING: None, _CONFIG: pending["config"], _TOTAL: pending["total"]}
            return _labelled(replace(record, versions=versions), settled)

        try:
            await self._rollouts.declare(
                name, msgspec.convert(pending["declaration"], Declaration), then=settle
            )
        except StateUnavailable:
            raise
        except HaizenError as error:
            await self._fail(accepted, str(error))

    async def _fail(self, accepted: EndpointRecord, reason: str) -> None:
        def failed(record: EndpointRecord) -> EndpointRecord:
            if record.created != accepted.created:
                raise Invalid("the endpoint was deleted")
            config = record.labels.get(_CONFIG) or accepted.labels[_PENDING]["config"]
            return _labelled(record, {_PENDING: None, _FAILURE: reason, _CONFIG: config})

        try:
            await self._rollouts.relabel(accepted.name, failed)
        except Invalid:
            pass
        except StateUnavailable:
            raise
        except HaizenError as error:
            # The failure could not be stored, but the client must still stop waiting.
            self._records.annotate(failed(self._records.get(accepted.name)))
            log.warning(error)

    async def describe(self, given: Json) -> Json:
        name = self._existing(given)
        record, live = self._records.current.get(name), self._control.server.endpoints.get(name)
        labels, total = (record.labels, record.labels.get(_TOTAL, 1)) if record else ({}, 1)
        weights = (
            {_variant_name(record, n): w for n, w in record.traffic.weights.items()}
            if record
            else {ONLY_VARIANT: 100}
        )
        if record and record.traffic.serving:
            labels = labels | record.numbered(record.traffic.serving[0]).labels
        if _PENDING in labels:
            status = "Updating" if weights else "Creating"
        elif live and live.deployment.can_answer:
            status = "InService"
        else:
            status = "Failed" if _FAILURE in labels else "SystemUpdating" if live else "OutOfService"
        described = {
            "EndpointName": name,
            "EndpointArn": arn("endpoint", name),
            "EndpointConfigName": labels.get(_CONFIG) or labels.get(_PENDING, {}).get("config", name),
            "EndpointStatus": status,
            "CreationTime": record.created if record else 0,
            "LastModifiedTime": record.changed if record else 0,
            "ProductionVariants": [
                {"VariantName": variant}
                | dict.fromkeys(("CurrentWeight", "DesiredWeight"), round(weight * total / 100, 6))
                | dict.fromkeys(("CurrentInstanceCount", "DesiredInstanceCount"), 1)
                for variant, weight in weights.items()
            ],
        }
        return described | ({"FailureReason": labels[_FAILURE]} if _FAILURE in labels else {})

    async def list(self, given: Json) -> Json:
        names = self._records.names()
        described = [await self.describe({"EndpointName": name}) for name in sorted(names)]
        return page_of(given, "Endpoint", "Endpoints", described)

    async def reweigh(self, given: Json) -> Json:
        requests = strict.convert(given, _Weights, ignores_others=True).desired_weights_and_capacities

        def edit(record: EndpointRecord) -> EndpointRecord:
            self._check_it_is_settled(record)
            numbers = {_variant_name(record, number): number for number in record.traffic.weights}
            total = record.labels.get(_TOTAL, 1)
            weights = {number: weight * total / 100 for number, weight in record.traffic.weights.items()}
            for requested in requests:
                if requested.variant_name not in numbers:
                    raise Invalid(
                        f"Variant {requested.variant_name[:100]} not found; there is {', '.join(numbers)}."
                    )
                if requested.desired_weight is not None:
                    weights[numbers[requested.variant_name]] = requested.desired_weight
            if not (total := sum(weights.values())):
                raise Invalid("the variants' weights would all be 0")
            traffic = replace(record.traffic, weights=changes.as_percentages(weights))
            return _labelled(changes.with_traffic(record, traffic), {_TOTAL: total})

        await self._rollouts.change(name := self._existing(given), edit)
        return {"EndpointArn": arn("endpoint", name)}

    async def delete(self, given: Json) -> Json:
        await self._rollouts.undeploy(self._existing(given))
        return {}
