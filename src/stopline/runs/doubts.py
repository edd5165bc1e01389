"""The two questions that only a person can answer: did that call act, and is this call that one?"""

import re
from collections.abc import Mapping
from typing import Any

from stopline.errors import Location
from stopline.errors.redaction import redact_data
from stopline.errors.render import clip
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Failed
from stopline.runs.history import History
from stopline.runs.scope import Call, Scope
from stopline.runs.values import decode, encode
from stopline.runs.waiting import wait_for_answer
from stopline.runs.waits import Answer, Wait

CLOCK_OR_ID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?[0-9a-f]{4}|\d{4}-\d\d-\d\d[T ]\d\d|\d{10}|0\.\d{9}", re.I)


async def ask_outcome(scope: Scope, subject: Effect, location: Location | None) -> tuple[Answer, Effect]:
    """Wait to be told what became of a call that may have acted."""
    history = scope.drive.journal.history
    call, wait = outcome_question(history, subject, location)
    assert subject.parent is not None
    call.recorded = subject.parent.find(call.identity)
    # The wait stands beside its subject, so that it is the same wait whichever later call runs into it.
    if call.recorded is None and subject.parent is not scope.effect and not _cannot_wait(scope):
        call.input = wait.as_input()
        call.recorded = Scope(scope.drive, subject.parent, None).start(call)
    return await wait_for_answer(scope, call, wait)


def outcome_question(history: History, subject: Effect, location: Location | None) -> tuple[Call, Wait]:
    start = subject.start
    if subject.is_sealed or not (subject.children or subject.is_run):
        what = subject.outcome.failure.message if isinstance(subject.outcome, Failed) else f"{start.name} was cut off"
        message = f"{what}. It may have acted"
    else:
        message = f"{start.name} did not finish, but had made a call that cannot be repeated"
    wait = Wait(
        kind="unknown_outcome",
        tool=start.name,
        arguments=history.arguments(subject),
        label=start.label or None,
        location=location,
        recorded=_describe(history, subject),
        code="unsafe_once_incomplete_effect" if start.idempotency == "unsafe_once" else "outcome_unknown",
        message=message,
    )
    return Call("unknown_outcome", start.name, f"{subject.number}.{subject.tries * subject.is_sealed}"), wait


async def rule_out_divergence(scope: Scope, call: Call) -> None:
    """Return once a new call with side effects cannot be a recorded one in disguise, or a person has said so."""
    replay, history = scope.drive.replay, scope.drive.journal.history
    question = Call("divergence", call.name, call.key, occurrence=call.occurrence)
    question.recorded = scope.effect.find(question.identity)
    if (question.recorded and question.recorded.outcome) or not replay.rivals(call.name) or _is_redone(scope, call):
        return
    await scope.drive.order.standstill(scope.effect, until=lambda: not replay.actions)
    if rivals := replay.rivals(call.name):
        shown = {history.arguments(wait).get("recorded", {}).get("id") for wait in scope.drive.order.parked}
        rival = next((rival for rival in rivals if rival.id not in shown), rivals[0])
        arguments = {name: decode(json) for name, json in call.input.items()}
        if rival.start.name == call.name:
            change = describe_change(history.arguments(rival), arguments)
        else:
            change = f"the journal has {rival.start.name}, which the code has not come to"
        wait = Wait(
            kind="divergence",
            tool=call.name,
            arguments=arguments,
            label=call.label or None,
            location=call.location,
            recorded=_describe(history, rival),
            code="replay_diverged",
            message=f"{call.name} may repeat a call that was already made: {change}",
        )
        await wait_for_answer(scope, question, wait)


def describe_change(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """The fields that differ, with a hint if they look like a time or a random id."""
    names = [name for name in {**recorded, **current} if recorded.get(name, ...) != current.get(name, ...)]
    if not names:
        return "the arguments are the same, but it is made from another place"
    before, after = (_show(redact_data(arguments), names) for arguments in (recorded, current))
    hint = ". That looks like a time or an id: take it from stopline.now(), stopline.random() or stopline.uuid()"
    return f"recorded {before}, now {after}" + (hint if CLOCK_OR_ID.search(before + after) else "")


def _show(arguments: Mapping[str, Any], names: list[str]) -> str:
    shown = (
        f"{name}={clip(encode(arguments[name]).decode(), 120)}" if name in arguments else f"no {name}" for name in names
    )
    return " ".join(shown)


def _describe(history: History, effect: Effect) -> dict[str, Any]:
    facts = {"id": effect.id, "tool": effect.start.name, "arguments": history.arguments(effect)}
    return facts | {"result": decode(history.result(effect))} if isinstance(effect.outcome, Completed) else facts


def _cannot_wait(scope: Scope) -> bool:
    return any(effect.is_sealed for effect in scope.effect.lineage())


def _is_redone(scope: Scope, call: Call) -> bool:
    """Someone has asked for this very call, or one around it, to be made again."""
    places = [(scope.effect, call.identity), *((e.parent, e.identity) for e in scope.effect.lineage() if e.parent)]
    return any(old.discarded == "redo" for parent, identity in places for old in parent.namesakes(identity))
