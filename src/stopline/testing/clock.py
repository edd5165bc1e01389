"""Time that a test controls."""

import asyncio
from datetime import UTC, datetime

from stopline.runs.clock import Clock, Duration, seconds


class FakeClock(Clock):
    """A clock that moves only when told to, or when a run sleeps on it. Pass it as `clock=`."""

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self._now = start.timestamp()
        self.sleeps: list[float] = []
        """The seconds of each sleep so far, retries' included."""

    def now(self) -> float:
        return self._now

    async def sleep(self, seconds: float) -> None:
        self.sleeps.append(seconds)
        self._now += seconds
        await asyncio.sleep(0)

    def advance(self, duration: Duration) -> None:
        self._now += seconds(duration, "The time to advance", zero=True)
