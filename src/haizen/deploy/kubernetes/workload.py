"""What is to run on a cluster, and Kubernetes' rules for its names."""

import re
from dataclasses import dataclass

from haizen.core.errors import SetupError

MAX_NAME = 63
_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_PATH_PART = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"([A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?/)?({_PATH_PART}/)*(?P<last>{_PATH_PART})"
    r"(:\w[\w.-]{0,127})?(@\w+:[0-9a-f]{32,})?",
    re.ASCII,
)


@dataclass(frozen=True)
class Size:
    cpus: int
    memory: str
    gpus: int = 0


@dataclass(frozen=True)
class Count:
    least: int
    most: int


@dataclass(frozen=True)
class Serving:
    """The arguments for `haizen serve`, and what a pod must know of them."""

    words: tuple[str, ...]
    sources: tuple[str, ...]  # These are spelt as in `words`. With none, the image's model is served.
    port: int
    grpc_port: int | None
    drain_seconds: float
    needs_keys: bool
    lists_hosts: bool
    reserves_gpus: bool
    uses_ray: bool


@dataclass(frozen=True)
class Workload:
    name: str
    namespace: str | None
    image: str
    serving: Serving
    size: Size  # This is the size of each pod that runs models.
    replicas: Count
    nodes: Count  # This counts Ray's worker nodes.
    startup_seconds: int
    secret: str
    shares_state: bool
    env_from: tuple[str, ...]
    tls_secret: str | None
    service_account: str | None

    def __post_init__(self) -> None:
        last_part_of(self.image)
        check_name(self.name)
        if self.namespace is not None:
            _check(self.namespace, "a namespace", _LABEL, MAX_NAME, "start and end with a letter or digit")
        others = [("a Secret", each) for each in (self.secret, self.tls_secret, *self.env_from)]
        for noun, name in (*others, ("a service account", self.service_account)):
            if name is not None:
                _check(name, noun, rf"{_LABEL}(\.{_LABEL})*", 253, "dots only between such words")

    @property
    def secret_keys(self) -> list[str]:
        """The variables that `secret` must hold. The server cannot be managed without HAIZEN_API_KEY."""
        wanted = {
            "HAIZEN_API_KEY": self.serving.needs_keys or self.shares_state,
            "HAIZEN_STATE": self.shares_state,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]


def check_name(name: str, longest: int = MAX_NAME) -> None:
    """Checks a name by the rule for a Service, which is the strictest of Kubernetes' rules."""
    rule = "start with a letter, and do not end with '-' (--name gives another)"
    _check(name, "a service", rf"(?=[a-z]){_LABEL}", longest, rule)


def _check(name: str, noun: str, pattern: str, longest: int, rule: str) -> None:
    if len(name) > longest or not re.fullmatch(pattern, name):
        raise SetupError(
            f"{name[:300]!r} cannot name {noun} in Kubernetes; "
            f"use up to {longest} lower-case letters, digits and '-'; {rule}"
        )


def last_part_of(image: str) -> str:
    if not (found := len(image) <= 500 and _IMAGE.fullmatch(image)):
        raise SetupError(f"{image[:100]!r} is not an image's name, such as example.com/team/photos:1")
    return found["last"]


def name_like(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
