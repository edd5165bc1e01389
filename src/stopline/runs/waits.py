"""Waits, and the answers that settle them. A waiting run holds no process."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from stopline.errors import Location, StoplineError
from stopline.errors.error import fix_for
from stopline.errors.redaction import Redactor
from stopline.runs.effects import Effect
from stopline.runs.entries import Risk, WaitKind
from stopline.runs.history import History
from stopline.runs.values import canonical, decode

Verdict = Literal["approve", "deny", "answer", "decline", "result", "retry", "fail", "same", "new"]

_UNSET: Any = object()


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """A response to one wait. Get it from the wait, and pass it to `resume`."""

    wait_id: str
    verdict: Verdict
    run_id: str | None = None
    value: Any = None
    """The text of an answer, or the result of a call."""
    reason: str | None = None
    reviewer: str | None = None
    go_on: bool = False
    """After a denial: tell the model, instead of ending the turn."""
    for_run: bool = False
    """After an approval: it holds for this tool, at this risk, for the rest of the run."""


class Wait(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Something that a run needs before it can go on. Fields that do not apply to its kind are `None`."""

    id: str = ""
    kind: WaitKind
    run_id: str = ""
    """The run that waits, which may be a child."""
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    risk: Risk | None = None
    label: str | None = None
    location: Location | None = None
    question: str | None = None
    choices: list[str] | None = None
    artifacts: list[dict[str, str]] | None = None
    """References to what a question is about."""
    recorded: dict[str, Any] | None = None
    """The call in the journal that this is about: its `id`, `tool`, `arguments` and, if it has one, `result`."""
    code: str | None = None
    reason: str | None = None
    message: str | None = None
    created_at: datetime | None = None
    expires_at: datetime | None = None

    def approve(self, *, reason: str | None = None, reviewer: str | None = None, for_run: bool = False) -> Answer:
        return Answer(self.id, "approve", self.run_id, None, reason, reviewer, for_run=for_run)

    def deny(self, reason: str | None = None, *, reviewer: str | None = None, go_on: bool = False) -> Answer:
        """Refuse the call. That ends the agent's turn as `approval_denied`; with `go_on`, the model is told instead."""
        return Answer(self.id, "deny", self.run_id, None, reason, reviewer, go_on=go_on)

    def answer(self, text: str, *, reviewer: str | None = None) -> Answer:
        return Answer(self.id, "answer", self.run_id, text, reviewer=reviewer)

    def decline(self, *, reviewer: str | None = None) -> Answer:
        """Give no answer to a question, which then returns `None`."""
        return Answer(self.id, "decline", self.run_id, reviewer=reviewer)

    def resolve(
        self,
        *,
        result: Any = _UNSET,
        retry: bool = False,
        fail: bool = False,
        same: bool = False,
        new: bool = False,
        reason: str | None = None,
        reviewer: str | None = None,
    ) -> Answer:
        """Say what became of a call (`result`, `retry`, `fail`), or if it is the recorded one (`same`, `new`)."""
        flags: dict[Verdict, bool] = {
            "result": result is not _UNSET,
            "retry": retry,
            "fail": fail,
            "same": same,
            "new": new,
        }
        chosen: list[Verdict] = [verdict for verdict, is_set in flags.items() if is_set]
        if len(chosen) != 1:
            message = "resolve() takes exactly one of result=, retry=True, fail=True, same=True and new=True"
            raise StoplineError("invalid_approval_response", message, run_id=self.run_id)
        value = None if result is _UNSET else decode(canonical(result, "The result"))
        return Answer(self.id, chosen[0], self.run_id, value, reason, reviewer)

    def to_dict(self) -> dict[str, Any]:
        """Every field as JSON data, redacted, and the `fix` for its code."""
        data = Redactor(for_decision=True).data(msgspec.to_builtins(msgspec.structs.asdict(self)))
        location = self.location and msgspec.structs.asdict(self.location)
        return data | {"location": location, "fix": self.code and fix_for(self.code, self.run_id)}

    def as_input(self) -> Mapping[str, bytes]:
        """The form in which the journal keeps it."""
        return {name: msgspec.json.encode(value) for name, value in msgspec.to_builtins(self).items()}


def read_wait(history: History, effect: Effect) -> Wait:
    record = effect.run.record
    assert record is not None
    known = {"id": effect.id, "run_id": record.id, "created_at": moment(effect.start.at / 1000)}
    return msgspec.convert(history.arguments(effect) | known, Wait)


def read_answer(history: History, effect: Effect) -> Answer:
    return msgspec.json.decode(history.result(effect), type=Answer)


def pending(history: History, run: Effect) -> list[Wait]:
    return [read_wait(history, wait) for wait in history.waits if wait.is_open and run in wait.lineage()]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def iso_time(milliseconds: int) -> str:
    return moment(milliseconds / 1000).isoformat(timespec="milliseconds").replace("+00:00", "Z")
