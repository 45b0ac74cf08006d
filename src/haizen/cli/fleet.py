"""The command `haizen fleet`."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from haizen.cli.flags import number
from haizen.cli.parser import opening
from haizen.cli.remote import moment, printable, table
from haizen.core.errors import SetupError

if TYPE_CHECKING:
    from haizen.deploy.edge.broker import Broker
    from haizen.deploy.edge.fleet.publisher import Publisher
    from haizen.deploy.edge.fleet.release import Report
    from haizen.deploy.edge.group import Fleet, Group
    from haizen.protocols.native.front.management import Devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION", title="actions")

    def action(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return actions.add_parser(
            name, help=summary, opening=opening(summary, [f"haizen fleet {name} {example}"])
        )

    key = action("key", "make a signing key if there is none, and print its public half", "fleet.key")
    key.add_argument("file", type=Path, metavar="FILE", help="where the key is kept")
    status = action("status", "show each device", "group.yaml")
    publish = action(
        "publish",
        "sign a release, send it, and follow the devices",
        "group.yaml --key fleet.key --serve 192.168.1.5:8000",
    )
    for each in (status, publish):
        each.add_argument("file", type=Path, metavar="GROUP.yaml", help="it names the broker and the fleet")
        each.add_argument("--client-id", help="for the broker (default: haizen-fleet- and a random part)")
        each.add_argument("--json", action="store_true", help="print the devices as JSON")
    publish.add_argument("--key", type=Path, required=True, metavar="FILE", help="the signing key")
    for flag, meaning in (("--model", "only this model of the group"), ("--device", "only to this device")):
        publish.add_argument(
            flag, action="append", default=[], metavar="NAME", help=f"{meaning}; may be repeated"
        )
    where = publish.add_mutually_exclusive_group()
    where.add_argument(
        "--serve", metavar="HOST:PORT", help="serve the files from here, while this command runs"
    )
    where.add_argument("--store", metavar="FOLDER", help="copy the files to a folder, s3:// or gs://")
    publish.add_argument("--url", help="where devices find those files (default: the address of --serve)")
    publish.add_argument(
        "--wait",
        type=number(float, 0),
        default=1800,
        metavar="N",
        help="seconds to follow them (default: 1800)",
    )


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from haizen.deploy.edge.connection import require_the_extra

    require_the_extra()
    from haizen.deploy.edge.fleet.publisher import signing_key
    from haizen.deploy.edge.fleet.release import public_text

    if arguments.action == "key":
        print(public_text(signing_key(arguments.file, may_create=True)))
        return 0
    return uvloop.run(_talk(arguments))


def devices_of(file: Path) -> "Devices":
    """Returns the source of the fleet's devices that `haizen serve --fleet` shows in the console."""
    from haizen.deploy.edge.broker import PASSWORD_VARIABLE
    from haizen.deploy.edge.connection import require_the_extra

    require_the_extra()
    from haizen.deploy.edge.fleet.device_monitor import DeviceMonitor

    _, broker, fleet = _read_fleet(file)
    os.environ.pop(PASSWORD_VARIABLE, None)  # Workers must not inherit the broker's password.
    return DeviceMonitor(broker, fleet).devices


def _read_fleet(file: Path) -> "tuple[Group, Broker, Fleet]":
    from haizen.deploy.edge.group_file import read_group

    group, broker = read_group(file)
    if not group.fleet:
        raise SetupError(f"{file} has no `fleet`, with the public keys that its devices trust")
    return group, broker, group.fleet


async def _talk(arguments: argparse.Namespace) -> int:
    from haizen.deploy.edge.fleet.publisher import Publisher

    group, broker, fleet = _read_fleet(arguments.file)
    publisher, has_landed = Publisher(broker, fleet, arguments.client_id), True
    if arguments.action == "publish":
        has_landed = await _publish(publisher, group, arguments)
    else:
        async with publisher.connected():
            pass
    print(json.dumps(publisher.devices(), indent=2) if arguments.json else _as_table(publisher))
    return 0 if has_landed else 1


async def _publish(publisher: "Publisher", group: "Group", arguments: argparse.Namespace) -> bool:
    import asyncio

    from haizen.artifacts.objects import upload
    from haizen.deploy.edge.fleet.artifacts import offered
    from haizen.deploy.edge.fleet.publisher import signing_key
    from haizen.host.log import log

    key = signing_key(arguments.key)
    _check(group, key, arguments)

    secrets = [arguments.key, arguments.file]
    secrets += [arguments.file.parent / group.tls.key] if group.tls and group.tls.key else []

    def on_change(device: str, report: "Report") -> None:
        log.info(printable(f"{device}: {report.state}{': ' * bool(report.reason)}{report.reason}"))

    async with (
        offered(arguments.file.parent, arguments.serve, arguments.url, secrets) as artifacts,
        publisher.connected(arguments.device),
    ):
        release = await asyncio.to_thread(
            publisher.draft, group, arguments.model, arguments.device, artifacts
        )
        if release.files and not (arguments.serve or arguments.store):
            raise SetupError("the devices must fetch its files: give --serve HOST:PORT, or --store and --url")
        for digest, path in artifacts.held().items() if arguments.store else ():
            await asyncio.to_thread(upload, path, f"{arguments.store.rstrip('/')}/{digest}")
        await publisher.publish(release, key)
        log.info(f"published release {release.version}")
        await publisher.follow(release, arguments.wait, on_change)
    running = {name for name, report in publisher.reports.items() if report.version == release.version}
    devices = set(release.devices or publisher.reports)
    log.info(f"{len(running)} of {len(devices)} devices run it")
    if (
        arguments.serve
        and release.files
        and not all(publisher.is_done_with(release, each) for each in devices)
    ):
        log.warning("the files are no longer served; publish again for the others, or use --store")
    return not arguments.wait or bool(running and running >= devices)


def _check(group: "Group", key: object, arguments: argparse.Namespace) -> None:
    from haizen.core.specs import checked_name
    from haizen.core.strict import hint
    from haizen.deploy.edge.fleet.release import public_text

    if group.fleet and public_text(key) not in group.fleet.keys:
        raise SetupError(
            f"{arguments.key} is not one of fleet.keys in {arguments.file}, so no device would take it"
        )
    for name in set(arguments.model) - group.models.keys():
        raise SetupError(f"{arguments.file} has no model {name!r}; {hint(name, group.models, 'models')}")
    for name in arguments.device:
        checked_name(name, "a device")
    if not (group.models or group.functions or group.subscriptions):
        raise SetupError(f"{arguments.file} has no model, function or subscription to publish")
    if (arguments.store or arguments.url) and not (arguments.url or "").startswith(("http://", "https://")):
        raise SetupError("--url must be the http:// or https:// address at which devices find the files")


def _as_table(publisher: "Publisher") -> str:
    if not publisher.reports:
        return "No device of this fleet has reported."
    rows, notes = [], []
    for name, report in sorted(publisher.reports.items()):
        state = report.state if report.state == "running" else f"{report.state} {report.update}"
        online = "yes" if name in publisher.online else "no"
        seen = moment(report.time if 0 < report.time < 1e10 else None)
        rows.append((name, online, report.version or "own file", state, report.waiting, report.dropped, seen))
        notes += [printable(f"{name}: {each}") for each in (report.reason, *report.problems) if each]
    titles = "DEVICE", "ONLINE", "VERSION", "STATE", "SPOOLED", "DROPPED", "REPORTED"
    return "\n".join([table(titles, rows), *[""] * bool(notes), *notes])
