"""Time and chance, recorded so that a replay sees the same values."""

import asyncio
import random as _random
import uuid as _uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any

from stopline.errors import Site
from stopline.runs.clock import SYSTEM_CLOCK, Clock, Duration, seconds
from stopline.runs.marks import at_home, mark
from stopline.runs.scope import Call, current_scope
from stopline.runs.target import on_its_loop
from stopline.runs.values import decode
from stopline.runs.waiting import wait_for_timer
from stopline.runs.waits import Wait, moment


def now() -> datetime:
    """The time, in UTC. Inside a run, a replay gets the same time again."""
    return moment(_mark("now", lambda clock: clock.now()))


def random() -> float:
    """A number from 0 up to 1. Inside a run, a replay gets the same number again."""
    return _mark("random", lambda _: _random.random())


def uuid() -> _uuid.UUID:
    """A random UUID. Inside a run, a replay gets the same one again."""
    return _uuid.UUID(_mark("uuid", lambda _: _uuid.uuid4().hex))


async def sleep(duration: Duration) -> None:
    """Pause. A replay does not sleep again, and for a sleep of over a minute the run waits without a process."""
    length, scope = seconds(duration, "The time to sleep", zero=True), current_scope()
    if scope is None:
        return await asyncio.sleep(length)
    wait = Wait(
        kind="timer", location=Site.of_caller().locate(), expires_at=moment(scope.drive.journal.clock.now() + length)
    )

    async def timer() -> None:
        await wait_for_timer(scope, scope.identify(Call("timer", "sleep", str(length))), wait)

    return await on_its_loop(scope, timer())


def _mark(name: str, draw: Callable[[Clock], object]) -> Any:
    scope = current_scope()
    if scope is None:
        return draw(SYSTEM_CLOCK)
    journal = scope.drive.journal
    return at_home(scope, lambda: decode(journal.history.result(mark(scope, name, "", lambda: draw(journal.clock)))))
