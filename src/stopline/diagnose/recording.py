"""A recording: a run's journal up to a failure, redacted, in a form that can be committed beside a test."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from stopline.errors import Failure, StoplineError
from stopline.errors.redaction import Redactor
from stopline.runs.entries import (
    WAIT_KINDS,
    Completed,
    Entry,
    Failed,
    Moved,
    Noted,
    Restarted,
    Sensitive,
    Shared,
    Started,
)
from stopline.runs.history import REFERENCE, History
from stopline.runs.values import decode, encode


class Recording(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    run_id: str
    entries: list[Entry]
    """The last is the run's failure."""


def record(history: History, project: Path) -> bytes:
    """The run up to its latest failure, one entry to a line."""
    ends = [n for n, entry in enumerate(history.entries) if isinstance(entry, Failed) and entry.effect == 0]
    if not ends:
        raise StoplineError("nothing_to_reproduce", f"Run {history.run_id} has never failed", run_id=history.run_id)
    history.learn_secrets()
    cleaner = _Cleaner(history, project)
    entries = (
        cleaner.clean(entry) for entry in history.entries[: ends[-1] + 1] if not isinstance(entry, Noted | Sensitive)
    )
    lines = b",\n".join(map(encode, entries))
    return b'{"version": 1, "run_id": %b, "entries": [\n%b\n]}\n' % (encode(history.run_id), lines)


def read(path: Path) -> Recording:
    try:
        recording = msgspec.json.decode(path.read_text("utf-8-sig"), type=Recording)
        last = recording.entries[-1]
        if recording.version != 1 or not isinstance(last, Failed) or last.effect:
            raise ValueError("it is not a version 1 recording that ends in a failure")
        History(recording.run_id, [encode(recording.entries)])
    except (OSError, ValueError, IndexError, StoplineError) as error:
        reason = error.message if isinstance(error, StoplineError) else error
        raise StoplineError("recording_unusable", f"{path} cannot be read: {reason}") from None
    return recording


class _Cleaner:
    """Takes out secrets, the digests from which a short one could be guessed, and this machine's paths."""

    def __init__(self, history: History, project: Path) -> None:
        self._history, self._project, self._redactor = history, f"{project}/", Redactor(keep_types=True)
        self._references: dict[bytes, bytes] = {}

    def clean(self, entry: Entry) -> Entry:
        match entry:
            case Shared():
                reference = self._references[f'"{entry.reference}"'.encode()] = b'%b%d"' % (
                    REFERENCE,
                    len(self._references),
                )
                return replace(entry, reference=reference[1:-1].decode(), value=Raw(self._json(bytes(entry.value))))
            case Started():
                given = {
                    name: self._value(value, name)
                    for name, value in entry.input.items()
                    if name != "location" or entry.kind not in WAIT_KINDS
                }
                key = entry.key if entry.kind == "model" else ""
                return replace(
                    entry,
                    key=key,
                    input=given,
                    label=self._redactor.text(entry.label),
                    tags={},
                    options=self._options(entry.options),
                )
            case Restarted():
                return replace(entry, options=self._options(entry.options), tags={})
            case Completed():
                return replace(entry, value=self._value(entry.value))
            case Failed():
                return replace(entry, failure=self._failure(entry.failure))
            case Moved():
                return replace(entry, key="")
            case _:
                return entry

    def _value(self, value: Raw, name: str = "") -> Raw:
        """`name` is that of an argument, which can mark it as a secret."""
        json = bytes(value)
        if json in self._references and self._redactor.data({name: "x"}) == {name: "x"}:
            return Raw(self._references[json])
        return Raw(self._json(self._history.json(value), name))

    def _json(self, json: bytes, name: str = "") -> bytes:
        (masked,) = self._redactor.data({name: decode(json)}).values()
        return encode(masked)

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        return self._redactor.data(
            {
                name: value
                for name, value in options.items()
                if name not in ("origin", "needs_deps", "script", "workspace")
            }
        )

    def _failure(self, failure: Failure) -> Failure:
        place = failure.location and replace(failure.location, file=failure.location.file.removeprefix(self._project))
        shown = self._redactor.data([failure.message, failure.details, failure.source, failure.fix])
        return replace(
            failure, message=shown[0], details=shown[1], source=shown[2], fix=shown[3], location=place, traceback=None
        )
