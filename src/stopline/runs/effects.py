"""An effect: everything that the journal says about one call, wait or run."""

from collections.abc import Iterator
from typing import Any, Literal

from stopline.errors import StoplineError
from stopline.runs.entries import (
    RUN_KINDS,
    UNREPEATABLE,
    WAIT_KINDS,
    Abandoned,
    Completed,
    DiscardReason,
    Failed,
    Started,
    StopReason,
)
from stopline.runs.usage import Meter

Identity = tuple[str, str, str, int]
"""Kind, name, key and occurrence."""


class RunRecord:
    """What only a run has. Nothing here is reset by a resume."""

    __slots__ = ("agents", "id", "meter", "options", "requests", "seconds", "since", "stop")

    def __init__(self, run_id: str, options: dict[str, Any], since: int) -> None:
        self.id = run_id
        self.options = dict(options)
        self.meter = Meter()
        """Its own charges and its children's."""
        self.agents = 0
        """The turns started in it, at any depth, and itself if it is one."""
        self.requests = 0
        """Its own billed requests."""
        self.seconds = 0.0
        """Time spent running, up to `since`."""
        self.since: int | None = since
        self.stop: StoplineError | None = None
        """The budget stop that this attempt has met, if any. It is not stored."""

    def stop_clock(self, at: int) -> None:
        if self.since is not None:
            self.seconds += max(0, at - self.since) / 1000
            self.since = None


class Effect:
    # Most effects never leave these defaults, and a long run holds hundreds of thousands.
    tries = 1
    attempt = 1
    """The attempt at the run in which it was last tried."""
    outcome: Completed | Failed | None = None
    stopped: StopReason | None = None
    discarded: DiscardReason | None = None
    abandoned: Abandoned | None = None
    binding = False
    """A side effect started after this failed or was abandoned, so replay must take the same path."""
    excused: Literal["partly", "wholly"] | None = None
    children: "dict[Identity, Effect] | None" = None
    """The latest child of each identity."""
    namesake: "Effect | None" = None
    """The sibling that had its identity before it."""
    record: RunRecord | None = None
    wait_number = 0
    turn_number = 0

    def __init__(self, start: Started, parent: "Effect | None") -> None:
        self.start = start
        self.parent = parent

    @property
    def number(self) -> int:
        return self.start.effect

    @property
    def id(self) -> str:
        """The name by which people refer to it."""
        return f"w{self.wait_number}" if self.wait_number else f"c{self.number}"

    @property
    def identity(self) -> Identity:
        start = self.start
        return start.kind, start.name, start.key, start.occurrence

    @property
    def is_run(self) -> bool:
        return self.start.kind in RUN_KINDS

    @property
    def is_wait(self) -> bool:
        return self.start.kind in WAIT_KINDS

    @property
    def is_open(self) -> bool:
        return self.outcome is None and self.discarded is None

    @property
    def is_unrepeatable(self) -> bool:
        return self.start.idempotency in UNREPEATABLE

    @property
    def is_sealed(self) -> bool:
        """Its code cannot be gone back into. An unrepeatable run's can, since all that it does is journaled."""
        return self.is_unrepeatable and self.record is None

    @property
    def call_id(self) -> str:
        """Its name in the run folder."""
        return f"call-{self.turn_number:04}" if self.turn_number else f"step-{self.number:04}"

    @property
    def is_reading(self) -> bool:
        """Its result describes the world, so a later side effect may outdate it."""
        start = self.start
        return start.kind == "tool" and start.risk == "read_only" and start.idempotency != "pure"

    @property
    def is_settled(self) -> bool:
        """Replay gives its outcome back instead of running it."""
        outcome = self.outcome
        return outcome is not None and (isinstance(outcome, Completed) or outcome.final or self.binding)

    @property
    def is_refused(self) -> bool:
        """It did nothing, and that is its outcome for good."""
        return isinstance(self.outcome, Failed) and self.outcome.final and self.outcome.harmless

    @property
    def did_nothing(self) -> bool:
        return self.stopped == "not_started" or (isinstance(self.outcome, Failed) and self.outcome.harmless)

    @property
    def may_have_acted(self) -> bool:
        """It cannot be repeated, and nothing shows that it did nothing."""
        return self.is_unrepeatable and not self.did_nothing and self.discarded is None

    @property
    def is_in_doubt(self) -> bool:
        return self.is_sealed and self.may_have_acted and not isinstance(self.outcome, Completed)

    @property
    def run(self) -> "Effect":
        """The run that it belongs to; for a run, itself."""
        effect = self
        while effect.record is None and effect.parent is not None:
            effect = effect.parent
        return effect

    def lineage(self) -> "Iterator[Effect]":
        """Itself, then its ancestors up to the root."""
        effect: Effect | None = self
        while effect is not None:
            yield effect
            effect = effect.parent

    def each_child(self) -> "Iterator[Effect]":
        for child in (self.children or {}).values():
            while child:
                yield child
                child = child.namesake

    def descendants(self) -> "Iterator[Effect]":
        for child in self.each_child():
            yield child
            if child.children:
                yield from child.descendants()

    def adopt(self, child: "Effect") -> None:
        if self.children is None:
            self.children = {}
        identity = child.identity
        child.parent = self
        if (namesake := self.children.get(identity)) or child.namesake:
            child.namesake = namesake
        self.children[identity] = child

    def disown(self, child: "Effect") -> None:
        assert self.children is not None
        others = [other for other in self.namesakes(child.identity) if other is not child]
        del self.children[child.identity]
        for other in reversed(others):
            self.adopt(other)

    def namesakes(self, identity: Identity) -> "Iterator[Effect]":
        """All its children that have had this identity, discarded ones too, the latest first."""
        child = self.children.get(identity) if self.children else None
        while child:
            yield child
            child = child.namesake

    def find(self, identity: Identity, version: str = "") -> "Effect | None":
        """The child that a call with this identity continues, if any."""
        child, unfinished = self.children.get(identity) if self.children else None, None
        while child:
            if child.discarded is None:
                if not isinstance(child.outcome, Completed):
                    unfinished = unfinished or child
                elif child.start.version == version:
                    return child
            child = child.namesake
        return unfinished
