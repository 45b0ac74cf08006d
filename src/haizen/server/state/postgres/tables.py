"""The shared state's format. Every later release must read what this one writes, so only add migrations."""

from haizen.core.errors import SetupError
from haizen.server.state.postgres.connection import Connection, Database

# Each write is one call of a function, so a front that is cut off or frozen never holds a lock. The row of
# haizen_state is the only lock. It keeps a snapshot (a row of haizen_copies) from being deleted just as a
# record begins to name it.
_FIRST = """
CREATE TABLE haizen_state (
    format integer NOT NULL,
    identity uuid NOT NULL DEFAULT gen_random_uuid(),
    stamp bigint NOT NULL DEFAULT 0  -- Of the last write. Stamps are random, so a restored backup shows too.
);
INSERT INTO haizen_state (format) VALUES (0);

CREATE TABLE haizen_records (
    kind text,
    name text,
    body text NOT NULL,
    stamp bigint NOT NULL,
    copies text[] NOT NULL,
    place bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (kind, name)
);
CREATE TABLE haizen_copies (
    id text PRIMARY KEY,
    chunks integer,
    sha256 text,  -- NULL until it is whole.
    held_until timestamptz  -- By the front that made it, until a record names it.
);
CREATE TABLE haizen_chunks (copy text, number integer, data bytea NOT NULL, PRIMARY KEY (copy, number));
ALTER TABLE haizen_chunks ALTER data SET STORAGE EXTERNAL;  -- Weights hardly compress.
CREATE TABLE haizen_leases (duty text PRIMARY KEY, holder text NOT NULL, expires timestamptz NOT NULL);

CREATE FUNCTION haizen_swap(
    writers_format integer, its_kind text, its_name text, expected bigint,
    new_stamp bigint, new_body text, needed text[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    stored haizen_records;
BEGIN
    IF (SELECT format FROM haizen_state FOR UPDATE) <> writers_format THEN
        RETURN 'stale';
    END IF;
    SELECT * INTO stored FROM haizen_records WHERE kind = its_kind AND name = its_name;
    IF stored.stamp IS DISTINCT FROM expected THEN
        RETURN 'stale';
    END IF;
    IF EXISTS (
        SELECT unnest(needed) EXCEPT SELECT unnest(stored.copies)
        EXCEPT SELECT id FROM haizen_copies WHERE sha256 IS NOT NULL
    ) THEN
        RETURN 'no copy';
    END IF;
    IF new_body IS NULL THEN
        DELETE FROM haizen_records WHERE kind = its_kind AND name = its_name;
    ELSE
        INSERT INTO haizen_records VALUES (its_kind, its_name, new_body, new_stamp, needed)
        ON CONFLICT (kind, name) DO UPDATE SET body = new_body, stamp = new_stamp, copies = needed;
    END IF;
    UPDATE haizen_copies SET held_until = NULL WHERE id = ANY(needed) AND held_until IS NOT NULL;
    UPDATE haizen_state SET stamp = new_stamp;
    NOTIFY haizen_state;
    RETURN 'stored';
END $$;

CREATE FUNCTION haizen_sweep(held text[], held_for interval, let_go text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM haizen_state FOR UPDATE;
    UPDATE haizen_copies SET held_until = now() + held_for WHERE id = ANY(held) AND held_until IS NOT NULL;
    DELETE FROM haizen_copies
    WHERE (held_until IS NULL OR held_until < now() OR id = ANY(let_go))
        AND id NOT IN (SELECT unnest(copies) FROM haizen_records);
    DELETE FROM haizen_leases WHERE expires < now();
END $$;
"""

# Step N takes a database from format N to N + 1. All that are due run in one transaction.
MIGRATIONS = [_FIRST]
_MIGRATION_LOCK = int.from_bytes(b"haizen")


def migrate(database: Database, connection: Connection) -> None:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATION_LOCK,))
        # to_regclass would not do, because its cache may miss a table that the lock's last holder made.
        has_tables = connection.execute(
            "SELECT 1 FROM pg_class WHERE relname = 'haizen_state' AND pg_table_is_visible(oid)"
        ).fetchone()
        (found,) = (has_tables and connection.execute("SELECT format FROM haizen_state").fetchone()) or (0,)
        check_format(database, found)
        for number in range(found, len(MIGRATIONS)):
            connection.execute(MIGRATIONS[number])
            connection.execute("UPDATE haizen_state SET format = %s", (number + 1,))


def check_format(database: Database, found: int) -> None:
    if found > len(MIGRATIONS):
        raise SetupError(
            f"{database.name} has state format {found}; this haizen reads up to {len(MIGRATIONS)}. Upgrade it"
        )
