"""serve models over HTTP"""

import argparse

from haizen.cli.options import SOURCE_HELP, add_compile_arguments, compile_orders, number
from haizen.core.errors import SetupError
from haizen.core.settings import MB, Limits, Scaling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="[NAME=]SOURCE", help=f"FILE.py[:NAME], {SOURCE_HELP}")
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=number(int, 0, 65535), default=8080, help="(default: %(default)s)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a host name that clients may use"
    )
    parser.add_argument("--reload", action="store_true", help="start a model again when its files change")
    add_compile_arguments(parser)
    workers = parser.add_argument_group("workers, for each model")
    workers.add_argument("--min-workers", type=number(int, 0, 1024), metavar="N", help="(default: 1)")
    workers.add_argument(
        "--max-workers",
        type=number(int, 1, 1024),
        metavar="N",
        help="while requests wait (default: the minimum)",
    )
    workers.add_argument(
        "--idle-timeout",
        type=number(float, 0.1),
        default=Scaling.idle_seconds,
        metavar="N",
        help="seconds until an idle worker above the minimum is ended (default: %(default)g)",
    )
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

    from haizen.api.front import Plan, run_front
    from haizen.api.guard import Access
    from haizen.api.listener import Address
    from haizen.platforms.routes import routes_in_the_default_profile

    limits = Limits(
        body_bytes=int(arguments.max_body_mb * MB),
        queue_requests=arguments.max_queue,
        queue_bytes=int(arguments.max_queue_mb * MB),
        timeout=arguments.timeout,
        hang_timeout=arguments.hang_timeout,
    )
    plan = Plan(compile_orders(arguments.sources, arguments), limits, _scaling(arguments), arguments.reload)
    address, access = Address(arguments.host, arguments.port), Access(arguments.allow_host)
    uvloop.run(run_front(plan, address, access, routes_in_the_default_profile))
    return 0


def _scaling(arguments: argparse.Namespace) -> Scaling | None:
    least, most = arguments.min_workers, arguments.max_workers
    if least is None and most is None:
        return None
    least = 1 if least is None else least
    if most is not None and most < least:
        raise SetupError(f"--max-workers {most} is under --min-workers {least}")
    return Scaling(least, most or max(least, 1), arguments.idle_timeout)
