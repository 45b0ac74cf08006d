"""The command `haizen deploy`."""

import argparse

from haizen.cli.flags import add_flags
from haizen.cli.options import (
    SOURCE_HELP,
    add_compile_arguments,
    add_force_argument,
    add_run_arguments,
    add_worker_arguments,
    compile_orders,
    settings_of,
)
from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show
from haizen.core.errors import SetupError
from haizen.core.setting_fields import settings_in
from haizen.core.specs import TRAFFIC, NewVersion, checked_name

_PLACING = {key: each for key, each in settings_in(NewVersion).items() if each.group == TRAFFIC}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="*", metavar="[NAME=]SOURCE", help=f"FILE.py[:NAME], {SOURCE_HELP}")
    parser.add_argument(
        "--config", metavar="haizen.yaml", help="make the endpoints as this file declares them"
    )
    add_force_argument(parser)
    add_server_arguments(parser)
    add_flags(parser, _PLACING.values())
    add_compile_arguments(parser)
    add_run_arguments(parser)
    add_worker_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from haizen.host.log import log

    given = arguments.source
    if bool(given) == bool(arguments.config) or len(given) > 2:
        raise SetupError("give one [NAME=]SOURCE, or --config")
    placing = {
        key: value for key, each in _PLACING.items() if (value := getattr(arguments, key)) != each.default
    }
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
