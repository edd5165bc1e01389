"""What runs by a bare name, and the skills that come with Stopline."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from stopline.agents.catalog import load_profile, profiles
from stopline.cli.report import Report
from stopline.cli.text import table
from stopline.errors import StoplineError, near
from stopline.errors.render import relative
from stopline.runs import loading
from stopline.runs.history import History
from stopline.runs.stores import Store
from stopline.runs.target import Target
from stopline.workflows.library import named_workflows, summary_of


def find_target(typed: str) -> Target[Any]:
    """A bare name is a named workflow, else a profile of the agent catalog, else a module."""
    if any(mark in typed for mark in ":/."):
        return loading.load_target(typed)
    if path := named_workflows().get(typed):
        return loading.target_at(path, "", "", preferred=typed.replace("-", "_"))
    if typed in (known := profiles()):
        return load_profile(typed)
    try:
        return loading.load_target(typed)
    except StoplineError as error:
        if error.code != "target_not_found" or Path(f"{typed}.py").exists():
            raise
        hint = near(typed, [*named_workflows(), *known])
        raise StoplineError(
            error.code, f"No workflow, profile or module is named {typed!r}.{hint}", fix="See: stopline list"
        ) from None


def target_of(store: Store, history: History) -> Target[Any]:
    origin = loading.origin_of(history)
    if origin.profile:
        loading.move_to(store, origin)
        return load_profile(origin.profile)
    return loading.recorded_target(store, history)


def list_(args: Namespace, report: Report) -> int:
    """List the workflows and agents that run by name, without running any."""
    rows = [("workflow", name, summary_of(path), str(path)) for name, path in named_workflows().items()]
    rows += [("agent", name, profile.description, profile.path) for name, profile in profiles().items()]
    if report.as_json:
        report.data([dict(zip(("type", "name", "description", "path"), row, strict=True)) for row in rows])
    else:
        report.result(
            table([(name, kind, " ".join(about.split()), relative(path)) for kind, name, about, path in rows])
        )
    return 0


def skills(args: Namespace, report: Report) -> int:
    """Install the skills that teach a coding agent to write and operate workflows."""
    copies = {
        args.to / source.parent.name / source.name: source.read_bytes()
        for source in sorted(Path(__file__).with_name("skills").glob("*/SKILL.md"))
    }
    try:
        if not args.force and (
            edited := [path for path, text in copies.items() if path.exists() and path.read_bytes() != text]
        ):
            raise StoplineError("file_not_written", f"{edited[0]} exists, and differs", fix="Replace it with --force.")
        for path, text in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
    except OSError as error:
        raise StoplineError(
            "file_not_written", f"A skill cannot be written: {error}", fix="Choose another folder with --to."
        ) from None
    report.data(list(map(str, copies))) if report.as_json else report.result("\n".join(map(str, copies)))
    return 0
