"""The command `haizen keys`."""

import argparse
import os
import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from haizen.cli.flags import number
from haizen.cli.remote import Json, client_for, moment, show, table
from haizen.cli.state import add_state_argument, check_that_it_has_not_moved, state_of
from haizen.core.errors import SetupError

if TYPE_CHECKING:
    from haizen.server.state.base import State

T = TypeVar("T")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", text, re.ASCII)) or not float(found[1]):
        raise argparse.ArgumentTypeError(f"expected a time such as 90s, 15m, 12h or 30d; got {text!r}")
    return float(found[1]) * _UNITS[found[2]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=("create", "list", "revoke"), nargs="?", default="list", help="(default: list)"
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the key's own name")
    parser.add_argument("--server", metavar="URL", help="(default: HAIZEN_SERVER, or this machine's state)")
    add_state_argument(parser, "the state is in")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    group = parser.add_argument_group("a new key (default: it predicts on every endpoint)")
    group.add_argument("--manage", action="store_true", help="it may do anything, and so run any code")
    group.add_argument("--endpoint", action="append", default=[], metavar="NAME", help="only on this one")
    group.add_argument("--expires", type=_seconds, metavar="30d", help="from now, in s, m, h or d")
    group.add_argument(
        "--rate", type=number(float, 1e-6, 1e9), metavar="N", help="requests a second, at most"
    )


class _InTheState:
    """Manages keys directly in the stored state, so that the first key needs neither a server nor a key."""

    def __init__(self, url: str | None) -> None:
        self._url = url

    def keys(self) -> list[Json]:
        from haizen.server.state.keys import list_keys

        async def listed(store: "State") -> list[Json]:
            return list_keys(store)

        return self._on_the_state(listed)

    def create_key(self, name: str, **requested: Any) -> Json:
        from haizen.core import strict
        from haizen.core.specs import NewKey
        from haizen.server.state.keys import create_key

        new = strict.convert({"name": name, **requested}, NewKey)
        return self._seen(self._on_the_state(lambda store: create_key(store, new)))

    def revoke_key(self, name: str) -> Json:
        from haizen.server.state.keys import revoke_key

        return self._seen(self._on_the_state(lambda store: revoke_key(store, name)))

    def _on_the_state(self, work: Callable[["State"], Awaitable[T]]) -> T:
        import asyncio

        from haizen.server.state.opening import opened_state

        async def run() -> T:
            async with opened_state(self._url) as store:
                return await work(store)

        return asyncio.run(run())

    def _seen(self, key: Json) -> Json:
        """Waits until every server that can reach the state has seen the change, and returns the key."""
        from haizen.server.state.keys import REFRESH_SECONDS

        time.sleep(REFRESH_SECONDS)
        if self._url:
            from haizen.server.state.postgres.store import POLL_SECONDS

            time.sleep(POLL_SECONDS)
        return key


def run(arguments: argparse.Namespace) -> int:
    from haizen.host.log import log

    if arguments.server and arguments.state:
        raise SetupError("give --server or --state, and not both")
    asks_a_server = arguments.server or (os.environ.get("HAIZEN_SERVER") and not arguments.state)
    if not asks_a_server:
        check_that_it_has_not_moved(arguments)
    keys = client_for(arguments) if asks_a_server else _InTheState(state_of(arguments))
    if arguments.action == "list":
        listed = keys.keys()
        return show(arguments, listed, lambda: _table(listed))
    if not arguments.name:
        raise SetupError(f"name the key, as in: haizen keys {arguments.action} NAME")
    if arguments.action == "revoke":
        revoked = keys.revoke_key(arguments.name)
        return show(arguments, revoked, lambda: _table([revoked]))
    endpoints = [name for each in arguments.endpoint for name in each.split(",")]
    key = keys.create_key(
        arguments.name,
        manage=arguments.manage,
        endpoints=endpoints,
        expires_in=arguments.expires,
        rate=arguments.rate,
    )
    log.info("this key is shown only once; from now on, predictions need a key too")
    log.info(f"AWS clients use it as the secret, with AWS_ACCESS_KEY_ID={key['aws_access_key_id']}")
    return show(arguments, key, lambda: str(key["key"]))


def _table(keys: list[Json]) -> str:
    if not keys:
        return "There is no key; `haizen keys create NAME` makes one."
    rows = (
        (
            key["name"],
            key["state"],
            "manage" if key["manage"] else f"predict on {', '.join(key['endpoints']) or 'all'}",
            f"{key['rate']:g}/s" if key["rate"] else "-",
            moment(key["created"]),
            moment(key["expires"]),
        )
        for key in keys
    )
    return table(("NAME", "STATE", "MAY", "RATE", "CREATED", "EXPIRES"), rows)
