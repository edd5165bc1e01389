"""The commands and their options."""

import argparse
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, get_args

from stopline.cli import acting, diagnosing, library, viewing
from stopline.cli.report import Report
from stopline.errors import StoplineError
from stopline.errors.catalog import Owner
from stopline.runs.history import Status

Command = Callable[[argparse.Namespace, Report], int]

_EPILOG = """RUN is a run's id, a unique part of one, or "last".
exit codes: 0 completed, 1 failed, 2 usage, 3 waiting, 4 a workflow returned ok: false, 130 cancelled"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StoplineError("invalid_usage", message, fix=f"See: {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("stopline", version("stopline"))
        parser.exit()


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="stopline",
        description="Run agents that stop at a fault, say why, and go on from there.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version")
    _add_json(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Command, *, run: bool = True) -> argparse.ArgumentParser:
        summary = command.__doc__
        added = commands.add_parser(command.__name__.rstrip("_"), help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(command=command)
        if run:
            added.add_argument("run", metavar="RUN", help='an id, a unique part of one, or "last"')
        _add_json(added)
        return added

    run = add(acting.run, run=False)
    _add_target(run)
    run.add_argument("--id", help="the run's id; the same id and input attach to that run")
    run.add_argument("--workspace", metavar="FOLDER", help="for a workflow's files, inside the project")
    _add_limits(run)

    runs = add(viewing.runs, run=False)
    runs.add_argument("--status", choices=get_args(Status), help="only runs with this status")
    runs.add_argument("--limit", type=count, default=20, metavar="N", help="at most this many (default 20)")

    add(viewing.show).add_argument("--prompts", action="store_true", help="also every prompt, reply and result in full")
    _add_resume(resume := add(acting.resume))
    resume.add_argument(
        "--dry-run", action="store_true", help="show what would be reused and what would run; call nothing"
    )
    resume.add_argument(
        "--redo", action="append", metavar="ID", help="discard a recorded call, so that it is made again"
    )

    approve, deny, answer, resolve = map(add, (acting.approve, acting.deny, acting.answer, acting.resolve))
    for settle in (approve, deny, answer, resolve):
        settle.add_argument("wait", metavar="ID", nargs="?", help="which wait, if there are several")
        settle.add_argument("--no-resume", action="store_true", help="only record it")
        settle.add_argument("--reviewer", metavar="NAME", help="who decided (default: your user name)")
        if settle is not answer:
            settle.add_argument("--all", action="store_true", help="every pending wait of this kind")
            settle.add_argument("--reason", metavar="TEXT", help="why")
    deny.add_argument("--continue", dest="go_on", action="store_true", help="tell the model, and let the turn go on")
    answer.add_argument("text", metavar="TEXT", nargs="?", help="the answer")
    answer.add_argument("--decline", action="store_true", help="give no answer, and go on")
    verdict = resolve.add_mutually_exclusive_group(required=True)
    verdict.add_argument("--result", metavar="JSON", help="the call acted, with this result")
    verdict.add_argument("--retry", action="store_true", help="make the call again")
    verdict.add_argument("--fail", action="store_true", help="the call did not act; go on without it")
    verdict.add_argument("--same", action="store_true", help="the new call is the recorded one; reuse its result")
    verdict.add_argument("--new", action="store_true", help="the new call is another one; make it")
    for settle in (approve, deny, answer, resolve):
        _add_resume(settle)

    add(acting.cancel)
    add(library.list_, run=False)
    skills = add(library.skills, run=False)
    skills.add_argument("action", choices=["install"])
    skills.add_argument(
        "--to", type=Path, default=Path(".agents/skills"), metavar="FOLDER", help="default .agents/skills"
    )
    skills.add_argument("--force", action="store_true", help="replace copies that have been changed")
    _add_diagnosis(lambda command: add(command, run=False))
    # Parsed by the command's own parser, which unlike the top one takes options between its positional arguments.
    words = list(arguments)
    if wants_json(words):
        words.remove("--json")
    if words and words[0] in commands.choices:
        return commands.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def wants_json(arguments: Sequence[str]) -> bool:
    """Known before parsing, so that a usage error can be JSON too."""
    return "--json" in takewhile(lambda word: word != "--", arguments)


def _add_diagnosis(add: Callable[[Command], argparse.ArgumentParser]) -> None:
    add(diagnosing.why).add_argument("run", metavar="RUN", nargs="?", help="by default, the latest that is not over")
    add(diagnosing.explain).add_argument("code", metavar="CODE", nargs="?")

    errors = add(diagnosing.errors)
    for name in ("code", "cause", "target", "run"):
        errors.add_argument(f"--{name}", help=f"only failures with this {name}")
    errors.add_argument("--owner", choices=get_args(Owner), help="only failures with this owner")
    errors.add_argument("--since", type=duration, metavar="AGE", help="only the last 30m, 12h, 7d and so on")
    errors.add_argument("--open", action="store_true", help="only failures of runs that are not over")
    errors.add_argument("--limit", type=count, default=500, metavar="N", help="the latest so many (default 500)")

    _add_target(add(diagnosing.inspect), with_input=False)
    _add_target(preflight := add(diagnosing.preflight))
    preflight.add_argument("--model", metavar="PROVIDER:NAME")

    repro = add(diagnosing.repro)
    repro.add_argument("run", metavar="RUN")
    repro.add_argument("--out", type=Path, metavar="FOLDER", help="where to write (default: the project's tests/)")
    repro.add_argument("--target", help="app.py:name, if the run's code has moved or cannot be found")
    repro.add_argument("--force", action="store_true", help="replace an earlier test of this run")

    add(diagnosing.doctor).add_argument("--fix", action="store_true", help="mend what can be mended without loss")

    prune = add(diagnosing.prune)
    prune.add_argument(
        "--older-than", type=duration, default="30d", metavar="AGE", help="since its last change (default 30d)"
    )
    prune.add_argument("--unfinished", action="store_true", help="also runs that could still go on")
    prune.add_argument("--dry-run", action="store_true", help="only list them")


def _add_target(parser: argparse.ArgumentParser, *, with_input: bool = True) -> None:
    parser.add_argument("target", metavar="TARGET", help="app.py:name, package.module:name, or a name from `list`")
    if with_input:
        parser.add_argument("text", metavar="INPUT", nargs="?", help="the message, or - to read it from stdin")
        parser.add_argument(
            "--input", metavar="JSON", help='a workflow\'s arguments, or an agent\'s {"input", "context"}'
        )


def duration(text: str) -> float:
    """A bare number is refused: whoever types 30 and means days must not lose all but half a minute."""
    if not (match := re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?)([smhdw])", text)):
        raise argparse.ArgumentTypeError(f"{text!r} needs a number and a unit, as in 90s, 30m, 12h, 7d or 2w")
    return float(match[1] or 0) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2] or "s"]


def count(text: str) -> int:
    if not 0 < int(text) < 10**12:
        raise ValueError(text)
    return int(text)


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def _add_resume(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="app.py:name, if the run's code has moved or cannot be found")
    _add_limits(parser)


def _add_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model and limits, which hold for later resumes too")
    group.add_argument("--model", metavar="PROVIDER:NAME")
    group.add_argument("--max-turns", type=int, metavar="N", help="model calls")
    group.add_argument("--max-tool-calls", type=int, metavar="N")
    group.add_argument("--timeout", type=float, metavar="SECONDS", help="time spent waiting does not count")
    group.add_argument(
        "--budget",
        action="append",
        metavar="AXIS=AMOUNT",
        help="tokens, cost (dollars), runtime (seconds), concurrency, total_agents and others",
    )
