"""The SQLite schema. Its version is the number of migrations applied; a released migration is never edited."""

import sqlite3

from stopline.errors import StoplineError

APPLICATION_ID = 0x53544F50  # "STOP"

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            kind TEXT NOT NULL,
            name TEXT NOT NULL,
            status TEXT NOT NULL,
            created INTEGER NOT NULL,
            updated INTEGER NOT NULL,
            code TEXT,
            driver TEXT NOT NULL,
            is_over INTEGER NOT NULL,
            cancel_requested INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX runs_to_cancel ON runs (id) WHERE cancel_requested AND status = 'running'",
        "CREATE INDEX runs_unfinished ON runs (updated) WHERE NOT is_over",
        """CREATE TABLE failures (
            number INTEGER PRIMARY KEY,
            run_id TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            incident TEXT NOT NULL,
            at INTEGER NOT NULL,
            code TEXT NOT NULL,
            cause TEXT NOT NULL,
            owner TEXT NOT NULL,
            target TEXT NOT NULL,
            message TEXT NOT NULL,
            file TEXT,
            line INTEGER,
            is_fatal INTEGER NOT NULL,
            UNIQUE (run_id, attempt, incident)
        )""",
        """CREATE TABLE pages (
            run TEXT NOT NULL,
            number INTEGER NOT NULL,
            entries BLOB NOT NULL,
            UNIQUE (run, number)
        )""",
    ),
)


def is_current(db: sqlite3.Connection, path: str) -> bool:
    """Whether there is nothing to migrate. Refuses, without writing, a database that is not ours to change."""
    owner, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and owner != APPLICATION_ID:
        raise StoplineError("store_unavailable", f"{path} is another program's database", fix="Name another file.")
    if version > len(MIGRATIONS):
        message = f"{path} has format version {version}, and this Stopline reads up to {len(MIGRATIONS)}"
        raise StoplineError("unsupported_store_version", message)
    return version == len(MIGRATIONS)


def migrate(db: sqlite3.Connection, path: str) -> None:
    """Bring the schema up to date in one transaction, which is safe when several processes start at once."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not is_current(db, path):
            (version,) = db.execute("PRAGMA user_version").fetchone()
            for migration in MIGRATIONS[version:]:
                for statement in migration:
                    db.execute(statement)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
