"""The flags for what a server makes of its traffic."""

import argparse
import os
import typing
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.core.model_spec import Autotune
from haizen.core.settings import AgreeOn


def add_learning_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("learning from traffic")
    group.add_argument(
        "--compile-handler",
        action=argparse.BooleanOptionalAction,
        help="compile the PyTorch modules that a handler holds, in float32 (default: on, in a server)",
    )
    group.add_argument(
        "--optimize", action="store_const", const=True, help="also learn int8 from a sample of live inputs"
    )
    group.add_argument(
        "--agree-on",
        choices=typing.get_args(AgreeOn),
        help="what int8 must keep of a module's outputs (default: top-1 if the handler ranks them)",
    )
    group.add_argument(
        "--keep-live-samples",
        type=lambda text: str(Path(text).expanduser().absolute()),
        metavar="FOLDER",
        help="copy that sample here (default: delete it)",
    )
    return group


def learning_for_a_server(arguments: argparse.Namespace) -> Autotune:
    compiles = arguments.compile_handler
    if compiles is None:
        compiles = os.environ.get("HAIZEN_COMPILE_HANDLER", "").lower() not in ("0", "false", "no", "off")
    optimize = arguments.optimize or os.environ.get("HAIZEN_OPTIMIZE", "").lower() in (
        "1",
        "true",
        "yes",
        "on",
    )
    if not optimize and (arguments.agree_on or arguments.keep_live_samples):
        raise SetupError("--agree-on and --keep-live-samples are settings of --optimize")
    return Autotune(
        compile_handler=compiles,
        optimize=optimize,
        agree_on=arguments.agree_on,
        keep_live_samples=arguments.keep_live_samples,
        min_agreement=arguments.min_agreement,
    )
