"""What a run's entries add up to. Reading a journal and writing to it go through the same `apply`."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal, assert_never

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from stopline.errors import StoplineError
from stopline.errors.redaction import learn, secret
from stopline.runs.effects import Effect, RunRecord
from stopline.runs.entries import (
    RUN_KINDS,
    WAIT_KINDS,
    Abandoned,
    Completed,
    Discarded,
    Entry,
    Excused,
    Failed,
    Moved,
    Noted,
    Restarted,
    Sensitive,
    Shared,
    Started,
    Stopped,
    decode_page,
)
from stopline.runs.values import decode, split_object

Status = Literal["running", "waiting", "completed", "failed", "cancelled", "interrupted"]

CHILD_MARK = "~"
"""A child run's id is its root's, this mark, and its number."""
REFERENCE = b'"$shared:'


class History:
    def __init__(self, run_id: str, pages: Iterable[bytes] = ()) -> None:
        self.run_id = run_id
        self.entries: list[Entry] = []
        self.effects: list[Effect] = []
        self.waits: list[Effect] = []
        self.shared: dict[bytes, bytes] = {}
        # By parent: the calls that failed or were abandoned in this attempt, with no side effect in that parent since.
        self._unbound: dict[Effect, list[Effect]] = {}
        self._last_attempt_ended = self._learnt = 0
        self.pages = 0
        try:
            for page in pages:
                self.pages += 1
                for entry in decode_page(page):
                    self.apply(entry)
        except (msgspec.MsgspecError, LookupError, UnicodeError) as error:
            message = f"Page {self.pages} of the journal of run {run_id} is damaged: {error}"
            raise StoplineError("store_unavailable", message, fix="Restore the store from a backup.") from error

    @property
    def root(self) -> Effect:
        return self.effects[0]

    def json(self, stored: Raw) -> bytes:
        """The JSON of a value in an entry."""
        json = bytes(stored)
        return self.shared[json] if json.startswith(REFERENCE) else json

    def input(self, effect: Effect) -> dict[str, bytes]:
        return {name: self.json(value) for name, value in effect.start.input.items()}

    def arguments(self, effect: Effect) -> dict[str, Any]:
        return {name: decode(json) for name, json in self.input(effect).items()}

    def result(self, effect: Effect) -> bytes:
        assert isinstance(effect.outcome, Completed)
        return self.json(effect.outcome.value)

    def learn_secrets(self) -> None:
        """Before anything is shown. What was a `password` in one call must not be plain text in the next."""
        entries, self._learnt = self.entries[self._learnt :], len(self.entries)
        for entry in entries:
            if isinstance(entry, Started):
                for name, value in entry.input.items():
                    learn(name, self.json(value))
            elif isinstance(entry, Completed):
                learn("", self.json(entry.value))

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, Started):
            self._start(entry)
        elif isinstance(entry, Completed | Failed):
            self._end(self.effects[entry.effect], entry)
        elif isinstance(entry, Shared):
            self.shared[f'"{entry.reference}"'.encode()] = bytes(entry.value)
        elif isinstance(entry, Sensitive):
            secret(entry.text)
        elif not isinstance(entry, Noted):
            self._amend(self.effects[entry.effect], entry)
        self.entries.append(entry)

    def _start(self, entry: Started) -> None:
        effect = Effect(entry, None)
        if self.effects:
            self.effects[entry.parent].adopt(effect)
        self.effects.append(effect)
        effect.attempt = self.effects[0].tries
        if entry.risk != "read_only":
            self._bind(effect)
        elif entry.kind in RUN_KINDS:
            run_id = f"{self.run_id}{CHILD_MARK}{entry.effect}" if entry.effect else self.run_id
            effect.record = RunRecord(run_id, entry.options, entry.at)
            if entry.kind == "turn":
                for record in (run.record for run in effect.lineage() if run.record):
                    record.agents += 1
                    effect.turn_number = record.agents  # the root's count comes last
        elif entry.kind in WAIT_KINDS:
            self.waits.append(effect)
            effect.wait_number = len(self.waits)

    def _end(self, effect: Effect, entry: Completed | Failed) -> None:
        effect.outcome, effect.stopped = entry, None
        if isinstance(entry, Failed):
            self._await_binding(effect)
        if effect.record:
            effect.record.stop_clock(entry.at)
        if entry.charge:
            records = [run.record for run in effect.lineage() if run.record]
            records[0].requests += 1
            for record in records:
                record.meter.add(entry.charge, entry.at / 1000)

    def _amend(self, effect: Effect, entry: Restarted | Stopped | Abandoned | Discarded | Moved | Excused) -> None:
        match entry:
            case Restarted():
                self._restart(effect, entry)
            case Stopped():
                effect.outcome, effect.stopped = None, entry.reason
                if effect.record:
                    effect.record.stop_clock(entry.at - round(entry.idle * 1000))
            case Abandoned():
                effect.abandoned = entry
                self._await_binding(effect)
            case Discarded():
                effect.discarded = entry.reason
                for inner in effect.descendants() if entry.reason == "redo" else ():
                    inner.discarded = inner.discarded or "redo"
                if entry.reason in ("stale", "redo"):
                    for ancestor in effect.lineage():  # what was made from it has to be made again
                        if ancestor is not effect and ancestor.is_settled:
                            ancestor.outcome, ancestor.stopped = None, "cut_off"
            case Moved():
                assert effect.parent is not None
                effect.parent.disown(effect)
                effect.start = replace(effect.start, name=entry.name, key=entry.key, occurrence=entry.occurrence)
                self.effects[entry.parent].adopt(effect)
            case Excused():
                effect.excused = "wholly" if entry.wholly else "partly"
            case _:
                assert_never(entry)

    def _restart(self, effect: Effect, entry: Restarted) -> None:
        if entry.tags != effect.start.tags:
            effect.start = replace(effect.start, tags=entry.tags)
        if entry.nature:
            effect.start = replace(effect.start, risk=entry.nature[0], idempotency=entry.nature[1])
        if effect.parent is None:
            self._last_attempt_ended = self.entries[-1].at
            self._unbound.clear()
        elif effect.start.risk != "read_only" and effect.attempt != self.root.tries:  # a retry follows from nothing new
            self._bind(effect)
        effect.attempt = self.root.tries
        effect.tries += 1
        effect.outcome = effect.stopped = effect.abandoned = None
        effect.binding = False
        if effect.record:
            effect.record.stop_clock(self._last_attempt_ended)  # it is still running only if its driver died
            effect.record.since = entry.at
            effect.record.options.update(entry.options)
            effect.start = replace(effect.start, version=entry.version)

    def _await_binding(self, effect: Effect) -> None:
        """A turn does not act on its calls' failures: it fails with them."""
        if effect.parent and effect.parent.start.kind != "turn":
            self._unbound.setdefault(effect.parent, []).append(effect)

    def _bind(self, action: Effect) -> None:
        """Only code around the action can have seen a failure. To any other, the failure came as its parent's."""
        for inner, ancestor in pairwise(action.lineage()) if self._unbound else ():
            for effect in self._unbound.pop(ancestor, ()):
                if _are_in_rival_branches(effect, inner):
                    self._await_binding(effect)
                elif isinstance(effect.outcome, Failed):  # a budget stop always fails its run, so nothing builds on it
                    effect.binding = effect.outcome.failure.code != "budget_exhausted"
                else:
                    effect.binding = effect.abandoned is not None


def _are_in_rival_branches(one: Effect, other: Effect) -> bool:
    """A group keeps each branch's failure to itself until all have ended."""
    for ours, theirs in zip(one.start.tags.get("branchPath", ()), other.start.tags.get("branchPath", ()), strict=False):
        if ours != theirs:
            return ours.partition("/")[0] == theirs.partition("/")[0]
    return False


def root_id(run_id: str) -> str:
    return run_id.partition(CHILD_MARK)[0]


def is_over(run: Effect) -> bool:
    """No resume can take it further."""
    return isinstance(run.outcome, Completed) or run.stopped == "operator_stop"


def is_ok(history: History, run: Effect) -> bool:
    if not isinstance(run.outcome, Completed):
        return status_of(run) == "waiting"
    json = history.result(run)
    return not (run.start.kind == "workflow" and json.startswith(b"{") and split_object(json).get("ok") == b"false")


def status_of(run: Effect) -> Status:
    """The recorded status. Only the store can tell whether a `running` run still has a driver."""
    if run.outcome is not None:
        return "completed" if isinstance(run.outcome, Completed) else "failed"
    if run.stopped is None:
        return "running"
    return "waiting" if run.stopped == "waiting" else "cancelled"
