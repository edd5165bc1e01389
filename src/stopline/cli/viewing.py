"""The commands that only read."""

import json
import textwrap
from argparse import Namespace
from typing import Any

from stopline.cli.lookup import find_run
from stopline.cli.report import Report, advice, document, usage_line
from stopline.cli.text import as_call, brief, local, table
from stopline.diagnose.inspection import inspect
from stopline.diagnose.why import restore_evidence
from stopline.errors.redaction import redact
from stopline.errors.render import clip, printable
from stopline.runs import control
from stopline.runs.run import Run
from stopline.runs.stores import Store, Summary, find_store
from stopline.runs.waits import iso_time

_WIDTH = 100


def runs(args: Namespace, report: Report) -> int:
    """List runs, the newest first."""
    store = find_store()
    rows = [_row(store, summary) for summary in _summaries(store, args.status, args.limit)] if store else []
    rows = [row for row in rows if args.status in (None, row["status"])][: args.limit]
    if report.as_json:
        report.data(rows)
    elif rows:
        cells = [
            (row["run_id"], row["status"], row["target"], local(row["created_at"]), row["code"] or "") for row in rows
        ]
        report.result(table([("RUN", "STATUS", "TARGET", "STARTED", "ERROR"), *cells]))
    else:
        report.say("There are no runs" + (f" that are {args.status}." if args.status else " yet."))
    return 0


def show(args: Namespace, report: Report) -> int:
    """Show a run's calls, tokens and cost."""
    run = control.read(*find_run(args.run))
    view, (evidence, _) = inspect(run), restore_evidence(run)
    if report.as_json:
        usual = document(run)
        report.data(view | {"usage": usual["usage"], "pending": usual["pending"], "evidence": evidence})
    else:
        report.result(printable("\n\n".join(_sections(run, view, args.prompts))))
    return 0


def _summaries(store: Store, status: Any, limit: int) -> list[Summary]:
    """A run whose driver has died is still recorded as running."""
    running = store.recent(-1, status="running") if status in ("running", "interrupted", "cancelled") else []
    others = [] if status in ("running", "interrupted") else store.recent(limit, status=status)
    return sorted(running + others, key=lambda summary: -summary.created) if running else others


def _row(store: Store, summary: Summary) -> dict[str, Any]:
    return {
        "run_id": summary.id,
        "status": control.live_status(store, summary),
        "target": summary.name,
        "kind": summary.kind,
        "created_at": iso_time(summary.created),
        "updated_at": iso_time(summary.updated),
        "code": summary.code,
    }


def _sections(run: Run[Any], view: dict[str, Any], with_prompts: bool) -> list[str]:
    given, steps = view["input"], view["timeline"]
    start, resumes = run.effect.start, run.effect.tries - 1
    facts = [
        ("run", run.id),
        ("target", start.name),
        ("status", run.status),
        ("started", local(iso_time(start.at)) + (f", resumed {resumes} time{'s' * (resumes > 1)}" if resumes else "")),
        *((name, brief(value)) for name, value in given.items()),
        *([("usage", usage_line(run.usage))] if run.usage.requests else []),
    ]
    sections = [table(facts), *([table([_cells(step) for step in steps])] if steps else [])]
    sections += [_in_full(step) for step in steps if with_prompts]
    if run.status != "completed":
        return [*sections, redact(advice(run))]
    output = view["output"]
    return [*sections, output if isinstance(output, str) else json.dumps(output, ensure_ascii=False, indent=2)]


def _in_full(step: dict[str, Any]) -> str:
    facts = {**step["arguments"], **{name: step[name] for name in ("result", "error") if step[name] is not None}}
    lines = (
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in facts.items()
    )
    return f"{step['id']} {step['label'] or step['name']}\n" + textwrap.indent("\n".join(lines), "    ")


def _cells(step: dict[str, Any]) -> tuple[str, ...]:
    result, name = step["result"], step["label"] or step["name"]
    if step["kind"] == "model":
        parts: list[dict[str, Any]] = result["content"] if result else []
        calls = ", ".join(part["name"] for part in parts if part["type"] == "tool_call")
        said = f"calls {calls}" if calls else brief("".join(part.get("text", "") for part in parts))
        what = f"{name} → {said}" if result else name
    elif step["id"].startswith("w"):
        answer = result and " ".join(
            filter(None, (result["verdict"], result.get("reviewer") and f"by {result['reviewer']}"))
        )
        what = (step["arguments"].get("question") or name) + (f" → {answer}" if answer else "")
    else:
        what = clip(as_call(name, step["arguments"]), _WIDTH) + (
            f" → {brief(result)}" if step["status"] == "completed" else ""
        )
    if step["error"]:
        what += f" → {step['error']['code']}: {step['error']['message']}"
    tokens = f"{step['input_tokens']}+{step['output_tokens']} tokens" if step["input_tokens"] else ""
    took = "" if step["duration_ms"] is None else f"{step['duration_ms'] / 1000:.2f}s"
    status = step["status"] + (f" ({step['tries']} tries)" if step["tries"] > 1 else "")
    return (
        "  " * step["depth"] + step["id"],
        step["kind"],
        status,
        took,
        tokens,
        clip(" ".join(what.split()), 2 * _WIDTH),
    )
