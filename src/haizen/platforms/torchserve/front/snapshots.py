"""Snapshots: the configuration and the registered models, in a file that TorchServe could also read."""

import json
import time
from datetime import datetime, timedelta
from pathlib import Path

import msgspec

from haizen.core.errors import SetupError
from haizen.host.files import new_file
from haizen.host.log import log
from haizen.platforms.torchserve.front.logs import log_folder
from haizen.platforms.torchserve.front.properties import format_properties
from haizen.platforms.torchserve.front.settings import ByNameAndVersion

FORMAT_KEY = "haizen_snapshot_format"
_FORMAT = 1
_STAMP = "%Y%m%d%H%M%S%f"


def check_format(properties: dict[str, str], origin: str) -> None:
    """Refuses a newer format. TorchServe's own snapshots name none, and are read as format 1."""
    found = properties.get(FORMAT_KEY, "1")
    if not found.isdecimal() or int(found) > _FORMAT:
        raise SetupError(
            f"{origin} has snapshot format {found}; this haizen reads up to {_FORMAT}. Upgrade it"
        )


def newest() -> Path | None:
    return max((log_folder() / "config").glob("[0-9]" * 17 + "-*.cfg"), default=None)


def write(occasion: str, properties: dict[str, str], models: ByNameAndVersion) -> None:
    now = datetime.now()
    try:
        if last := newest():  # The names must sort in order, even if the clock has gone back.
            now = max(now, datetime.strptime(last.name[:17], _STAMP) + timedelta(milliseconds=1))
        path = log_folder() / "config" / f"{now.strftime(_STAMP)[:17]}-{occasion}.cfg"
        snapshot = {
            "name": path.name,
            "modelCount": sum(map(len, models.values())),
            "created": int(time.time() * 1000),
            "models": msgspec.to_builtins(models),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_file(path) as partial:
            extra = {"model_snapshot": json.dumps(snapshot), FORMAT_KEY: str(_FORMAT)}
            partial.write_text(format_properties(properties | extra))
    except (OSError, ValueError) as error:
        log.error(f"cannot write a snapshot: {error}")
