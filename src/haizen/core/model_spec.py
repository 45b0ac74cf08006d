"""A model and its settings. Flags, YAML keys, the API's schema and the reference page are made from these."""

import dataclasses
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Self, cast

from msgspec import Meta, Struct, json, structs

from haizen.core.detection import Detection
from haizen.core.errors import BadInput, SetupError
from haizen.core.registry import Registry
from haizen.core.reshapes import Reshape
from haizen.core.setting_fields import setting, settings_in
from haizen.core.settings import (
    DEFAULT_MIN_AGREEMENT,
    MAX_CONCURRENCY,
    START_SECONDS,
    AgreeOn,
    Limits,
    Pooling,
    Scaling,
)

Count = Annotated[int, Meta(ge=1, le=1024)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
UrlPath = Annotated[str, Meta(pattern=r"^/[!-~]*$")]

# `tasks.base` gives this its type. It is declared here so that the front can check a name.
INSTALLED_TASKS = Registry[Any]("tasks")

COMPILING = "compiling"
PROGRAM = "your own HTTP program, or a Custom Prediction Routine"
RUNNING = "running"
AUTOTUNE = "learning from traffic"
WORKERS = "workers, for each model"


def _compiling(help: str, metavar: str | None = None, **details: Any) -> Meta:
    return setting(help, COMPILING, metavar, affects_bundle=True, **details)


class ModelSpec(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A model, and how to run it."""

    # Records store this as JSON, and stored digests are made from that JSON. So a field keeps its name, its
    # default and its place among the others. None leaves a setting to the model's files or to the server.

    source: Annotated[
        Text, setting("a path, hf:owner/name, or an https://, s3:// or gs:// URL", names_a_file=True)
    ] = ""
    samples: Annotated[
        Text | None,
        _compiling(
            "typical inputs, 100 or more; lets the compiler try int8 and bfloat16, or check a model of rows",
            "PATH",
            names_a_file=True,
        ),
    ] = None
    min_agreement: Annotated[
        Annotated[float, Meta(ge=0.01, le=1)] | None,
        _compiling(
            "share of unseen inputs on which int8 must agree",
            "SHARE",
            default_text=str(DEFAULT_MIN_AGREEMENT),
        ),
    ] = None
    batch_sizes: Annotated[tuple[Count, ...], _compiling("the batch sizes to compile for", "1,2,4")] = ()
    input_shapes: Annotated[
        Text | None,
        _compiling("the shapes to compile for: a JSON file, or the JSON itself", "FILE", names_a_file=True),
    ] = None
    keep_samples: Annotated[
        bool | None,
        _compiling(
            "let a bundle that is written out hold some samples", default_text="only the cached one does"
        ),
    ] = None
    refresh: Annotated[bool, setting("look for a newer version of a remote source", COMPILING)] = False
    task: Annotated[
        Text | None,
        _compiling("the task, if the files name none or another, such as embed, rerank or detect", "NAME"),
    ] = None
    pooling: Annotated[
        Pooling | None, _compiling("how an embedding pools its tokens' vectors, if the files do not say")
    ] = None
    normalize: Annotated[
        bool | None,
        _compiling(
            "scale an embedding's vectors to a length of 1", default_text="as the model's modules say"
        ),
    ] = None
    pixel_range: Annotated[
        tuple[float, float] | None,
        _compiling("image-to-image's values of black and white, if the graph does not show them", "0,1"),
    ] = None
    max_megapixels: Annotated[
        Annotated[float, Meta(ge=0.01, le=128)] | None,
        _compiling("image-to-image shrinks a larger picture to this size", "N", default_text="4"),
    ] = None
    detection: Annotated[
        Text | Detection | None,
        _compiling(
            "a detector's settings: a YAML or JSON file, or the JSON itself", "FILE", names_a_file=True
        ),
    ] = None
    preprocess: Annotated[
        Text | None,
        _compiling(
            "what a model of photos wants done to pixels, if its files do not say",
            "imagenet|0-1|0-255|FILE",
            names_a_file=True,
        ),
    ] = None
    labels: Annotated[
        Text | None,
        _compiling(
            "the classes' names: a file with one on each line, or a JSON list",
            "FILE",
            default_text="a labels.txt or classes.txt beside the model",
            names_a_file=True,
        ),
    ] = None
    architecture: Annotated[
        Text | None,
        _compiling("the network that a PyTorch state_dict is for", "torchvision:NAME|timm:NAME"),
    ] = None
    exact_decoding: Annotated[
        bool, _compiling("decode photos exactly as the model's library does, which is slower")
    ] = False
    command: Annotated[
        Text | tuple[Text, ...], setting("starts the program in the source, which is its folder", PROGRAM)
    ] = ()
    health_route: Annotated[
        UrlPath | None, setting("the program is ready when a GET of this answers 200", PROGRAM, "PATH")
    ] = None
    predict_route: Annotated[UrlPath | None, setting("where the program takes requests", PROGRAM, "PATH")] = (
        None
    )
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)] | None,
        setting("requests that it is given at once", PROGRAM, "N", default_text="8, or 1 for a routine"),
    ] = None
    start_timeout: Annotated[
        Seconds | None,
        setting("seconds that it may take to be ready", PROGRAM, "N", default_text=f"{START_SECONDS:g}"),
    ] = None
    timeout: Annotated[
        Seconds | None,
        setting(
            "seconds that one request may take",
            RUNNING,
            "N",
            default_text=f"the server's, or {Limits.timeout:g}",
        ),
    ] = None
    artifacts: Annotated[
        Text | None,
        setting("its AIP_STORAGE_URI", PROGRAM, "SOURCE", default_text="its folder", names_a_file=True),
    ] = None
    env: Annotated[
        dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Text],
        setting("environment variables for the model's workers", RUNNING, "NAME=VALUE"),
    ] = {}
    resources: Annotated[
        dict[Annotated[str, Meta(pattern=r"^[!-~]+$")], Annotated[float, Meta(ge=1e-4, le=1e15)]],
        setting(
            "what each worker reserves on a Ray node, as in GPU=1: CPU, GPU, memory or a name of your own",
            RUNNING,
            "NAME=AMOUNT",
            flag="--resource",
        ),
    ] = {}
    compile_handler: Annotated[
        bool | None,
        setting(
            "compile the PyTorch modules that a handler holds, in float32",
            AUTOTUNE,
            default_text="on, in a server",
        ),
    ] = None
    optimize: Annotated[bool | None, setting("also learn int8 from a sample of live inputs", AUTOTUNE)] = None
    agree_on: Annotated[
        AgreeOn | None,
        setting(
            "what int8 must keep of a module's outputs",
            AUTOTUNE,
            default_text="top-1 if the handler ranks them",
        ),
    ] = None
    keep_live_samples: Annotated[
        Text | None,
        setting("copy the sample of live inputs here", AUTOTUNE, "FOLDER", default_text="delete it"),
    ] = None
    min_workers: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None,
        setting("workers that always run", WORKERS, "N", default_text="1"),
    ] = None
    max_workers: Annotated[
        Count | None,
        setting("workers that may run while requests wait", WORKERS, "N", default_text="the minimum"),
    ] = None

    def __post_init__(self) -> None:
        if isinstance(self.detection, Detection):
            structs.force_setattr(self, "detection", json.encode(self.detection).decode())

    @property
    def detection_text(self) -> str | None:
        """A file's path, or JSON. Settings that were given as a mapping have become JSON."""
        return cast("str | None", self.detection)

    @property
    def command_words(self) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.command)) if isinstance(self.command, str) else self.command
        except ValueError as error:
            raise BadInput(f"the command cannot be split into words: {error}").at_key("command") from None

    def changed(self, **settings: Any) -> Self:
        return structs.replace(self, **settings)

    def given(self, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """Returns the settings that differ from their defaults, among `keys` or among all."""
        keys = SETTINGS if keys is None else keys
        return {key: value for key in keys if (value := getattr(self, key)) != SETTINGS[key].default}

    def only(self, keys: Iterable[str]) -> "ModelSpec":
        return ModelSpec(**{key: getattr(self, key) for key in keys})

    def without(self, keys: Iterable[str]) -> "ModelSpec":
        return self.only(SETTINGS.keys() - set(keys))

    def alone(self) -> "ModelSpec":
        """Leaves out the fields that a subclass adds."""
        return self.only(SETTINGS)

    def order(self, name: str) -> "CompileOrder":
        if not self.source and not self.command:
            raise BadInput(f"{name} needs a source")
        if self.task:
            try:
                INSTALLED_TASKS.reference(self.task)
            except SetupError as error:
                raise BadInput(f"the task {error}").at_key("task") from None
        return CompileOrder(name, self.alone().changed(command=self.command_words))

    def scaling(self, otherwise: Scaling | None = None) -> Scaling | None:
        if self.min_workers is None and self.max_workers is None:
            return otherwise
        least = 1 if self.min_workers is None else self.min_workers
        if self.max_workers is not None and self.max_workers < least:
            raise BadInput(f"max_workers, {self.max_workers}, is under min_workers, {least}").at_key(
                "max_workers"
            )
        most, idle_seconds = self.max_workers or max(least, 1), (otherwise or Scaling()).idle_seconds
        return Scaling(least, most, idle_seconds, is_minimum_given=self.min_workers is not None)

    def with_scaling(self, scaling: Scaling | None) -> Self:
        return (
            self.changed(min_workers=scaling.min_workers, max_workers=scaling.max_workers)
            if scaling
            else self
        )


SETTINGS = settings_in(ModelSpec)
PATH_KEYS = tuple(key for key, each in SETTINGS.items() if each.names_a_file)
BUNDLE_KEYS = tuple(key for key, each in SETTINGS.items() if each.affects_bundle)


def keys_in(group: str) -> tuple[str, ...]:
    return tuple(key for key, each in SETTINGS.items() if each.group == group)


COMPILING_KEYS = keys_in(COMPILING)
AUTOTUNE_KEYS = ("min_agreement", *keys_in(AUTOTUNE))


class Autotune(ModelSpec, frozen=True, kw_only=True):
    """What a worker may make of its traffic. It holds only the `AUTOTUNE_KEYS` of its model."""

    # The server fills in these two fields.
    name: str = ""
    scratch: str = ""  # The folder where the model's workers share samples. It is deleted when they stop.

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        return cls(**spec.given(AUTOTUNE_KEYS))

    def over(self, default: "Autotune") -> "Autotune":
        return default.changed(**self.given(AUTOTUNE_KEYS))


@dataclasses.dataclass(frozen=True)
class CompileOrder:
    """What the front, or the command line, asks of the process that prepares a model."""

    name: str
    spec: ModelSpec
    output: str = ""  # The bundle to write, or a new folder that an archive may be unpacked to.
    target: str = ""  # The machine that the bundle is for, if not this one.
    reshapes: tuple[Reshape, ...] = ()  # The reshapes that the model's config.pbtxt asks for.

    @property
    def source(self) -> str:
        return self.spec.source

    @property
    def autotune(self) -> Autotune:
        return Autotune.of(self.spec)

    def changed(self, **settings: Any) -> Self:
        """Returns the same order with other settings, such as another `source`."""
        return dataclasses.replace(self, spec=self.spec.changed(**settings))
