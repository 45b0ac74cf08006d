"""The command `haizen compile`."""

import argparse
import dataclasses
import os
from pathlib import Path

from haizen.cli.options import SOURCE_HELP, add_compile_arguments, compile_orders
from haizen.core.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("-o", "--output", metavar="NAME.haizen", help="(default: named after the model)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--target",
        default="",
        help="for another machine: linux-arm64, linux-x86_64, or Neo's name, as rasp4b",
    )
    add_compile_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from haizen.host import child
    from haizen.host.log import log

    (order,) = compile_orders([arguments.source], arguments)
    output = bundle_to_write(arguments.output, order.name)
    order = dataclasses.replace(order, output=str(output), target=arguments.target)
    report = child.call("write-bundle", order, dict[str, str])
    print(report["json" if arguments.json else "text"], flush=True)
    log.info(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    return 0


def bundle_to_write(given: str | None, name: str) -> Path:
    output = Path(given or f"{name}.haizen").expanduser()
    if output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise SetupError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
    if output.exists() and output.suffix != ".haizen":
        raise SetupError(f"{output} exists and is not a .haizen file, so it will not be overwritten")
    return output
