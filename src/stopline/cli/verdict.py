"""A diagnosis, as `why` prints it."""

import linecache
import textwrap
from pathlib import Path
from typing import Any

from stopline.cli.report import describe, document
from stopline.cli.text import ago, as_call, as_commands, brief, table
from stopline.diagnose.why import Diagnosis
from stopline.errors import StoplineError
from stopline.errors.redaction import Redactor, redact
from stopline.errors.render import clip, relative, render
from stopline.runs.effects import Effect
from stopline.runs.timeline import step_of
from stopline.runs.waits import iso_time

_MOST_LISTED = 20
_STATES = {
    "failed": "failed",
    "waiting": "began to wait",
    "interrupted": "was interrupted: its process died. It last made progress",
    "cancelled": "was cancelled",
    "completed": "completed",
    "running": "is running. It last made progress",
}
_BOUND = (
    "A call with side effects started after this failure, so a resume raises it again instead of taking another path.\n"
    "Handle it in the code and resume, or make the call again on purpose."
)


def as_document(diagnosis: Diagnosis) -> dict[str, Any]:
    """The run's usual document, in which `error` is the root cause."""
    history = diagnosis.run.journal

    def steps(effects: list[Effect]) -> list[dict[str, Any]]:
        return [step_of(history, effect) for effect in effects]

    usual = document(diagnosis.run)
    facts = {
        "output": usual["output"],
        "error": diagnosis.chain[0].to_dict() if diagnosis.chain else None,
        "led_to": [error.to_dict() for error in diagnosis.chain[1:]],
        "path": [
            {
                "id": e.id,
                "kind": e.start.kind,
                "name": e.start.name,
                "run_id": e.record and e.record.id,
                "tries": e.tries,
            }
            for e in diagnosis.path
        ],
        "side_effects": {"finished": steps(diagnosis.finished), "in_doubt": steps(diagnosis.in_doubt)},
        "cut_off": steps(diagnosis.cut_off),
        "earlier": [error.to_dict() for error in diagnosis.earlier[:_MOST_LISTED]],
        "raised_again_on_resume": diagnosis.is_bound,
        "evidence": diagnosis.evidence,
        "warnings": diagnosis.warnings,
        "next": [command for command, _ in diagnosis.commands],
    }
    return usual | Redactor().data(facts)


def as_prose(diagnosis: Diagnosis) -> str:
    run, redactor = diagnosis.run, Redactor()
    history, start = run.journal, run.effect.start

    def listed(effects: list[Effect]) -> str:
        more = (
            f"\n  and {len(effects) - _MOST_LISTED} earlier; see stopline show" if len(effects) > _MOST_LISTED else ""
        )
        return (
            table([_row(effect, redactor.data(step_of(history, effect))) for effect in effects[-_MOST_LISTED:]]) + more
        )

    attempt = f", on attempt {run.effect.tries}" if run.effect.tries > 1 else ""
    parts = [f"Run {run.id} of {start.name} {_STATES[run.status]} {ago(iso_time(history.entries[-1].at))}{attempt}."]
    for position, error in enumerate(diagnosis.chain):
        parts.append(("That led to:\n" if position else "") + _error(error, redactor))
    parts += [describe(wait) for wait in run.pending]
    trace = diagnosis.chain[0].failure.traceback if diagnosis.chain else None
    trace = trace and trace.replace(f'File "{Path.cwd()}/', 'File "')
    sections = {
        "Where": "  " + " → ".join(map(_place, diagnosis.path)) if len(diagnosis.path) > 1 else "",
        "Original exception": textwrap.indent(redactor.text(trace or "").rstrip(), "  "),
        "Running when it died": listed(diagnosis.cut_off) if diagnosis.cut_off else "",
        "Side effects that finished": listed(diagnosis.finished) if diagnosis.finished else "  none",
        "Side effects in doubt" if run.status != "running" else "Side effects under way": listed(diagnosis.in_doubt)
        if diagnosis.in_doubt
        else "",
        "Other failures in this run": table(
            [(f"  {e.code}", clip(" ".join(redactor.text(e.message).split()), 150)) for e in diagnosis.earlier[:5]]
        ),
        "Evidence": table(
            [
                *((f"  {name}", relative(path)) for name, path in diagnosis.evidence.items()),
                *(("  warning", text) for text in diagnosis.warnings),
            ]
        ),
        "Next": textwrap.indent(_BOUND + "\n", "  ") * diagnosis.is_bound + as_commands(diagnosis.commands),
    }
    return "\n\n".join([*parts, *(f"{title}:\n{body}" for title, body in sections.items() if body)])


def _error(error: StoplineError, redactor: Redactor) -> str:
    place, then = error.location, error.failure.source
    has_changed = place and then and not redact(linecache.getline(place.file, place.line)).startswith(then)
    return redactor.text(render(error)) + (
        "\n   = note: that is the line as it was then; the file has changed" if has_changed else ""
    )


def _place(effect: Effect) -> str:
    name = redact(effect.start.label or effect.start.name)
    tries = f", {effect.tries} tries" if effect.tries > 1 and not effect.is_run else ""
    return f"{name} (run {effect.record.id})" if effect.record else f"{name} ({effect.id}{tries})"


def _row(effect: Effect, step: dict[str, Any]) -> tuple[str, str]:
    call = (
        clip(as_call(step["name"], step["arguments"]), 120) if step["kind"] == "tool" else step["label"] or step["name"]
    )
    if step["status"] == "completed":
        return f"  {step['id']}", f"{call} → {brief(step['result'])}"
    what = (
        "raised" if step["error"] else "could not be stopped" if step["status"] == "still_running" else "has no result"
    )
    return f"  {step['id']}", f"{call} {what}; " + (
        "it is not repeated unasked" if effect.is_unrepeatable else "it is safe to repeat"
    )
