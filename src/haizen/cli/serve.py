"""serve models over HTTP"""

import argparse

from haizen.cli.options import SOURCE_HELP, add_compile_arguments, compile_orders, number
from haizen.core.settings import MB, Limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="[NAME=]SOURCE", help=SOURCE_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=number(int, 0, 65535), default=8080, help="(default: %(default)s)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a host name that clients may use"
    )
    add_compile_arguments(parser)
    limits, defaults = parser.add_argument_group("limits"), Limits()
    for flag, kind, default, meaning in (
        ("--max-body-mb", number(float, 0.001, 2000), defaults.body_bytes // MB, "largest request body"),
        ("--max-queue", number(int, 1), defaults.queue_requests, "requests that may wait, for each model"),
        ("--max-queue-mb", number(float, 0.001), defaults.queue_bytes // MB, "their bodies' total size"),
        ("--timeout", number(float, 0.001, 1e6), defaults.timeout, "seconds until a request gets a 504"),
        (
            "--hang-timeout",
            number(float, 0.1),
            defaults.hang_timeout,
            "seconds until a stuck worker is replaced",
        ),
    ):
        limits.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default:g})"
        )


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from haizen.api.front import run_front

    limits = Limits(
        body_bytes=int(arguments.max_body_mb * MB),
        queue_requests=arguments.max_queue,
        queue_bytes=int(arguments.max_queue_mb * MB),
        timeout=arguments.timeout,
        hang_timeout=arguments.hang_timeout,
    )
    orders = compile_orders(arguments.sources, arguments)
    uvloop.run(run_front(orders, limits, arguments.host, arguments.port, arguments.allow_host))
    return 0
