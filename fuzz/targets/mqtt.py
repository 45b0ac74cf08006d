"""MQTT's topics and filters, compared with paho's, and the messages of the shadow service."""

import json
from pathlib import Path

from paho.mqtt.client import topic_matches_sub
from readers import Reader, as_bytes

from haizen.deploy.edge import topics
from haizen.platforms.greengrass.front.shadows import Shadows


def _match(data: bytes) -> None:
    pattern, topic, reply, *_ = [*data.decode(errors="surrogateescape").split(" "), "", ""]
    limits = topics.BrokerLimits()
    limits.check_filter(pattern)
    limits.check_message(topic)
    wildcards = topics.wildcards_in(pattern, topic)
    assert (wildcards is not None) == topic_matches_sub(pattern, topic)
    if wildcards is not None:
        assert len(wildcards) == pattern.count("+") + pattern.count("#")
        limits.check_message(topics.reply_topic(reply, topic, wildcards))


def _update(data: bytes) -> None:
    (path := Path("shadows.json")).unlink(missing_ok=True)
    shadows = Shadows(path)
    for verb, payload in (("update", _STATE), ("update", data), ("get", data), ("delete", data)):
        assert isinstance(json.loads(shadows.act(verb, "thing", payload)[0]), dict)


_STATE = as_bytes({"state": {"desired": {"a": {"b": 1}}, "reported": {"a": 2}}, "clientToken": "t"})
READERS = [
    Reader("topics", _match, [b"a/+/# a/b/c/d out/{1}/{topic}", b"# $SYS/a b", b"a/# a {2}"]),
    Reader("shadows", _update, [_STATE], refusal=()),
]
