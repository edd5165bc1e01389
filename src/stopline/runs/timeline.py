"""A run's effects as a list for people to read: each one once, with how it ended."""

from typing import Any, cast

from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Failed
from stopline.runs.history import History
from stopline.runs.usage import price
from stopline.runs.values import decode
from stopline.runs.waits import iso_time


def timeline(history: History, run: Effect) -> list[dict[str, Any]]:
    """JSON data in the order of starting, with each effect followed by those inside it. It is not redacted."""
    steps: list[dict[str, Any]] = []

    def add_children(parent: Effect, depth: int) -> None:
        for child in sorted(parent.each_child(), key=lambda child: child.number):
            steps.append(step_of(history, child) | {"depth": depth})
            add_children(child, depth + 1)

    add_children(run, 0)
    return steps


def given_to(history: History, run: Effect) -> dict[str, Any]:
    """A run's input. Of an agent's context, which is for tools alone, only the names are shown."""
    given = history.arguments(run)
    if run.start.kind == "turn" and "context" in given:
        context = given.pop("context")
        given["context_keys"] = list(cast("dict[str, Any]", context)) if isinstance(context, dict) else []
    return given


def step_of(history: History, effect: Effect) -> dict[str, Any]:
    start, outcome = effect.start, effect.outcome
    charge = outcome and outcome.charge
    return {
        "id": effect.id,
        "kind": start.kind,
        "name": start.name,
        "label": start.label or None,
        "run_id": effect.record and effect.record.id,
        "status": _status(effect),
        "tries": effect.tries,
        "started_at": iso_time(start.at),
        "duration_ms": outcome and outcome.at - start.at,
        "arguments": history.arguments(effect),
        "result": decode(history.result(effect)) if isinstance(outcome, Completed) else None,
        "error": {"code": outcome.failure.code, "message": outcome.failure.message}
        if isinstance(outcome, Failed)
        else None,
        "input_tokens": charge and charge.input,
        "output_tokens": charge and charge.output,
        "cost": charge and price(charge, start.at / 1000),
    }


def _status(effect: Effect) -> str:
    if effect.discarded:
        return "discarded" if effect.discarded == "ask_again" else effect.discarded
    if effect.outcome:
        return "completed" if isinstance(effect.outcome, Completed) else "refused" if effect.is_refused else "failed"
    if effect.is_wait:
        return "waiting"
    if effect.stopped == "cut_off" and effect.may_have_acted:
        return "outcome_unknown"
    return effect.stopped or "no_result"
