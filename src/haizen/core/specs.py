"""What a user asks for, in haizen.yaml and over /api/v1. docs/deploy/endpoints.md describes each key."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from haizen.core.errors import BadInput
from haizen.core.model_spec import ModelSpec, Text
from haizen.core.settings import MODEL_NAME

Percent = Annotated[float, Meta(ge=0, le=100)]
HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def checked_name(name: str, noun: str = "an endpoint") -> str:
    if not MODEL_NAME.fullmatch(name):
        raise BadInput(f"{name[:110]!r} cannot name {noun}; use up to 100 letters, digits, '_', '.' and '-'")
    return name


class Version(ModelSpec, frozen=True, kw_only=True):
    """A model, and its place in an endpoint. Shares are percentages."""

    weight: Percent | None = None
    shadow: Annotated[float, Meta(gt=0, le=100)] | None = None
    rollback_on_errors: Annotated[float, Meta(ge=0, lt=100)] | None = None
    rollback_on_disagreement: Annotated[float, Meta(ge=0, lt=100)] | None = None
    judge_after: Annotated[int, Meta(ge=1, le=100_000)] = 20


class NewVersion(Version, frozen=True, kw_only=True):
    alias: str = ""
    sticky: str | None = None


class Declaration(ModelSpec, frozen=True, kw_only=True):
    """A whole endpoint: one model, or several `versions` by name."""

    versions: dict[str, Version] = field(default_factory=dict)
    sticky: str = ""


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """The endpoints of a haizen server."""

    endpoints: dict[str, Declaration]


class TrafficChange(Struct, frozen=True):
    """What is left out stays as it is. Versions are named by number or alias."""

    weights: dict[str, Percent] | None = None
    sticky: str | None = None  # Empty turns it off.
    shadow: dict[str, Annotated[float, Meta(gt=0, le=100)]] | None = None  # Empty turns it off.


class BatchOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    input: Text = ""
    output: Text = ""
    parameters: dict[str, Any] = {}
    columns: tuple[str, ...] = ()
    header: bool | None = None
    delimiter: Annotated[str, Meta(pattern=r'^[^"\r\n]?$')] = ""
    overwrite: bool = False


class NewJob(BatchOptions, frozen=True, kw_only=True):
    """It runs an endpoint's model, or one of its own."""

    endpoint: str = ""
    version: str = ""
    model: ModelSpec | None = None


class NewKey(Struct, frozen=True):
    name: str
    manage: bool = False
    endpoints: tuple[str, ...] = ()  # None named means all.
    expires_in: Annotated[float, Meta(gt=0, le=4e9)] | None = None
    rate: Annotated[float, Meta(gt=0, le=1e9)] | None = None
