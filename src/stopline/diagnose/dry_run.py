"""A dry run: what a resume would reuse, and what it would do first. It replays a copy of the journal."""

import tempfile
from dataclasses import dataclass
from typing import Any

from stopline.errors import StoplineError
from stopline.runs import control
from stopline.runs.clock import Clock
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed
from stopline.runs.run import Run
from stopline.runs.scope import Act, Call, Outcome, Scope
from stopline.runs.stores import Store, open_store
from stopline.runs.stores.base import Page
from stopline.runs.target import Options, Target


@dataclass(frozen=True, slots=True)
class Forecast:
    run: Run[Any]
    """The copy, as the dry run left it."""
    reused: list[Effect]
    would_run: list[Effect]
    """The first calls that would be made. What follows them depends on their results."""
    not_reached: list[Effect]
    """Finished calls that the code had not come to by then. They are reused if it does, unless they have gone stale."""


async def dry_run(target: Target[Any], store: Store, run_id: str, options: Options) -> Forecast:
    stage = _Stage()
    with tempfile.TemporaryDirectory() as folder:
        copy = open_store(f"sqlite:///{folder}/store.db")
        copy.commit(
            [Page(run_id, number, page, None) for number, page in enumerate(store.pages(run_id))], sync=False, wait=True
        )
        try:
            await target.relaunch(
                run_id, (), {**options, "store": copy.url, "clock": _Impatient(), "deps": None}, rehearsal=stage
            )
        except StoplineError:
            if control.read(copy, run_id).error is None:  # refused, as the real resume would be
                raise
        run = control.read(copy, run_id)
    effects = run.journal.effects

    def is_call(effect: Effect) -> bool:
        return effect.start.kind in ("tool", "model", "turn", "workflow") and effect.parent is not None

    def is_covered(effect: Effect) -> bool:
        return any(isinstance(outer.outcome, Completed) and outer.parent for outer in list(effect.lineage())[1:])

    finished = [
        e for e in effects if is_call(e) and isinstance(e.outcome, Completed) and not e.discarded and not is_covered(e)
    ]
    was_over = not stage.met and run.status == "completed"
    return Forecast(
        run,
        [effect for effect in finished if effect.number in stage.met or was_over],
        [effects[number] for number in stage.started],
        [effect for effect in finished if effect.number not in stage.met and not was_over],
    )


class _Stage:
    asks_about_doubts = True

    def __init__(self) -> None:
        self.met: set[int] = set()
        self.started: list[int] = []

    def match(self, scope: Scope, call: Call) -> Effect | None:
        if call.recorded:
            self.met.add(call.recorded.number)
        return call.recorded

    def stand_in(self, call: Call, act: Act) -> Act:
        async def stop_here(inner: Scope) -> Outcome:
            self.started.append(inner.effect.number)
            await inner.drive.order.park(inner.effect)
            raise AssertionError("a parked call is only ever cancelled")

        return act if call.kind in ("turn", "workflow") else stop_here


class _Impatient(Clock):
    async def sleep(self, seconds: float) -> None:
        return
