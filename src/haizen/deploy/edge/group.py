"""The keys of a group file. docs/deploy/edge.md describes each."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from haizen.artifacts.kinds import is_a_path, split_python_source
from haizen.artifacts.relative import is_a_file_setting
from haizen.core.model_spec import (
    PATH_KEYS,
    ModelSpec,
    Text,
)
from haizen.deploy.edge.topics import filled

BROKER, SHADOW = "broker", "shadow"  # Every group can name these two in a subscription's `from` or `to`.

Filled = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Pixels = Annotated[int, Meta(ge=16, le=16384)]


class _Keys(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Function(_Keys, frozen=True, kw_only=True):
    code: Filled
    handler: Text = ""
    pinned: bool = False
    instances: Annotated[int, Meta(ge=1, le=64)] = 2
    timeout: Seconds = 30
    start_timeout: Seconds = 600
    memory_mb: Annotated[float, Meta(ge=32, le=1e9)] | None = None
    encoding: Literal["json", "binary"] = "json"
    env: dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Text] = {}
    models: dict[Filled, Filled] = {}  # The key is the path at which the function finds the model.
    volumes: dict[Filled, Filled] = {}
    camera: str | None = None


class Camera(_Keys, frozen=True, kw_only=True):
    source: Filled
    fps: Annotated[float, Meta(ge=1e-6, le=1000)] | None = None
    size: tuple[Pixels, Pixels] | None = None
    loop: bool = False


class Subscription(_Keys, frozen=True, kw_only=True):
    source: str = field(default=BROKER, name="from")
    topic: str = ""
    to: str
    reply: str | None = None

    def on(self, device: str) -> "Subscription":
        """Returns a copy with the device's name filled into its topics."""
        topic, reply = (text and filled(text, device=device) for text in (self.topic, self.reply))
        return replace(self, topic=topic, reply=reply)


class Workload(_Keys, frozen=True, kw_only=True):
    """What a device runs, and what a release may change."""

    models: dict[str, ModelSpec] = {}
    functions: dict[str, Function] = {}
    cameras: dict[str, Camera] = {}
    subscriptions: tuple[Subscription, ...] = ()
    unmatched: Literal["broker", "drop"] = "broker"

    @property
    def patterns(self) -> set[str]:
        """The topic filters to which the workload must subscribe at the broker."""
        return {each.topic for each in self.subscriptions if each.source == BROKER}

    def alone(self) -> "Workload":
        return Workload(**{name: getattr(self, name) for name in Workload.__struct_fields__})

    def with_files(self, change: Callable[[str], str]) -> "Workload":
        """Returns a copy with `change` applied to each local path that a release would include."""

        def moved(given: str) -> str:
            path, name = split_python_source(given) or (given, "")
            return change(path) + f":{name}" * bool(name) if is_a_path(given) else given

        def model(spec: ModelSpec) -> ModelSpec:
            given = {key: getattr(spec, key) for key in PATH_KEYS}
            return replace(
                spec, **{key: moved(each) for key, each in given.items() if is_a_file_setting(key, each)}
            )

        def function(each: Function) -> Function:
            return replace(each, code=moved(each.code), models={k: moved(v) for k, v in each.models.items()})

        return replace(
            self.alone(),
            models={name: model(spec) for name, spec in self.models.items()},
            functions={name: function(each) for name, each in self.functions.items()},
        )


class Tls(_Keys, frozen=True, kw_only=True):
    ca: Filled | None = None
    cert: Filled | None = None
    key: Filled | None = None


class Fleet(_Keys, frozen=True, kw_only=True):
    name: str = "default"
    keys: Annotated[tuple[str, ...], Meta(min_length=1)]


class Group(Workload, frozen=True, kw_only=True):
    """A workload with the device's own settings. A release cannot change those settings, so it cannot
    disconnect the device.
    """

    broker: Filled
    name: str = ""
    tls: Tls | None = None
    aws_iot: bool | None = None
    keep_alive: Annotated[int, Meta(ge=30, le=1200)] = 60
    keep_session: bool = True
    spool_mb: Annotated[float, Meta(ge=0.001, le=1e6)] = 100
    http: str | Annotated[int, Meta(ge=0, le=65535)] | None = None
    fleet: Fleet | None = None


def from_folder(folder: Path, given: str) -> str:
    return os.path.abspath(folder / os.path.expanduser(given))  # noqa: PTH100, PTH111 (links stay; it never raises)
