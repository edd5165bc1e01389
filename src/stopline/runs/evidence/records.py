"""The documents in a run's folder and the rows of the error index. Their camelCase names are a contract on disk."""

import shlex
from typing import Any

import msgspec

from stopline.errors import Failure, StoplineError
from stopline.errors.catalog import CATALOG, cause_of
from stopline.runs.artifacts import Artifact
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Tags
from stopline.runs.evidence.setbacks import Setback, one_line
from stopline.runs.guards import AXES, limit_of
from stopline.runs.history import History, is_ok, status_of
from stopline.runs.timeline import given_to, timeline
from stopline.runs.values import decode
from stopline.runs.waits import iso_time, pending

Record = dict[str, Any]

_ROW_FACTS = (
    "agent",
    "callId",
    "logicalCallId",
    "attempt",
    "resultPath",
    "transcriptPath",
    "journalPath",
    "evidenceWarning",
)


def known(**facts: Any) -> Record:
    """Unknown facts are left out, never null."""
    return {name: value for name, value in facts.items() if value is not None}


def call_facts(effect: Effect, tags: Tags | None = None) -> Record:
    start, tags = effect.start, effect.start.tags if tags is None else tags
    facts: Record = {"callId": effect.call_id, "label": start.label or start.name, "replayed": False, **tags}
    if start.kind != "turn":
        return facts | ({"callId": f"{effect.call_id}.{effect.tries}"} if effect.tries > 1 else {})
    is_named = effect.record is not None and "profile" in effect.record.options
    logical = {"logicalCallId": f"logical-{effect.turn_number:04}"} if "attempts" in tags else {}
    return {"agent": start.name, "executionMode": "named" if is_named else "bare", **logical, **facts}


def reference(artifact: Artifact) -> Record:
    return msgspec.to_builtins(artifact.reference)


def budget_of(run: Effect) -> Record:
    assert run.record is not None
    limits = {name: limit_of(run.record, axis) for axis, name in AXES.items()}
    return {
        name: "unbounded" if limit is None else round(limit * 1000) if name.endswith("Ms") else limit
        for name, limit in limits.items()
    }


def failure_facts(failure: Failure | None) -> Record:
    return known(message=failure.message, code=failure.code, failureCause=cause_of(failure.code)) if failure else {}


def usage_of(run: Effect) -> Record | None:
    if run.record is None or not run.record.meter.charges:
        return None
    usage = run.record.meter.usage()
    total = usage.input_tokens + usage.output_tokens
    return known(input=usage.input_tokens, output=usage.output_tokens, totalTokens=total, costTotal=usage.cost)


def model_of(run: Effect) -> str | None:
    calls = [child for child in run.each_child() if child.start.kind == "model"]
    return max(calls, key=lambda call: call.number).start.label if calls else None


def validation_of(turn: Effect, repairs: list[list[str]], failure: Failure | None) -> Record | None:
    """How a typed answer fared against its type, if the turn came to one."""
    is_invalid = failure is not None and failure.code == "invalid_result"
    if not (turn.record and turn.record.options.get("is_typed")) or (failure and not is_invalid):
        return None
    rejected = [*repairs, *([failure.details.get("problems", [])] if failure else [])]
    errors = [problem for problems in rejected for problem in problems]
    return {"status": "invalid" if is_invalid else "valid", "attempts": len(repairs) + 1, "errors": errors}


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
    status = status_of(run)
    output = decode(history.result(run)) if status == "completed" else None
    parent = run.parent and run.parent.run.record
    return known(
        runId=run.record.id,
        ok=is_ok(history, run),
        result=output,
        error=_error(history, failure) if failure and status == "failed" else None,
        disposition=known(status=status, reason=run.stopped if status == "cancelled" else None),
        pending=[wait.to_dict() for wait in pending(history, run)] if status == "waiting" else None,
        target=run.start.name,
        budget=budget_of(run),
        lineage=known(rootRunId=history.run_id, parentRunId=parent and parent.id, attempt=history.root.tries),
        childRuns=[
            child.record.id for child in run.descendants() if child.record and child.parent and child.parent.run is run
        ],
        failureDiagnostic=_diagnostic(history, run, failure, paths) if failure and status == "failed" else None,
    )


def row_head(failure: Failure, row_id: str, at: int, source: str, event: str) -> Record:
    """What every row of the error index has."""
    return {
        "schema": "locus.error.v1",
        "id": row_id,
        "incidentId": failure.incident,
        "ts": iso_time(at),
        "source": source,
        "event": event,
        "code": failure.code,
        "owner": CATALOG[failure.code].owner,
        "cause": cause_of(failure.code),
        "message": one_line(failure.message),
    }


def index_row(setback: Setback, row_id: str, facts: Record) -> Record:
    effect = setback.effect
    run = effect.parent.run if effect.parent and setback.event == "agent_end" else effect.run
    assert run.record is not None
    words = {name: one_line(facts[name]) for name in ("label", "title", "phase") if name in facts}
    return row_head(setback.failure, row_id, setback.at, setback.source, setback.event) | known(
        status=setback.status,
        workflow=run.start.name if run.start.kind == "workflow" else None,
        runId=run.record.id,
        **words,
        **{name: facts.get(name) for name in _ROW_FACTS},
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
