"""Carry a snapshot to and from the database, as a tar file in chunks."""

import tempfile
from datetime import timedelta
from pathlib import Path

from haizen.artifacts.snapshots.pack import pack_snapshot
from haizen.artifacts.snapshots.store import SnapshotStore
from haizen.core.errors import SetupError
from haizen.host.threads import finish_in_a_thread
from haizen.server.state.postgres.connection import Database, Link

HELD_FOR = timedelta(hours=1)  # A front that dies during a deploy leaves its snapshot for this long.
_CHUNK_BYTES = 1 << 20
_CHUNK_SECONDS = 15
_BEGIN = """
    INSERT INTO haizen_copies (id, held_until) VALUES (%s, now() + %s)
    ON CONFLICT (id) DO UPDATE SET held_until = excluded.held_until RETURNING sha256
"""
_PUT = """
    INSERT INTO haizen_chunks VALUES (%s, %s, %b)
    ON CONFLICT (copy, number) DO UPDATE SET data = excluded.data
"""


async def upload(database: Database, folder: Path) -> None:
    """Uploads a snapshot under its folder's name. A hold protects it from other fronts' sweeps."""
    with Link(database, _CHUNK_SECONDS) as link, tempfile.TemporaryFile(dir=folder.parent) as file:
        if await link.rows(_BEGIN, folder.name, HELD_FOR) != [(None,)]:
            return
        digest, count = await finish_in_a_thread(pack_snapshot, folder, file), 0
        while chunk := await finish_in_a_thread(file.read, _CHUNK_BYTES):
            await link.rows(_PUT, folder.name, count, chunk)
            count += 1
        statement = "UPDATE haizen_copies SET chunks = %s, sha256 = %s WHERE id = %s"
        await link.rows(statement, count, digest, folder.name)


async def download(database: Database, store: SnapshotStore, id_: str) -> None:
    origin = f"its copy in {database.name}"
    with store.receiving(id_) as archive:
        with Link(database, _CHUNK_SECONDS) as link, archive.open("wb") as file:
            found = await link.rows("SELECT chunks, sha256 FROM haizen_copies WHERE id = %s", id_)
            count, digest = found[0] if found else (None, None)
            if not digest:
                raise SetupError(f"{origin} is missing")
            for number in range(count):
                query = "SELECT data FROM haizen_chunks WHERE copy = %s AND number = %s"
                for (chunk,) in await link.rows(query, id_, number):
                    await finish_in_a_thread(file.write, chunk)
        await finish_in_a_thread(store.add, id_, archive, digest, origin)
