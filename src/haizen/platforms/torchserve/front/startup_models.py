"""Which models to load at the start: a snapshot's, and those that --models names."""

import re
from pathlib import Path

import msgspec

from haizen.host.log import log
from haizen.platforms.torchserve.front.configuration import Configuration
from haizen.platforms.torchserve.front.model import Registration
from haizen.platforms.torchserve.front.registry import stem_of
from haizen.platforms.torchserve.front.settings import Settings
from haizen.platforms.torchserve.store import shown


def startup_models(configuration: Configuration) -> list[tuple[Registration, str]]:
    """Returns each registration with its version in the snapshot, or "" if it is not restored from one."""
    given, settings = configuration.startup_models, configuration.settings
    is_all = given.lower() == "all"
    named = _in_the_store(settings) if is_all else _listed(given)
    restored = []
    for name, versions in configuration.snapshot.items():
        for version, entry in versions.items():
            url = entry.mar_name or f"{name}.mar"
            if is_all and "/" not in url and not Path(settings.model_store, url).exists():
                log.info(f"{url} has left the store, so {name} is not restored")
                continue
            others = [order for order in named if not _names(order, name, url)]
            # --models names it, so it gets workers even if the snapshot has none.
            if len(others) < len(named) and not entry.min_workers:
                entry = msgspec.structs.replace(entry, min_workers=None)
            named = others
            restored.append((Registration(url, name, entry, is_at_startup=True, is_restored=True), version))
    return restored + [(order, "") for order in named]


def _names(order: Registration, name: str, mar_name: str) -> bool:
    """Whether `order` is for a snapshot's entry, which names a URL's archive as it was saved."""
    saved_as = Path(shown(order.url)).name if "://" in order.url else order.url
    return order.name in ("", name) and mar_name in (order.url, saved_as)


def _listed(given: str) -> list[Registration]:
    orders = []
    for word in re.findall(r"[^\s,]+", "" if given.lower() == "standalone" else given):
        name, _, url = word.partition("=") if re.match(r"[^=:/]*=", word) else ("", "", word)
        orders.append(Registration(url, name, is_at_startup=True))
    return orders


def _in_the_store(settings: Settings) -> list[Registration]:
    orders = []
    for path in sorted(Path(settings.model_store).glob("[!.]*")):
        if path.is_dir() and not _holds_a_model(path, settings):
            log.warning(f"{path} has no MAR-INF, so --models all passes over it")
        elif path.is_dir() or stem_of(path.name) != path.name:
            orders.append(Registration(path.name, is_at_startup=True))
    return orders


def _holds_a_model(folder: Path, settings: Settings) -> bool:
    patterns = ["*"] if settings.default_service_handler else ["MAR-INF", "*/MAR-INF"]
    return any(True for pattern in patterns for _ in folder.glob(pattern))
