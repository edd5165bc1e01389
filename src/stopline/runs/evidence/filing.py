"""Writing a journal's documents out: the calls' first, then the log, then the index rows that point to them."""

import asyncio
import os
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import msgspec

from stopline.errors import Trail
from stopline.errors.error import fix_for, summarize
from stopline.errors.redaction import Redactor, redact
from stopline.runs.entries import Entry, Restarted, Started
from stopline.runs.evidence import records
from stopline.runs.evidence.chronicle import Chronicle, Document, Documents, Row
from stopline.runs.evidence.folder import RunFolder
from stopline.runs.evidence.index import ErrorIndex
from stopline.runs.history import History
from stopline.runs.values import encode

_FEW_FILES = 4  # writing so many costs less than handing them to a thread


class Evidence:
    def __init__(
        self, home: str, history: History, *, since: int | None = None, environment: list[str] | None = None
    ) -> None:
        """A driver gives `since`, the position of its first entry. Only a failure's own driver adds its row."""
        self._home, self._history, self._environment = home, history, environment
        self._folder = RunFolder(home, history)
        self.index_path = f"{home}/logs/errors.jsonl"
        self.chronicle = Chronicle(history, self._folder.path, self.index_path, home)
        self._sealed: deque[Documents] = deque()
        self._logs: dict[str, list[bytes]] = {}
        self._one_at_a_time = threading.Lock()
        self._trail = Trail()
        if since is not None and history.root.start.kind == "workflow" and _is_start(history.entries[-1]):
            self.see(history.entries[-1])  # its earlier attempts have their documents
        else:
            self._recount(since)

    def see(self, entry: Entry) -> None:
        """Take an entry that has just been applied."""
        try:
            self.chronicle.see(entry)
        except Exception as error:
            self._warn("evidence_unavailable", "Evidence unavailable", summarize(error))

    def seal(self) -> None:
        """The entries so far are being stored, so their documents can be written next."""
        if self.chronicle.due.lines:
            if (
                any(not isinstance(document, bytes) for document in self.chronicle.due.files.values())
                or self.chronicle.due.rows
            ):
                self._history.learn_secrets()
            self._sealed.append(self.chronicle.due)
            self.chronicle.due = Documents()

    @property
    def is_due(self) -> bool:
        return bool(self._sealed)

    def file(self) -> "asyncio.Future[None] | None":
        """Write what is sealed: here if that is little, and otherwise off the event loop."""
        sealed = tuple(self._sealed)
        if (
            self._one_at_a_time.locked()
            or any(due.rows for due in sealed)
            or sum(len(due.files) for due in sealed) > _FEW_FILES
        ):
            return asyncio.get_running_loop().run_in_executor(_writers(os.getpid()), self._write_sealed)
        return self._write_sealed() if sealed else None

    async def finish(self) -> Trail:
        self.seal()
        if writing := self.file():
            await writing
        return self._trail

    def restore(self) -> Trail:
        """Write whatever is missing, here and now."""
        self.seal()
        self._write_sealed()
        return self._trail

    def _recount(self, since: int | None) -> None:
        """Go through the entries so far with a history of their own, then follow the real one."""
        past = self.chronicle.history = History(self._history.run_id)
        for position, entry in enumerate(self._history.entries):
            past.apply(entry)
            self.see(entry)
            if since is None or position < since:
                self.chronicle.due.rows.clear()
        self.chronicle.follow(self._history)

    def _write_sealed(self) -> None:
        with self._one_at_a_time:
            while self._sealed:
                try:
                    self._write(self._sealed.popleft())
                except Exception as error:
                    self._warn("evidence_unavailable", "Evidence unavailable", summarize(error))
            if self._folder.problem:
                self._warn("evidence_unavailable", "Evidence unavailable", str(self._folder.problem))

    def _write(self, due: Documents) -> None:
        redactor, folder = Redactor(environment=None if due.rows else self._environment), self._folder

        def text(document: Document) -> bytes:
            if isinstance(document, bytes):
                return document
            if isinstance(document, list):
                return b"".join(redactor.json(line) + b"\n" for line in document)
            return msgspec.json.format(redactor.json(document)) + b"\n"

        there = {
            path
            for path, document in due.files.items()
            if folder.write(path, text(document), 0o400 if "/script-" in path else 0o600)
        }
        for path, lines in due.lines.items():
            self._logs.setdefault(path, []).extend(redactor.json(line) + b"\n" for line in lines)
            if folder.extend(path, self._logs[path]):
                there.add(path)
        warning = self._add_rows(due.rows, there) if due.rows else None
        for path, result in due.results.items():
            if warning and "failureDiagnostic" in result:
                result["failureDiagnostic"]["errorLogWarning"] = warning
            if folder.problem:
                result["finalizationErrors"] = [str(folder.problem)]
            folder.write(path, text(result))

    def _add_rows(self, rows: list[Row], there: set[str]) -> str | None:
        lines: list[bytes] = []
        for row in rows:
            facts = {
                name: value for name, value in row.call.items() if not name.endswith("Path") or str(value) in there
            }
            if row.log in there:
                facts["journalPath"] = row.log
            else:
                facts["evidenceWarning"] = redact(f"The run's log could not be written: {self._folder.problem}")
            lines.append(encode(records.index_row(row.setback, row.id, facts)) + b"\n")
        reasons, last = ErrorIndex(Path(self._home)).append(lines), rows[-1]
        origin = self.chronicle.origins[last.setback.failure.incident]
        evidence = next((path for path in (origin.get("resultPath"), last.log) if path and Path(path).exists()), None)
        self._trail = Trail(None if reasons[-1] else last.id, self.index_path, evidence, self._trail.warnings)
        reason = next(filter(None, reasons), None)
        return reason and self._warn("error_index_unavailable", "Error index unavailable", reason)

    def _warn(self, code: str, title: str, reason: str) -> str:
        warning = redact(f"{title} [{code}]: {reason}. {fix_for(code, self._history.run_id)}")
        others = (known for known in self._trail.warnings if not known.startswith(title))
        self._trail = msgspec.structs.replace(self._trail, warnings=(*others, warning))
        return warning


def _is_start(entry: Entry) -> bool:
    return isinstance(entry, Started | Restarted) and entry.effect == 0


@cache
def _writers(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8, "stopline-evidence")
