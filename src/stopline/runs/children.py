"""Calling a target inside a run: its place in the queue, its attempts, its worktree and its report."""

import asyncio
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from msgspec.structs import replace

from stopline.errors import StoplineError
from stopline.errors.catalog import cause_of
from stopline.runs import checks
from stopline.runs.effects import Effect
from stopline.runs.events import Event, last_event
from stopline.runs.evidence.folder import folder_of
from stopline.runs.guards import Slot, check_agents, limit_of, take_branch_slots
from stopline.runs.journal import Listener
from stopline.runs.perform import perform
from stopline.runs.run import Run
from stopline.runs.scope import TAGS, Call, Fault, Outcome, Scope
from stopline.runs.values import identity_of, normal
from stopline.runs.worktrees import Worktree, enter_worktree

if TYPE_CHECKING:
    from stopline.runs.target import Target

T = TypeVar("T")

CHILD_OPTIONS = ("report", "attempts", "worktree")
_LIMITS = {
    "turn_timeout_exceeded": "the timeout",
    "max_model_turns_exceeded": "max_turns",
    "max_tool_calls_exceeded": "max_tool_calls",
}
_REPORTED_CAUSES = ("provider-error", "empty-answer")


class ChildCall(Generic[T]):
    def __init__(
        self,
        target: "Target[T]",
        scope: Scope,
        given: Mapping[str, bytes],
        options: Mapping[str, Any],
        listener: Listener | None,
    ) -> None:
        self._target, self._scope, self._given, self._options, self._listener = target, scope, given, options, listener
        self._attempts = checks.whole(options.get("attempts", 1), "attempts")
        self._worktree: bool | Worktree = options.get("worktree", False)
        if not isinstance(self._worktree, bool):
            checks.instance(self._worktree, Worktree, "worktree")
        if not isinstance(options.get("report", False), bool):
            raise StoplineError("invalid_spec", f"report must be True or False, not {options['report']!r}")
        target.prepare_child(scope, options)

    async def make(self) -> Run[T]:
        history, key = self._scope.drive.journal.history, identity_of(normal(self._given), self._options.get("run_id"))
        key += "" if not self._worktree else ":own" if self._worktree is True else f":{self._worktree.path.name}"
        call = first = self._identify(key, 1)
        attempt = 1
        while True:
            try:
                run = self._target.view(history, await self._attempt(call, attempt))
                break
            except StoplineError as error:
                if call.recorded and self._tries_again(error, call.recorded, attempt):
                    attempt += 1
                    call = self._identify(f"{key}#{first.occurrence}.{attempt}", attempt, first)
                    continue
                if not (self._options.get("report") and call.recorded and cause_of(error.code) in _REPORTED_CAUSES):
                    raise
                run = self._target.view(history, call.recorded)
                break
        if self._options.get("report"):
            run.output = cast("T", self._report(run, call.label or call.name))
        return run

    def _identify(self, key: str, attempt: int, first: Call | None = None) -> Call:
        call = self._target.as_call(key, self._given, self._options)
        call.version, call.accept = self._target.version(self._scope, self._options), self._target.load_output
        if self._worktree:  # what it did to the files would not be there a second time
            call.idempotency, call.tags = "reconcile", call.tags | {"workspaceMode": "worktree"}
        if "attempts" in self._options:
            logical = {"logicalCallId": f"logical-{first.recorded.turn_number:04}"} if first and first.recorded else {}
            call.tags = call.tags | {"attempt": attempt, "attempts": self._attempts} | logical
        return self._scope.identify(call)

    async def _attempt(self, call: Call, attempt: int) -> Effect:
        scope, journal, listener = self._scope, self._scope.drive.journal, self._listener
        slot = self._slot()
        watchers: list[Listener] = []

        async def act(inner: Scope) -> Outcome:
            if listener:
                watchers.append(_watch(inner, listener))
            if slot:
                scope.drive.order.slots[inner.effect] = slot
            # A phase that the child sets is its own, though it shares the caller's task.
            token = TAGS.set({name: value for name, value in call.tags.items() if name == "phase"})
            try:
                if self._worktree:
                    await enter_worktree(inner, self._worktree)
                return await self._target.body(inner, self._options), None
            except StoplineError as error:
                if error.code in _LIMITS and not error.failure.fix:  # the command's options are for the root
                    fix = f"Raise {_LIMITS[error.code]} of {call.name} in the source, then: stopline resume {{run}}"
                    error.failure = replace(error.failure, fix=fix)
                raise Fault(error, final=self._tries_again(error, inner.effect, attempt)) from None
            finally:
                TAGS.reset(token)
                scope.drive.order.slots.pop(inner.effect, None)

        try:
            if call.recorded is None and call.kind == "turn":
                if slot:
                    journal.note(
                        scope.effect,
                        "log.written",
                        tags=call.tags,
                        source="runtime",
                        queued=call.name,
                        label=call.label,
                    )
                    await (
                        take_branch_slots()
                    )  # always before its own, or two calls could each hold what the other needs
                    await slot.take()
                    await scope.drive.order.start()
                check_agents(scope.effect)
            return await perform(scope, call, act)
        finally:
            if slot:
                slot.give_back()
            for watcher in watchers:
                journal.listeners.remove(watcher)
            if listener and not watchers and call.recorded and call.recorded.outcome:
                listener(last_event(journal.history, call.recorded))

    def _slot(self) -> Slot | None:
        """Only a workflow's own agent calls queue. One inside a turn would wait for the place that the turn holds."""
        lineage, notes = list(self._scope.effect.lineage()), self._scope.drive.notes
        if self._target.kind != "turn" or any(effect.start.kind == "turn" for effect in lineage):
            return None
        limited = (
            run for run in lineage if run.record and (not run.parent or "budget.concurrency" in run.record.options)
        )
        widths = [(run, width) for run in limited if run.record and (width := limit_of(run.record, "concurrency"))]
        return Slot(*(notes.setdefault(("places", run), asyncio.Semaphore(width)) for run, width in widths))

    def _tries_again(self, error: StoplineError, effect: Effect, attempt: int) -> bool:
        has_acted = self._worktree or any(inner.may_have_acted for inner in effect.descendants())
        return error.code == "turn_timeout_exceeded" and attempt < self._attempts and not has_acted

    def _report(self, run: Run[Any], label: str) -> str:
        """The same text on every replay, and for an answer the same in every run, since it may go into a prompt."""
        head, journal = f"## {label}\nStatus: {run.status}\n", self._scope.drive.journal
        if run.error is None:
            return f"{head}\n{run.output}\n"
        evidence = f"Evidence: {folder_of(journal.home, journal.run_id)}\n" if journal.home else ""
        cause = f"Cause: {cause_of(run.error.code)} ({run.error.code})\n"
        return f"{head}{cause}Diagnostics: {run.error.message}\n{evidence}More: stopline why {shlex.quote(run.id)}\n"


def _watch(inner: Scope, listener: Listener) -> Listener:
    def own_events(event: Event) -> None:
        if event.run_id == inner.record.id:
            listener(event)

    journal = inner.drive.journal
    listener(last_event(journal.history, inner.effect))
    journal.listeners.append(own_events)
    journal.is_streamed = True
    return own_events
