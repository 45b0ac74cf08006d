"""Arguments that several commands share."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import default_name
from haizen.cli.autotune import add_autotune_arguments
from haizen.cli.flags import add_flag, add_flags, group_named, number, pair
from haizen.core import strict
from haizen.core.errors import SetupError
from haizen.core.model_spec import (
    AUTOTUNE,
    BUNDLE_KEYS,
    COMPILING,
    COMPILING_KEYS,
    PROGRAM,
    RUNNING,
    SETTINGS,
    WORKERS,
    CompileOrder,
    ModelSpec,
    keys_in,
)
from haizen.core.settings import MODEL_NAME

SOURCE_HELP = SETTINGS["source"].help


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    # With several sources, each may have samples of its own.
    add_flag(group_named(parser, COMPILING), SETTINGS["samples"], action="append", default=[])
    add_flags(parser, (SETTINGS[key] for key in COMPILING_KEYS if key != "samples"))


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top-k", type=number(int, 1), metavar="K", help="classes (default: 5) or boxes to return"
    )
    parser.add_argument(
        "--threshold", type=number(float, 0, 1), metavar="SCORE", help="what a box must exceed"
    )
    parser.add_argument(
        "--parameter",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other parameter of the model, such as dimensions=256",
    )


def answer_parameters(arguments: argparse.Namespace, read: Callable[[str], Any] = str) -> dict[str, Any]:
    """`read` converts the text of each --parameter."""
    usual = {
        name: value for name in ("top_k", "threshold") if (value := getattr(arguments, name)) is not None
    }
    return {name: read(text) for name, text in arguments.parameter} | usual


def add_run_arguments(parser: argparse.ArgumentParser, with_a_timeout: bool = True) -> None:
    """`haizen serve` passes `with_a_timeout=False`, because its --timeout is the server's and no model's."""
    parser.set_defaults(own_timeout=None)
    if with_a_timeout:
        add_flag(group_named(parser, RUNNING), SETTINGS["timeout"], dest="own_timeout")
    add_flags(parser, (SETTINGS[key] for key in keys_in(RUNNING) + keys_in(PROGRAM) if key != "timeout"))
    add_autotune_arguments(parser)


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="give a version traffic even if it would refuse today's requests"
    )


def add_ray_argument(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help=f"{purpose} a Ray cluster: HOST:PORT, auto, or local to start one"
    )


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, (SETTINGS[key] for key in keys_in(WORKERS)))


def _spec_of(arguments: argparse.Namespace) -> ModelSpec:
    """Returns the settings that all the sources share, without worker counts, which belong to the server."""
    given = {key: getattr(arguments, key) for key in COMPILING_KEYS if key != "samples"}
    if "command" in arguments:
        if not arguments.command and (arguments.health_route or arguments.predict_route):
            raise SetupError("the routes are those of your own program, so they need --command")
        given |= {key: getattr(arguments, key) for key in keys_in(PROGRAM) + keys_in(AUTOTUNE)}
        given |= {"command": arguments.command or (), "timeout": arguments.own_timeout}
        given |= {"env": dict(arguments.env), "resources": dict(arguments.resources)}
    spec = strict.convert(given, ModelSpec)
    return spec.changed(command=spec.command_words)


def settings_of(order: CompileOrder, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the order's settings and the worker counts, as haizen.yaml would hold them."""
    workers = {name: getattr(arguments, name, None) for name in keys_in(WORKERS)}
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
    """Returns whether any compiling flag was given that could change an answer."""
    given = _spec_of(arguments).given(BUNDLE_KEYS)
    return bool(arguments.samples or given.keys() - {"keep_samples"})
