"""The command `haizen edge`."""

import argparse
from pathlib import Path

from haizen.core.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "group",
        type=Path,
        metavar="GROUP.yaml",
        help="the device's broker, models, functions and subscriptions",
    )
    instead = parser.add_argument_group("instead of running it").add_mutually_exclusive_group()
    instead.add_argument("--check", action="store_true", help="read the file, and connect to the broker once")
    instead.add_argument("--systemd", action="store_true", help="print a systemd unit that runs it")
    instead.add_argument(
        "--from-greengrass",
        type=Path,
        metavar="EXPORT",
        help="write it from a V1 group's definitions: JSON, or a folder of it",
    )


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from haizen.deploy.edge.connection import require_the_extra
    from haizen.deploy.edge.group_file import read_group

    if arguments.from_greengrass:
        return _import(arguments.from_greengrass, arguments.group)
    group, broker = read_group(arguments.group)
    if arguments.systemd:
        from haizen.deploy.edge.systemd import unit_for

        print(unit_for(arguments.group.absolute(), group.name), end="")
        return 0
    require_the_extra()
    if arguments.check:
        from haizen.deploy.edge.check import check

        uvloop.run(check(group, broker, arguments.group.parent))
        print(f"{arguments.group} is in order, and {broker} accepts {group.name}")
        return 0
    from haizen.deploy.edge.agent import run_agent

    uvloop.run(run_agent(group, broker, arguments.group.absolute().parent))
    return 0


def _import(export: Path, file: Path) -> int:
    import yaml

    from haizen.cli.remote import printable
    from haizen.host.log import log
    from haizen.platforms.greengrass.export import read_export

    if file.exists():
        raise SetupError(f"{file} exists, and will not be overwritten")
    group, notes = read_export(export)
    comments = "".join(f"# {printable(note)}\n" for note in notes)
    file.write_text(comments + yaml.safe_dump(group, sort_keys=False, allow_unicode=True), "utf-8")
    for note in notes:
        log.info(printable(note))
    log.info(f"wrote {file}")
    return 0
