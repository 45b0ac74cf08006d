"""The command `haizen traffic`."""

import argparse

from haizen.cli.flags import pair, percent
from haizen.cli.options import add_force_argument
from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show
from haizen.core.errors import SetupError


def _share(text: str) -> tuple[str, float]:
    version, share = pair(text, "VERSION=PERCENT, as in 2=10")
    return version, percent(share)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint")
    parser.add_argument(
        "weights", nargs="*", type=_share, metavar="VERSION=PERCENT", help="a version that is left out stops"
    )
    sticky, shadow = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    sticky.add_argument("--sticky", metavar="HEADER", help="keep each value of this header on one version")
    sticky.add_argument(
        "--no-sticky", dest="sticky", action="store_const", const="", help="turn --sticky off"
    )
    shadow.add_argument(
        "--shadow", type=_share, metavar="VERSION=PERCENT", help="send it copies, and compare"
    )
    shadow.add_argument(
        "--no-shadow", dest="shadow", action="store_const", const=(), help="turn --shadow off"
    )
    add_force_argument(parser)
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    client, name, weights = client_for(arguments), arguments.name, dict(arguments.weights)
    if len(weights) < len(arguments.weights):
        raise SetupError("a version is given two weights")
    shadow = None if arguments.shadow is None else dict(filter(None, [arguments.shadow]))
    if weights or arguments.sticky is not None or shadow is not None:
        endpoint = client.traffic(
            name, weights or None, sticky=arguments.sticky, shadow=shadow, force=arguments.force
        )
    else:
        endpoint = client.endpoint(name)
    return show(arguments, endpoint, lambda: endpoints_table([endpoint]))
