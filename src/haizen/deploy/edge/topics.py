"""MQTT's topics and filters, and the limits that a broker puts on them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from haizen.core.errors import BadInput, TooLarge

# Mosquitto ends the connection of a client that sends one of these.
_FORBIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | 0xFFFE) + chr(plane << 16 | 0xFFFF) for plane in range(17))
    + "]"
)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class BrokerLimits:
    owner: str = "MQTT"
    payload_bytes: int = 268_000_000
    topic_bytes: int = 65_535
    slashes: int = 200
    subscriptions: int = 100_000
    publishes_a_second: float | None = None

    def check_filter(self, topic: str) -> None:
        levels = topic.split("/")
        if any(len(level) > 1 and {"+", "#"} & set(level) for level in levels) or "#" in levels[:-1]:
            raise BadInput(f"in {topic[:100]!r}, + must be a whole level, and # the whole last one")
        self._check(topic)

    def check_message(self, topic: str, size: int = 0) -> None:
        if {"+", "#"} & set(topic):
            raise BadInput(f"nothing can be published to {topic[:100]!r}, which has a wildcard")
        self._check(topic)
        if size > self.payload_bytes:
            raise TooLarge(f"the message has {size:,} bytes, and {self.owner} takes {self.payload_bytes:,}")

    def _check(self, topic: str) -> None:
        if not topic or _FORBIDDEN.search(topic):
            raise BadInput(f"the topic {topic[:100]!r} is empty or has a control character")
        if len(topic.encode()) > self.topic_bytes or topic.count("/") > self.slashes:
            raise BadInput(
                f"the topic {topic[:100]!r} is over {self.owner}'s limit of {self.topic_bytes:,} bytes and "
                f"{self.slashes} slashes"
            )


# AWS IoT Core allows 50 subscriptions, of which a fleet takes three.
AWS_IOT = BrokerLimits("AWS IoT Core", 128 * 1024, 256, 7, 47, 100)


def wildcards_in(pattern: str, topic: str) -> list[str] | None:
    """What each wildcard stands for, or None if the topic does not match. `topic` may be a filter too."""
    wanted, levels, found = pattern.split("/"), topic.split("/"), list[str]()
    if topic.startswith("$") and wanted[0] in ("+", "#"):
        return None
    for position, level in enumerate(wanted):
        if level == "#":
            return [*found, "/".join(levels[position:])]
        if position == len(levels) or levels[position] == "#" or level not in ("+", levels[position]):
            return None
        found += [levels[position]] * (level == "+")
    return found if len(wanted) == len(levels) else None


def without_overlaps(patterns: Iterable[str]) -> set[str]:
    """Drops filters that another covers, since some brokers send a message once for each matching filter."""
    given = set(patterns)
    return {one for one in given if all(wildcards_in(other, one) is None for other in given - {one})}


def filled(template: str, **values: str) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def reply_topic(template: str, topic: str, wildcards: list[str]) -> str:
    numbered = {str(number): text for number, text in enumerate(wildcards, 1)}
    return filled(template, topic=topic, **numbered) if "{" in template else template


def placeholder_in(topic: str) -> str | None:
    found = _PLACEHOLDER.search(topic)
    return found[0] if found else None
