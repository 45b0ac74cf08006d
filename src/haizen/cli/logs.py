"""The command `haizen logs`."""

import argparse
import json
import time

from haizen.cli.flags import number
from haizen.cli.remote import add_server_arguments, client_for, moment, printable

_POLL_SECONDS = 0.5
_ALL = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint")
    parser.add_argument("-n", "--lines", type=number(int, 0, _ALL), default=100, help="(default: 100)")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing new lines")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    client = client_for(arguments)
    lines = client.logs(arguments.name, lines=max(arguments.lines, 1))
    last, lines = lines[-1]["number"] if lines else 0, lines[: arguments.lines]
    while True:
        for line in lines:
            origin = f"version {line['version']}" if line["version"] else "haizen"
            text = f"{moment(line['time'])} [{origin}] {printable(line['text'])}"
            print(json.dumps(line) if arguments.json else text, flush=True)
            last = line["number"]
        if not arguments.follow:
            return 0
        time.sleep(_POLL_SECONDS)
        lines = client.logs(arguments.name, lines=_ALL, after=last)
