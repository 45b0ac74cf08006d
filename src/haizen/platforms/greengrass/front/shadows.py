"""The local shadow service: a JSON document for each thing. Nothing is synchronised with a cloud."""

import json
import re
import time
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, Conflict, HaizenError, NotFound, SetupError, StorageFull, TooLarge
from haizen.host.files import write_durably
from haizen.serialization.text import parse_json

Json = dict[str, Any]
Messages = list[tuple[str, bytes]]

FORMAT = 1
_THING = re.compile(r"[\w:.-]{1,128}", re.ASCII)
_REQUEST = re.compile(rf"\$aws/things/({_THING.pattern})/shadow/(get|update|delete)", re.ASCII)
_MAX_STATE_BYTES = 8 * 1024
_MAX_THINGS = 1000


class Shadows:
    def __init__(self, path: Path) -> None:
        self._path, self._things = path, dict[str, Json]()
        if path.exists():
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] > FORMAT:
                    raise SetupError(f"{path} has a later format than this haizen reads. Upgrade it")
                self._things = stored["things"]
            except (ValueError, LookupError, TypeError):
                raise SetupError(f"{path} is corrupt; remove it to start with no shadows") from None

    def on_message(self, topic: str, payload: bytes) -> Messages:
        found = _REQUEST.fullmatch(topic)
        return self.act(found[2], found[1], payload)[1] if found else []

    def act(self, verb: str, thing: str, payload: bytes) -> tuple[bytes, Messages]:
        """Returns the reply, which may be a refusal with a code, and the messages to publish."""
        if not _THING.fullmatch(thing):
            raise BadInput(f"{thing[:130]!r} cannot name a thing")
        stamp: Json = {"timestamp": int(time.time())}
        try:
            request = parse_json(payload) if payload.strip() else {}
            if not isinstance(request, dict) or len(payload) > 2 * _MAX_STATE_BYTES:
                raise BadInput(f"expected a JSON object of up to {_MAX_STATE_BYTES:,} bytes")
            stamp |= {"clientToken": request["clientToken"]} if "clientToken" in request else {}
            answers = self._update(thing, request) if verb == "update" else self._get_or_delete(verb, thing)
        except HaizenError as error:
            answers = {"rejected": {"code": error.status, "message": str(error)}}
        except RecursionError:
            answers = {"rejected": {"code": 400, "message": "the state is nested too deeply"}}
        prefix = f"$aws/things/{thing}/shadow/{verb}"
        messages = [(f"{prefix}/{kind}", json.dumps(body | stamp).encode()) for kind, body in answers.items()]
        return messages[0][1], messages

    def _get_or_delete(self, verb: str, thing: str) -> dict[str, Json]:
        if not (shadow := self._things.get(thing)):
            raise NotFound(f"No shadow exists with name: '{thing}'")
        if verb == "delete":
            self._store({name: each for name, each in self._things.items() if name != thing})
            return {"accepted": {"version": shadow["version"]}}
        delta = _delta(shadow["state"].get("desired", {}), shadow["state"].get("reported", {}))
        return {"accepted": shadow | {"state": shadow["state"] | ({"delta": delta} if delta else {})}}

    def _update(self, thing: str, request: Json) -> dict[str, Json]:
        given, before = request.get("state"), self._things.get(thing, {"state": {}, "version": 0})
        is_valid = isinstance(given, dict) and given.keys() <= {"desired", "reported"}
        if not is_valid or not all(isinstance(part, dict | None) for part in request["state"].values()):
            raise BadInput('expected {"state": {"desired": {...}, "reported": {...}}}')
        if request.get("version", before["version"]) != before["version"]:
            raise Conflict("Version conflict")
        after = {"state": _merged(before["state"], request["state"]), "version": before["version"] + 1}
        if (
            len(json.dumps(after["state"])) > _MAX_STATE_BYTES
            or len(self._things | {thing: after}) > _MAX_THINGS
        ):
            raise TooLarge(f"a shadow holds {_MAX_STATE_BYTES:,} bytes, and a device {_MAX_THINGS:,} shadows")
        self._store(self._things | {thing: after})
        answers: dict[str, Json] = {
            "accepted": after | {"state": given},
            "documents": {"previous": before, "current": after},
        }
        delta = _delta(after["state"].get("desired", {}), after["state"].get("reported", {}))
        return answers | (
            {"delta": after | {"state": delta}} if delta and "desired" in request["state"] else {}
        )

    def _store(self, things: dict[str, Json]) -> None:
        try:
            write_durably(self._path, json.dumps({"format": FORMAT, "things": things}).encode())
        except OSError as error:
            raise StorageFull(f"cannot write {self._path}: {error.strerror}") from None
        self._things = things


def _merged(old: Any, change: Json) -> Json:
    """Merges `change` into `old` recursively. A null removes its key."""
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in change.items():
        merged[key] = _merged(merged.get(key), value) if isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not None}


def _delta(desired: Json, reported: Json) -> Json:
    differences = {key: value for key, value in desired.items() if value != reported.get(key)}
    for key, value in list(differences.items()):
        if isinstance(value, dict) and isinstance(reported.get(key), dict):
            differences[key] = _delta(value, reported[key])
    return {key: value for key, value in differences.items() if value != {}}
