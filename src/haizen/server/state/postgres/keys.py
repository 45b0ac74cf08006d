"""Refuse to start a front without keys on a shared state, if this machine has known keys before."""

import contextlib

from haizen.core.errors import SetupError
from haizen.host.files import cache_key
from haizen.server.state.base import State
from haizen.server.state.keys import Keys, list_keys
from haizen.server.state.postgres.store import SharedStore
from haizen.server.state.sqlite import Store


def keys_of(shared: State, guards_predictions: bool | None) -> Keys:
    """Returns the shared state's keys. A file on this machine records that the database has had some."""
    assert isinstance(shared, SharedStore)
    name, own = shared.database.name, Store()
    mark = own.folder / f"had-keys-{cache_key(name)}"
    if guards_predictions is None and not list_keys(shared):
        advice = "create one with `haizen keys create --state URL`, or pass --no-require-keys"
        if list_keys(own):
            raise SetupError(
                f"{name} has no keys, and those in {own.path} do not count there, so anyone could predict; "
                f"copy them with --import-state, {advice}"
            )
        if mark.exists():
            raise SetupError(
                f"{name} had keys and now has none, so anyone could predict; restore it, {advice}"
            )

    def remember() -> None:
        with contextlib.suppress(OSError):
            own.make_folder()
            mark.touch()

    return Keys(shared, guards_predictions, remember)
