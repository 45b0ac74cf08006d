"""What a user asks for, in haizen.yaml and over /api/v1. docs/deploy/endpoints.md describes each key."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from haizen.core.errors import BadInput
from haizen.core.model_spec import ModelSpec, Text
from haizen.core.setting_fields import setting
from haizen.core.settings import MODEL_NAME

Percent = Annotated[float, Meta(ge=0, le=100)]
_Tolerance = Annotated[float, Meta(ge=0, lt=100)]
TRAFFIC = "its traffic"
_STICKY = setting("keep each value of this header on one version", TRAFFIC, "HEADER")
HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def checked_name(name: str, noun: str = "an endpoint") -> str:
    if not MODEL_NAME.fullmatch(name):
        raise BadInput(f"{name[:110]!r} cannot name {noun}; use up to 100 letters, digits, '_', '.' and '-'")
    return name


class Version(ModelSpec, frozen=True, kw_only=True):
    """A model, and its place in an endpoint. Shares are percentages."""

    weight: Annotated[
        Percent | None,
        setting(
            "its share of the requests",
            TRAFFIC,
            "PERCENT",
            default_text="100, or in a file the rest",
            flag="--weight --traffic",
        ),
    ] = None
    shadow: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        setting("send it a copy of this share of the requests, and compare its answers", TRAFFIC, "PERCENT"),
    ] = None
    rollback_on_errors: Annotated[
        _Tolerance | None,
        setting("roll it back if more than this share of its requests fail", TRAFFIC, "PERCENT"),
    ] = None
    rollback_on_disagreement: Annotated[
        _Tolerance | None,
        setting("roll it back if more than this share of its answers disagree", TRAFFIC, "PERCENT"),
    ] = None
    judge_after: Annotated[
        int,
        Meta(ge=1, le=100_000),
        setting("requests that it answers before it can be rolled back", TRAFFIC, "N"),
    ] = 20


class NewVersion(Version, frozen=True, kw_only=True):
    alias: Annotated[str, setting("a name for this version", TRAFFIC, "NAME")] = ""
    sticky: Annotated[str | None, _STICKY] = None


class Declaration(ModelSpec, frozen=True, kw_only=True):
    """A whole endpoint: one model, or several `versions` by name."""

    versions: Annotated[dict[str, Version], setting("its versions by name, in place of one model")] = field(
        default_factory=dict
    )
    sticky: Annotated[str, _STICKY] = ""


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """The endpoints of a haizen server."""

    endpoints: dict[str, Declaration]


class TrafficChange(Struct, frozen=True):
    """What is left out stays as it is. Versions are named by number or alias."""

    weights: dict[str, Percent] | None = None
    sticky: str | None = None  # An empty string turns sticky routing off.
    # An empty mapping turns the shadow off.
    shadow: dict[str, Annotated[float, Meta(gt=0, le=100)]] | None = None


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
    endpoints: tuple[str, ...] = ()  # An empty list means all endpoints.
    expires_in: Annotated[float, Meta(gt=0, le=4e9)] | None = None
    rate: Annotated[float, Meta(gt=0, le=1e9)] | None = None
