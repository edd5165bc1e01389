"""Settling a run's waits from outside it. An answer that is refused changes nothing."""

from collections.abc import Sequence

import msgspec

from stopline.errors import StoplineError
from stopline.runs.doubts import outcome_question
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Excused, Failed, Moved, Started, Stopped
from stopline.runs.history import History, is_over, root_id, status_of
from stopline.runs.journal import Journal
from stopline.runs.values import encode, unrecordable
from stopline.runs.waiting import has_expired
from stopline.runs.waits import Answer, Wait, moment, pending, read_answer, read_wait

VERDICTS: dict[str, tuple[str, ...]] = {
    "approval": ("approve", "deny"),
    "question": ("answer", "decline"),
    "unknown_outcome": ("result", "retry", "fail"),
    "divergence": ("same", "new"),
    "timer": (),
}


def answerable(history: History) -> list[Wait]:
    """The pending waits; or, for a run that failed or was cut off, its calls in doubt, under their own ids."""
    status = status_of(history.root)
    if status == "waiting":
        return pending(history, history.root)
    if is_over(history.root):
        return []
    waits = pending(history, history.root) if status == "running" else []
    asked = {wait.recorded["id"] for wait in waits if wait.recorded}
    for effect in history.effects:
        if effect.is_in_doubt and effect.id not in asked and not _is_covered(effect):
            location = effect.outcome.failure.location if isinstance(effect.outcome, Failed) else None
            call, wait = outcome_question(history, effect, location)
            opened = effect.parent and effect.parent.find(call.identity)
            if opened is None or opened.outcome is None:
                waits.append(msgspec.structs.replace(wait, id=effect.id, run_id=history.run_id))
    return waits


def settle(journal: Journal, answers: Sequence[Answer]) -> None:
    """Add the answers to the journal: all of them, or none."""
    history = journal.history
    waits = {wait.id: wait for wait in answerable(history)}
    checked = [(answer, _check(journal, waits, answer)) for answer in answers]
    moved = [wait.recorded["id"] for answer, wait in checked if answer.verdict == "same" and wait.recorded]
    if len(set(moved)) < len(moved):
        raise StoplineError("invalid_approval_response", "Two calls cannot both be the same recorded call")
    for answer, wait in checked:
        effect = _opened(journal, wait)
        journal.append(Completed(effect.number, journal.pack(encode(answer))))
        if wait.kind == "divergence" and wait.recorded:
            rival, start = history.effects[int(wait.recorded["id"][1:])], effect.start
            if answer.verdict == "same":
                journal.append(Moved(rival.number, start.parent, start.name, start.key, start.occurrence))
            else:
                journal.append(Excused(rival.number, wholly=rival.start.name == start.name))


def _check(journal: Journal, waits: dict[str, Wait], answer: object) -> Wait:
    if not answer:
        raise StoplineError("missing_approval_response")
    if not isinstance(answer, Answer):
        message = f"An answer comes from a wait, as in run.pending[0].approve(); got {type(answer).__name__}"
        raise StoplineError("invalid_approval_response", message)
    if answer.run_id and root_id(answer.run_id) != journal.run_id:
        raise StoplineError(
            "approval_interrupt_mismatch", f"The answer is for run {answer.run_id}, not {journal.run_id}"
        )
    wait = waits.pop(answer.wait_id, None)
    if wait is None:
        raise not_pending(journal.history, answer.wait_id)
    if answer.verdict not in VERDICTS[wait.kind]:
        takes = " or ".join(VERDICTS[wait.kind]) or "no answer"
        raise StoplineError(
            "invalid_approval_response", f"The {wait.kind} {wait.id} takes {takes}, not {answer.verdict}"
        )
    if has_expired(wait, now := journal.clock.now()):
        times = {"expired_at": wait.expires_at, "answered_at": moment(now)}
        message = f"{wait.id} expired at {wait.expires_at:%F %T} UTC, and the answer came at {moment(now):%F %T} UTC"
        raise StoplineError("approval_expired", message, details=times, fix=_GO_ON if wait.kind == "question" else None)
    if answer.verdict == "answer" and (
        not isinstance(answer.value, str) or answer.value not in (wait.choices or [answer.value])
    ):
        takes = f"one of {', '.join(map(repr, wait.choices))}" if wait.choices else "text"
        raise StoplineError(
            "invalid_approval_response", f"The answer to {wait.id} must be {takes}, not {answer.value!r}"
        )
    try:
        msgspec.json.decode(encode(answer), type=Answer)
    except msgspec.ValidationError as error:
        raise StoplineError("invalid_approval_response", f"The answer is malformed: {error}") from None
    except (TypeError, ValueError):
        raise unrecordable(msgspec.structs.asdict(answer), "The answer") from None
    return wait


_GO_ON = "Let the run go on without an answer: stopline resume {run}"


def not_pending(history: History, wait_id: str | None) -> StoplineError:
    """Why an answer to this id, or to no id in particular, cannot be taken."""
    effect = next((wait for wait in history.waits if wait.id == wait_id), None)
    if effect and isinstance(effect.outcome, Completed) and effect.start.kind != "timer":
        first = read_answer(history, effect)
        by = f" by {first.reviewer}" if first.reviewer else ""
        message = f"{wait_id} was already answered{by} at {moment(effect.outcome.at / 1000):%F %T} UTC: {first.verdict}"
        return StoplineError("approval_already_resolved", message, details={"first": first})
    if effect and effect.discarded == "expired":
        message = f"{wait_id} expired at {read_wait(history, effect).expires_at:%F %T} UTC"
        return StoplineError(
            "approval_expired", message, fix="Answer the wait that took its place: stopline show {run}"
        )
    if waits := answerable(history):
        listed = ", ".join(f"{wait.id} ({wait.kind})" for wait in waits)
        if wait_id is None:
            return StoplineError("missing_pending_effect", f"Run {history.run_id} waits for something else: {listed}")
        details = {"pending": [wait.id for wait in waits]}
        return StoplineError(
            "approval_interrupt_mismatch", f"{wait_id} is not pending. These are: {listed}", details=details
        )
    status = status_of(history.root)
    return StoplineError("missing_pending_effect", f"Run {history.run_id} has nothing to answer: it is {status}")


def _is_covered(effect: Effect) -> bool:
    """Whether the question about this call is settled by one about a call around it."""
    outer = list(effect.lineage())[1:]
    return any(ancestor.is_sealed or isinstance(ancestor.outcome, Completed) for ancestor in outer)


def _opened(journal: Journal, wait: Wait) -> Effect:
    """The wait's effect. For a call in doubt that the run has not asked about yet, it is opened now."""
    history, number = journal.history, int(wait.id[1:])
    if wait.id.startswith("w"):
        return history.waits[number - 1]
    subject = history.effects[number]
    call, question = outcome_question(history, subject, wait.location)
    assert subject.parent is not None
    # Whatever the code did about the failure, a person has now said what really happened.
    for effect in subject.lineage():
        if effect.binding and effect.outcome:
            journal.append(Stopped(effect.number, "cut_off"))
    if opened := subject.parent.find(call.identity):
        return opened
    stored = {name: journal.pack(json) for name, json in question.as_input().items()}
    journal.append(Started(len(history.effects), call.kind, call.name, subject.parent.number, call.key, input=stored))
    return history.effects[-1]
