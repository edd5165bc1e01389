"""The commands that find out what is wrong, and those that look after the store."""

import dataclasses
import json
import shlex
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from stopline.cli import acting
from stopline.cli.library import find_target
from stopline.cli.lookup import find_run
from stopline.cli.report import Report
from stopline.cli.text import ago, table
from stopline.cli.verdict import as_document, as_prose
from stopline.diagnose import explain as explanations
from stopline.diagnose import failures, inspection
from stopline.diagnose.doctor import examine
from stopline.diagnose.preflight import check
from stopline.diagnose.prune import Pruned
from stopline.diagnose.prune import prune as remove_old
from stopline.diagnose.repro import write_test
from stopline.diagnose.why import diagnose
from stopline.errors import Location, StoplineError, near
from stopline.errors.catalog import CATALOG, cause_of
from stopline.errors.redaction import redact_data
from stopline.errors.render import clip, place, printable, render
from stopline.runs import control
from stopline.runs.history import root_id
from stopline.runs.home import home
from stopline.runs.loading import origin_of
from stopline.runs.stores import Store, find_store


def why(args: Namespace, report: Report) -> int:
    """Say why a run failed, waits or stopped, and what to do next."""
    store, run_id = find_run(args.run) if args.run else _most_in_need()
    diagnosis = diagnose(control.read(store, run_id))
    report.data(as_document(diagnosis)) if report.as_json else report.result(printable(as_prose(diagnosis)))
    return 0


def explain(args: Namespace, report: Report) -> int:
    """Say what an error code means, or list them all."""
    code = args.code and args.code.lower().replace("-", "_")
    if report.as_json:
        report.data(explanations.entry(code) if code else [explanations.entry(code) for code in sorted(CATALOG)])
    elif code:
        report.result(explanations.as_text(code))
    else:
        report.result(table([(code, known.owner, known.meaning) for code, known in sorted(CATALOG.items())]))
    return 0


def errors(args: Namespace, report: Report) -> int:
    """List recent failures, grouped by cause."""
    if args.code:
        explanations.entry(args.code)  # a misspelt one would look like good news
    causes = set(map(cause_of, CATALOG))
    if args.cause and (cause := args.cause) not in causes:
        raise StoplineError(
            "invalid_usage", f"There is no cause {cause!r}.{near(cause, causes)}", fix="For a code, use --code."
        )
    if args.target and not args.target.isprintable():
        raise StoplineError("invalid_usage", f"{args.target!r} is not the name of an agent or workflow")
    equal = {name: value for name in ("code", "cause", "owner", "target") if (value := getattr(args, name))}
    equal |= {"run_id": root_id(find_run(args.run)[1])} if args.run else {}
    store, since = find_store(), _ago(args.since) if args.since else 0
    rows = store.failures(args.limit, since, equal, only_open=args.open) if store else []
    groups = redact_data(failures.group(rows))
    if report.as_json:
        report.data(groups)
        return 0
    if groups:
        report.result(printable("\n\n".join(map(_group, groups))))
    if len(rows) in (0, args.limit):
        report.say(
            f"\nThese are the latest {args.limit}. For more: --limit N" if rows else "There are no such failures."
        )
    return 0


def inspect(args: Namespace, report: Report) -> int:
    """Show what an agent or workflow is, without running it."""
    view = inspection.inspect(find_target(args.target))
    report.data(view) if report.as_json else report.result(printable(_definition(view)))
    return 0


def preflight(args: Namespace, report: Report) -> int:
    """Check an input and show the exact first prompt, without calling anything."""
    target, given = acting.target_and_input(args)
    found = check(target, given, acting.run_options(args, target))
    view = inspection.inspect(found)
    if report.as_json:
        report.data(view)
        return 0
    if request := view["request"]:
        report.result(printable(f"POST {request['url']}\n{_pretty(request['body'])}"))
    else:
        report.result(printable(_pretty(view["prompt"] or view["input"])))
    for warning in found.warnings:
        report.say("\n" + render(warning, "warning"))
    return 0


def repro(args: Namespace, report: Report) -> int:
    """Write an offline pytest file that fails as a run did."""
    store, run_id = find_run(args.run)
    history, target, project = control.load(store, root_id(run_id)), args.target, Path.cwd()
    if target is None:
        origin = origin_of(history)
        target, project = (
            f"{origin.module or origin.file}:{origin.variable}",
            (store.folder / origin.directory).resolve(),
        )
        project = project if project.is_dir() else Path.cwd()
    test, recording = write_test(history, target, project, args.out or project / "tests", force=args.force)
    if report.as_json:
        report.data({"run_id": history.run_id, "test": str(test), "recording": str(recording)})
    else:
        report.result(str(test))
        report.say(f"Its recording is {recording}. Secrets are masked, but read it before you commit it.")
    return 0


def doctor(args: Namespace, report: Report) -> int:
    """Check the keys, store, disk, error index and extras."""
    findings = redact_data([dataclasses.asdict(finding) for finding in examine(repair=args.fix)])
    is_well = all(finding["status"] != "problem" for finding in findings)
    if report.as_json:
        report.data({"ok": is_well, "checks": findings})
    else:
        rows: list[tuple[str, ...]] = []
        for finding in findings:
            rows.append((finding["status"], finding["check"], finding["message"]))
            rows += [("", "", f"help: {finding['fix']}")] if finding["fix"] else []
        report.result(table(rows))
    return 0 if is_well else 1


def prune(args: Namespace, report: Report) -> int:
    """Remove old runs that are over, with their evidence."""
    store, pruned = find_store(), Pruned([], [])
    if store:
        pruned = remove_old(store, home(), _ago(args.older_than), unfinished=args.unfinished, dry_run=args.dry_run)
    if report.as_json:
        report.data({**pruned._asdict(), "dry_run": args.dry_run})
        return 0
    if pruned.removed:
        report.result("\n".join(pruned.removed))
    reason = "that are running" if args.unfinished else "that can still go on (see --unfinished)"
    kept = f" Kept {len(pruned.kept)} {reason} or have a worktree." if pruned.kept else ""
    report.say(f"{'Would remove' if args.dry_run else 'Removed'} {len(pruned.removed)} of the old runs.{kept}")
    return 0


def _most_in_need() -> tuple[Store, str]:
    """The run that last failed, stopped or began to wait; or else the newest."""
    store = find_store()
    if store is None or not store.recent(1):
        raise StoplineError("run_not_found", "There are no runs yet")
    for limit in (20, -1):
        for summary in store.unfinished(limit):
            if control.live_status(store, summary) != "running":
                return store, summary.id
    return store, store.recent(1)[0].id


def _ago(seconds: float) -> int:
    return max(0, int((time.time() - seconds) * 1000))


def _group(facts: dict[str, Any]) -> str:
    where = f" at {place(Location(**facts['location'])).rpartition(':')[0]}" if facts["location"] else ""
    states = ", ".join(f"{facts[state]} {state}" for state in failures.STATES if facts[state])
    run = next((run for run in facts["runs"] if run["state"] == "open"), facts["runs"][0])
    return (
        f"{facts['count']} x {facts['code']} in {facts['target']}{where}\n"
        f"    {clip(facts['message'], 200)}\n"
        f"    {states}; last {ago(facts['last_at'])}; cause {facts['cause']}; owner {facts['owner']}\n"
        f"    stopline why {shlex.quote(run['run_id'])}"
    )


def _definition(view: dict[str, Any]) -> str:
    head = f"{view['type']} {view['name']}, at {place(Location(**view['location']))}"
    shown = {name: value for name, value in view.items() if value and name not in ("type", "name", "location", "tools")}
    parts = [
        head,
        table(
            [
                (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
                for name, value in shown.items()
            ]
        ),
    ]
    if tools := view.get("tools"):
        rows = [
            (
                f"{t['name']}({', '.join(t['parameters']['properties'])})",
                t["risk"],
                t["idempotency"],
                "asks" if t["approval"] else "",
                t["description"].partition("\n")[0],
            )
            for t in tools
        ]
        parts.append(table([("TOOL", "RISK", "IDEMPOTENCY", "APPROVAL", "DESCRIPTION"), *rows]))
    return "\n\n".join(parts)


def _pretty(data: object) -> str:
    return json.dumps(data, ensure_ascii=False, indent=2)
