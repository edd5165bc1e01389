"""Writing a journal's documents out: the calls' first, then the log, then the index rows that point to them."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

import msgspec

from stopline.errors import Trail
from stopline.errors.error import fix_for, summarize
from stopline.errors.redaction import Redactor, redact
from stopline.runs.evidence import records
from stopline.runs.evidence.chronicle import Chronicle, Row
from stopline.runs.evidence.folder import RunFolder
from stopline.runs.evidence.index import ErrorIndex
from stopline.runs.evidence.records import Record
from stopline.runs.history import History
from stopline.runs.values import encode


class Evidence:
    def __init__(self, home: str, history: History, *, rows_from: int | None = None) -> None:
        """Rows are added for the entries from position `rows_from` on: only a failure's own driver adds its row."""
        self._home, self._history, self._rows_from = Path(home), history, rows_from
        self.index = ErrorIndex(self._home)
        self._logs: dict[Path, list[bytes]] = {}
        self._one_at_a_time = threading.Lock()
        self._trail = Trail()

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self._home, self._history)

    @cached_property
    def chronicle(self) -> Chronicle:
        return Chronicle(self._history.run_id, self.folder.path, self.index.path)

    def file(self, entries: int) -> "asyncio.Future[Trail]":
        """Write what is missing for the journal's first so many entries, off the event loop."""
        return asyncio.get_running_loop().run_in_executor(_writers(os.getpid()), self.write, entries)

    def write(self, entries: int) -> Trail:
        """The same, here and now. Whatever goes wrong is a warning in the trail."""
        with self._one_at_a_time:
            try:
                self._catch_up(entries, Redactor())
                problem = self.folder.problem and str(self.folder.problem)
            except Exception as error:
                problem = summarize(error)
            if problem:
                self._warn("evidence_unavailable", "Evidence unavailable", problem)
            return self._trail

    def _catch_up(self, entries: int, redactor: Redactor) -> None:
        def line(record: Record) -> bytes:
            return encode(redactor.data(record)) + b"\n"

        def text(document: Record | list[Record]) -> bytes:
            return (
                b"".join(map(line, document))
                if isinstance(document, list)
                else msgspec.json.format(line(document)) + b"\n"
            )

        due = self.chronicle.read(self._history.entries[len(self.chronicle.past.entries) : entries])
        there = {str(path) for path, document in due.calls.items() if self.folder.write(path, text(document))}
        for path, lines in due.lines.items():
            self._logs.setdefault(path, []).extend(map(line, lines))
            if self.folder.extend(path, self._logs[path]):
                there.add(str(path))
        rows = [row for row in due.rows if self._rows_from is not None and row.position >= self._rows_from]
        warning = self._add_rows(rows, there) if rows else None
        for path, result in due.results.items():
            if warning and "failureDiagnostic" in result:
                result["failureDiagnostic"]["errorLogWarning"] = warning
            self.folder.write(path, text(result))

    def _add_rows(self, rows: list[Row], there: set[str]) -> str | None:
        lines: list[bytes] = []
        for row in rows:
            facts = {name: value for name, value in row.call.items() if name == "callId" or value in there}
            if str(row.log) in there:
                facts["journalPath"] = str(row.log)
            else:
                facts["evidenceWarning"] = redact(f"The run's log could not be written: {self.folder.problem}")
            lines.append(encode(records.index_row(row.setback, row.id, facts)) + b"\n")
        reasons, last = self.index.append(lines), rows[-1]
        origin = self.chronicle.origins[last.setback.failure.incident]
        evidence = next(
            (path for path in (origin.get("resultPath"), str(last.log)) if path and Path(path).exists()), None
        )
        self._trail = Trail(None if reasons[-1] else last.id, str(self.index.path), evidence, self._trail.warnings)
        reason = next(filter(None, reasons), None)
        return reason and self._warn("error_index_unavailable", "Error index unavailable", reason)

    def _warn(self, code: str, title: str, reason: str) -> str:
        warning = redact(f"{title} [{code}]: {reason}. {fix_for(code, self._history.run_id)}")
        others = (known for known in self._trail.warnings if not known.startswith(title))
        self._trail = msgspec.structs.replace(self._trail, warnings=(*others, warning))
        return warning


@cache
def _writers(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8, "stopline-evidence")
