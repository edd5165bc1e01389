"""The stored form of a journal: an append-only list of entries, each about one effect.

An effect is anything whose outcome is recorded: a run, a model or tool call, a wait, a reading of the clock. Effects
form a tree, whose root (number 0) is the run itself. Changing anything here changes the store's format.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from stopline.errors import Failure
from stopline.runs.usage import Charge

Risk = Literal["read_only", "mutating", "sensitive"]
Idempotency = Literal["pure", "idempotent", "dedupe", "reconcile", "unsafe_once"]
WaitKind = Literal["approval", "question", "unknown_outcome", "divergence", "timer"]
RunKind = Literal["turn", "workflow"]
Kind = RunKind | WaitKind | Literal["model", "tool", "decision", "mark"]
StopReason = Literal["waiting", "operator_stop", "aborted", "cut_off", "still_running", "not_started"]
DiscardReason = Literal["stale", "ask_again", "withdrawn", "expired", "redo"]
Tags = dict[str, Any]
"""Where a call stands, for people to read: its phase, group, title and so on. They are no part of its identity."""

RUN_KINDS = frozenset(("turn", "workflow"))
WAIT_KINDS = frozenset(("approval", "question", "unknown_outcome", "divergence", "timer"))
UNREPEATABLE = frozenset(("reconcile", "unsafe_once"))


class _Entry(msgspec.Struct, tag_field="is", tag=str.lower, omit_defaults=True, kw_only=True, gc=False):
    seq: int = 0
    at: int = 0
    """Milliseconds since 1970."""


class Started(_Entry):
    """The intent, stored before the call starts. Within its parent, it is known by kind, name, key and occurrence."""

    effect: int
    kind: Kind
    name: str
    parent: int = 0
    key: str = ""
    occurrence: int = 0
    input: dict[str, Raw] = {}
    risk: Risk = "read_only"
    idempotency: Idempotency = "pure"
    version: str = ""
    """A finished effect is reused only while this is unchanged. An unfinished one goes on regardless."""
    label: str = ""
    loop_index: int | None = None
    options: dict[str, Any] = {}
    """A run's settings that are not its input, and that hold for every resume."""
    tags: Tags = {}


class Restarted(_Entry):
    """Another try, or a resume."""

    effect: int
    options: dict[str, Any] = {}
    version: str = ""
    nature: tuple[Risk, Idempotency] | None = None
    """What the code now declares, if that has changed."""
    tags: Tags = {}


class Completed(_Entry):
    effect: int
    value: Raw
    charge: Charge | None = None


class Failed(_Entry):
    effect: int
    failure: Failure
    harmless: bool = False
    """It is known not to have acted."""
    final: bool = False
    """Replay raises it again, whatever came after."""
    charge: Charge | None = None


class Stopped(_Entry):
    """It ended with no outcome."""

    effect: int
    reason: StopReason
    idle: float = 0
    """Seconds for which a turn had stood at a wait while other branches went on."""


class Abandoned(_Entry):
    """The branch that made the call stopped waiting for it."""

    effect: int
    after: float
    """Seconds within which the same code would give up again."""


class Discarded(_Entry):
    """Replay no longer uses it. What it cost still counts."""

    effect: int
    reason: DiscardReason


class Moved(_Entry):
    """A person said that a new call is this recorded one, which from here on goes by the new call's identity."""

    effect: int
    parent: int
    name: str
    key: str
    occurrence: int


class Excused(_Entry):
    """A person saw that replay does not reach this call. Unless `wholly`, it still holds up calls of its own name."""

    effect: int
    wholly: bool


class Noted(_Entry):
    """An event that is worth keeping and that replay does not need."""

    effect: int
    name: str
    data: dict[str, Any] = {}
    tags: Tags = {}
    failure: Failure | None = None


class Shared(_Entry):
    """A large value, stored once. Other entries hold `reference` in its place."""

    reference: str
    value: Raw


class Sensitive(_Entry):
    """Text that is in this journal, and that its driver knew to be secret. Other processes could not tell."""

    text: str
    effect: int = 0


Entry = (
    Started
    | Restarted
    | Completed
    | Failed
    | Stopped
    | Abandoned
    | Discarded
    | Moved
    | Excused
    | Noted
    | Shared
    | Sensitive
)

decode_page = msgspec.json.Decoder(list[Entry]).decode
