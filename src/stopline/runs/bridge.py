"""Between blocking code and the one async implementation, in both directions."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from stopline.errors import Site, StoplineError

T = TypeVar("T")

_starting = threading.Lock()


def threads() -> ThreadPoolExecutor:
    """Where blocking tools run. The event loop's own pool is too small for them, and name lookups need it."""
    return _pool(os.getpid())


def block_on(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run a coroutine to its end on `loop`, or on a background one, whether or not this thread runs a loop.

    Ctrl-C cancels the coroutine and lets it record that. A second Ctrl-C does not wait.
    """
    if loop is None:
        with _starting:
            loop = _background_loop(os.getpid())
    if _runs_here(loop):
        coroutine.close()
        raise StoplineError("blocking_call", location=Site.of_caller().locate())
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)  # which carries this thread's context variables along
    try:
        return ended.result().result()
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.result()
        raise


def _runs_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


# Threads do not survive a fork, so each process has its own.
@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "stopline-tool")


@cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for all blocking callers, so that they share connections and commits."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="stopline", daemon=True)
    thread.start()

    @atexit.register
    def close() -> None:  # pyright: ignore[reportUnusedFunction]
        if os.getpid() == process:
            closing = asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop)
            closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
            thread.join(2)
            if not thread.is_alive():
                loop.close()

    return loop
