"""Arguments that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import default_name
from haizen.cli.autotune import add_learning_arguments
from haizen.core.errors import SetupError
from haizen.core.model_spec import (
    AUTOTUNE,
    BUNDLE_KEYS,
    COMPILING_KEYS,
    PROGRAM,
    SETTINGS,
    CompileOrder,
    ModelSpec,
)
from haizen.core.settings import DEFAULT_MIN_AGREEMENT, MAX_CONCURRENCY, MODEL_NAME, Limits

SOURCE_HELP = "a path, hf:owner/name, or an https://, s3:// or gs:// URL"


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= kind(text) <= high and math.isfinite(kind(text)):
                return kind(text)
        except (ValueError, OverflowError):
            pass
        span = f"from {low:g}" + (f" to {high:g}" if high < math.inf else "")
        raise argparse.ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number {span}; got {text!r}")

    return parse


def percent(text: str) -> float:
    return number(float, 0, 100)(text.removesuffix("%"))


def _pixel_range(text: str) -> tuple[float, float]:
    black, _, white = text.partition(",")
    return number(float, -1e6, 1e6)(black), number(float, -1e6, 1e6)(white)


def pair(text: str, form: str = "NAME=VALUE") -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator or not name:
        raise argparse.ArgumentTypeError(f"expected {form}; got {text!r}")
    return name, value


def _resource(text: str) -> tuple[str, float]:
    name, separator, amount = text.rpartition("=")
    if not separator or not name:
        raise argparse.ArgumentTypeError(f"expected NAME=AMOUNT, as in GPU=1; got {text!r}")
    return name, number(float, 0.0001, 1e15)(amount)


def _batch_sizes(text: str) -> tuple[int, ...]:
    return tuple(int(number(int, 1, 1024)(size)) for size in text.split(","))


def add_min_agreement(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--min-agreement",
        type=number(float, 0.01, 1),
        metavar="SHARE",
        help=f"share of unseen inputs on which int8 must agree (default: {DEFAULT_MIN_AGREEMENT})",
    )


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--samples",
        action="append",
        default=[],
        metavar="PATH",
        help="typical inputs, 100 or more; lets the compiler try int8 and bfloat16, or check a model of rows",
    )
    add_min_agreement(group)
    group.add_argument("--batch-sizes", type=_batch_sizes, default=(), metavar="1,2,4", help="batch buckets")
    group.add_argument(
        "--input-shapes", metavar="FILE", help="shape buckets: a JSON file, or the JSON itself"
    )
    group.add_argument(
        "--keep-samples",
        action=argparse.BooleanOptionalAction,
        help="let a bundle that is written out hold some samples (default: only the cached one does)",
    )
    group.add_argument("--refresh", action="store_true", help="look for a newer version of a remote source")
    group.add_argument(
        "--task", choices=["image-to-image", "detect"], help="for a graph whose files name no task"
    )
    group.add_argument(
        "--detection", metavar="FILE", help="a detector's settings: YAML, JSON, or the JSON itself"
    )
    group.add_argument(
        "--preprocess",
        metavar="imagenet|0-1|0-255|FILE",
        help="what a classifier wants done to pixels, if its files do not say",
    )
    group.add_argument(
        "--exact-decoding",
        action="store_true",
        help="decode photos exactly as the model's library does, which is slower",
    )
    group.add_argument(
        "--pixel-range",
        type=_pixel_range,
        metavar="0,1",
        help="image-to-image's values of black and white, if the graph does not show them",
    )
    group.add_argument(
        "--max-megapixels", type=number(float, 0.01, 128), metavar="N", help="shrink larger ones (default: 4)"
    )


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top-k", type=number(int, 1), metavar="K", help="classes (default: 5) or boxes to return"
    )
    parser.add_argument(
        "--threshold", type=number(float, 0, 1), metavar="SCORE", help="what a box must exceed"
    )


def answer_parameters(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in ("top_k", "threshold") if (value := getattr(arguments, name)) is not None}


def add_run_arguments(parser: argparse.ArgumentParser, with_a_timeout: bool = True) -> None:
    """A server has a --timeout of its own, which is no setting of its models."""
    parser.set_defaults(own_timeout=None)
    if with_a_timeout:
        parser.add_argument(
            "--timeout",
            type=number(float, 0.001, 1e6),
            dest="own_timeout",
            metavar="N",
            help=f"seconds that one request may take (default: the server's, or {Limits.timeout:g})",
        )
    parser.add_argument(
        "--env",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the model's workers",
    )
    parser.add_argument(
        "--resource",
        type=_resource,
        action="append",
        default=[],
        dest="resources",
        metavar="NAME=AMOUNT",
        help="what each worker reserves on a Ray node: CPU, GPU, memory or a name of your own",
    )
    group = parser.add_argument_group("your own HTTP program, or a Custom Prediction Routine")
    group.add_argument("--command", help="starts the program in SOURCE, which is its folder")
    group.add_argument("--health-route", metavar="PATH", help="it is ready when GET answers 200")
    group.add_argument("--predict-route", metavar="PATH", help="where it takes requests")
    group.add_argument(
        "--concurrency",
        type=number(int, 1, MAX_CONCURRENCY),
        metavar="N",
        help="requests at once (default: 8)",
    )
    group.add_argument(
        "--start-timeout", type=number(float, 0.1, 1e6), metavar="N", help="seconds (default: 600)"
    )
    group.add_argument("--artifacts", metavar="SOURCE", help="its AIP_STORAGE_URI (default: its folder)")
    add_learning_arguments(parser)


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="give a version traffic even if it would refuse today's requests"
    )


def add_ray_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help=f"{purpose} a Ray cluster: HOST:PORT, auto, or local to start one"
    )


def add_worker_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("workers, for each model")
    group.add_argument("--min-workers", type=number(int, 0, 1024), metavar="N", help="(default: 1)")
    group.add_argument(
        "--max-workers",
        type=number(int, 1, 1024),
        metavar="N",
        help="while requests wait (default: the minimum)",
    )
    return group


def _spec_of(arguments: argparse.Namespace) -> ModelSpec:
    """Returns the settings that all the sources share. Worker counts are the server's, so are left out."""
    from haizen.core import strict

    given = {key: getattr(arguments, key) for key in COMPILING_KEYS if key != "samples"}
    if "command" in arguments:
        if not arguments.command and (arguments.health_route or arguments.predict_route):
            raise SetupError("the routes are those of your own program, so they need --command")
        given |= {
            key: getattr(arguments, key)
            for key, each in SETTINGS.items()
            if each.group in (PROGRAM, AUTOTUNE)
        }
        given |= {"command": arguments.command or (), "timeout": arguments.own_timeout}
        given |= {"env": dict(arguments.env), "resources": dict(arguments.resources)}
    spec = strict.convert(given, ModelSpec)
    return spec.changed(command=spec.command_words)


def settings_of(order: CompileOrder, arguments: argparse.Namespace) -> dict[str, Any]:
    """As haizen.yaml would have them."""
    from haizen.core import strict

    workers = {name: getattr(arguments, name, None) for name in ("min_workers", "max_workers")}
    given = strict.plain(order.spec) | workers
    return {name: value for name, value in given.items() if value not in (None, [], {})}


def compile_orders(sources: list[str], arguments: argparse.Namespace) -> list[CompileOrder]:
    """Each source is [NAME=]SOURCE, and each --samples is [NAME=]PATH."""
    named = [(name or default_name(source), source) for name, source in map(_split_name, sources)]
    samples = dict(map(_split_name, arguments.samples))
    if len(samples) < len(arguments.samples):
        raise SetupError("--samples is given twice for one model; put the samples in one folder")
    if unknown := samples.keys() - {None, *(name for name, _ in named)}:
        raise SetupError(f"--samples names the model {unknown.pop()!r}, which is not among the sources")
    spec = _spec_of(arguments)
    return [
        CompileOrder(name, spec.changed(source=source, samples=samples.get(name, samples.get(None))))
        for name, source in named
    ]


def _split_name(text: str) -> tuple[str | None, str]:
    name, separator, rest = text.partition("=")
    is_a_bad_name = "://" not in name and os.path.lexists(re.sub(r"(?<=\.py):\w*$", "", rest))
    if not separator or Path(text).exists() or (("/" in name or ":" in name) and not is_a_bad_name):
        name, rest = "", text
    elif not MODEL_NAME.fullmatch(name):
        raise SetupError(f"{name!r} cannot name a model; use up to 100 letters, digits, '_', '.' and '-'")
    if not rest:
        raise SetupError(f"expected a source or a path; got {text!r}")
    return name or None, rest


def has_compiling_flags(arguments: argparse.Namespace) -> bool:
    """Those that could change an answer."""
    given = _spec_of(arguments).given(BUNDLE_KEYS)
    return bool(arguments.samples or given.keys() - {"keep_samples"})
