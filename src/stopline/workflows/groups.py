"""Groups: branches that run side by side, are all waited for, and show as one in the evidence."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from stopline.errors import Site, StoplineError
from stopline.errors.error import summarize
from stopline.runs import checks, guards
from stopline.runs.scope import TAGS, Scope, require_scope

T = TypeVar("T")

Branch = Callable[[], Awaitable[T]] | Awaitable[T]
"""A coroutine that has not started, or a function that gives one."""


@dataclass(frozen=True, slots=True)
class Slot:
    """How one branch of a group ended."""

    index: int
    key: str | None = None
    value: Any = None
    error: StoplineError | None = None
    stage: int | None = None
    """The stage of a pipeline that failed, from 0."""

    @property
    def message(self) -> str | None:
        return self.error and self.error.message


class GroupFailed(StoplineError):
    """Some branch raised. All have ended, and `slots` has each one's value or failure, in input order."""

    slots: Sequence[Slot] = ()


@overload
async def parallel(
    branches: Mapping[str, Branch[T]], *, width: int | None = None, title: str | None = None
) -> dict[str, T]: ...
@overload
async def parallel(branches: Iterable[Branch[T]], *, width: int | None = None, title: str | None = None) -> list[T]: ...
async def parallel(branches: Any, *, width: int | None = None, title: str | None = None) -> Any:
    """Run the branches, at most `width` at once, and return their values in order, or by key."""
    keys = (
        [checks.text(key, "A key") for key in cast("Mapping[str, Any]", branches)]
        if isinstance(branches, Mapping)
        else None
    )
    members: list[Any] = list(cast("Any", branches) if keys is None else cast("Any", branches).values())

    def start(branch: Any) -> Any:
        return branch() if callable(branch) else branch

    try:
        values = await _Group("parallel", width, title, keys).run(members, [start])
    finally:
        for member in members:
            if inspect.iscoroutine(member) and inspect.getcoroutinestate(member) == "CORO_CREATED":
                member.close()  # the run stopped before its turn came
    return values if keys is None else dict(zip(keys, values, strict=True))


async def pipeline(
    items: Iterable[Any], *stages: Callable[[Any], Any], width: int | None = None, title: str | None = None
) -> list[Any]:
    """Pass each item through the stages at its own pace, stopping that item at its first failure."""
    if not stages or not all(map(callable, stages)):
        raise StoplineError("invalid_spec", "pipeline() takes its items, and then one function for each stage")
    return await _Group("pipeline", width, title, None).run(list(items), stages)


class _Group:
    def __init__(self, kind: str, width: int | None, title: str | None, keys: list[str] | None) -> None:
        self._scope: Scope = require_scope(f"stopline.{kind}()")
        self._site, self._kind, self._keys = Site.of_caller(), kind, keys
        self._width = () if width is None else (asyncio.Semaphore(checks.whole(width, "width")),)
        notes, self._outer = self._scope.drive.notes, TAGS.get()
        notes[kind] = number = notes.get(kind, 0) + 1
        label = {} if title is None else {"groupLabel": checks.text(title, "title")}
        inherited = {name: value for name, value in self._outer.items() if name != "groupLabel"}
        self._tags: dict[str, Any] = inherited | {"groupId": f"{kind}-{number}", "groupKind": kind} | label

    async def run(self, items: list[Any], stages: Sequence[Callable[[Any], Any]]) -> list[Any]:
        journal, run = self._scope.drive.journal, self._scope.effect.run
        began = journal.clock.now()
        where: dict[str, Any] = {"groupKeys": self._keys, "parentGroupId": self._outer.get("groupId")}
        journal.note(
            run,
            "group.started",
            tags=self._tags,
            groupTotal=len(items),
            **{name: fact for name, fact in where.items() if fact},
        )
        slots = await asyncio.gather(*(self._branch(index, item, stages) for index, item in enumerate(items)))
        failed = [slot for slot in slots if slot.error]
        counts = {"groupTotal": len(slots), "groupCompleted": len(slots) - len(failed), "groupFailed": len(failed)}
        facts: dict[str, Any] = counts | {"durationMs": round((journal.clock.now() - began) * 1000)}
        if not failed:
            journal.note(run, "group.completed", tags=self._tags, **facts)
            return [slot.value for slot in slots]
        error = self._failure(slots, failed)
        journal.note(run, "group.failed", tags=self._tags, message=error.message, **facts)
        raise error

    async def _branch(self, index: int, value: Any, stages: Sequence[Callable[[Any], Any]]) -> Slot:
        key = self._keys[index] if self._keys else None
        branch, place = f"{self._tags['groupId']}/{index}", guards.Slot(*self._width)
        paths = {"itemPath": key or index, "branchPath": branch}
        TAGS.set(self._tags | {name: [*self._outer.get(name, ()), step] for name, step in paths.items()})
        try:
            if self._width:
                guards.BRANCH_SLOTS.set((*guards.BRANCH_SLOTS.get(), place))
                if branch not in self._recorded_branches():  # else it takes its place when replay has run out
                    await place.take()
            return await self._stages(index, key, value, stages)
        finally:
            place.give_back()

    def _recorded_branches(self) -> set[str]:
        notes, effect = self._scope.drive.notes, self._scope.effect
        if ("branches", effect) not in notes:
            notes["branches", effect] = {
                name for child in effect.each_child() for name in child.start.tags.get("branchPath", ())
            }
        return notes["branches", effect]

    async def _stages(self, index: int, key: str | None, value: Any, stages: Sequence[Callable[[Any], Any]]) -> Slot:
        for number, stage in enumerate(stages):
            stage_number = number if self._kind == "pipeline" else None
            if stage_number is not None:
                TAGS.set(TAGS.get() | {"stage": number})
            try:
                value = stage(value)
                value = await value if inspect.isawaitable(value) else value
            except Exception as raised:
                error = (
                    raised
                    if isinstance(raised, StoplineError)
                    else StoplineError("workflow_failed", f"A branch raised {summarize(raised)}", cause=raised)
                )
                self._scope.drive.journal.note(
                    self._scope.effect.run,
                    "log.written",
                    tags=TAGS.get(),
                    failure=error.failure,
                    source="script",
                    message=error.message,
                )
                return Slot(index, key, error=error, stage=stage_number)
        return Slot(index, key, value)

    def _failure(self, slots: list[Slot], failed: list[Slot]) -> StoplineError:
        errors = [slot.error for slot in failed if slot.error]
        stops = (run.record.stop for run in self._scope.effect.lineage() if run.record)
        if stop := next(filter(None, stops), None):
            return stop  # it is the whole run's, and no failure of this group
        name = self._tags.get("groupLabel") or f"a {self._kind} group"
        lines = (
            f"\n- {slot.key or slot.index}{'' if slot.stage is None else f', stage {slot.stage}'}: {slot.message}"
            for slot in failed[:5]
        )
        details = {
            "failures": [
                {"index": slot.index, "key": slot.key, "stage": slot.stage, "message": slot.message} for slot in failed
            ]
        }
        message = f"{len(failed)} of the {len(slots)} branches of {name} failed{''.join(lines)}"
        error = GroupFailed("group_failed", message, details=details, location=self._site.locate(), cause=errors[0])
        error.slots = slots
        return error
