"""Token authorization, and key_file.json."""

import json
import secrets
import string
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from haizen.core.errors import SetupError
from haizen.host.files import new_file
from haizen.platforms.torchserve.errors import Refusal

Kind = Literal["management", "inference", "API"]

_LENGTH = 8
_DENIED = "Token {} failed. Token either incorrect, expired, or not provided correctly"


@dataclass(frozen=True)
class _Key:
    text: str
    expires: datetime | None


class Tokens:
    def __init__(self, minutes: float) -> None:
        self._life = timedelta(minutes=minutes)
        self._path = Path("key_file.json").absolute()
        kinds: tuple[Kind, ...] = ("management", "inference", "API")
        self._keys = {kind: self._new_key(kind) for kind in kinds}

    def _new_key(self, kind: Kind) -> _Key:
        text = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_LENGTH))
        return _Key(text, None if kind == "API" else datetime.now(UTC) + self._life)

    def check(self, kind: Kind, authorization: bytes) -> None:
        scheme, _, given = authorization.partition(b" ")
        key = self._keys[kind]
        is_right = scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), key.text.encode())
        if not is_right or (key.expires and key.expires < datetime.now(UTC)):
            raise Refusal(
                400, "InvalidKey", _DENIED.format("Authentication" if kind == "API" else "Authorization")
            )

    def rotate(self, kind: Kind) -> None:
        """Replaces a key. The old key stays valid if the new one cannot be written."""
        keys = self._keys | {kind: self._new_key(kind)}
        self._write(keys)
        self._keys = keys

    def write(self) -> None:
        self._write(self._keys)

    def _write(self, keys: dict[Kind, _Key]) -> None:
        content = {
            kind: {"key": key.text}
            | ({"expiration time": key.expires.strftime("%Y-%m-%dT%H:%M:%S.%fZ")} if key.expires else {})
            for kind, key in keys.items()
        }
        try:
            with new_file(self._path) as partial:
                partial.touch(0o600, exist_ok=False)
                partial.write_text(json.dumps(content, indent=2))
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
