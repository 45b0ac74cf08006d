"""What each change does to an endpoint's record. Nothing here starts, stores or routes anything."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from haizen.core.errors import BadInput, Conflict
from haizen.core.specs import HEADER_NAME, TrafficChange, Version, checked_name
from haizen.server.state.records import (
    Canary,
    EndpointRecord,
    Labels,
    Shadow,
    Snapshot,
    Traffic,
    VersionRecord,
)

_STOPPED_VERSIONS_KEPT = 10
_SHADOW_FOR_A_CANARY = 10.0


def checked_alias(alias: str) -> str:
    if checked_name(alias, "a version").isdigit():
        raise BadInput(f"the name {alias!r} would be taken for a version's number")
    return alias


def with_version(
    record: EndpointRecord,
    model: Snapshot,
    alias: str = "",
    labels: Labels | None = None,
    has_its_own_name: bool = False,
    stays_warm: bool = False,
) -> EndpointRecord:
    """Appends a version to the record, with no traffic yet."""
    if alias:
        checked_alias(alias)
    version = VersionRecord(
        record.last_number + 1,
        model,
        alias,
        labels=labels or {},
        has_its_own_name=has_its_own_name,
        stays_warm=stays_warm,
    )
    return replace(record, versions=(*record.versions, version), last_number=version.number)


def with_traffic(record: EndpointRecord, traffic: Traffic) -> EndpointRecord:
    """Checks and sets the record's traffic. Every change of traffic must go through this function."""
    total = sum(traffic.weights.values())
    if traffic.weights and abs(total - 100) > 0.011:  # Thirds written as 33.33 pass.
        raise BadInput(f"the weights add up to {total:g}; they must add up to 100")
    if traffic.sticky and not HEADER_NAME.fullmatch(traffic.sticky):
        raise BadInput(f"{traffic.sticky[:60]!r} is not a header's name")
    if traffic.shadow and not set(traffic.serving) - {traffic.shadow.version}:
        raise BadInput(f"a shadow is compared with another version of {record.name}, and none has traffic")
    aliases = [alias for number in traffic.running if (alias := record.numbered(number).alias)]
    if len(set(aliases)) < len(aliases):
        raise BadInput(f"two running versions would have the alias {max(aliases, key=aliases.count)!r}")
    warm = {each.number: 0.0 for each in record.versions if each.stays_warm}
    traffic = replace(traffic, weights=warm | traffic.weights)
    traffic = replace(traffic, canary=_still_judged(traffic))
    history = record.history
    if len(traffic.serving) == 1:
        history = (*(each for each in history if each not in traffic.serving), *traffic.serving)
    stopped = [each.number for each in record.versions if each.number not in traffic.running]
    stopped.sort(key=lambda number: (number in history[-2:], number))
    return without_versions(
        replace(record, traffic=traffic, history=history, note=""), stopped[:-_STOPPED_VERSIONS_KEPT]
    )


def _still_judged(traffic: Traffic) -> Canary | None:
    """Returns the canary's limits that still apply. A limit on disagreement needs it to be the shadow."""
    canary = traffic.canary
    if not canary or canary.version not in traffic.running:
        return None
    if traffic.shadow and traffic.shadow.version == canary.version:
        return canary
    return None if canary.errors is None else replace(canary, disagreement=None)


def without_versions(record: EndpointRecord, numbers: list[int]) -> EndpointRecord:
    return replace(
        record,
        versions=tuple(each for each in record.versions if each.number not in numbers),
        history=tuple(each for each in record.history if each not in numbers),
    )


def as_percentages(weights: Mapping[int, float], total: float = 100) -> dict[int, float]:
    whole = sum(weights.values())
    return {number: round(weight * total / whole, 6) for number, weight in weights.items()}


def placed(record: EndpointRecord, number: int, requested: Version, sticky: str | None) -> EndpointRecord:
    """Gives a version its requested weight. The serving versions share the rest in their proportions."""
    before = record.traffic
    weight = (0 if requested.shadow else 100) if requested.weight is None else requested.weight
    if weight < 100 and not before.serving:
        raise BadInput(f"{record.name} has no other version yet, so its first takes all the traffic")
    weights = as_percentages(before.weights, 100 - weight) if weight < 100 else {}
    weights |= {number: weight} if weight or not requested.shadow else {}
    canary = before.canary
    if canary and weight < 100 and before.serving != [canary.version] and _is_a_canary(requested):
        raise Conflict(f"version {canary.version} is still a canary; give it all the traffic, or roll back")
    traffic = replace(before, weights=weights) if weight < 100 else Traffic(weights, before.sticky)
    traffic = traffic if sticky is None else replace(traffic, sticky=sticky)
    return with_traffic(record, as_canary(record, traffic, number, requested))


def _is_a_canary(requested: Version) -> bool:
    return (requested.shadow, requested.rollback_on_errors, requested.rollback_on_disagreement) != (
        None,
        None,
        None,
    )


def as_canary(record: EndpointRecord, traffic: Traffic, number: int, requested: Version) -> Traffic:
    """Returns the traffic with the shadow and the canary that `requested` asks for."""
    limits = requested.rollback_on_errors, requested.rollback_on_disagreement
    has_others = bool(set(traffic.serving) - {number})
    if limits[1] is not None and not has_others:
        raise BadInput("rollback_on_disagreement needs another version with traffic, to compare with")
    if limits[0] is not None and not has_others and not set(record.history) - {number}:
        raise BadInput(f"rollback_on_errors needs an earlier version of {record.name} to go back to")
    if percent := requested.shadow or (_SHADOW_FOR_A_CANARY if limits[1] is not None else 0):
        traffic = replace(traffic, shadow=Shadow(number, percent))
    if limits != (None, None):
        traffic = replace(traffic, canary=Canary(number, *limits, requested.judge_after))
    return traffic


def retrafficked(record: EndpointRecord, change: TrafficChange) -> EndpointRecord:
    traffic = record.traffic
    if change.weights is not None:
        weights = {record.version(name).number: weight for name, weight in change.weights.items()}
        if not weights or len(weights) < len(change.weights):
            raise BadInput("give one weight for each version that is to run")
        traffic = replace(traffic, weights=weights)
        if traffic.shadow and traffic.serving == [traffic.shadow.version]:
            traffic = replace(traffic, shadow=None)  # The shadow has been promoted.
    if change.sticky is not None:
        traffic = replace(traffic, sticky=change.sticky)
    if change.shadow is not None:
        if len(change.shadow) > 1:
            raise BadInput("an endpoint has one shadow at a time")
        shadows = (Shadow(record.version(name).number, percent) for name, percent in change.shadow.items())
        traffic = replace(traffic, shadow=next(shadows, None))
    return with_traffic(record, traffic)


def rolled_back(record: EndpointRecord, to: str = "") -> EndpointRecord:
    """Ends a split or a shadow. With neither, it returns to the version that had all the traffic before.

    That step back removes the version that it leaves from the history, so the next rollback goes further
    back. A switch `to` a named version removes none, so a rollback undoes the switch.
    """
    traffic, history = record.traffic, record.history
    if not to and len(traffic.serving) == 1 and not traffic.shadow:
        history = history[:-1]
    if not to and not history:
        raise Conflict(f"{record.name} has no earlier version to go back to; name one")
    number = record.version(to).number if to else history[-1]
    return with_traffic(replace(record, history=history), Traffic({number: 100}, traffic.sticky))


def withdrawn(record: EndpointRecord, number: int) -> EndpointRecord:
    """Stops a version, and gives its traffic to the other serving versions, or else to the previous one."""
    traffic = record.traffic
    if traffic.serving == [number]:
        return rolled_back(replace(record, traffic=replace(traffic, shadow=None)))
    weights = as_percentages({each: weight for each, weight in traffic.weights.items() if each != number})
    shadow = traffic.shadow
    if shadow and (shadow.version == number or weights.get(shadow.version) == 100):
        shadow = None
    return with_traffic(record, replace(traffic, weights=weights, shadow=shadow))


def removed(record: EndpointRecord, name: str) -> EndpointRecord:
    number = record.version(name).number
    if weight := record.traffic.weights.get(number):
        raise Conflict(f"version {number} has {weight:g}% of {record.name}'s traffic; move that first")
    versions = tuple(replace(e, stays_warm=False) if e.number == number else e for e in record.versions)
    record = replace(record, versions=versions)
    return without_versions(withdrawn(record, number) if record.traffic.serving else record, [number])


def with_numbered_versions(
    record: EndpointRecord, chosen: Sequence[VersionRecord], labels: Mapping[str, int], mark: str
) -> EndpointRecord:
    """Runs only the `chosen` versions, under their own numbers, and gives the first all the traffic.

    Each replaces an existing version of its number if that has the label `mark`. Any other existing version
    of that number moves to a new number.
    """
    ids, numbers = {each.model.id for each in chosen}, {each.number for each in chosen}
    kept = [
        e for e in record.versions if e.model.id not in ids and not (e.number in numbers and mark in e.labels)
    ]
    # A label whose version does not run yet stays where it was.
    named = {label: n for label, n in record.traffic.labels.items() if label in labels and n in numbers}
    named |= {label: number for label, number in labels.items() if number in numbers}
    weights = dict.fromkeys(sorted(numbers), 0.0) | {chosen[0].number: 100}
    record = _beside(replace(record, versions=tuple(kept)), chosen)
    return with_traffic(record, Traffic(weights, record.traffic.sticky, labels=named))


def merged(running: EndpointRecord, stored: EndpointRecord) -> EndpointRecord:
    """Adds the stored record's versions, all stopped, to a record that was made without reading it."""
    both = _beside(stored, running.versions)
    history = (*(each for each in both.history if each not in running.history), *running.history)
    labels = stored.labels | running.labels
    return replace(
        running, versions=both.versions, last_number=both.last_number, history=history, labels=labels
    )


def _beside(record: EndpointRecord, others: Sequence[VersionRecord]) -> EndpointRecord:
    """Adds `others`, and renumbers the record's versions that clash. The caller must set the traffic."""
    taken = {each.number for each in others}
    last = max([record.last_number, *taken])
    moved = {n: last + i for i, n in enumerate((e.number for e in record.versions if e.number in taken), 1)}
    own = [replace(each, number=moved.get(each.number, each.number)) for each in record.versions]
    return replace(
        record,
        versions=tuple(sorted([*own, *others], key=lambda each: each.number)),
        history=tuple(moved.get(each, each) for each in record.history),
        last_number=last + len(moved),
    )


def as_declared(
    record: EndpointRecord, versions: Mapping[str, tuple[Snapshot, Version]], sticky: str
) -> EndpointRecord:
    """Makes the record run `versions`, by alias. A snapshot that already has its alias keeps its number."""
    requests: dict[int, Version] = {}
    for alias, (model, requested) in versions.items():
        found = next((e for e in record.versions if (e.model.id, e.alias) == (model.id, alias)), None)
        record = record if found else with_version(record, model, alias)
        requests[found.number if found else record.last_number] = requested
    weights = {
        number: requested.weight for number, requested in requests.items() if requested.weight is not None
    }
    unweighted = [
        number for number, requested in requests.items() if requested.weight is None and not requested.shadow
    ]
    if len(unweighted) > 1 or not (unweighted or weights):
        raise BadInput(f"the versions of {record.name} need weights that add up to 100")
    weights |= {number: max(0, 100 - sum(weights.values())) for number in unweighted}
    traffic = Traffic(weights, sticky)
    tried = [n for n in requests if _is_a_canary(requests[n])]
    if len(tried) > 1:
        raise BadInput(f"only one version of {record.name} at a time can be a shadow or a canary")
    return with_traffic(
        record, as_canary(record, traffic, tried[0], requests[tried[0]]) if tried else traffic
    )
