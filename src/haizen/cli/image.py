"""The command `haizen image`."""

import argparse
import dataclasses
from pathlib import Path

from haizen.cli.options import SOURCE_HELP, add_compile_arguments, add_run_arguments, compile_orders
from haizen.core.errors import SetupError
from haizen.core.model_spec import COMPILING_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="[NAME=]SOURCE",
        help=f"FILE.py[:NAME], {SOURCE_HELP} (default: no model)",
    )
    parser.add_argument("-o", "--output", metavar="FOLDER", help="(default: NAME-image)")
    parser.add_argument("--extra", action="append", default=[], help="one of haizen's extras to install too")
    parser.add_argument(
        "--base", metavar="IMAGE", help="(default: python:X.Y-slim, with this Python's version)"
    )
    add_compile_arguments(parser)
    add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import shlex

    from haizen.deploy.image import write_context
    from haizen.host.log import log

    (order,) = compile_orders(["haizen=." if arguments.source is None else arguments.source], arguments)
    if arguments.source is None:
        if order.spec.given(COMPILING_KEYS) or order.spec.command:
            raise SetupError("--command and the flags for compiling need a SOURCE")
        order = order.changed(source="")
    folder = Path(arguments.output or f"{order.name}-image").expanduser()
    write_context(dataclasses.replace(order, output=str(folder)), arguments.extra, arguments.base)
    log.info(
        f"wrote {folder}; build it with: docker build -t {order.name.lower()} {shlex.quote(str(folder))}"
    )
    return 0
