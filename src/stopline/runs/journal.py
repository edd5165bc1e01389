"""The journal: where a run's driver adds what it means to do, and what came of it."""

import asyncio
import dataclasses
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Raw, to_builtins
from msgspec.structs import replace

from stopline.errors import Failure, StoplineError, Trail
from stopline.errors.redaction import declared_secrets, environment_secrets
from stopline.runs.clock import Clock
from stopline.runs.commits import Committer
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Entry, Failed, Noted, Restarted, Sensitive, Shared, Started, Stopped, Tags
from stopline.runs.events import Event, event, events_of
from stopline.runs.evidence import Evidence
from stopline.runs.evidence.setbacks import setback_at
from stopline.runs.history import REFERENCE, History, is_over, status_of
from stopline.runs.home import home
from stopline.runs.sinks import sinks_for
from stopline.runs.stores.base import FailureRow, Page, Store, Summary
from stopline.runs.values import digest, encode

Listener = Callable[[Event], None]

_LARGE = 2048
# Live events take numbers but are not stored, so after a crash nobody knows how many were used.
_SKIP_AFTER_CRASH = 10_000_000


class Journal:
    """Use it only while holding the run's claim. Entries are stored in order, soon after they are added."""

    def __init__(
        self,
        store: Store,
        history: History,
        clock: Clock,
        listener: Listener | None = None,
        *,
        is_rehearsal: bool = False,
    ) -> None:
        self.store, self.history, self.clock = store, history, clock
        self.is_streamed = listener is not None
        """Someone wants a model's words as they come. A sink does not count: it must not change how a run goes."""
        self.listeners = [*([listener] if listener else []), *([] if is_rehearsal else sinks_for(history.run_id))]
        self._secrets, self._marked = environment_secrets(), set[str]()
        self.home = None if is_rehearsal else home()
        self._evidence: Evidence | None = None
        self._failures: list[FailureRow] = []
        self._first_entry = self._stored = self._taken = len(history.entries)
        self.run_id = history.run_id
        self.error: StoplineError | None = None
        """Why nothing more can be stored."""
        self.on_trouble: Callable[[bool], None] = lambda cancelled: None
        """Called when the run is cancelled from outside, or the store fails."""
        self._loop, self._committer = asyncio.get_running_loop(), Committer.of(store)
        self._seq = 0
        if history.entries:
            self._seq = history.entries[-1].seq + (_SKIP_AFTER_CRASH if status_of(history.root) == "running" else 0)
        self._page: list[Entry] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._in_flight: list[asyncio.Future[None]] | None = None
        self._sync = self._enlisted = self._summary_due = self._is_concluding = False
        self._held: list[Event] | None = None

    def __enter__(self) -> "Journal":
        self._committer.join(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._committer.leave(self)

    def append(self, entry: Entry, *, is_last: bool = False) -> None:
        self._seq = entry.seq = self._seq + 1
        entry.at = int(self.clock.now() * 1000)
        self.history.apply(entry)
        self._page.append(entry)
        if not isinstance(entry, Shared) and entry.effect == 0:
            self._summary_due = True
        if not isinstance(entry, Started | Completed) or self.history.effects[entry.effect].record:
            self._chronicle(entry)
        if self._held is not None and not isinstance(entry, Restarted | Stopped | Noted):
            self._let_go()
        if not self._enlisted and self._held is None:
            self._enlist()
        if self.listeners and not is_last:
            for view in events_of(self.history, entry):
                self._tell(view)

    async def conclude(self, last: Entry) -> Trail:
        """Store how the attempt ended, file its failures, and only then say so. Check `error` afterwards."""
        self._is_concluding = True
        self.append(last, is_last=True)
        with suppress(StoplineError):
            await self.stored(sync=True)
        if self.error and self.error.code == "run_taken":  # the run is another driver's to report on
            self.emit(f"{self.history.root.start.kind}.failed", self.history.root, None, {}, error=self.error.to_dict())
            return Trail()
        trail = await self._evidence.finish() if self._evidence else Trail()
        if self.error and isinstance(last, Failed) and last.failure is not self.error.failure:
            trail = replace(
                trail, warnings=(f"The journal does not have this failure. {self.error.message}", *trail.warnings)
            )
        if self.error and not isinstance(last, Failed):
            return await self.conclude(Failed(0, self.error.failure))
        for view in events_of(self.history, last) if self.listeners else ():
            self._tell(dataclasses.replace(view, error={**view.error, **to_builtins(trail)}) if view.error else view)
        return trail

    def unstored_failure(self) -> Failure | None:
        """A tool's failure that the store did not take. It may be the very fault that the user needs to hear of."""
        failed = (entry for entry in self.history.entries[self._stored :] if isinstance(entry, Failed))
        return next((entry.failure for entry in failed if not entry.harmless), None)

    def stored(self, *, sync: bool = False) -> "asyncio.Future[None]":
        """Done when all entries so far would survive a kill; with `sync`, a power cut too. Call it after `append`."""
        future = self._loop.create_future()
        if self._held is not None:
            self._let_go()
        if self.error:
            future.set_exception(self.error)
        elif self._page:
            self._sync |= sync
            self._waiters.append(future)
        elif self._in_flight is not None:
            self._in_flight.append(future)
        else:
            future.set_result(None)
        return future

    def pack(self, json: bytes) -> Raw:
        """A value as an entry holds it. A large one is stored once, however many calls it is passed to."""
        if len(json) < _LARGE and not json.startswith(REFERENCE):
            return Raw(json)
        reference = b'%b%b"' % (REFERENCE, digest(json).encode())
        if reference not in self.history.shared:
            self.append(Shared(reference[1:-1].decode(), Raw(json)))
        return Raw(reference)

    def note(
        self, effect: Effect, event: str, /, *, tags: Tags | None = None, failure: Failure | None = None, **data: Any
    ) -> None:
        """Store an event."""
        self.append(Noted(effect.number, event, data, tags or {}, failure))

    def log(self, run: Effect, tag: str, message: str, **data: Any) -> None:
        """A line of the runtime's own in the run's log."""
        self.note(run, "log.written", source="runtime", message=f"[workflow:{tag}] {message}", **data)

    def emit(self, name: str, run: Effect, about: Effect | None, data: Mapping[str, Any], **more: Any) -> None:
        """Pass an event to whoever is watching, without storing it."""
        if self.listeners:
            self._seq += 1
            self._tell(event(name, run, about, self._seq, int(self.clock.now() * 1000), data, **more))

    def hold(self) -> None:
        """Store and say nothing until something happens, so that resuming a run with no news leaves it as it was."""
        self._held = []

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def take_page(self) -> tuple[Page, bool]:
        summary = self._summary() if self._summary_due else None
        page = Page(self.run_id, self.history.pages, self._encode_page(), summary, self._failures or ())
        self._taken = len(self.history.entries)
        if self._evidence and self._evidence.chronicle.due.lines:
            self._evidence.seal()
        if self._failures:
            self._failures = []
        sync, self._in_flight = self._sync, self._waiters
        self.history.pages += 1
        self._page, self._waiters = [], []
        self._sync = self._summary_due = False
        return page, sync

    def page_stored(self, error: StoplineError | None) -> None:
        waiters, self._in_flight = self._in_flight or [], None
        if error:
            # It stays enlisted in name only, so that no later page is stored after the gap.
            self.error = error
            waiters += self._waiters
            self.on_trouble(False)
        else:
            self._stored, self._enlisted = self._taken, bool(self._page)
            if self._page:
                self._committer.enlist(self)
            if self._evidence and self._evidence.is_due and not self._is_concluding:
                self._evidence.file()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(error) if error else waiter.set_result(None)

    def cancel_requested(self) -> None:
        self.on_trouble(True)

    def _chronicle(self, entry: Entry) -> None:
        """A workflow has a folder from its start, and any other run from its first failure."""
        if setback := setback_at(self.history, entry):
            self._failures.append(setback.row(self.history))
        if self._evidence:
            self._evidence.see(entry)
        elif self.home and (
            setback or (isinstance(entry, Started | Restarted) and self.history.root.start.kind == "workflow")
        ):
            self._evidence = Evidence(self.home, self.history, since=self._first_entry, environment=self._secrets)

    def _encode_page(self) -> bytes:
        json, secrets = encode(self._page), (*self._secrets, *declared_secrets())
        if not secrets:
            return json
        found = [text for text in secrets if text not in self._marked and _as_stored(text) in json]
        for text in dict.fromkeys(found):
            self._marked.add(text)
            self._seq += 1
            self._page.append(entry := Sensitive(text, seq=self._seq, at=self._page[-1].at))
            self.history.apply(entry)
        return encode(self._page) if found else json

    def _enlist(self) -> None:
        self._enlisted = True
        self._committer.enlist(self)

    def _let_go(self) -> None:
        held, self._held = self._held or [], None
        self._enlist()
        for view in held:
            self._tell(view)

    def _tell(self, view: Event) -> None:
        if self._held is not None:
            self._held.append(view)
            return
        for listener in self.listeners:
            with suppress(Exception):  # watching a run must not change how it ends
                listener(view)

    def _summary(self) -> Summary:
        root = self.history.root
        code = root.outcome.failure.code if isinstance(root.outcome, Failed) else None
        driver = f"process {os.getpid()} on {socket.gethostname()}"
        start, updated = root.start, self.history.entries[-1].at
        return Summary(
            self.run_id,
            start.kind,
            start.name,
            status_of(root),
            start.at,
            updated,
            code,
            driver,
            is_over(root),
        )


@lru_cache(maxsize=4096)
def _as_stored(text: str) -> bytes:
    return encode(text.encode(errors="replace").decode())[1:-1]
