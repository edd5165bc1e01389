"""Where running code stands in its run, and the calls that it can make from there."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from stopline.errors import Location, Site, StoplineError
from stopline.runs.effects import Effect, Identity, RunRecord
from stopline.runs.entries import Idempotency, Kind, Risk, Started, Tags
from stopline.runs.guards import Retry
from stopline.runs.usage import Charge

if TYPE_CHECKING:
    from stopline.runs.driver import Drive

Outcome = tuple[bytes, Charge | None]
"""A call's result as JSON, and what it was billed."""

NO_TAGS: Tags = {}
TAGS: ContextVar[Tags] = ContextVar("stopline_tags", default=NO_TAGS)
"""Replaced, never changed. Each branch has its own, so a phase that is set in one stays there."""


@dataclass(slots=True)
class Call:
    """Something to do once. Calls with the same kind, name and key are told apart by the order in which they come."""

    kind: Kind
    name: str
    key: str
    input: Mapping[str, bytes] = field(default_factory=dict[str, bytes])
    risk: Risk = "read_only"
    idempotency: Idempotency = "pure"
    version: str = ""
    label: str = ""
    loop_index: int | None = None
    options: dict[str, Any] = field(default_factory=dict[str, Any])
    site: Site | Location | None = None
    retry: Retry | None = None
    accept: Callable[[bytes], object] | None = None
    """Raises if a result that a person supplies would not do."""
    reapprove: Callable[[int], Awaitable[None]] | None = None
    """Awaited, with the number of tries so far, before an `unsafe_once` call is tried again."""
    tags: Tags = field(default_factory=TAGS.get)
    occurrence: int = 0
    recorded: Effect | None = None

    @property
    def identity(self) -> Identity:
        return self.kind, self.name, self.key, self.occurrence

    @property
    def location(self) -> Location | None:
        return self.site.locate() if isinstance(self.site, Site) else self.site


Act = Callable[["Scope"], Awaitable[Outcome]]


class Rehearsal(Protocol):
    """Stands between a run and the world, so that a recorded failure can be played again in a test."""

    asks_about_doubts: bool
    """Whether unknown outcomes and divergences stop the run as they really would."""

    def match(self, scope: "Scope", call: Call) -> Effect | None:
        """The recorded effect that a call stands for. `call.recorded` is the exact match, if there is one."""
        ...

    def stand_in(self, call: Call, act: Act) -> Act:
        """What to do in place of making a call."""
        ...


class Fault(Exception):
    """How a call says that it failed, when there is more to say than the error."""

    def __init__(
        self,
        error: StoplineError,
        *,
        harmless: bool = False,
        final: bool = False,
        retry_after: float | None = None,
        charge: Charge | None = None,
    ) -> None:
        self.error = error
        self.harmless = harmless
        """The call did not act."""
        self.final = final
        """Replay is to raise it again, whatever came after."""
        self.retry_after = retry_after
        """The least wait before another try; `None` if another try is no use."""
        self.charge = charge


class Scope:
    """One try of one effect's code. Calls made from that code become the effect's children."""

    __slots__ = ("branches", "drive", "effect", "is_open", "is_ordered", "is_shielded", "is_stuck", "opened", "seen")

    def __init__(self, drive: "Drive", effect: Effect, parent: "Scope | None") -> None:
        self.drive, self.effect = drive, effect
        self.is_open, self.opened = True, time.monotonic()
        self.is_ordered = effect.start.kind != "turn"
        """Its code could see in which order results come. An agent's loop cannot: its calls go by position."""
        self.is_shielded: bool = effect.start.risk != "read_only" or (parent is not None and parent.is_shielded)
        """It is part of a call with side effects, which may finish even though the run has ended."""
        self.is_stuck = False
        """It was cancelled, but its thread runs on."""
        self.seen: dict[tuple[str, str, str], int] = {}
        self.branches: set[asyncio.Task[Any]] = set()

    @property
    def record(self) -> RunRecord:
        record = self.effect.run.record
        assert record is not None
        return record

    def setting(self, name: str) -> Any:
        """The option of the nearest run that has it."""
        settings = (effect.record.options.get(name) for effect in self.effect.lineage() if effect.record)
        return next((setting for setting in settings if setting is not None), None)

    def identify(self, call: Call) -> Call:
        """Give the call its occurrence, and what the journal holds for it. Do this once for each call."""
        self.check()
        kind = (call.kind, call.name, call.key)
        call.occurrence = self.seen.get(kind, 0)
        self.seen[kind] = call.occurrence + 1
        call.recorded = self.effect.find((*kind, call.occurrence), call.version)
        if self.drive.rehearsal:
            call.recorded = self.drive.rehearsal.match(self, call)
        if call.recorded is not None:
            self.drive.replay.reach(call.recorded)
        return call

    def start(self, call: Call) -> Effect:
        """Add a new call's intent to the journal."""
        journal = self.drive.journal
        stored = {name: journal.pack(json) for name, json in call.input.items()}
        effects = journal.history.effects
        # fmt: off
        journal.append(Started(
            len(effects), call.kind, call.name, self.effect.number, call.key, call.occurrence, stored,
            call.risk, call.idempotency, call.version, call.label, call.loop_index, call.options,
            call.tags if self.is_ordered else NO_TAGS,
        ))
        # fmt: on
        return effects[-1]

    def check(self) -> None:
        """No call starts while a run unwinds: a `finally` must not tear down what the run will need."""
        ending = self.drive.ending
        if not self.is_open or (ending is not None and not (ending == "finished" and self.is_shielded)):
            raise asyncio.CancelledError

    @property
    def makes_calls(self) -> bool:
        return self.effect.record is not None or bool(self.seen) or self.effect.children is not None

    def close(self) -> None:
        """Branches end with the code that started them. A plain tool's background tasks are its own affair."""
        self.is_open = False
        if self.branches and self.makes_calls:
            self.drive.stop(self.branches - {asyncio.current_task()})


CURRENT: ContextVar[Scope | None] = ContextVar("stopline_scope", default=None)


def current_scope() -> Scope | None:
    scope = CURRENT.get()
    return scope if scope is not None and (scope.is_open or scope.makes_calls) else None


def require_scope(what: str) -> Scope:
    scope = current_scope()
    if scope is None:
        raise StoplineError("outside_run", f"{what} was called outside a run", location=Site.of_caller().locate())
    return scope
