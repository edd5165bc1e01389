"""The commands that start a run, or take one further."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import msgspec

from stopline.cli import forecast
from stopline.cli.driving import Driver, user_name
from stopline.cli.library import find_target, target_of
from stopline.cli.lookup import find_run
from stopline.cli.report import EXIT_CODES, Report
from stopline.diagnose.dry_run import dry_run
from stopline.errors import StoplineError
from stopline.runs import control
from stopline.runs.answers import answerable, not_pending
from stopline.runs.entries import WaitKind
from stopline.runs.guards import AXES, Budget
from stopline.runs.history import is_over, root_id
from stopline.runs.home import home
from stopline.runs.launch import check_id
from stopline.runs.run import Run
from stopline.runs.stores import Store, open_store
from stopline.runs.target import Input, Target
from stopline.runs.values import decode
from stopline.runs.waits import Answer, Wait


def run(args: Namespace, report: Report) -> int:
    """Start an agent or a workflow."""
    target, given = target_and_input(args)
    options = run_options(args, target)
    return Driver(target, open_store(), options, report).start(given, args.id)


def resume(args: Namespace, report: Report) -> int:
    """Go on with a run that failed, waits or was interrupted."""
    store, found = _root(args, report)
    if is_over(found.effect) and not args.redo and not args.dry_run:
        return report.outcome(found)  # which needs none of its code
    return _go_on(args, report, store, found, [])


def approve(args: Namespace, report: Report) -> int:
    """Allow a tool call, and go on."""
    return _settle(args, report, "approval", lambda wait, who: wait.approve(reason=args.reason, reviewer=who))


def deny(args: Namespace, report: Report) -> int:
    """Refuse a tool call, which ends the agent's turn."""
    return _settle(args, report, "approval", lambda wait, who: wait.deny(args.reason, reviewer=who, go_on=args.go_on))


def answer(args: Namespace, report: Report) -> int:
    """Answer a question, and go on."""
    if args.text is None and not args.decline:  # one word is the answer, not an id
        args.wait, args.text = None, args.wait
    if (args.text is None) != args.decline:
        raise StoplineError("invalid_usage", "Give the answer or --decline")
    return _settle(
        args,
        report,
        "question",
        lambda wait, who: wait.decline(reviewer=who) if args.decline else wait.answer(args.text, reviewer=who),
    )


def resolve(args: Namespace, report: Report) -> int:
    """Settle a call that may have acted, or that may repeat a recorded one, and go on."""
    verdict: dict[str, Any] = {name: getattr(args, name) for name in ("retry", "fail", "same", "new")}
    if args.result is not None:
        verdict["result"] = _json(args.result, "--result")
        if args.all:
            raise StoplineError("invalid_usage", "--result is the result of one call, so it cannot go with --all")
    kind = "divergence" if args.same or args.new else "unknown_outcome"
    return _settle(args, report, kind, lambda wait, who: wait.resolve(**verdict, reason=args.reason, reviewer=who))


def cancel(args: Namespace, report: Report) -> int:
    """Stop a run for good."""
    stopped = asyncio.run(control.cancel(find_run(args.run)[1]))
    if report.as_json:
        return report.outcome(stopped)
    others = {
        "completed": "had already completed",
        "running": "has been asked to stop, and its process has not done so yet",
    }
    report.say(
        f"{stopped.error.message}."
        if stopped.error
        else f"Run {stopped.id} {others.get(stopped.status, stopped.status)}."
    )
    return EXIT_CODES.get(stopped.status, 1)


def target_and_input(args: Namespace) -> tuple[Target[Any], Input]:
    data = None if args.input is None else _json(args.input, "--input")
    text = _read_stdin() if args.text == "-" else args.text
    if text is not None and text.encode(errors="replace").decode() != text:
        raise StoplineError("invalid_input", "The input is not UTF-8 text", fix="Set the terminal's encoding to UTF-8.")
    target = find_target(args.target)
    return target, target.parse_input(text, data)


def _settle(args: Namespace, report: Report, kind: WaitKind, respond: Callable[[Wait, str | None], Answer]) -> int:
    store, found = _root(args, report)
    if found.status == "running":
        with control.claimed(store, found.id):  # raises, unless it has just stopped
            found = control.read(store, found.id)
    everything = getattr(args, "all", False)
    if args.wait and everything:
        raise StoplineError("invalid_usage", "Give an id or --all, not both")
    waits = answerable(found.journal)
    if args.wait:  # a call in doubt also goes by its own id
        waits = [
            w
            for w in waits
            if args.wait == w.id or (w.kind == "unknown_outcome" and w.recorded and args.wait == w.recorded["id"])
        ]
    else:
        waits = [wait for wait in waits if wait.kind == kind]
    if not waits:
        error = not_pending(found.journal, args.wait)
        error.run_id = found.id
        raise error
    if len(waits) > 1 and not everything:
        listed = ", ".join(f"{wait.id} ({wait.tool or wait.question})" for wait in waits)
        fix = "Add the id of one" + (", or --all." if hasattr(args, "all") else ".")
        raise StoplineError("invalid_usage", f"Several are pending: {listed}", fix=fix, run_id=found.id)
    answers = [respond(wait, args.reviewer or user_name()) for wait in waits]
    if args.no_resume:
        return report.outcome(asyncio.run(control.answer(store, found.id, answers)))
    return _go_on(args, report, store, found, answers)


def _go_on(args: Namespace, report: Report, store: Store, found: Run[Any], answers: list[Answer]) -> int:
    if os.environ.get("STOPLINE_HOME"):
        os.environ["STOPLINE_HOME"] = home()  # it may be relative, and the working directory is about to change
    target = find_target(args.target) if args.target else target_of(store, found.journal)
    options, redo = run_options(args, target), getattr(args, "redo", None)
    if getattr(args, "dry_run", False):
        forecast.tell(report, found, asyncio.run(dry_run(target, store, found.id, options | {"redo": redo})))
        return 0
    return Driver(target, store, options, report).resume(found.id, answers, redo)


def _root(args: Namespace, report: Report) -> tuple[Store, Run[Any]]:
    store, run_id = find_run(args.run)
    report.store_url = store.url
    return store, control.read(store, root_id(run_id))


def run_options(args: Namespace, target: Target[Any]) -> dict[str, Any]:
    given = {
        name: getattr(args, name, None) for name in ("model", "max_turns", "max_tool_calls", "timeout", "workspace")
    }
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() - target.resume_options:
        raise StoplineError("invalid_usage", f"--{name.replace('_', '-')} does not apply to {target.name}")
    try:
        options |= {"budget": _budget(args.budget)} if getattr(args, "budget", None) else {}
        target.settings(options)
        if getattr(args, "id", None) is not None:
            check_id(args.id)
    except StoplineError as error:  # these were typed, so they are no fault of the author's
        raise StoplineError("invalid_usage", error.message, fix=error.failure.fix) from None
    return options


def _budget(settings: list[str]) -> Budget:
    axes: dict[str, Any] = {}
    for setting in settings:
        axis, _, amount = setting.partition("=")
        try:
            if axis not in AXES:
                raise ValueError(axis)
            axes[axis] = amount if amount == "unbounded" else int(amount) if amount.isdigit() else float(amount)
        except ValueError:
            message = f"--budget takes AXIS=NUMBER or AXIS=unbounded, not {setting!r}. The axes: {', '.join(AXES)}"
            raise StoplineError("invalid_usage", message) from None
    return Budget(**axes)


def _json(text: str, option: str) -> Any:
    try:
        return decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        fix = f"""Write JSON, quoted for the shell: {option} '{{"name": 1}}' or {option} '"some text"'"""
        raise StoplineError("invalid_usage", f"{option} is not JSON: {error}", fix=fix) from None


def _read_stdin() -> str:
    try:
        return (sys.stdin.buffer.read() if sys.stdin else b"").decode("utf-8-sig").replace("\r\n", "\n").strip("\n")
    except UnicodeDecodeError as error:
        raise StoplineError("invalid_input", f"The input is not UTF-8 text: {error}", fix="Save it as UTF-8.") from None
