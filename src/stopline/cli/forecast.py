"""A dry run, as `resume --dry-run` prints it."""

from typing import Any

from stopline.cli.report import Report, describe, document
from stopline.cli.text import as_call, table
from stopline.diagnose.dry_run import Forecast
from stopline.errors.redaction import Redactor
from stopline.errors.render import clip, printable, render
from stopline.runs.effects import Effect
from stopline.runs.run import Run

_MOST_LISTED = 50


def tell(report: Report, real: Run[Any], forecast: Forecast) -> None:
    copy, redactor = forecast.run, Redactor()

    def step(effect: Effect) -> dict[str, Any]:
        start = effect.start
        is_recorded = effect.number < len(real.journal.effects)  # a new call's id is not settled until it is made
        facts = {
            "id": effect.id if is_recorded else None,
            "kind": start.kind,
            "name": start.name,
            "label": start.label or None,
        }
        arguments = copy.journal.arguments(effect) if start.kind == "tool" else None
        return redactor.data(
            facts
            | {"agent": effect.run.start.label or effect.run.start.name, "risk": start.risk, "arguments": arguments}
        )

    lists = {name: list(map(step, getattr(forecast, name))) for name in ("reused", "would_run", "not_reached")}
    if report.as_json:
        then = {
            "would_wait": [wait.to_dict() for wait in copy.pending],
            "would_fail": copy.error and copy.error.to_dict(),
        }
        return report.data(document(real) | {"dry_run": True} | lists | then)
    titles = {
        "reused": "Would be reused",
        "would_run": "Would run first",
        "not_reached": "Finished, but not reached by then",
    }
    parts = [f"A dry run of {real.id}. Nothing was called or recorded."]
    parts += [f"{titles[name]} ({len(steps)}):\n{_listed(steps)}" for name, steps in lists.items() if steps]
    parts += [f"Would wait for {describe(wait)}" for wait in copy.pending]
    if copy.error:
        parts.append(f"Would fail:\n{render(copy.error)}")
    elif copy.status == "completed":
        parts.append("Would complete.")
    return report.result(printable("\n\n".join(parts)))


def _listed(steps: list[dict[str, Any]]) -> str:
    def what(step: dict[str, Any]) -> str:
        if step["kind"] == "tool":
            return clip(as_call(step["name"], step["arguments"]), 120) + (
                f"  [{step['risk']}]" if step["risk"] != "read_only" else ""
            )
        return f"{step['label']}, for {step['agent']}" if step["kind"] == "model" else step["label"] or step["name"]

    more = f"\n  and {len(steps) - _MOST_LISTED} more" if len(steps) > _MOST_LISTED else ""
    return table([(f"  {step['id'] or 'new'}", step["kind"], what(step)) for step in steps[:_MOST_LISTED]]) + more
