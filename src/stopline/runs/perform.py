"""Making a call at most once: from the journal if it is there, and otherwise intent, act, result."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import nullcontext
from contextvars import copy_context
from itertools import count

from stopline.errors import StoplineError
from stopline.errors.error import summarize
from stopline.runs.branches import Held
from stopline.runs.doubts import ask_outcome, rule_out_divergence
from stopline.runs.effects import Effect
from stopline.runs.entries import UNREPEATABLE, Abandoned, Completed, Discarded, Failed, Restarted, Stopped
from stopline.runs.guards import BRANCH_SLOTS, take_branch_slots
from stopline.runs.scope import CURRENT, Act, Call, Fault, Scope
from stopline.runs.values import encode, identity_of, normal

_ABANDON_MARGIN = 1.0
_LONGEST_EARLIER_CALLS = 120.0  # bounded, since code that was changed may never give up


def perform(scope: Scope, call: Call, act: Act) -> Awaitable[Effect]:
    """Return the completed effect of an identified call, or raise its failure.

    If a crash or an exception left it unknown whether the call acted, the run waits for a person instead.
    """
    return _share(scope, call, act) if call.idempotency == "dedupe" else _perform(scope, call, act)


async def _share(scope: Scope, call: Call, act: Act) -> Effect:
    equals = scope.drive.replay.equals[call.name, identity_of(normal(call.input))]
    async with nullcontext() if call.recorded and call.recorded.is_settled else equals.one_at_a_time:
        if equals.result is not None and call.recorded is None:
            record(scope, call, equals.result)
        effect = await _perform(scope, call, act)
        equals.result = scope.drive.journal.history.result(effect)
        return effect


async def _perform(scope: Scope, call: Call, act: Act) -> Effect:
    drive, asked = scope.drive, time.monotonic()
    journal, effect, fault = drive.journal, call.recorded, None
    try:
        if effect is not None:
            await _meet_again(scope, effect, asked)
        if effect is not None and effect.is_settled:
            _tell_of_reuse(scope, call, effect)
        else:
            fault = await _make(scope, call, act)
            effect = call.recorded
            # An agent's tool result goes only into its next request, whose intent is stored after it.
            if scope.is_ordered or call.kind != "tool":
                await journal.stored()
        assert effect is not None and effect.outcome is not None
        if scope.is_ordered:
            await drive.order.outcome(effect.outcome.seq)
    except asyncio.CancelledError:
        if (effect := call.recorded) and drive.ending is None:
            drive.replay.doubt(effect)
            if scope.is_ordered and not effect.abandoned:
                # Its deadline may also have covered earlier calls, which a replay passes at once.
                earlier = min(asked - scope.opened, _LONGEST_EARLIER_CALLS)
                journal.append(Abandoned(effect.number, round(time.monotonic() - asked + earlier, 3)))
        raise
    if isinstance(effect.outcome, Failed):
        drive.replay.doubt(effect)
        error = StoplineError.restore(effect.outcome.failure, drive.journal.run_id)
        raise error from (fault and fault.error.__cause__)
    return effect


def record(scope: Scope, call: Call, outcome: bytes | StoplineError) -> Effect:
    """Give a call an outcome for good, without making it."""
    journal = scope.drive.journal
    effect = call.recorded = call.recorded or scope.start(call)
    if isinstance(outcome, StoplineError):
        journal.append(Failed(effect.number, outcome.at(call.location).failure, harmless=True, final=True))
    else:
        journal.append(Completed(effect.number, journal.pack(outcome)))
    return effect


def _tell_of_reuse(scope: Scope, call: Call, effect: Effect) -> None:
    journal, is_workflows = scope.drive.journal, scope.effect.start.kind == "workflow"
    scope.drive.replay.reused += is_workflows
    if is_workflows and effect.is_run:  # stored, for the run folder; there can be too many steps for that
        journal.note(effect, "effect.replayed", name=call.label or call.name, tags=call.tags)
    elif journal.listeners and call.kind != "decision":
        journal.emit("effect.replayed", scope.effect.run, effect, {"name": call.label or call.name})


async def _meet_again(scope: Scope, effect: Effect, asked: float) -> None:
    replay, order = scope.drive.replay, scope.drive.order
    if replay.doubts and (
        twin := replay.twin(effect.start.kind, effect.start.name, scope.drive.journal.history.input(effect))
    ):
        replay.clear(twin)  # this call got past it before
    if effect.abandoned and effect.binding:
        # The code gave up on this call and acted on that. Withhold the result until it has given up again.
        await order.outcome(effect.abandoned.seq)
        await order.pause(asked + effect.abandoned.after + _ABANDON_MARGIN - time.monotonic())


async def _make(scope: Scope, call: Call, act: Act) -> Fault | None:
    """Bring a call that has no usable outcome to one, which is then in `call.recorded`."""
    drive, effect = scope.drive, call.recorded
    journal, replay = drive.journal, drive.replay
    # Going back into a run, or a repeatable tool, to get at the calls inside it is still replay.
    is_replay = effect is not None and (effect.is_run or (effect.children is not None and _is_repeatable(call, effect)))
    is_real = drive.rehearsal is None or drive.rehearsal.asks_about_doubts
    if not is_replay:
        if not drive.order.may_start:
            await drive.order.start()
        has_past = effect or replay.doubts or replay.actions
        if is_real and has_past and (known := await _clear_the_way(scope, call)) is not None:
            record(scope, call, known)
            return None
        if slot := drive.order.slots.get(scope.effect):
            await drive.order.queue(scope.effect, slot)
        elif BRANCH_SLOTS.get():
            await take_branch_slots()
    if drive.rehearsal:
        act = drive.rehearsal.stand_in(call, act)
    for attempt in count(1):
        scope.check()
        while replay.readings and call.risk != "read_only" and not is_replay and is_real:
            journal.append(Discarded(replay.readings.popitem()[0].number, "stale"))
        if effect is None:
            effect = call.recorded = scope.start(call)
        else:
            if effect.children and effect.is_sealed:
                replay.expect(effect)
            nature = (call.risk, call.idempotency)
            changed = nature if nature != (effect.start.risk, effect.start.idempotency) else None
            journal.append(
                Restarted(effect.number, call.options, call.version, changed, call.tags if scope.is_ordered else {})
            )
        if not is_replay or attempt > 1:
            await _store_intent(scope, call, effect)
        # A root agent's calls are cancelled only with the whole run, so they need no task to shield them.
        if call.risk != "read_only" and (scope.is_ordered or scope.effect.parent):
            await (shielded := _Shielded(Scope(drive, effect, scope), call, act))
            fault = shielded.task.result()
        else:
            fault = await _attempt(Scope(drive, effect, scope), call, act)
        if fault is None or fault.retry_after is None or call.retry is None:
            return fault
        if (pause := call.retry.pause(attempt, fault.retry_after)) is None:
            return fault
        journal.note(effect, "retry.scheduled", attempt=attempt + 1, delay=pause, code=fault.error.code)
        drive.order.running(effect)
        try:
            await journal.clock.sleep(pause)
        finally:
            drive.order.rested(effect)
    raise AssertionError("unreachable")


async def _clear_the_way(scope: Scope, call: Call) -> bytes | StoplineError | None:
    """Return `None` once the call may be made, or the outcome that stands in for making it."""
    replay, history, effect = scope.drive.replay, scope.drive.journal.history, call.recorded
    if effect is not None:
        if not effect.did_nothing and not _is_repeatable(call, effect):
            return await _settle_doubt(scope, call, effect)
        if call.reapprove and effect.outcome:  # it declined, but was tried
            await call.reapprove(effect.tries)
        return None
    if replay.doubts and (twin := replay.twin(call.kind, call.name, call.input)):
        if running := scope.drive.shielded.get(twin):
            await asyncio.wait([running])
        is_known = isinstance(twin.outcome, Completed)
        known = history.result(twin) if is_known else None
        if not is_known and (twin.is_in_doubt or not twin.is_sealed):
            known = await _settle_doubt(scope, call, twin)
        replay.clear(twin)
        if known is not None and not (isinstance(known, StoplineError) and twin.binding):
            return known
    if replay.actions and (call.risk != "read_only" or call.idempotency in UNREPEATABLE):
        await rule_out_divergence(scope, call)
    return None


def _is_repeatable(call: Call, effect: Effect) -> bool:
    """Both the code that made the call and today's code have to say so."""
    return not effect.is_unrepeatable and call.idempotency not in UNREPEATABLE


async def _settle_doubt(scope: Scope, call: Call, subject: Effect) -> bytes | StoplineError | None:
    answer, wait = await ask_outcome(scope, subject, call.location)
    if answer.verdict == "fail":
        message = f"{call.name} did not go through" + (f": {answer.reason}" if answer.reason else "")
        return StoplineError("tool_refused", message, details={"type": "ToolError", "tool": call.name})
    if answer.verdict == "retry":
        if call.reapprove and subject is call.recorded:
            await call.reapprove(subject.tries)
        return None
    result = encode(answer.value)
    try:
        if call.accept:
            call.accept(result)
    except ValueError as error:
        scope.drive.journal.append(Discarded(wait.number, "ask_again"))
        message = f"The result given for {call.name} does not fit its return type: {error}"
        fix = "Give one that does: stopline resolve {run} --result JSON"
        raise StoplineError("invalid_output", message, fix=fix, location=call.location) from None
    return result


async def _store_intent(scope: Scope, call: Call, effect: Effect) -> None:
    journal = scope.drive.journal
    try:
        # Synced before a side effect, so that even after a power cut "never tried" differs from "may have run".
        await journal.stored(sync=call.risk != "read_only")
        scope.check()
    except asyncio.CancelledError:
        journal.append(Stopped(effect.number, "not_started"))
        raise


class _Shielded(Held):
    """A call in a task of its own, so that it finishes and is recorded even if its branch is cancelled."""

    __slots__ = ("_inner", "task")

    def __init__(self, inner: Scope, call: Call, act: Act) -> None:
        drive, self._inner = inner.drive, inner
        super().__init__(loop=drive.loop)
        context = copy_context()
        context.run(CURRENT.set, inner)
        self.task = drive.shielded[inner.effect] = drive.loop.create_task(self._run(call, act), context=context)
        self.task.add_done_callback(self._never_began)

    async def _run(self, call: Call, act: Act) -> Fault | None:
        if not hasattr(self, "task"):  # an eager task factory has started it before it is registered
            await asyncio.sleep(0)
        self.task.remove_done_callback(self._never_began)
        try:
            return await _attempt(self._inner, call, act)
        finally:
            self._wake()  # from here, which is a turn of the loop sooner than from a callback

    def _never_began(self, _: object) -> None:
        self._inner.drive.journal.append(Stopped(self._inner.effect.number, "not_started"))
        self._wake()

    def _wake(self) -> None:
        del self._inner.drive.shielded[self._inner.effect]
        if not self.done():
            self.set_result(None)


async def _attempt(inner: Scope, call: Call, act: Act) -> Fault | None:
    drive, effect = inner.drive, inner.effect
    journal, is_call = drive.journal, effect.record is None
    token = CURRENT.set(inner)
    if is_call:
        drive.order.running(effect)
    try:
        value, charge = await act(inner)
        journal.append(Completed(effect.number, journal.pack(value), charge))
    except asyncio.CancelledError:
        reason = "still_running" if inner.is_stuck else "waiting" if drive.ending == "waiting" else "cut_off"
        journal.append(Stopped(effect.number, reason, round(drive.order.idle(effect), 3)))
        raise
    except Exception as error:
        fault = as_fault(error)
        failure = fault.error.at(call.location).failure
        # A model has been told of its tool's refusal, and has built on it.
        final = (
            fault.harmless and call.kind == "tool" and effect.parent is not None and effect.parent.start.kind == "turn"
        )
        journal.append(Failed(effect.number, failure, fault.harmless, final or fault.final, fault.charge))
        return fault
    finally:
        CURRENT.reset(token)
        inner.close()
        if is_call:
            drive.order.rested(effect)
    return None


def as_fault(error: BaseException) -> Fault:
    if isinstance(error, Fault):
        return error
    return Fault(
        error if isinstance(error, StoplineError) else StoplineError("internal_error", summarize(error), cause=error)
    )
