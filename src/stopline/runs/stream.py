"""Watching a run as it goes."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from stopline.errors import StoplineError
from stopline.runs.events import ENDINGS, Event
from stopline.runs.journal import Listener
from stopline.runs.run import Run

T = TypeVar("T")


class RunStream(Generic[T]):
    """One run's events, live. The last is its `waiting`, `completed`, `failed` or `cancelled`.

    The run starts when the stream is first used. Leaving an `async with` block early cancels it.
    """

    def __init__(self, drive: Callable[[Listener], Coroutine[Any, Any, Run[T]]]) -> None:
        self.run_id: str | None = None
        """Known from the first event on."""
        self._drive = drive
        self._task: asyncio.Task[Run[T]] | None = None
        self._events: deque[Event] = deque()
        self._news = asyncio.Event()
        self._has_ended = False

    async def result(self) -> Run[T]:
        """Wait for the end, and return or raise as `run` does."""
        task = self._started()
        await asyncio.wait([task])
        if task.cancelled():
            raise StoplineError("cancelled", run_id=self.run_id)
        return task.result()

    async def cancel(self) -> None:
        """Stop the run, and return once that is recorded."""
        task = self._started()
        task.cancel()
        with suppress(StoplineError):
            await self.result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        task = self._started()
        while not self._events:
            if task.done():
                if not task.cancelled() and (error := task.exception()) and not self._has_ended:
                    raise error  # it was refused, so there is no event to say so
                raise StopAsyncIteration
            self._news.clear()
            try:
                await self._news.wait()
            except asyncio.CancelledError:
                await self.cancel()
                raise
        return self._events.popleft()

    async def __aenter__(self) -> Self:
        self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()

    def _started(self) -> "asyncio.Task[Run[T]]":
        if self._task is None:
            self._task = asyncio.create_task(self._drive(self._take))
            self._task.add_done_callback(lambda _: self._news.set())
        return self._task

    def _take(self, event: Event) -> None:
        if self.run_id is None and event.effect_id is None:
            self.run_id = event.run_id
        if event.run_id == self.run_id or (self.run_id is None and event.parent_run_id is None):
            self._has_ended = event.effect_id is None and event.name.endswith(ENDINGS)
            self._events.append(event)
            self._news.set()
