"""One attempt at a run: from its start or resume to exactly one of waiting, completed, failed and cancelled."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context, copy_context
from typing import Any, Literal

from msgspec.structs import replace

from stopline.errors import StoplineError, Trail
from stopline.errors.render import warn
from stopline.runs.branches import Branches
from stopline.runs.bridge import threads
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Discarded, Entry, Failed, Stopped
from stopline.runs.journal import Journal
from stopline.runs.order import Order
from stopline.runs.perform import as_fault
from stopline.runs.replay import Replay
from stopline.runs.scope import CURRENT, Rehearsal, Scope

Ending = Literal["finished", "waiting", "broken", "operator_stop", "aborted"]

GRACE = 5.0
"""Seconds for which a run that is ending waits for code that it has cancelled, or cannot cancel."""


class Drive:
    def __init__(self, journal: Journal, deps: object, rehearsal: Rehearsal | None = None) -> None:
        self.journal = journal
        self.deps, self.rehearsal = deps, rehearsal
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.branches = Branches(self.loop)
        self.replay = Replay(journal.history)
        self.order = Order(self.branches, self.replay, self._suspend)
        self.ending: Ending | None = None
        self.shielded: dict[Effect, asyncio.Task[Any]] = {}
        """The calls with side effects that are running in tasks of their own."""
        self.at_end: list[Callable[[], None]] = []
        """Blocking work for when the run's code has stopped. An error in it fails a run that would have completed."""
        self.notes: dict[object, Any] = {}
        """What the layers above want to keep for the length of this attempt."""
        self.error: StoplineError | None = None
        """Why the run failed, with the original exception as its cause."""
        self.trail = Trail()
        self._output = b""
        self._waits: set[Effect] = set()
        self._stopping: list[asyncio.Task[Any]] = []
        self._ended: asyncio.Future[None] = self.loop.create_future()
        journal.on_trouble = lambda cancelled: self.end("operator_stop" if cancelled else "broken")

    @property
    def is_here(self) -> bool:
        """Whether the caller is on the run's own thread, as opposed to that of a blocking tool."""
        return threading.get_ident() == self._thread

    async def run(self, body: Callable[[Scope], Awaitable[bytes]]) -> None:
        """Run the root's code, and store how it ended. If the caller is cancelled, so is the run."""
        scope = Scope(self, self.journal.history.root, None)
        context = copy_context()
        context.run(CURRENT.set, scope)
        with self.branches:
            self.loop.create_task(self._execute(scope, body), context=context)
            is_aborted = await self._outlast_caller(self._ended)
            scope.close()
            while unfinished := [task for task in self._stopping if not task.done()]:
                self._stopping = []
                is_aborted |= await self._outlast_caller(asyncio.wait(unfinished, timeout=GRACE + 1))
            while self.shielded and self.ending in ("finished", "broken"):
                is_aborted |= await self._outlast_caller(asyncio.wait(self.shielded.values()))
            if self.shielded:
                is_aborted |= await self._outlast_caller(asyncio.wait(self.shielded.values(), timeout=GRACE + 1))
            self.order.close()
        while self.at_end:
            is_aborted |= await self._outlast_caller(asyncio.shield(self._tidy(self.at_end.pop())))
        if self.replay.reused:
            self.journal.log(
                self.journal.history.root,
                "replay",
                f"reused {self.replay.reused} finished calls",
                reused=self.replay.reused,
            )
        if self.ending != "waiting" or not self.journal.is_held or self._withdrawn():
            concluding = self.loop.create_task(self.journal.conclude(self._last_entry()), context=Context())
            while not concluding.done():
                is_aborted |= await self._outlast_caller(asyncio.shield(concluding))
            self.trail = concluding.result()
        if is_aborted:
            raise asyncio.CancelledError

    def end(self, ending: Ending) -> None:
        """Start no more calls. A cancellation outranks any other ending, and cuts off the calls that are running."""
        is_cancel = ending in ("operator_stop", "aborted")
        if self.ending is None or (is_cancel and self.ending not in (ending, "operator_stop")):
            self.ending = ending
            if is_cancel or ending == "waiting":
                self.stop(self.shielded.values())
            if not self._ended.done():
                self._ended.set_result(None)

    def stop(self, tasks: Iterable["asyncio.Task[Any] | None"]) -> None:
        """Cancel tasks. The run does not end before they have."""
        for task in tasks:
            if task is not None and task.cancel():
                self._stopping.append(task)

    async def _execute(self, scope: Scope, body: Callable[[Scope], Awaitable[bytes]]) -> None:
        try:
            scope.check()
            self._output = await body(scope)
        except (asyncio.CancelledError, KeyboardInterrupt):
            self.end(self.ending or "aborted")
        except BaseException as error:
            self.error = as_fault(error).error
        self.end("finished")

    async def _tidy(self, task: Callable[[], None]) -> None:
        try:
            await self.loop.run_in_executor(threads(), task)
        except Exception as error:
            self.error = self.error or as_fault(error).error

    async def _outlast_caller(self, awaitable: Awaitable[object]) -> bool:
        try:
            await awaitable
        except asyncio.CancelledError:
            self.end("aborted")
            return True
        return False

    def _suspend(self) -> None:
        if self.ending is None:
            self._waits = set(self.order.parked)
            self.end("waiting")
        else:  # what is left of the run stands at a wait that nobody will be shown
            self.stop(self.shielded.values())

    def _withdrawn(self) -> list[Effect]:
        """The waits that the code no longer comes to. A run that can be resumed after a failure keeps them all."""
        if self.ending == "aborted" or (self.ending == "finished" and self.error):
            return []
        kept = self._waits if self.ending == "waiting" else ()
        return [wait for wait in self.journal.history.waits if wait.is_open and wait not in kept]

    def _advise(self, error: StoplineError) -> None:
        """If a plain resume would only raise it again, say so."""
        incident = error.failure.incident
        binding = (effect for effect in self.journal.history.effects if effect.binding)
        bound = next(
            (e for e in binding if isinstance(e.outcome, Failed) and e.outcome.failure.incident == incident), None
        )
        if bound and not bound.is_in_doubt:
            reason = "A side effect followed this failure, so a resume raises it again"
            error.failure = replace(
                error.failure, fix=f"{reason}. Handle it, or: stopline resume {{run}} --redo {bound.id}"
            )

    def _last_entry(self) -> Entry:
        if broken := self.journal.error:
            first = self.error if self.error and self.error.code != broken.code else None
            if first is None and broken.code != "run_taken" and (unstored := self.journal.unstored_failure()):
                first = StoplineError.restore(unstored)
            self.error = first or broken
            return Failed(0, self.error.failure)
        for wait in self._withdrawn():
            self.journal.append(Discarded(wait.number, "withdrawn"))
        if self.ending in ("waiting", "operator_stop", "aborted"):
            return Stopped(0, self.ending)
        if self.error:
            self._advise(self.error)
        if self.error is None and (unreached := self.replay.rivals("")):
            names = ", ".join(f"{effect.start.name} ({effect.id})" for effect in unreached[:5])
            message = f"The run has completed without coming to {names} again, which it had already called"
            warn(
                StoplineError(
                    "replay_diverged", message, fix="See what was done: stopline show {run}", run_id=self.journal.run_id
                )
            )
            self.journal.note(self.journal.history.root, "warning.raised", code="replay_diverged", message=message)
        return Failed(0, self.error.failure) if self.error else Completed(0, self.journal.pack(self._output))


async def within(
    scope: Scope, limit: float, body: Callable[[], Awaitable[bytes]], error: Callable[[float], StoplineError]
) -> bytes:
    """Await a run's body, and cut it off, with its running calls, once the run has run for `limit` seconds in all."""
    record, drive = scope.record, scope.drive
    if record.seconds >= limit - 0.002:  # the journal counts whole milliseconds
        raise error(round(record.seconds, 3))
    deadline, due = asyncio.timeout(None), drive.loop.time() + limit - record.seconds

    def check() -> None:
        nonlocal timer
        left = due + drive.order.idle(scope.effect) - drive.loop.time()
        if left > 0:
            timer = drive.loop.call_later(max(left, 0.005), check)
        else:
            deadline.reschedule(0)

    timer = drive.loop.call_at(due, check)
    try:
        async with deadline:
            return await body()
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        timer.cancel()
    if inside := [task for effect, task in drive.shielded.items() if scope.effect in effect.lineage()]:
        drive.stop(inside)
        await asyncio.wait(inside, timeout=GRACE)
    raise error(limit)
