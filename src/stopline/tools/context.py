"""What a tool can know about the call that it is serving."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

ContextT = TypeVar("ContextT", default=Any, covariant=True)
DepsT = TypeVar("DepsT", default=Any, covariant=True)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class ToolContext(Generic[ContextT, DepsT]):
    """Give a tool a parameter of this type to receive it. A model never sees that parameter."""

    run_id: str
    idempotency_key: str
    """The same on every try of this call, and different for every other call. Pass it to the service you call."""
    attempt: int
    """1 on the first try, counting across resumes."""
    workspace: Path | None
    """The folder for the files of the workflow that this call is part of, or the call's worktree."""
    context: ContextT
    """The agent run's `context=`, which is stored with it."""
    deps: DepsT
    """The run's `deps=`, which are never stored."""
