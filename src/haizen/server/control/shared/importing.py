"""Move from SQLite: copy this machine's state into a shared one that is still empty."""

import msgspec

from haizen.core.errors import SetupError
from haizen.host.log import log
from haizen.server.control import records
from haizen.server.jobs import manager
from haizen.server.state.base import State
from haizen.server.state.postgres import tables, transfer
from haizen.server.state.postgres.connection import Connection, Link
from haizen.server.state.postgres.store import SWAP, SharedStore, new_stamp
from haizen.server.state.records import EndpointRecord, JobRecord, snapshots_of
from haizen.server.state.sqlite import MOVED, Store

_SECONDS = 120
_FORMS: dict[str, type] = {records.KIND: EndpointRecord, manager.KIND: JobRecord}
_WAS_NEVER_WRITTEN = "SELECT 1 FROM haizen_state WHERE stamp = 0 FOR UPDATE"


async def import_into(shared: State) -> None:
    """Imports all the records or none.

    Later calls do nothing, so the flag can stay in a service's command.
    """
    assert isinstance(shared, SharedStore)
    own, database = Store(), shared.database
    with Link(database, _SECONDS) as link:
        if not await link.rows(_WAS_NEVER_WRITTEN):
            log.info(f"nothing is imported, since {database.name} already has a state")
            return
        if not own.path.exists():
            raise SetupError(f"there is no state to import at {own.path}")
        with own.claimed_for_a_while():
            rows = [
                (kind, name, body, snapshots_of(msgspec.json.decode(body, type=_FORMS.get(kind, object))))
                for kind, name, body in own.rows()
            ]
            for id_ in {id_ for *_, ids in rows for id_ in ids}:
                await transfer.upload(database, own.folder / "models" / id_)

        def write(connection: Connection) -> None:
            with connection.transaction():
                if not connection.execute(_WAS_NEVER_WRITTEN).fetchone():
                    raise SetupError(f"nothing is imported, since {database.name} was written meanwhile")
                for kind, name, body, ids in rows:
                    values = len(tables.MIGRATIONS), kind, name, None, new_stamp(), body, ids
                    if connection.execute(SWAP, values).fetchone() != ("stored",):
                        raise SetupError(f"a model of {name} was deleted during the import; try again")

        await link.call(write)
    (own.folder / MOVED).write_text(database.name)
    await shared.refresh()
    log.info(f"{len(rows):,} records are imported from {own.path}, which is no longer used")
