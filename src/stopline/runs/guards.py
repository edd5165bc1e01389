"""Guards: when to try again, and when to stop spending."""

import math
import random
from dataclasses import dataclass
from typing import Any, Literal

from stopline.errors import StoplineError
from stopline.runs import checks
from stopline.runs.clock import Duration, seconds
from stopline.runs.effects import Effect
from stopline.runs.usage import Charge, price

Unbounded = Literal["unbounded"]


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

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> dict[str, Any]:
        """The axes that were given, as they are kept among a run's options."""
        options: dict[str, Any] = {}
        for axis in ("tokens", "cost", "runtime"):
            limit: object = getattr(self, axis)
            if limit == "unbounded":
                options[f"budget.{axis}"] = None
            elif limit is not None:
                options[f"budget.{axis}"] = _positive(axis, limit)
        return options


def check_budgets(effect: Effect, tariff: str, now: float) -> None:
    """Refuse a new billed request if any run above it has used up its tokens or its money."""
    for run in effect.lineage():
        if record := run.record:
            tokens, cost = record.options.get("budget.tokens"), record.options.get("budget.cost")
            if tokens is not None and record.meter.tokens >= tokens:
                raise exhausted("tokens", tokens, record.meter.tokens)
            if cost is not None:
                spent = record.meter.cost
                if spent is None or (not record.meter.charges and price(Charge(tariff=tariff), now) is None):
                    raise StoplineError(
                        "unknown_price", f"The run has a cost budget, but {tariff or 'its model'} has no known price"
                    )
                if spent >= cost:
                    raise exhausted("cost", cost, round(spent, 6))


def exhausted(axis: str, limit: float, used: float) -> StoplineError:
    return StoplineError(
        "budget_exhausted",
        f"The {axis} budget of {limit:g} is used up: {used:g} so far",
        fix=f"Raise it: stopline resume {{run}} --budget {axis}=AMOUNT",
        details={"axis": axis, "limit": limit, "used": used},
    )


def _positive(axis: str, limit: object) -> float:
    if axis == "tokens":
        return checks.whole(limit, "Budget.tokens")
    if axis == "runtime":
        return seconds(limit, "Budget.runtime")
    if not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise StoplineError("invalid_spec", f"Budget.cost must be a positive number of dollars, not {limit!r}")
    return limit
