"""Limits, with their defaults. docs/reference/limits.md lists the same values."""

import math
import re
from dataclasses import dataclass
from typing import Literal

MB = 1_000_000

MAX_HEADER_BYTES = 64 * 1024
MAX_IMAGE_PIXELS = 128_000_000
MAX_INSTANCES = 1024
MAX_PAIRS = 1024  # The most documents to rerank, or labels to choose from, in one instance.
MAX_ROWS = 100_000
MAX_RANK = 32
MAX_TEXT_CHARACTERS = 1_000_000
MAX_BUNDLE_BYTES = 64_000 * MB
MAX_CONCURRENCY = 64
MAX_UNREAD_REPLY_BYTES = 256 * MB  # This bounds all clients together. Above it, slow clients are dropped.
START_SECONDS = 600.0  # The time that a program has to become ready, or a cluster to make room.
UPLOAD_STALL_SECONDS = 30.0
STREAM_STALL_SECONDS = 30.0
STREAM_BUFFER_BYTES = 1 * MB
# A client that moves fewer bytes a second is slow, and is dropped if it holds what another needs.
SLOW_CLIENT_BYTES = 100_000
DEFAULT_MIN_AGREEMENT = 0.97
Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt", "weighted_mean"]
AgreeOn = Literal["top-1", "cosine", "numbers"]
NAMED_PREPROCESSING = ("imagenet", "0-1", "0-255")
LABEL_FILES = ("labels.txt", "classes.txt")  # Beside a model, either names its classes.
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 100 * MB
    queue_requests: int = 1024
    queue_bytes: int = 512 * MB
    timeout: float = 120.0
    hang_timeout: float = 30.0
    # The setting that gave `hang_timeout`, for messages. If it is empty, the time-out is a default, which
    # `Server.fitted` may raise.
    hang_setting: str = ""
    load_timeout: float = math.inf
    sheds_load: bool = False  # Whether to refuse a request that would not be answered in time.
    max_wait: float = math.inf  # The longest expected wait in a queue that load shedding allows.
    memory_bytes: int | None = None  # The memory budget of all models' workers together.


@dataclass(frozen=True)
class Scaling:
    min_workers: int = 1
    max_workers: int = 1
    idle_seconds: float = 300.0
    is_minimum_given: bool = True  # Whether the user chose `min_workers`, as opposed to a default.

    @property
    def is_pinned(self) -> bool:
        """A pinned model is one that the memory budget never evicts."""
        return self.is_minimum_given and self.min_workers > 0

    def at_its_most(self) -> "Scaling":
        return Scaling(self.max_workers, self.max_workers, is_minimum_given=self.is_pinned)
