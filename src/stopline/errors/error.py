"""The error type. Its facts are a plain value, so that they read the same live, on replay and in another process."""

import linecache
import re
import shlex
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from stopline.errors.catalog import CATALOG, Category, Owner
from stopline.errors.location import Location, format_traceback, where_raised
from stopline.errors.redaction import Redactor, redact

_LONGEST_LINE = 2000


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """What went wrong, already redacted. This is the form in which the journal keeps an error."""

    code: str
    message: str
    fix: str | None = None
    location: Location | None = None
    details: dict[str, Any] = {}
    traceback: str | None = None
    source: str | None = None
    """The line at `location`, as it was then."""
    incident: str = ""
    """Shared by a failure and all that it caused, which is how `why` finds the root."""


class Trail(msgspec.Struct, frozen=True):
    """Where a failure was filed, and what went wrong in filing it. None of this changes the failure."""

    error_id: str | None = None
    """The id of its row in the error index, if the row was added."""
    error_log_path: str | None = None
    evidence_path: str | None = None
    warnings: tuple[str, ...] = ()

    def notes(self) -> list[tuple[str, str]]:
        paths = [("evidence", self.evidence_path), ("index", self.error_log_path)]
        return [*((name, path) for name, path in paths if path), *(("warning", text) for text in self.warnings)]


class StoplineError(Exception):
    """A failure with a lasting code, an owner, a place in the source and a fix."""

    trail = Trail()

    def __init__(
        self,
        code: str,
        message: str | None = None,
        *,
        fix: str | None = None,
        location: Location | None = None,
        details: Mapping[str, Any] | None = None,
        cause: BaseException | None = None,
        run_id: str | None = None,
        secrets: Iterable[str] = (),
    ) -> None:
        redactor = Redactor(also=secrets)
        self.failure = Failure(
            code,
            redactor.text(encodable(message or CATALOG[code].meaning)),
            fix and redactor.text(fix),
            details=redactor.data(_plain(details or {})),
            traceback=None
            if cause is None
            else redactor.text(encodable(format_traceback(cause, code == "internal_error"))),
            incident=_incident_behind(cause) or str(uuid.uuid4()),
        )
        self.at(location or (None if cause is None else where_raised(cause)))
        self.run_id = run_id
        super().__init__(code, self.failure.message)
        if cause is not None:
            self.__cause__ = cause

    @staticmethod
    def restore(failure: Failure, run_id: str | None = None) -> "StoplineError":
        """Rebuild an error from the journal. The original exception's class is never imported."""
        kind = {"operation_failed": StepFailed, "timeout": StepFailed, "tool_refused": _StepRefused}.get(
            failure.code, StoplineError
        )
        error = kind.__new__(kind, failure.code, failure.message)
        error.failure, error.run_id = failure, run_id
        return error

    def at(self, location: Location | None) -> Self:
        """Give the error a place in the source, unless it knows a better one."""
        if self.location is None and location is not None:
            source = redact(linecache.getline(location.file, location.line).rstrip()[:_LONGEST_LINE])
            self.failure = replace(self.failure, location=location, source=source or None)
        return self

    @property
    def code(self) -> str:
        return self.failure.code

    @property
    def message(self) -> str:
        return self.failure.message

    @property
    def category(self) -> Category:
        return CATALOG[self.code].category

    @property
    def owner(self) -> Owner:
        """Who can mend it."""
        return CATALOG[self.code].owner

    @property
    def fix(self) -> str:
        return fix_for(self.code, self.run_id, self.failure.fix)

    @property
    def location(self) -> Location | None:
        return self.failure.location

    @property
    def details(self) -> Mapping[str, Any]:
        return self.failure.details

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "category": self.category,
            "owner": self.owner,
            "message": self.message,
            "fix": self.fix,
            "location": self.location and msgspec.structs.asdict(self.location),
            "source": self.failure.source,
            "details": self.details,
            "traceback": self.failure.traceback,
            **msgspec.to_builtins(self.trail),
        }

    def __str__(self) -> str:
        notes = "".join(f"\n{name}: {text}" for name, text in self.trail.notes())
        return f"[{self.code}] {self.message}\nhelp: {self.fix}{notes}"

    def __reduce__(self) -> tuple[Any, ...]:
        return StoplineError.restore, (self.failure, self.run_id), {"trail": self.trail}


class StepFailed(StoplineError):
    """A tool's or step's exception, as the code that called it sees it: the same live and on replay."""

    @property
    def type(self) -> str:
        """The name of the exception's class."""
        return self.details["type"]

    @property
    def data(self) -> Mapping[str, Any]:
        """The exception's public attributes that have a JSON form."""
        return self.details.get("data", {})

    def __str__(self) -> str:
        # Inside a run it has no trail, and its text may go into another step's input, where it must not vary.
        return super().__str__() if self.trail.notes() else f"[{self.code}] {self.message}"


class ToolError(Exception):
    """Raise this in a tool to decline. It promises that the tool did not act, and a model is told the message."""


class _StepRefused(StepFailed, ToolError):
    """A step's `ToolError`, which the code around it can catch or pass on as it would outside a run."""


def fix_for(code: str, run_id: str | None, fix: str | None = None) -> str:
    """The advice for a code, with commands that can be pasted into a shell."""
    advice = fix or CATALOG[code].fix
    if run_id is None:  # there is nothing to resume
        advice = re.sub(r",? (?:and )?then: stopline resume \{run\}.*", ".", advice)
    return advice.replace("{run}", shlex.quote(run_id or "RUN"))


def near(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message that suggests the closest known names, or nothing."""
    from difflib import get_close_matches

    matches = get_close_matches(name, list(known), n=2, cutoff=0.65)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def summarize(error: BaseException) -> str:
    """`Type: message`, even for an exception whose `__str__` is broken."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _incident_behind(error: BaseException | None) -> str | None:
    """If the user's code raised its own error `from` one of ours, the two are one incident."""
    for _ in range(50):
        if error is None or isinstance(error, StoplineError):
            return error.failure.incident if error else None
        error = error.__cause__
    return None


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _plain(details: Mapping[str, Any]) -> dict[str, Any]:
    """Details as they will come back from the journal. Reporting a failure must not itself fail."""
    plain: dict[str, Any] = {}
    for name, value in details.items():
        try:
            plain[name] = msgspec.json.decode(msgspec.json.encode(value))
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            plain[name] = encodable(repr(value))
    return plain
