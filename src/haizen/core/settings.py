"""Limits and options, with their defaults. docs/reference/limits.md lists the same values."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from haizen.core.reshapes import Reshape

MB = 1_000_000

MAX_HEADER_BYTES = 64 * 1024
MAX_IMAGE_PIXELS = 128_000_000
MAX_INSTANCES = 1024
MAX_ROWS = 100_000
MAX_RANK = 32
MAX_TEXT_CHARACTERS = 1_000_000
MAX_BUNDLE_BYTES = 64_000 * MB
MAX_CONCURRENCY = 64
MAX_UNREAD_REPLY_BYTES = 256 * MB  # For all clients together. Above it, the slow ones are dropped.
START_SECONDS = 600.0  # For a program to be ready, or for a cluster to have room.
UPLOAD_STALL_SECONDS = 30.0
STREAM_STALL_SECONDS = 30.0
STREAM_BUFFER_BYTES = 1 * MB
# A client that moves fewer bytes a second is slow, and is dropped if it holds what another needs.
SLOW_CLIENT_BYTES = 100_000
DEFAULT_MIN_AGREEMENT = 0.97
AgreeOn = Literal["top-1", "cosine", "numbers"]
NAMED_PREPROCESSING = ("imagenet", "0-1", "0-255")
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 100 * MB
    queue_requests: int = 1024
    queue_bytes: int = 512 * MB
    timeout: float = 120.0
    hang_timeout: float = 30.0
    # The setting that gave it, for messages. With none it is a default, which `Server.fitted` may raise.
    hang_setting: str = ""
    load_timeout: float = math.inf
    sheds_load: bool = False  # Refuse a request that would wait in vain.
    max_wait: float = math.inf  # The longest expected wait in a queue, if it sheds load.
    memory_bytes: int | None = None  # For all models' workers together.


@dataclass(frozen=True)
class Scaling:
    min_workers: int = 1
    max_workers: int = 1
    idle_seconds: float = 300.0
    is_minimum_given: bool = True  # And not a default.

    @property
    def is_pinned(self) -> bool:
        """A memory budget does not evict it."""
        return self.is_minimum_given and self.min_workers > 0

    def at_its_most(self) -> "Scaling":
        return Scaling(self.max_workers, self.max_workers, is_minimum_given=self.is_pinned)


@dataclass(frozen=True)
class CompileOptions:
    samples: str | None = None
    min_agreement: float | None = None  # None is DEFAULT_MIN_AGREEMENT, or what a bundle was compiled with.
    batch_sizes: tuple[int, ...] = ()
    input_shapes: str | None = None  # A file's path, or JSON.
    # None keeps them in the private cache, and out of any bundle that is written elsewhere.
    keep_samples: bool | None = None
    refresh: bool = False
    task: Literal["image-to-image", "detect"] | None = None  # For a graph whose files name none.
    pixel_range: tuple[float, float] | None = None
    max_megapixels: float | None = None
    detection: str | None = None  # A file's path, or JSON. It implies the task.
    preprocess: str | None = None  # One of NAMED_PREPROCESSING, or a file's path.
    exact_decoding: bool = False  # Give the model its own library's pixels, and not the fast decoder's.


@dataclass(frozen=True)
class RunOptions:
    """With a command, the model is the user's own HTTP program, and the source is its folder."""

    command: tuple[str, ...] = ()
    health_route: str | None = None
    predict_route: str | None = None
    concurrency: int | None = None
    start_timeout: float | None = None
    timeout: float | None = None  # For its requests, in place of the server's.
    artifacts: str | None = None  # For a program or a Custom Prediction Routine: its AIP_STORAGE_URI.
    env: dict[str, str] = field(default_factory=dict)
    resources: dict[str, float] = field(default_factory=dict)  # What each worker reserves on a cluster.
    # See `Autotune`.
    compile_handler: bool | None = None
    optimize: bool | None = None
    agree_on: AgreeOn | None = None
    keep_live_samples: str | None = None


@dataclass(frozen=True)
class CompileOrder:
    """What the front, or the command line, asks of the compiler's process."""

    name: str
    source: str
    options: CompileOptions = CompileOptions()
    output: str = ""  # The bundle to write, or a new folder that an archive may be unpacked to.
    run: RunOptions = field(default_factory=RunOptions)
    target: str = ""  # The machine that the bundle is for, if not this one.
    reshapes: tuple[Reshape, ...] = ()  # Those that the config of the version's folder asks for.

    @property
    def learning(self) -> "Autotune":
        run = self.run
        return Autotune(
            run.compile_handler, run.optimize, run.agree_on, run.keep_live_samples, self.options.min_agreement
        )


@dataclass(frozen=True)
class Autotune:
    """What a worker may make of its traffic. None leaves a setting to the server."""

    compile_handler: bool | None = None
    optimize: bool | None = None
    agree_on: AgreeOn | None = None
    keep_live_samples: str | None = None
    min_agreement: float | None = None
    # The server fills these in.
    name: str = ""
    scratch: str = ""  # A folder for samples, which its workers share and which ends with them.

    def over(self, default: "Autotune") -> "Autotune":
        return replace(default, **{name: value for name, value in vars(self).items() if value is not None})
