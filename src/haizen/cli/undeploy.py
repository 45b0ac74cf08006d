"""The command `haizen undeploy`."""

import argparse

from haizen.cli.remote import add_server_arguments, client_for, endpoints_table, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint")
    parser.add_argument("--version", metavar="VERSION", help="remove only this version")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    left = client_for(arguments).undeploy(arguments.name, arguments.version)
    is_gone = arguments.version is None
    return show(arguments, left, lambda: f"{left['name']} is removed" if is_gone else endpoints_table([left]))
