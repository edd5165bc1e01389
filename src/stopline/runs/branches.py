"""A run's branches: the asyncio tasks that its code starts.

Replay has to know when no branch can go on, and asyncio cannot say. So while a loop has runs, its task factory wraps
the coroutine of each task that a run starts. Other tasks are passed through, and the factory is put back afterwards.
"""

import asyncio
from collections.abc import Coroutine, Generator
from pathlib import Path
from typing import Any

from stopline.runs.scope import CURRENT, Scope

_ASYNCIO = Path(asyncio.__file__).parent
_WAIT_FOR_TASKS = frozenset(("_wait", "wait_for", "_wait_for_one", "_cancel_and_wait"))
_WAIT_FOR_SIBLINGS = frozenset(str(_ASYNCIO / name) for name in ("locks.py", "queues.py", "taskgroups.py"))


class Held(asyncio.Future[None]):
    """A future that only the run itself completes."""


class Branches:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.count = 0
        self.steps = 0
        """Rises whenever a branch runs."""
        self.stirred: set[_Branch] = set()
        self._loop = loop

    def __enter__(self) -> "Branches":
        factory = self._loop.get_task_factory()
        self._factory = factory if isinstance(factory, _Factory) else _Factory(factory)
        self._factory.users += 1
        self._loop.set_task_factory(self._factory)
        return self

    def __exit__(self, *_: object) -> None:
        self._factory.users -= 1
        if not self._factory.users and self._loop.get_task_factory() is self._factory:
            self._loop.set_task_factory(self._factory.previous)

    def any_busy_elsewhere(self) -> bool:
        """Whether some branch waits for something that the journal knows nothing of, such as `asyncio.sleep`."""
        while self.stirred:
            branch = self.stirred.pop()
            if branch.is_busy_elsewhere():
                self.stirred.add(branch)
                return True
        return False


class _Factory:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> "asyncio.Task[Any]":
        context = options.get("context")
        scope = CURRENT.get() if context is None else context.get(CURRENT)
        if scope is None or not scope.is_open or scope.drive.loop is not loop or not asyncio.iscoroutine(coroutine):
            return self._create(loop, coroutine, options)
        branch = _Branch(coroutine, scope)
        task = self._create(loop, branch, options)
        if not task.done():
            branch.task = task
            scope.branches.add(task)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> "asyncio.Task[Any]":
        if self.previous is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return self.previous(loop, coroutine, **options)


class _Branch(Coroutine[Any, Any, Any]):
    """Passes everything on to a task's coroutine, and notes where it stops each time."""

    __slots__ = ("_awaited", "_branches", "_coroutine", "_home", "_scope", "task")

    def __init__(self, coroutine: Any, scope: Scope) -> None:
        self._coroutine, self._home, self._branches = coroutine, scope, scope.drive.branches
        self._scope: Scope | None = scope
        self._awaited: Any = None
        self.task: asyncio.Task[Any] | None = None
        self._branches.count += 1
        self._branches.steps += 1

    def send(self, value: Any, /) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, error: Any, *_: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._step(self._coroutine.throw, error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def _step(self, resume: Any, value: Any) -> Any:
        branches = self._branches
        branches.steps += 1
        try:
            self._awaited = awaited = resume(value)
        except BaseException as ending:
            branches.count -= 1
            branches.stirred.discard(self)
            if self.task is not None:
                self._home.branches.discard(self.task)
            self.task = self._awaited = None
            if isinstance(ending, SystemExit):  # which would stop the event loop, and every run on it
                raise RuntimeError(f"sys.exit({ending.code!r}) was called inside a run") from ending
            raise
        self._scope = CURRENT.get()
        branches.stirred.add(self)
        return awaited

    def is_busy_elsewhere(self) -> bool:
        if self._scope is None or not self._scope.is_open or not self._scope.makes_calls:
            return False  # inside a plain call, which the run accounts for by itself
        if self._awaited is None or self._awaited.done():
            return True
        if _is_ours(self._awaited):
            return False
        innermost = self._coroutine
        while hasattr(inner := getattr(innermost, "cr_await", None), "cr_code"):
            innermost = inner
        code = getattr(innermost, "cr_code", None)
        return not code or not (code.co_filename in _WAIT_FOR_SIBLINGS or code.co_name in _WAIT_FOR_TASKS)


def _is_ours(future: Any) -> bool:
    if isinstance(future, Held | asyncio.Task):
        return True
    gathered = getattr(future, "_children", None)
    return gathered is not None and all(child.done() or _is_ours(child) for child in gathered)
