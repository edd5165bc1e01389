"""The SQLite store: one file in WAL mode, shared by all the processes of a machine."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from stopline.errors import StoplineError
from stopline.runs.history import Status
from stopline.runs.stores import schema
from stopline.runs.stores.base import Busy, FailureRow, Page, Receipt, Summary
from stopline.runs.stores.claims import Claims

T = TypeVar("T")

_LONGEST_WAIT = 30.0
_SUMMARY = ", ".join(f"runs.{name}" for name in Summary._fields)
_SUMMARIES = f"SELECT {_SUMMARY} FROM runs"
_FAILURE = ", ".join(f"failures.{name}" for name in FailureRow._fields)
_CANCEL_REQUESTS = "SELECT id FROM runs INDEXED BY runs_to_cancel WHERE cancel_requested AND status = 'running'"
_ADD_PAGE = "INSERT INTO pages VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_ADD_FAILURE = f"""
    INSERT INTO failures VALUES (NULL{", ?" * len(FailureRow._fields)})
    ON CONFLICT (run_id, attempt, incident) DO UPDATE SET is_fatal = is_fatal OR excluded.is_fatal"""
_SAVE_SUMMARY = f"""
    INSERT INTO runs ({", ".join(Summary._fields)}) VALUES (?{", ?" * (len(Summary._fields) - 1)})
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, updated = excluded.updated, code = excluded.code,
        driver = excluded.driver, is_over = excluded.is_over"""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.path, self.folder, self.url = path, path.parent, f"sqlite:///{path}"
        self._syncing = False
        self._writing, self._reading = threading.Lock(), threading.Lock()
        try:
            if not path.exists():  # SQLite gives its other files the same permissions as this one
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._writer = self._patiently(self._prepare)
            self._reader = self._connect(_LONGEST_WAIT)  # its own, so that a read never waits for a sync
            self._claims = Claims(path.with_name(path.name + "-claims"))
        except (OSError, sqlite3.Error) as error:
            raise self._unavailable(error) from error
        weakref.finalize(self, _close, os.getpid(), self._reader, self._writer, self._claims)

    def commit(self, pages: Sequence[Page], *, sync: bool, wait: bool) -> Receipt:
        try:
            return self._patiently(lambda: self._commit(pages, sync)) if wait else self._commit(pages, sync)
        except sqlite3.Error as error:
            if not wait and _is_busy(error):
                raise Busy from None
            raise self._unavailable(error) from error

    def pages(self, run_id: str) -> list[bytes]:
        return [row[0] for row in self._read("SELECT entries FROM pages WHERE run = ? ORDER BY number", run_id)]

    def summary(self, run_id: str) -> Summary | None:
        rows = self._read(f"{_SUMMARIES} WHERE id = ?", run_id)
        return Summary(*rows[0]) if rows else None

    def recent(self, limit: int, *, containing: str = "", status: Status | None = None) -> list[Summary]:
        query = f"{_SUMMARIES} WHERE instr(id, ?) AND status = coalesce(?, status) ORDER BY number DESC LIMIT ?"
        return [Summary(*row) for row in self._read(query, containing, status, limit)]

    def unfinished(self, limit: int) -> list[Summary]:
        query = f"{_SUMMARIES} INDEXED BY runs_unfinished WHERE NOT is_over ORDER BY updated DESC LIMIT ?"
        return [Summary(*row) for row in self._read(query, limit)]

    def failures(
        self, limit: int, since: int, equal: Mapping[str, str], *, only_open: bool
    ) -> list[tuple[FailureRow, Summary]]:
        names, width = [name for name in FailureRow._fields if name in equal], len(FailureRow._fields)
        conditions = ["at >= ?", *(f"failures.{name} = ?" for name in names), *["is_fatal AND NOT is_over"] * only_open]
        query = f"""
            SELECT {_FAILURE}, {_SUMMARY} FROM failures CROSS JOIN runs ON runs.id = run_id
            WHERE {" AND ".join(conditions)} ORDER BY failures.number DESC LIMIT ?"""
        rows = self._read(query, since, *(equal[name] for name in names), limit)
        return [(FailureRow(*row[:width]), Summary(*row[width:])) for row in rows]

    def idle_since(self, before: int) -> list[Summary]:
        return [Summary(*row) for row in self._read(f"{_SUMMARIES} WHERE updated <= ? ORDER BY number", before)]

    def remove(self, run_ids: Sequence[str]) -> None:
        keys = [(run_id,) for run_id in run_ids]
        tables = {"pages": "run", "failures": "run_id", "runs": "id"}
        self._change(*((f"DELETE FROM {table} WHERE {column} = ?", keys) for table, column in tables.items()))
        with self._writing, suppress(sqlite3.Error):  # the log has copies too; if it is in use, they go a little later
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def check(self) -> list[str]:
        return [row[0] for row in self._read("PRAGMA quick_check(5)") if row[0] != "ok"]

    def request_cancel(self, run_id: str) -> None:
        self._change(("UPDATE runs SET cancel_requested = 1 WHERE id = ?", [(run_id,)]))

    def cancel_requests(self) -> Sequence[str]:
        return [row[0] for row in self._read(_CANCEL_REQUESTS)]

    def claim(self, run_id: str) -> bool:
        try:
            return self._claims.claim(run_id)
        except OSError as error:
            raise self._unavailable(error) from error

    def release(self, run_id: str) -> None:
        self._claims.release(run_id)

    def is_claimed(self, run_id: str) -> bool:
        return self._claims.is_claimed(run_id)

    def _commit(self, pages: Sequence[Page], sync: bool) -> Receipt:
        db = self._writer
        refused: list[str] = []
        with self._writing, db:
            self._set_sync(sync)
            db.execute("BEGIN IMMEDIATE")
            if db.executemany(_ADD_PAGE, [page[:3] for page in pages]).rowcount < len(pages):
                db.execute("ROLLBACK")  # some driver is stale, and only one page at a time shows which
                db.execute("BEGIN IMMEDIATE")
                refused = [page.run_id for page in pages if not db.execute(_ADD_PAGE, page[:3]).rowcount]
            for page in pages:
                if page.summary and page.run_id not in refused:
                    db.execute(_SAVE_SUMMARY, page.summary)
                if page.failures and page.run_id not in refused:
                    db.executemany(_ADD_FAILURE, page.failures)
            return Receipt(refused, [row[0] for row in db.execute(_CANCEL_REQUESTS)])

    def _change(self, *statements: tuple[str, Sequence[tuple[object, ...]]]) -> None:
        def change() -> None:
            with self._writing, self._writer as db:
                self._set_sync(True)
                db.execute("BEGIN IMMEDIATE")
                for statement, rows in statements:
                    db.executemany(statement, rows)

        try:
            self._patiently(change)
        except sqlite3.Error as error:
            raise self._unavailable(error) from error

    def _set_sync(self, sync: bool) -> None:
        # In WAL mode a FULL commit syncs the whole log, and with it the NORMAL commits that came before.
        if sync != self._syncing:
            self._writer.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncing = sync

    def _read(self, query: str, *values: object) -> list[Any]:
        try:
            with self._reading:
                return self._reader.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise self._unavailable(error) from error

    def _prepare(self) -> sqlite3.Connection:
        db = self._connect(timeout=0)  # waiting is left to `_patiently`, off the event loop
        try:
            if not schema.is_current(db, str(self.path)):
                db.execute("PRAGMA journal_mode = WAL")
                schema.migrate(db, str(self.path))
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA secure_delete = ON")  # what is pruned is overwritten
            db.execute("PRAGMA fullfsync = ON")  # a plain fsync on macOS stops at the drive's cache
        except BaseException:
            db.close()
            raise
        return db

    def _connect(self, timeout: float) -> sqlite3.Connection:
        return sqlite3.connect(self.path, timeout=timeout, isolation_level=None, check_same_thread=False)

    @staticmethod
    def _patiently(write: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + _LONGEST_WAIT, 0.0002
        while True:
            try:
                return write()
            except sqlite3.Error as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(pause * 1.5, 0.01)

    def _unavailable(self, error: Exception) -> StoplineError:
        return StoplineError("store_unavailable", f"The store {self.path} cannot be used: {error}")


def _is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _close(opened_by: int, *resources: sqlite3.Connection | Claims) -> None:
    if os.getpid() == opened_by:  # a connection must not be touched on the other side of a fork
        for resource in resources:
            resource.close()
