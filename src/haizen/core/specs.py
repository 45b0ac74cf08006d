"""What a user asks for, in haizen.yaml and over /api/v1. docs/deploy/endpoints.md describes each key."""

import dataclasses
import re
import shlex
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json, structs

from haizen.core.detection import Detection
from haizen.core.errors import BadInput
from haizen.core.settings import (
    MAX_CONCURRENCY,
    MODEL_NAME,
    AgreeOn,
    CompileOptions,
    CompileOrder,
    RunOptions,
    Scaling,
)

Percent = Annotated[float, Meta(ge=0, le=100)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
UrlPath = Annotated[str, Meta(pattern=r"^/[!-~]*$")]
# Those of a Spec that may name a file.
PATH_KEYS = ("source", "samples", "input_shapes", "detection", "preprocess", "artifacts")
HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def checked_name(name: str, noun: str = "an endpoint") -> str:
    if not MODEL_NAME.fullmatch(name):
        raise BadInput(f"{name[:110]!r} cannot name {noun}; use up to 100 letters, digits, '_', '.' and '-'")
    return name


class Spec(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A model, and how to run it."""

    source: Text = ""
    samples: Text | None = None
    min_agreement: Annotated[float, Meta(ge=0.01, le=1)] | None = None
    batch_sizes: tuple[Count, ...] = ()
    input_shapes: Text | None = None
    keep_samples: bool | None = None
    refresh: bool = False
    task: Literal["image-to-image", "detect"] | None = None
    pixel_range: tuple[float, float] | None = None
    max_megapixels: Annotated[float, Meta(ge=0.01, le=128)] | None = None
    detection: Text | Detection | None = None
    preprocess: Text | None = None
    exact_decoding: bool = False
    command: Text | tuple[Text, ...] = ()
    health_route: UrlPath | None = None
    predict_route: UrlPath | None = None
    concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)] | None = None
    start_timeout: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    artifacts: Text | None = None
    env: dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Text] = {}
    resources: dict[Annotated[str, Meta(pattern=r"^[!-~]+$")], Annotated[float, Meta(ge=1e-4, le=1e15)]] = {}
    compile_handler: bool | None = None
    optimize: bool | None = None
    agree_on: AgreeOn | None = None
    keep_live_samples: Text | None = None
    min_workers: Annotated[int, Meta(ge=0, le=1024)] | None = None
    max_workers: Count | None = None

    def __post_init__(self) -> None:
        if isinstance(self.detection, Detection):  # From here on it is text, like `input_shapes`.
            structs.force_setattr(self, "detection", json.encode(self.detection).decode())

    @classmethod
    def of(cls, order: CompileOrder, scaling: Scaling | None = None) -> "Spec":
        workers = {"min_workers": scaling.min_workers, "max_workers": scaling.max_workers} if scaling else {}
        return cls(source=order.source, **vars(order.options), **vars(order.run), **workers)  # type: ignore[arg-type]

    def alone(self) -> "Spec":
        """Without what a subclass adds."""
        return Spec(**{name: getattr(self, name) for name in Spec.__struct_fields__})

    def order(self, name: str) -> CompileOrder:
        if not self.source and not self.command:
            raise BadInput(f"{name} needs a source")
        try:
            command = shlex.split(self.command) if isinstance(self.command, str) else self.command
        except ValueError as error:
            raise BadInput(f"the command cannot be split into words: {error}") from None
        run = dataclasses.replace(RunOptions(**self._values_for(RunOptions)), command=tuple(command))
        return CompileOrder(name, self.source, CompileOptions(**self._values_for(CompileOptions)), run=run)

    def _values_for(self, kind: type) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}

    def scaling(self, otherwise: Scaling | None = None) -> Scaling | None:
        if self.min_workers is None and self.max_workers is None:
            return otherwise
        least = 1 if self.min_workers is None else self.min_workers
        if self.max_workers is not None and self.max_workers < least:
            raise BadInput(f"max_workers, {self.max_workers}, is under min_workers, {least}")
        most, idle_seconds = self.max_workers or max(least, 1), (otherwise or Scaling()).idle_seconds
        return Scaling(least, most, idle_seconds, is_minimum_given=self.min_workers is not None)


class Version(Spec, frozen=True, kw_only=True):
    """A model, and its place in an endpoint. Shares are percentages."""

    weight: Percent | None = None
    shadow: Annotated[float, Meta(gt=0, le=100)] | None = None
    rollback_on_errors: Annotated[float, Meta(ge=0, lt=100)] | None = None
    rollback_on_disagreement: Annotated[float, Meta(ge=0, lt=100)] | None = None
    judge_after: Annotated[int, Meta(ge=1, le=100_000)] = 20


class NewVersion(Version, frozen=True, kw_only=True):
    alias: str = ""
    sticky: str | None = None


class Declaration(Spec, frozen=True, kw_only=True):
    """A whole endpoint: one model, or several `versions` by name."""

    versions: dict[str, Version] = {}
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
    model: Spec | None = None


class NewKey(Struct, frozen=True):
    name: str
    manage: bool = False
    endpoints: tuple[str, ...] = ()  # None named means all.
    expires_in: Annotated[float, Meta(gt=0, le=4e9)] | None = None
    rate: Annotated[float, Meta(gt=0, le=1e9)] | None = None
