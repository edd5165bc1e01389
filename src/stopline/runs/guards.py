"""Guards: when to try again, and when to stop spending."""

import asyncio
import math
import random
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from stopline.errors import StoplineError
from stopline.runs import checks
from stopline.runs.clock import Duration, seconds
from stopline.runs.effects import Effect, RunRecord
from stopline.runs.history import CHILD_MARK
from stopline.runs.usage import Charge, price

Unbounded = Literal["unbounded"]

AXES = {
    "concurrency": "concurrency",
    "total_agents": "totalAgents",
    "runtime": "runtimeMs",
    "tokens": "tokens",
    "cost": "cost",
    "timeout": "timeoutMs",
    "tool_calls": "toolCalls",
    "turns": "turns",
}
"""Each with its name in the run folder."""
_DEFAULTS = {"concurrency": 4, "total_agents": 10_000}


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """How often a repeatable call is tried in all, and how long to wait in between."""

    attempts: int = 3
    delay: Duration = 0.1
    max_delay: Duration = 30
    backoff: Literal["exponential", "linear", "fixed"] = "exponential"
    jitter: bool = False
    max_retry_after: Duration = 300
    """If the other side asks for a longer wait than this, the run fails instead, and can be resumed."""

    def __post_init__(self) -> None:
        checks.whole(self.attempts, "Retry.attempts")
        checks.one_of(self.backoff, ("exponential", "linear", "fixed"), "Retry.backoff")
        for name in ("delay", "max_delay", "max_retry_after"):
            seconds(getattr(self, name), f"Retry.{name}", zero=True)

    def pause(self, attempt: int, asked: float) -> float | None:
        """Seconds to wait after this attempt has failed, or `None` to give up."""
        if attempt >= self.attempts or asked > seconds(self.max_retry_after, "", zero=True):
            return None
        growth = {"exponential": 2 ** min(attempt - 1, 64), "linear": attempt, "fixed": 1}[self.backoff]
        pause = min(seconds(self.delay, "", zero=True) * growth, seconds(self.max_delay, "", zero=True))
        return max(asked, pause * random.uniform(0.5, 1) if self.jitter else pause)


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Limits on a run together with its children, over all its resumes. On resume, an axis left out stays as it was."""

    tokens: int | Unbounded | None = None
    cost: float | Unbounded | None = None
    """In US dollars."""
    runtime: Duration | Unbounded | None = None
    """Time spent waiting for a person is left out."""

    concurrency: int | Unbounded | None = None
    """A workflow's agent calls at once; 4 unless set. The rest queue."""
    total_agents: int | Unbounded | None = None
    """Agent calls in all; 10,000 unless set. Reused calls are free."""
    timeout: Duration | Unbounded | None = None
    """This and the next two hold for each agent call inside the run, unless the call says otherwise."""
    tool_calls: int | Unbounded | None = None
    turns: int | Unbounded | None = None

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> dict[str, Any]:
        """The axes that were given, as they are kept among a run's options."""
        limits = {axis: getattr(self, axis) for axis in AXES if getattr(self, axis) is not None}
        return {
            f"budget.{axis}": None if limit == "unbounded" else _positive(axis, limit) for axis, limit in limits.items()
        }


class Slot:
    """A turn's or a branch's place among those that may run at once, under one limit or several."""

    def __init__(self, *limits: asyncio.Semaphore) -> None:
        self._limits, self._taking, self._held = limits, asyncio.Lock(), 0

    async def take(self) -> None:
        async with self._taking:
            while self._held < len(self._limits):
                await self._limits[self._held].acquire()
                self._held += 1

    def give_back(self) -> None:
        while self._held:
            self._held -= 1
            self._limits[self._held].release()


BRANCH_SLOTS: ContextVar[tuple[Slot, ...]] = ContextVar("stopline_branch_slots", default=())
"""Those of the branches that the running code is in, outermost first. A branch needs none while it only replays."""


async def take_branch_slots() -> None:
    for slot in BRANCH_SLOTS.get():
        await slot.take()


def limit_of(record: RunRecord, axis: str) -> Any:
    """`None` if it is unbounded."""
    return record.options.get(f"budget.{axis}", _DEFAULTS.get(axis))


def check_agents(effect: Effect, wanted: int = 1) -> None:
    """Refuse so many new turns if any run above them has no room for them."""
    for record in (run.record for run in effect.lineage() if run.record):
        if (limit := limit_of(record, "total_agents")) is not None and record.agents + wanted > limit:
            raise exhausted(record, "total_agents", limit, record.agents)


def check_budgets(effect: Effect, tariff: str, now: float) -> None:
    """Refuse a new billed request if any run above it has used up its tokens or its money."""
    for run in effect.lineage():
        if record := run.record:
            tokens, cost = record.options.get("budget.tokens"), record.options.get("budget.cost")
            if tokens is not None and record.meter.tokens >= tokens:
                raise exhausted(record, "tokens", tokens, record.meter.tokens)
            if cost is not None:
                spent = record.meter.cost
                if spent is None or (not record.meter.charges and price(Charge(tariff=tariff), now) is None):
                    raise StoplineError(
                        "unknown_price", f"The run has a cost budget, but {tariff or 'its model'} has no known price"
                    )
                if spent >= cost:
                    raise exhausted(record, "cost", cost, round(spent, 6))


def exhausted(record: RunRecord, axis: str, limit: float, used: float) -> StoplineError:
    """The run is marked, so that it fails even if its code catches this."""
    is_child = CHILD_MARK in record.id
    record.stop = StoplineError(
        "budget_exhausted",
        f"The {axis} budget of {limit:g} is used up: {used:g} so far",
        fix="Raise it in the source, then: stopline resume {run}"
        if is_child
        else f"Raise it: stopline resume {{run}} --budget {axis}=AMOUNT",
        details={"axis": axis, "limit": limit, "used": used, "run_id": record.id},
    )
    return record.stop


def _positive(axis: str, limit: object) -> float:
    if axis in ("runtime", "timeout"):
        return seconds(limit, f"Budget.{axis}")
    if axis != "cost":
        return checks.whole(limit, f"Budget.{axis}")
    if not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise StoplineError("invalid_spec", f"Budget.cost must be a positive number of dollars, not {limit!r}")
    return limit
