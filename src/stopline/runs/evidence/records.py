"""The documents in a run's folder and the rows of the error index. Their camelCase names are a contract on disk."""

import shlex
from typing import Any

from stopline.errors import Failure, StoplineError
from stopline.errors.catalog import CATALOG, cause_of
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed
from stopline.runs.evidence.setbacks import Setback, one_line
from stopline.runs.history import History, status_of
from stopline.runs.timeline import given_to, timeline
from stopline.runs.values import decode
from stopline.runs.waits import iso_time, pending

Record = dict[str, Any]


def known(**facts: Any) -> Record:
    """Unknown facts are left out, never null."""
    return {name: value for name, value in facts.items() if value is not None}


def call_facts(effect: Effect, call_id: str) -> Record:
    start = effect.start
    agent = known(agent=start.name, executionMode="bare") if start.kind == "turn" else {}
    return {"callId": call_id, **agent, "label": start.label or start.name, "replayed": False}


def failure_facts(failure: Failure | None) -> Record:
    return known(message=failure.message, code=failure.code, failureCause=cause_of(failure.code)) if failure else {}


def usage_of(run: Effect) -> Record | None:
    if run.record is None or not run.record.meter.charges:
        return None
    usage = run.record.meter.usage()
    total = usage.input_tokens + usage.output_tokens
    return known(input=usage.input_tokens, output=usage.output_tokens, totalTokens=total, costTotal=usage.cost)


def model_of(run: Effect) -> str | None:
    calls = [child for group in (run.children or {}).values() for child in group if child.start.kind == "model"]
    return max(calls, key=lambda call: call.number).start.label if calls else None


def transcript(history: History, turn: Effect) -> list[Record]:
    """The input, then every model call, tool call and wait, with what went in and what came out."""
    return [{"kind": "input", **given_to(history, turn)}, *(known(**step) for step in timeline(history, turn))]


def call_result(history: History, effect: Effect, status: str, failure: Failure | None) -> Record:
    output = decode(history.result(effect)) if isinstance(effect.outcome, Completed) else None
    return known(
        status=status,
        reason=failure and failure.message,
        failureCause=failure and cause_of(failure.code),
        text=output if isinstance(output, str) else None,
        arguments=None if effect.is_run else history.arguments(effect),
        diagnostics=[_error(history, failure)] if failure else [],
        executedModel=model_of(effect),
    )


def run_result(history: History, run: Effect, failure: Failure | None, paths: Record) -> Record:
    assert run.record is not None
    status, options = status_of(run), run.record.options
    output = decode(history.result(run)) if status == "completed" else None
    parent = run.parent and run.parent.run.record
    budget = {axis.removeprefix("budget."): limit for axis, limit in options.items() if axis.startswith("budget.")}
    return known(
        runId=run.record.id,
        ok=status in ("completed", "waiting"),
        result=output,
        error=_error(history, failure) if failure and status == "failed" else None,
        disposition=known(status=status, reason=run.stopped if status == "cancelled" else None),
        pending=[wait.to_dict() for wait in pending(history, run)] if status == "waiting" else None,
        target=run.start.name,
        budget=known(**budget) or None,
        lineage=known(rootRunId=history.run_id, parentRunId=parent and parent.id, attempt=history.root.tries),
        childRuns=[
            child.record.id for child in run.descendants() if child.record and child.parent and child.parent.run is run
        ],
        failureDiagnostic=_diagnostic(history, run, failure, paths) if failure and status == "failed" else None,
    )


def index_row(setback: Setback, row_id: str, facts: Record) -> Record:
    effect, failure = setback.effect, setback.failure
    run = effect.parent.run if effect.parent and setback.event in ("agent_end", "error") else effect
    assert run.record is not None
    name = one_line(effect.start.label or effect.start.name)
    return known(
        schema="locus.error.v1",
        id=row_id,
        incidentId=failure.incident,
        ts=iso_time(setback.at),
        source=setback.source,
        event=setback.event,
        code=failure.code,
        owner=CATALOG[failure.code].owner,
        cause=cause_of(failure.code),
        message=one_line(failure.message),
        status=setback.status,
        workflow=run.start.name if run.start.kind == "workflow" else None,
        runId=run.record.id,
        agent=effect.start.name if effect.start.kind == "turn" else None,
        label=name if effect.start.kind != "workflow" else None,
        **facts,
    )


def _error(history: History, failure: Failure) -> Record:
    error = StoplineError.restore(failure, history.run_id).to_dict()
    return {name: value for name, value in error.items() if value}


def _diagnostic(history: History, run: Effect, failure: Failure, paths: Record) -> Record:
    owner, place, run_id = CATALOG[failure.code].owner, failure.location, shlex.quote(history.run_id)
    where = f" at {place.file}:{place.line}" if place else ""
    return known(
        code=failure.code,
        owner=owner,
        origin="script" if owner == "author" else "runtime",
        message=failure.message,
        workflow=run.start.name if run.start.kind == "workflow" else None,
        scriptPath=place and place.file,
        **paths,
        repairRequest=f"Run {run_id} failed with {failure.code}{where}. Read `stopline why {run_id}`, mend the cause "
        f"without changing the calls that finished, then run `stopline resume {run_id}`.",
    )
