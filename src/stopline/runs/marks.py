"""Marks: values that a run makes up on the spot, and has to find again on replay."""

from collections.abc import Callable
from typing import TypeVar

from stopline.runs.bridge import block_on
from stopline.runs.effects import Effect
from stopline.runs.perform import record
from stopline.runs.scope import Call, Scope
from stopline.runs.values import encode

T = TypeVar("T")


def mark(scope: Scope, name: str, key: str, draw: Callable[[], object]) -> Effect:
    """The value needs no commit of its own: nothing can act on it before a later entry is stored."""
    call = scope.identify(Call("mark", name, key))
    return call.recorded or record(scope, call, encode(draw()))


def at_home(scope: Scope, work: Callable[[], T]) -> T:
    """Do something with the journal from blocking code, which may be on another thread than the run's."""

    async def from_thread() -> T:
        return work()

    return work() if scope.drive.is_here else block_on(from_thread(), scope.drive.loop)
