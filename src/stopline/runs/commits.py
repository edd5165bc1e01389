"""Shared commits: whatever the runs on one event loop add in one turn of it goes to the store together."""

import asyncio
import time
from collections.abc import Sequence
from contextvars import Context
from typing import Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from stopline.errors import StoplineError
from stopline.runs.bridge import threads
from stopline.runs.stores.base import Busy, Page, Receipt, Store

# Handing a commit to a thread costs more than a quick commit does, so only a slow store's leave the event loop.
_SLOW = 0.002
_CANCEL_POLL = 0.1


class Writer(Protocol):
    """A journal, as the committer sees it."""

    run_id: str

    def take_page(self) -> tuple[Page, bool]:
        """The entries to store, and whether they must be synced."""
        ...

    def page_stored(self, error: StoplineError | None) -> None: ...

    def cancel_requested(self) -> None: ...


_committers: "WeakValueDictionary[tuple[int, int], Committer]" = WeakValueDictionary()
_sync_seconds: WeakKeyDictionary[Store, float] = WeakKeyDictionary()


class Committer:
    def __init__(self, loop: asyncio.AbstractEventLoop, store: Store) -> None:
        self._loop, self._store = loop, store
        self._writers: dict[str, Writer] = {}
        self._due: list[Writer] = []
        self._flushing = False
        self._poll: asyncio.TimerHandle | None = None
        self._context = Context()  # its callbacks belong to no run

    @staticmethod
    def of(store: Store) -> "Committer":
        loop = asyncio.get_running_loop()
        committer = _committers.get(key := (id(loop), id(store)))
        if committer is None:
            committer = _committers[key] = Committer(loop, store)
        return committer

    def join(self, writer: Writer) -> None:
        self._writers[writer.run_id] = writer
        if self._poll is None:
            self._poll = self._loop.call_later(_CANCEL_POLL, self._look_for_cancels, context=self._context)

    def leave(self, writer: Writer) -> None:
        del self._writers[writer.run_id]
        if not self._writers and self._poll:
            self._poll.cancel()
            self._poll = None

    def enlist(self, writer: Writer) -> None:
        """Have the writer's page taken and stored soon."""
        self._due.append(writer)
        self._schedule()

    def _schedule(self) -> None:
        if self._due and not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        writers, self._due = self._due, []
        pages: list[Page] = []
        sync = False
        try:
            for writer in writers:
                page, must_sync = writer.take_page()
                pages.append(page)
                sync |= must_sync
            if not sync or _sync_seconds.get(self._store, 0) < _SLOW:
                return self._finish(writers, self._commit(pages, sync, False))
        except Busy:
            pass
        except Exception as error:
            return self._finish(writers, error)
        commit = self._loop.run_in_executor(threads(), self._commit, pages, sync, True)
        return commit.add_done_callback(lambda done: self._finish(writers, done.exception() or done.result()))

    def _commit(self, pages: list[Page], sync: bool, wait: bool) -> Receipt:
        began = time.perf_counter()
        receipt = self._store.commit(pages, sync=sync, wait=wait)
        if sync:  # a moving average, so that one hiccup moves nothing
            took = min(time.perf_counter() - began, 4 * _SLOW) / (1 + len(pages) / 20)
            _sync_seconds[self._store] = 0.8 * _sync_seconds.get(self._store, 0) + 0.2 * took
        return receipt

    def _finish(self, writers: list[Writer], outcome: Receipt | BaseException) -> None:
        if isinstance(outcome, Receipt):
            self._pass_on(outcome.cancelled)  # first, so that a call whose intent was just stored does not start
        is_sound = isinstance(outcome, Receipt) and not outcome.refused
        for writer in writers:
            writer.page_stored(None if is_sound else _error_for(writer.run_id, outcome))
        self._flushing = False
        self._schedule()

    def _look_for_cancels(self) -> None:
        self._poll = self._loop.call_later(_CANCEL_POLL, self._look_for_cancels, context=self._context)
        try:
            self._pass_on(self._store.cancel_requests())
        except StoplineError:
            return  # the next commit reports a store that stays broken

    def _pass_on(self, cancelled: Sequence[str]) -> None:
        for run_id in cancelled:
            if writer := self._writers.get(run_id):
                writer.cancel_requested()


def _error_for(run_id: str, outcome: Receipt | BaseException) -> StoplineError | None:
    if isinstance(outcome, StoplineError):
        return StoplineError.restore(outcome.failure, run_id)
    if isinstance(outcome, BaseException):
        return StoplineError("internal_error", f"A commit raised {outcome!r}", cause=outcome, run_id=run_id)
    if run_id in outcome.refused:
        message = f"Another driver has taken over run {run_id}, so this one's writes are refused"
        return StoplineError("run_taken", message, run_id=run_id)
    return None
