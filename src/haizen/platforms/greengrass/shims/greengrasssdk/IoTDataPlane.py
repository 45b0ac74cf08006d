"""The client for "iot-data"."""

import json
from typing import Any

from haizen.platforms.greengrass.worker.agent import ask

from ._arguments import as_bytes, required


class ShadowError(Exception):
    pass


class Client:
    def publish(self, **given: Any) -> None:
        """Publishes a message. One that is bound for the broker is in the spool when this returns."""
        if given.get("queueFullPolicy", "") not in ("", "BestEffort", "AllOrException"):
            raise ValueError("queueFullPolicy is BestEffort or AllOrException")
        topic, payload = required(given, "topic"), as_bytes(given.get("payload", b""))
        ask("publish", topic, payload, given.get("queueFullPolicy") == "AllOrException", raises=ValueError)

    def get_thing_shadow(self, **given: Any) -> dict[str, bytes]:
        return _shadow("get", required(given, "thingName"), b"")

    def delete_thing_shadow(self, **given: Any) -> dict[str, bytes]:
        return _shadow("delete", required(given, "thingName"), b"")

    def update_thing_shadow(self, **given: Any) -> dict[str, bytes]:
        if "payload" not in given:
            raise ValueError("the keyword argument 'payload' is required")
        return _shadow("update", required(given, "thingName"), as_bytes(given["payload"]))


def _shadow(verb: str, thing: str, payload: bytes) -> dict[str, bytes]:
    answer = ask("shadow", verb, thing, payload, raises=ShadowError)
    if "code" in (body := json.loads(answer)):
        raise ShadowError(f"the shadow service answered {body['code']}: {body['message']}")
    return {"payload": answer}
