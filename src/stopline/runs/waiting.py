"""Standing at a wait, from inside a run."""

import asyncio
from contextlib import suppress

import msgspec

from stopline.errors import StoplineError
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Discarded, Failed
from stopline.runs.scope import Call, Scope
from stopline.runs.waits import Answer, Wait, read_answer, read_wait

# A run sleeps through a timer that is this near, rather than stopping to be resumed.
_NEAR = 60.0


async def wait_for_answer(scope: Scope, call: Call, wait: Wait) -> tuple[Answer, Effect]:
    """Return the answer to an identified wait. If there is none yet, the run is suspended and this is cancelled."""
    journal, effect = scope.drive.journal, call.recorded
    if effect is None or effect.outcome is None:
        effect = await _open(scope, call, wait)
        if has_expired(read_wait(journal.history, effect), journal.clock.now()):
            if wait.kind == "question":
                error = StoplineError("question_timed_out", f"Nobody answered in time: {wait.question}")
                journal.append(Failed(effect.number, error.at(wait.location).failure, harmless=True, final=True))
                await journal.stored()
            else:
                journal.append(Discarded(effect.number, "expired"))
                effect = scope.start(call)
        if effect.outcome is None:
            await scope.drive.order.park(effect)
    assert effect.outcome is not None
    if wait.kind == "question":
        await scope.drive.order.outcome(effect.outcome.seq)
    if isinstance(effect.outcome, Failed):
        raise StoplineError.restore(effect.outcome.failure, scope.record.id)
    return read_answer(journal.history, effect), effect


async def wait_for_timer(scope: Scope, call: Call, wait: Wait) -> None:
    """Return when the timer is due, counting from when it was first set."""
    journal, order, effect = scope.drive.journal, scope.drive.order, call.recorded
    if effect is None or effect.outcome is None:
        for earlier in scope.effect.namesakes(call.identity):  # an edit hid it for a while, but its time ran on
            if earlier.discarded == "withdrawn":
                wait = msgspec.structs.replace(wait, expires_at=read_wait(journal.history, earlier).expires_at)
        assert wait.expires_at is not None
        is_far = wait.expires_at.timestamp() - journal.clock.now() > _NEAR
        effect = await _open(scope, call, wait, may_suspend=is_far)
        due = read_wait(journal.history, effect).expires_at
        assert due is not None
        if (distance := due.timestamp() - journal.clock.now() - _NEAR) > 0:
            with suppress(TimeoutError):  # other branches may keep the run going until it is near
                async with asyncio.timeout(distance):
                    await order.park(effect)
        order.running(effect)
        try:
            await journal.stored()  # so that it shows as running, and can be cancelled
            await journal.clock.sleep(max(0, due.timestamp() - journal.clock.now()))
        finally:
            order.rested(effect)
        journal.append(Completed(effect.number, journal.pack(b"null")))
        await journal.stored()
    assert effect.outcome is not None
    await order.outcome(effect.outcome.seq)


def has_expired(wait: Wait, now: float) -> bool:
    return wait.expires_at is not None and wait.expires_at.timestamp() < now


async def _open(scope: Scope, call: Call, wait: Wait, *, may_suspend: bool = True) -> Effect:
    if may_suspend and (outer := next((effect for effect in scope.effect.lineage() if effect.is_sealed), None)):
        message = (
            f"{outer.start.name} cannot be repeated, so it cannot stop for the {wait.kind.replace('_', ' ')} inside it"
        )
        raise StoplineError("nested_wait", message, location=wait.location)
    await scope.drive.order.start()
    scope.check()
    call.input = wait.as_input()
    return call.recorded or scope.start(call)
