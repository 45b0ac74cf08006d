"""add a version to an endpoint of a running server"""

import argparse

from haizen.cli.options import (
    SOURCE_HELP,
    add_compile_arguments,
    add_force_argument,
    add_run_arguments,
    add_worker_arguments,
    compile_orders,
    number,
    percent,
    settings_of,
)
from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show
from haizen.core.errors import SetupError

_PLACING = (
    "weight",
    "shadow",
    "sticky",
    "alias",
    "rollback_on_errors",
    "rollback_on_disagreement",
    "judge_after",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="*", metavar="[NAME=]SOURCE", help=f"FILE.py[:NAME], {SOURCE_HELP}")
    parser.add_argument(
        "--config", metavar="haizen.yaml", help="make the endpoints as this file declares them"
    )
    add_force_argument(parser)
    add_server_arguments(parser)
    group = parser.add_argument_group("its traffic, in percent")
    group.add_argument("--weight", "--traffic", type=percent, metavar="N", help="its share (default: 100)")
    group.add_argument(
        "--shadow", type=percent, metavar="N", help="send it a copy of this share, and compare"
    )
    group.add_argument("--sticky", metavar="HEADER", help="keep each value of this header on one version")
    group.add_argument("--alias", metavar="NAME", help="a name for this version")
    group.add_argument("--rollback-on-errors", type=percent, metavar="N", help="if more than this share fail")
    group.add_argument("--rollback-on-disagreement", type=percent, metavar="N", help="or disagree")
    group.add_argument(
        "--judge-after", type=number(int, 1), metavar="N", help="requests seen first (default: 20)"
    )
    add_compile_arguments(parser)
    add_run_arguments(parser)
    add_worker_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from haizen.core.specs import checked_name
    from haizen.host.log import (
        log,
    )

    given = arguments.source
    if bool(given) == bool(arguments.config) or len(given) > 2:
        raise SetupError("give one [NAME=]SOURCE, or --config")
    placing = {name: getattr(arguments, name) for name in _PLACING if getattr(arguments, name) is not None}
    if arguments.config:
        if placing or settings_of(compile_orders(["model=."], arguments)[0], arguments).keys() != {"source"}:
            raise SetupError("with --config, each model's settings belong in that file")
        endpoints = client_for(arguments).apply(arguments.config, force=arguments.force)
        return show(arguments, endpoints, lambda: endpoints_table(endpoints))
    (order,) = compile_orders([f"{checked_name(given[0])}={given[1]}" if given[1:] else given[0]], arguments)
    client = client_for(arguments)
    log.info(f"preparing {order.name} on {client.url}")
    endpoint = client.deploy(order.name, force=arguments.force, **settings_of(order, arguments), **placing)
    return show(arguments, endpoint, lambda: endpoints_table([endpoint]))
