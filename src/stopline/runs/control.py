"""What can be done to a run without its code: finding it, reading it, answering it and cancelling it."""

import asyncio
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

from stopline.errors import StoplineError, near
from stopline.runs.answers import settle
from stopline.runs.clock import SYSTEM_CLOCK, Clock
from stopline.runs.driver import GRACE
from stopline.runs.entries import Discarded, Restarted, Stopped
from stopline.runs.history import History, Status, is_over, root_id, status_of
from stopline.runs.journal import Journal
from stopline.runs.run import Run
from stopline.runs.stores import Store, Summary, find_store
from stopline.runs.waits import Answer

POLL = 0.02


def get_run(run_id: str, *, store: str | None = None) -> Run[Any]:
    """Read a run or a child run as it stands. Its output is plain JSON data."""
    return read(store_with(run_id, store), run_id)


async def cancel(run_id: str, *, store: str | None = None) -> Run[Any]:
    """Stop a run for good, whichever process drives it. A completed run stays completed.

    The run is returned as `running` if its driver has not stopped it within a few seconds. The request stands.
    """
    opened = store_with(run_id, store)
    if run_id != root_id(run_id):
        fix = "To cancel all of it: stopline cancel {run}"
        raise StoplineError(
            "invalid_usage",
            f"{run_id} is a child run, which cannot be cancelled alone",
            fix=fix,
            run_id=root_id(run_id),
        )
    loop = asyncio.get_running_loop()
    if not opened.claim(run_id):
        await asyncio.to_thread(opened.request_cancel, run_id)
        deadline = loop.time() + GRACE + 2
        while not opened.claim(run_id):
            if loop.time() > deadline:
                return read(opened, run_id)
            await asyncio.sleep(POLL)
    try:
        history = load(opened, run_id)
        await record_cancellation(opened, history, SYSTEM_CLOCK)
    finally:
        opened.release(run_id)
    return Run(history, history.root)


async def answer(store: Store, run_id: str, answers: Sequence[Answer]) -> Run[Any]:
    """Record answers, and leave the run for a later resume."""
    with claimed(store, run_id), Journal(store, load(store, run_id), SYSTEM_CLOCK) as journal:
        settle(journal, answers)
        await journal.stored(sync=True)
    return read(store, run_id)


async def record_cancellation(store: Store, history: History, clock: Clock) -> None:
    if not is_over(history.root):
        with Journal(store, history, clock) as journal:
            for wait in history.waits:
                if wait.is_open:
                    journal.append(Discarded(wait.number, "withdrawn"))
            if history.root.start.kind == "workflow":
                journal.append(
                    Restarted(0, tags=history.root.start.tags)
                )  # an attempt of its own: old evidence stays as it is
            for child in reversed(
                [effect for effect in history.effects[1:] if effect.is_run and effect.stopped == "waiting"]
            ):
                journal.append(Stopped(child.number, "cut_off"))
            await journal.conclude(Stopped(0, "operator_stop"))
        if journal.error:
            raise journal.error


@contextmanager
def claimed(store: Store, run_id: str) -> Generator[None]:
    """Be the run's one driver for the length of the block. Errors raised in it carry the run's id."""
    if not store.claim(run_id):
        summary = store.summary(run_id)
        holder = summary.driver if summary and summary.status == "running" else "another caller"
        raise StoplineError("run_taken", f"Run {run_id} is being driven by {holder}", run_id=run_id)
    try:
        yield
    except StoplineError as error:
        error.run_id = error.run_id or run_id
        raise
    finally:
        store.release(run_id)


def load(store: Store, run_id: str) -> History:
    history = History(run_id, store.pages(run_id))
    if not history.entries:
        raise not_found(store, run_id)
    return history


def read(store: Store, run_id: str) -> Run[Any]:
    root = root_id(run_id)
    was_claimed = store.is_claimed(root)  # asked on both sides, since a run may start or end meanwhile
    history = load(store, root)
    history.learn_secrets()
    effect = next((run for run in history.effects if run.record and run.record.id == run_id), None)
    if effect is None:
        raise not_found(store, run_id)
    status = status_of(effect)
    return Run(history, effect, status=status if was_claimed else _unless_driverless(store, root, status))


def live_status(store: Store, summary: Summary) -> Status:
    status = _unless_driverless(store, summary.id, summary.status)
    latest = store.summary(summary.id) if status == "interrupted" else None
    return latest.status if latest and latest.status != "running" else status


def store_with(run_id: object, url: str | None) -> Store:
    store = find_store(url)
    if not isinstance(run_id, str) or not run_id.isprintable():
        raise StoplineError("run_not_found", f"A run's id is text, such as run.id; got {run_id!r}")
    if store is None:
        raise StoplineError("run_not_found", f"There is no run {run_id!r}: the store does not exist")
    return store


def not_found(store: Store, run_id: str) -> StoplineError:
    hint = near(run_id, (summary.id for summary in store.recent(500)))
    return StoplineError("run_not_found", f"There is no run {run_id!r}.{hint}")


def _unless_driverless(store: Store, run_id: str, status: Status) -> Status:
    if status != "running" or store.is_claimed(run_id):
        return status
    return "cancelled" if run_id in store.cancel_requests() else "interrupted"
