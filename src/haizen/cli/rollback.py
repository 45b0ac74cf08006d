"""The command `haizen rollback`."""

import argparse

from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint")
    parser.add_argument("--to", metavar="VERSION", help="(default: the last one that had all the traffic)")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    endpoint = client_for(arguments).rollback(arguments.name, arguments.to)
    return show(arguments, endpoint, lambda: endpoints_table([endpoint]))
