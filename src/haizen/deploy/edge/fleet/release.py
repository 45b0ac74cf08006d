"""The messages between a publisher and its devices. docs/deploy/fleet.md describes the format.

Devices store releases and may run an older haizen than their publisher, so a new field needs a default.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from haizen.core.errors import SetupError

FORMAT = 1
CARRIED = "release:"  # A release refers to its files as release:DIGEST/NAME.
_SIGNED_AS = b"haizen release\n"


class File(Struct, frozen=True):
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    name: Annotated[str, Meta(pattern=r"^(?!\.\.?\Z)[^/\x00]+\Z")]
    size: int
    url: str
    is_folder: bool = False  # A folder is transferred as a tar archive.

    @property
    def place(self) -> str:
        return f"{self.sha256}/{self.name}"


class Release(Struct, frozen=True):
    format: int
    fleet: str
    version: int
    workload: dict[str, Any] | None  # None keeps the workload of each device's own group file.
    models: dict[str, dict[str, Any]]  # These replace the workload's models of the same names.
    files: tuple[File, ...]
    devices: tuple[str, ...] = ()  # An empty tuple means every device.


class Report(Struct, frozen=True):
    """A device's state."""

    version: int = 0  # The release that the device runs, or 0 for its own group file.
    update: int = 0  # The last release that the device heard of.
    state: Literal["running", "downloading", "trying", "failed"] = "running"
    reason: str = ""
    problems: tuple[str, ...] = ()
    waiting: int = 0
    dropped: int = 0
    time: float = 0
    haizen: str = ""
    refused: int = 0  # The version that the last release with a bad signature claimed.


@dataclass(frozen=True)
class Topics:
    fleet: str

    def release(self, device: str = "") -> str:
        return f"haizen/{self.fleet}/release/{device}".rstrip("/")

    def report(self, device: str) -> str:
        return f"haizen/{self.fleet}/report/{device}"

    def online(self, device: str) -> str:
        return f"haizen/{self.fleet}/online/{device}"

    @property
    def roll_call(self) -> str:
        """The topic that asks devices to report. AWS IoT Core sends no retained messages to a filter with a
        wildcard, so retained reports are not enough.
        """
        return f"haizen/{self.fleet}/call"


class _Envelope(Struct):
    release: msgspec.Raw
    signature: bytes


class _Heading(Struct):
    format: int
    version: int


class Unverified(SetupError):
    version = 0  # The version that the unverified message claims to have.


def public_text(private_key: Any) -> str:
    return base64.b64encode(private_key.public_key().public_bytes_raw()).decode()


def public_keys(texts: Sequence[str]) -> list[Any]:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        return [Ed25519PublicKey.from_public_bytes(base64.b64decode(each, validate=True)) for each in texts]
    except ValueError:
        raise SetupError("fleet.keys must be public keys, as `haizen fleet key` prints them") from None


def sealed(release: Release, private_key: Any) -> bytes:
    body = msgspec.json.encode(release)
    return msgspec.json.encode(_Envelope(msgspec.Raw(body), private_key.sign(_SIGNED_AS + body)))


def unsealed(message: bytes, keys: Sequence[Any]) -> Release:
    from cryptography.exceptions import InvalidSignature

    refusal = Unverified("its signature is not by any of fleet.keys")
    try:
        envelope = msgspec.json.decode(message, type=_Envelope)
        heading = msgspec.json.decode(envelope.release, type=_Heading)
        refusal.version = heading.version
        for key in keys:
            try:
                key.verify(envelope.signature, _SIGNED_AS + bytes(envelope.release))
            except InvalidSignature:
                continue
            if heading.format <= FORMAT:
                return msgspec.json.decode(envelope.release, type=Release)
            refusal.args = (f"it has release format {heading.format}; this haizen reads up to {FORMAT}",)
    except (ValueError, msgspec.DecodeError, RecursionError):
        refusal.args = ("it is not a signed release",)
    raise refusal
