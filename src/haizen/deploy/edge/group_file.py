"""Reads a group file, and resolves its paths and topics for this device."""

import re
import socket
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError, under_key
from haizen.core.specs import checked_name
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.group import Group, Workload, from_folder
from haizen.deploy.edge.workload_rules import check_workload
from haizen.serialization.yaml_text import naming_lines, parse_yaml


def read_group(file: Path) -> tuple[Group, Broker]:
    """Returns the group and its broker. The workload's paths stay relative to the file's folder."""
    try:
        value = parse_yaml(data := file.read_bytes(), file.name)
        with naming_lines(data):
            return _group_in(value, file)
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}") from None
    except BadInput as error:
        raise SetupError(f"{file}: {error}") from None


def _group_in(value: Any, file: Path) -> tuple[Group, Broker]:
    if not isinstance(value, dict):
        raise BadInput("expected the keys broker, models and subscriptions")
    group = strict.convert({key: item for key, item in value.items() if item is not None}, Group)
    usual = re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{socket.gethostname()}-{file.stem}").lstrip("_.-")[:100]
    with under_key("name"):
        group = replace(group, name=checked_name(group.name or usual, "a device"))
    if group.fleet:
        with under_key("fleet", "name"):
            checked_name(group.fleet.name, "a fleet")
    elif not (group.models or group.functions or group.subscriptions):
        raise BadInput("it has no model, function or subscription, and no fleet that could send one")
    broker = Broker.of(group, file.parent)
    check_workload(group, group.name, broker.limits)
    return group, broker


def on_this_device(workload: Workload, name: str, folder: Path) -> Workload:
    """Returns the workload with absolute paths, and with the device's name filled into its topics."""
    workload = workload.with_files(lambda given: from_folder(folder, given))
    cameras = {
        key: each
        if each.source == "pi" or "://" in each.source
        else replace(each, source=from_folder(folder, each.source))
        for key, each in workload.cameras.items()
    }
    functions = {
        key: replace(each, volumes={place: from_folder(folder, path) for place, path in each.volumes.items()})
        for key, each in workload.functions.items()
    }
    subscriptions = tuple(each.on(name) for each in workload.subscriptions)
    return replace(workload, cameras=cameras, functions=functions, subscriptions=subscriptions)
