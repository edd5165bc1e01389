"""Sinks: watchers of every run in the process. Each has its own thread, so that none can slow or fail a run."""

import asyncio
import atexit
import copy
import inspect
import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import Self

from stopline.errors import StoplineError, near
from stopline.errors.error import summarize
from stopline.errors.redaction import redact
from stopline.errors.render import printable
from stopline.runs import checks
from stopline.runs.events import VOCABULARY, Event
from stopline.runs.values import digest

_BACKLOG = 10_000
_PATIENCE = 5.0

_subscriptions: list["Subscription"] = []


class Subscription:
    """Close it, or leave its `with` block, to deliver what is queued and stop."""

    def __init__(self, sink: Callable[[Event], object], pattern: str, sample: float) -> None:
        # Deltas are left out: a secret that spans two of them could not be masked.
        self._names = {name for name in VOCABULARY if matches(pattern, name)} - {"model.delta"}
        if not self._names:
            raise StoplineError(
                "invalid_spec", f"No event that a sink can get matches {pattern!r}.{near(pattern, VOCABULARY)}"
            )
        self.dropped = 0
        """Events that were left out because the sink was too far behind."""
        self._sink, self._sample, self._process = sink, sample, os.getpid()
        self._queue: queue.SimpleQueue[tuple[Context, Event] | None] = queue.SimpleQueue()
        self._has_complained = False
        self._thread = threading.Thread(target=self._deliver, name="stopline-sink", daemon=True)
        self._thread.start()
        _subscriptions.append(self)
        atexit.register(self.close)

    def close(self) -> None:
        if self in _subscriptions:
            _subscriptions.remove(self)
            atexit.unregister(self.close)
            self._names = set[str]()
            self._queue.put(None)
            if threading.current_thread() is not self._thread:
                self._thread.join(_PATIENCE)

    def wants(self, run_id: str) -> bool:
        """The same answer for a run in every process and on every resume."""
        return self._process == os.getpid() and int(digest(run_id.encode())[:8], 16) < self._sample * 2**32

    def offer(self, event: Event) -> None:
        if event.name not in self._names:
            return
        if self._queue.qsize() < _BACKLOG:
            self._queue.put((copy_context(), event))
        else:
            self.dropped += 1
            self._complain("is too far behind, and events are being dropped")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deliver(self) -> None:
        from stopline.runs.scope import CURRENT  # which is built on the journal, as the journal is on this module

        with asyncio.Runner() as runner:
            while item := self._queue.get():
                context, event = item  # the caller's context, for the sake of tracing; but no part of the run
                context.run(CURRENT.set, None)
                try:
                    if inspect.iscoroutine(outcome := context.run(self._sink, copy.deepcopy(event))):
                        runner.run(outcome, context=context)
                except BaseException as error:
                    self._complain(f"raised {summarize(error)}")

    def _complain(self, what: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            logging.getLogger("stopline").warning("A sink %s. This is said once.", printable(redact(what)))


def subscribe(sink: Callable[[Event], object], pattern: str = "**", *, sample: float = 1.0) -> Subscription:
    """Pass the redacted events of runs that start or resume from now on to `sink`, which may be async.

    In `pattern`, `*` is one part of a dotted name and `**` any number. `sample` is the share of runs to watch.
    """
    if not callable(sink):
        raise StoplineError("invalid_spec", f"A sink is a function that takes an event, not {sink!r}")
    if not isinstance(sample, int | float) or not 0 <= sample <= 1:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise StoplineError("invalid_spec", f"sample must be from 0 to 1, not {sample!r}")
    return Subscription(sink, checks.text(pattern, "pattern"), sample)


def sinks_for(run_id: str) -> list[Callable[[Event], None]]:
    return [subscription.offer for subscription in tuple(_subscriptions) if subscription.wants(run_id)]


def matches(pattern: str, name: str) -> bool:
    def match(wanted: Sequence[str], parts: Sequence[str]) -> bool:
        if wanted and wanted[0] == "**":
            return any(match(wanted[1:], parts[skipped:]) for skipped in range(len(parts) + 1))
        if not wanted or not parts:
            return not wanted and not parts
        return wanted[0] in ("*", parts[0]) and match(wanted[1:], parts[1:])

    return match(pattern.split("."), name.split("."))
