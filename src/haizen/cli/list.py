"""The command `haizen list`."""

import argparse

from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an endpoint (default: all)")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    client = client_for(arguments)
    if arguments.name is None:
        endpoints = client.endpoints()
        return show(arguments, endpoints, lambda: endpoints_table(endpoints))
    endpoint = client.endpoint(arguments.name)
    return show(arguments, endpoint, lambda: endpoints_table([endpoint], with_stopped=True))
