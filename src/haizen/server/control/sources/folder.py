"""Keep an endpoint's record in step with a folder of numbered versions."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from haizen.artifacts.versions import Version, list_versions
from haizen.core.errors import HaizenError, SetupError
from haizen.core.messages import Request
from haizen.host.files import cache_key
from haizen.host.log import EndpointLog, log
from haizen.server.control import changes
from haizen.server.control.draft import Draft, Overtaken, drafting
from haizen.server.control.records import Records
from haizen.server.control.sources.contents import Contents, Policy
from haizen.server.scheduler.deployment import Deployment
from haizen.server.state.records import Declared, EndpointRecord, VersionRecord

# On a version, this label is a digest of its files. On an endpoint, it is a digest of the folder's last
# choice of versions.
FOLDER_LABEL = "folder"
_POLL_SECONDS = 0.5
_REMOTE_POLL_SECONDS = 10.0


class Folder:
    """Serves a folder's versions as one endpoint.

    It edits the record only when its own choice of versions changes, so a split or a rollback lasts until
    then. A version that cannot load is skipped until its files change.
    """

    def __init__(
        self, records: Records, name: str, contents: Contents, policy: Policy, declared: Declared
    ) -> None:
        self._records, self._name, self._contents = records, name, contents
        self._policy, self._declared = policy, declared
        self._broken: dict[int, tuple[Version, str]] = {}

    async def apply(self, draft: Draft, found: Mapping[int, Version], insists: bool = True) -> None:
        """Serves the versions that the policy picks. If none loads, it raises and the old ones go on."""
        policy, chosen = self._policy, list[VersionRecord]()
        allowed = [number for number in sorted(found)[::-1] if policy.only is None or number in policy.only]
        for number in allowed:
            # With no policy from models.config, the folder's own config decides.
            if len(chosen) == (found[number].latest if policy == Policy() else policy.latest):
                break
            if version := await self._fit_to_serve(draft, number, found[number], len(found) > 1):
                chosen.append(version)
        if not allowed:
            source = self._contents.order.source
            raise SetupError(f"{source} has none of the versions {sorted(policy.only or ())}")
        if not chosen:
            raise SetupError(self._broken[allowed[0]][1])
        choice = cache_key([(each.number, each.labels[FOLDER_LABEL]) for each in chosen], policy.labels)
        before = self._records.get_or_new(self._name)
        if not insists and before.labels.get(FOLDER_LABEL) == choice:
            return

        def edit(record: EndpointRecord) -> EndpointRecord:
            record = changes.with_numbered_versions(record, chosen, policy.labels, FOLDER_LABEL)
            return replace(record, labels=record.labels | {FOLDER_LABEL: choice}, declared=self._declared)

        after = await draft.put(edit)
        ended = self._records.server.endpoints[self._name].ended
        ended |= {str(number): "" for number in before.traffic.running}
        ended |= {str(number): error for number, (_, error) in self._broken.items()}
        for number in after.traffic.running:
            ended.pop(str(number), None)
        for label, number in policy.labels.items():
            if number not in after.traffic.running:
                EndpointLog(self._name).warning(f"{label!r} needs version {number}, which is not served")

    async def _fit_to_serve(
        self, draft: Draft, number: int, found: Version, has_others: bool
    ) -> VersionRecord | None:
        """Loads a version if its files changed. If they are broken, it returns any that has that number."""
        records, name = self._records, self._name
        record, endpoint = records.get_or_new(name), records.server.endpoints.get(name)
        if endpoint is None:
            raise Overtaken(name)
        known = next((e for e in record.versions if e.number == number and FOLDER_LABEL in e.labels), None)
        running = known if records.deployment(name, number) else None
        mark = cache_key(dataclasses.replace(found, latest=None), self._contents.order.spec)
        if (running and running.labels[FOLDER_LABEL] == mark) or self._broken.get(number, [None])[0] == found:
            return running
        endpoint.loading.add(number)
        try:
            version = await self._load(draft, number, found, mark)
        except (HaizenError, OSError) as error:
            self._broken[number], endpoint.ended[str(number)] = (found, str(error)), str(error)
            if has_others or record.traffic.serving:
                failed = dataclasses.replace(draft.deploy, source=found.source)
                records.reconciler.deploys.fail(failed, error)
                EndpointLog(name).warning(f"version {number} is passed over until its files change: {error}")
            return running
        finally:
            endpoint.loading.discard(number)
        self._broken.pop(number, None)
        return version

    async def _load(self, draft: Draft, number: int, found: Version, mark: str) -> VersionRecord:
        contents, records = self._contents, self._records
        requests = await asyncio.to_thread(contents.warm_up_requests, found.source)
        order = contents.order.changed(source=found.source)
        order = dataclasses.replace(order, name=self._name, reshapes=found.reshapes)
        spec = self._declared.specs[0] if contents.unpacked else order.spec
        model = draft.claim(
            await records.snapshots.take(order, spec.with_scaling(records.reconciler.scaling))
        )
        version = VersionRecord(number, model, labels={FOLDER_LABEL: mark}, is_unbatched=found.is_unbatched)
        await warm_up(await draft.warm(version), requests)
        return version

    async def watch(self, applied: Mapping[int, Version]) -> None:
        source, before, complaint = self._contents.order.source, applied, ""
        while True:
            await asyncio.sleep(_REMOTE_POLL_SECONDS if "://" in source else _POLL_SECONDS)
            try:
                now = await asyncio.to_thread(list_versions, source)
            except SetupError as error:
                if complaint != (complaint := str(error)):
                    log.warning(error)
                continue
            # A version that is still being copied or deleted counts as it last was.
            moving = {n for n in now.keys() | before.keys() if now.get(n) != before.get(n)}
            settled = {number: each for number, each in now.items() if number not in moving}
            settled |= {number: each for number, each in applied.items() if number in moving}
            before, complaint = now, ""
            if settled != applied and self._name in self._records.server.endpoints:
                applied = settled
                # The log and the endpoint's state already say why no version is fit to serve.
                records = self._records
                with contextlib.suppress(HaizenError):
                    async with drafting(records, self._name, source) as draft, records.server.compile_lock:
                        await self.apply(draft, settled, insists=False)


async def warm_up(deployment: Deployment, requests: list[Request]) -> None:
    for request in requests:
        result = await deployment.submit(request, deployment.limits.timeout).result
        if result.has_failed:
            raise SetupError(f"one of its warm-up requests failed: {result.body.decode(errors='replace')}")
