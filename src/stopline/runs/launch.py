"""Starting and resuming a run: taking its claim, checking that it is the run the caller means, and driving it."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from stopline.errors import StoplineError, Trail
from stopline.errors.redaction import redact_data
from stopline.runs.answers import settle
from stopline.runs.clock import SYSTEM_CLOCK, Clock
from stopline.runs.control import POLL, claimed, load, record_cancellation
from stopline.runs.doubts import describe_change
from stopline.runs.driver import Drive
from stopline.runs.effects import Effect
from stopline.runs.entries import Discarded, Restarted, Started
from stopline.runs.events import last_event
from stopline.runs.history import CHILD_MARK, History, is_over, root_id, status_of
from stopline.runs.journal import Journal, Listener
from stopline.runs.scope import Call, Rehearsal, Scope
from stopline.runs.stores import Store
from stopline.runs.values import decode, normal
from stopline.runs.waits import Answer

_CIRCUMSTANCES = {
    "origin",
    "default_model",
    "script",
    "profile",
    "is_typed",
    "effort",
}  # a change in these is no news about the run
_ID = re.compile(rf"(?![- ])[^{CHILD_MARK}]{{1,200}}(?<! )")


@dataclass(slots=True)
class Launch:
    """One caller's request to drive a run."""

    store: Store
    call: Call
    body: Callable[[Scope], Awaitable[bytes]]
    clock: Clock = SYSTEM_CLOCK
    deps: object = None
    listener: Listener | None = None
    on_start: Callable[[str], None] | None = None
    """Told the id of the run, before any of its code runs."""
    rehearsal: Rehearsal | None = None
    lacks_deps: bool = False
    trail: Trail = field(default=Trail(), init=False)
    error: StoplineError | None = field(default=None, init=False)
    """The failure of this very attempt, which still has the original exception as its cause."""

    async def start(self, run_id: str | None) -> History:
        """Start a run. If the id is in use for the same input, attach to that run instead."""
        if run_id is None:
            while True:
                run_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime(self.clock.now())) + os.urandom(2).hex()
                if self.store.is_claimed(run_id):
                    continue
                with claimed(self.store, run_id):
                    if self.store.summary(run_id) is None:
                        return await self._drive(History(run_id))
        check_id(run_id)
        has_watched = False
        while self.store.is_claimed(run_id):
            if not has_watched:
                self._check_same(History(run_id, self.store.pages(run_id)), with_input=True)
            has_watched = True
            await asyncio.sleep(POLL)
        with claimed(self.store, run_id):
            history = History(run_id, self.store.pages(run_id))
            self._check_same(history, with_input=True)
            if has_watched and history.entries and status_of(history.root) in ("failed", "waiting"):
                return self._unchanged(history)  # the outcome that we waited for
            return await (self._go_on(history, ()) if history.entries else self._drive(history))

    async def resume(self, run_id: str, answers: Sequence[Answer], redo: Collection[str] = ()) -> History:
        run_id = root_id(run_id)
        with claimed(self.store, run_id):
            history = load(self.store, run_id)
            self._check_same(history, with_input=False)
            if redo and history.root.stopped != "operator_stop":
                return await self._drive(
                    history, answers, [find_call(history, name) for name in ([redo] if isinstance(redo, str) else redo)]
                )
            return await self._go_on(history, answers)

    async def _go_on(self, history: History, answers: Sequence[Answer]) -> History:
        if status_of(history.root) == "running" and history.run_id in self.store.cancel_requests():
            await record_cancellation(self.store, history, self.clock)  # its driver died before it could
        if not answers and is_over(history.root):
            return self._unchanged(history)
        return await self._drive(history, answers)

    async def _drive(self, history: History, answers: Sequence[Answer] = (), redo: Sequence[Effect] = ()) -> History:
        call = self.call
        if self.on_start:
            self.on_start(history.run_id)
        with Journal(
            self.store, history, self.clock, self.listener, is_rehearsal=self.rehearsal is not None
        ) as journal:
            if history.entries:
                known = history.root.record.options if history.root.record else {}
                if self.lacks_deps and known.get("needs_deps") and not is_over(history.root):
                    raise StoplineError("missing_deps")  # before an approval is spent on a call that would fail
                options = {name: value for name, value in call.options.items() if known.get(name) != value}
                if answers:
                    settle(journal, answers)
                elif status_of(history.root) == "waiting" and not redo and options.keys() <= _CIRCUMSTANCES:
                    journal.hold()
                journal.append(Restarted(0, options, tags=history.root.start.tags))
                for effect in redo:
                    journal.append(Discarded(effect.number, "redo"))
            else:
                stored = {name: journal.pack(json) for name, json in call.input.items()}
                # The key sets this run's idempotency keys apart from those of a namesake in another store.
                key = os.urandom(8).hex()
                journal.append(
                    Started(
                        0,
                        call.kind,
                        call.name,
                        key=key,
                        input=stored,
                        label=call.label,
                        options=call.options,
                        tags=call.tags,
                    )
                )
            drive = Drive(journal, self.deps, self.rehearsal)
            await drive.run(self.body)
        if journal.error and journal.error.code == "run_taken":
            raise journal.error
        self.error, self.trail = drive.error, drive.trail
        return self._unchanged(load(self.store, history.run_id)) if journal.is_held else history

    def _unchanged(self, history: History) -> History:
        """Nothing has happened, so a watcher is told again how the run last ended."""
        if self.listener:
            self.listener(last_event(history, history.root))
        return history

    def _check_same(self, history: History, *, with_input: bool) -> None:
        if not history.entries:
            return
        start, call = history.root.start, self.call
        if (start.kind, start.name) != (call.kind, call.name):
            change, details = (
                f"it is a run of {start.name}, not of {call.name}",
                {"recorded": start.name, "given": call.name},
            )
        elif with_input and normal(history.input(history.root)) != normal(call.input):
            recorded, given = history.arguments(history.root), {name: decode(json) for name, json in call.input.items()}
            change, details = describe_change(recorded, given), redact_data({"recorded": recorded, "given": given})
        else:
            return
        message = f"The id {history.run_id} is taken: {change}"
        raise StoplineError("run_conflict", message, details=details, run_id=history.run_id)


def find_call(history: History, name: str) -> Effect:
    """By its id in the timeline or in the run folder, or by a child run's id."""
    for effect in history.effects[1:]:
        if name in (effect.id, effect.call_id, effect.record and effect.record.id) and not effect.discarded:
            return effect
    raise StoplineError("call_not_found", f"Run {history.run_id} has no call {name!r} to redo")


def check_id(run_id: object) -> None:
    if not isinstance(run_id, str) or not _ID.fullmatch(run_id) or not run_id.isprintable() or run_id == "last":
        rule = (
            f"A run id is 1 to 200 printable characters without {CHILD_MARK}, does not start with -, and is not 'last'"
        )
        raise StoplineError("invalid_spec", f"{rule}; got {run_id!r}")
