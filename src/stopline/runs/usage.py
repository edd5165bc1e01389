"""What calls used, and what that cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec


class Charge(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One billed request. `input` counts every prompt token, cached ones included."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    tariff: str = ""
    """`provider:name`, as the price list knows it."""
    cost: float | None = None
    """In US dollars, if the provider said."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The totals of a run and its children, over all its attempts."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = None
    """In US dollars. `None` if the price of any request is unknown."""


class Meter:
    """Adds up charges. Prices are looked up only when asked for, because the price list is slow to load."""

    __slots__ = ("_cost", "_priced", "charges", "tokens")

    def __init__(self, charges: Iterable[tuple[Charge, float]] = ()) -> None:
        self.charges = list(charges)
        self.tokens = sum(charge.input + charge.output for charge, _ in self.charges)
        self._priced = 0
        self._cost: float | None = 0.0

    def add(self, charge: Charge, time: float) -> None:
        self.charges.append((charge, time))
        self.tokens += charge.input + charge.output

    @property
    def cost(self) -> float | None:
        while self._cost is not None and self._priced < len(self.charges):
            cost = price(*self.charges[self._priced])
            self._cost = None if cost is None else self._cost + cost
            self._priced += 1
        return self._cost

    def usage(self) -> Usage:
        charges = [charge for charge, _ in self.charges]
        return Usage(
            requests=len(charges),
            input_tokens=sum(charge.input for charge in charges),
            output_tokens=sum(charge.output for charge in charges),
            cached_tokens=sum(charge.cache_read for charge in charges),
            cost=round(self.cost, 10) if charges and self.cost is not None else None,
        )


def price(charge: Charge, time: float) -> float | None:
    """What the request cost on the day it was made, from the price list installed with `genai-prices`."""
    if charge.cost is not None or not charge.tariff:
        return charge.cost
    import genai_prices

    provider, _, name = charge.tariff.partition(":")
    tokens = genai_prices.Usage(
        input_tokens=charge.input,
        output_tokens=charge.output,
        cache_read_tokens=charge.cache_read,
        cache_write_tokens=charge.cache_write,
    )
    try:
        day = datetime.fromtimestamp(time, UTC)
        return float(
            genai_prices.calc_price(tokens, name, provider_id=provider, genai_request_timestamp=day).total_price
        )
    except (LookupError, ValueError):  # no such model, or counts that contradict each other
        return None
