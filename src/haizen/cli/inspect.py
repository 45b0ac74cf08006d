"""The command `haizen inspect`."""

import argparse

from haizen.cli.options import SOURCE_HELP, add_compile_arguments, compile_orders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print what was found as JSON")
    add_compile_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from haizen.host.quiet import disable_telemetry

    disable_telemetry()
    from haizen.app.inspection.report import render
    from haizen.app.inspection.sources import inspect_source

    (order,) = compile_orders([arguments.source], arguments)
    found = inspect_source(order)
    print(msgspec.json.encode(found).decode() if arguments.json else render(found), flush=True)
    return 0
