"""Time as a run sees it. Tests put a fake clock in its place."""

import asyncio
import time
from datetime import timedelta

from stopline.errors import StoplineError

Duration = float | timedelta

_LONGEST = 1e10  # three centuries, so that every deadline is a date


class Clock:
    def now(self) -> float:
        """Seconds since 1970."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


SYSTEM_CLOCK = Clock()


def seconds(duration: object, what: str, *, zero: bool = False) -> float:
    """A duration as a positive, finite number of seconds."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and (0 < value < _LONGEST or (zero and not value))
    ):
        return float(value)
    raise StoplineError("invalid_spec", f"{what} must be a positive number of seconds or a timedelta, not {duration!r}")
