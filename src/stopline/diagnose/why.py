"""Why a run stands where it does, what it has done to the world, and what to do next."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from stopline.errors import Failure, StoplineError, Trail
from stopline.errors.catalog import CATALOG
from stopline.runs.answers import answerable
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Failed
from stopline.runs.evidence import Evidence
from stopline.runs.evidence.setbacks import setback_at
from stopline.runs.history import History, is_over
from stopline.runs.home import home
from stopline.runs.launch import find_call
from stopline.runs.run import Run
from stopline.runs.waits import Wait

_COMMAND = re.compile(r"stopline (?:resume|resolve) \{run\}(?: --[a-z-]+(?: [A-Z]\S*| \w+=\S+)?)*")
_NEEDS_A_NEW_RUN = ("missing_input", "invalid_context")

Command = tuple[str, str]
"""A command line, and what it means."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    run: Run[Any]
    chain: list[StoplineError]
    """The root cause first, then each different error that it led to."""
    path: list[Effect]
    """From the run down to the call in which the trouble began."""
    finished: list[Effect]
    """Calls with side effects that completed."""
    in_doubt: list[Effect]
    """Calls with side effects that started, and may or may not have acted."""
    cut_off: list[Effect]
    """What was running when the run's process died."""
    earlier: list[StoplineError]
    """Other failures, of earlier attempts or that the code got over, the latest first."""
    is_bound: bool
    """A resume would raise the root cause again, because the code has acted on it."""
    evidence: dict[str, str]
    warnings: tuple[str, ...]
    commands: list[Command]


def diagnose(run: Run[Any]) -> Diagnosis:
    history, inside = run.journal, {run.effect, *run.effect.descendants()}
    failed = [
        entry for entry in history.entries if isinstance(entry, Failed) and history.effects[entry.effect] in inside
    ]
    subjects = (find_call(history, wait.recorded["id"]) for wait in run.pending if wait.code and wait.recorded)
    outcomes = (effect.outcome for effect in (run.effect, *subjects))  # a wait may be about a call that raised
    incident = next((outcome.failure.incident for outcome in outcomes if isinstance(outcome, Failed)), None)
    links = [entry for entry in failed if entry.failure.incident == incident]
    origin = history.effects[links[0].effect] if links else None
    calls = sorted(inside, key=lambda effect: effect.number)
    actions = [effect for effect in calls if effect.start.risk != "read_only" and not effect.did_nothing]
    unended = [e for e in calls if e.is_open and not e.stopped and not e.is_wait and not e.is_run]
    is_bound = not answerable(history) and any(history.effects[link.effect].binding for link in links)
    redo = (
        [(f"stopline resume {shlex.quote(history.run_id)} --redo {origin.id}", "if what came after it still holds")]
        if origin
        else []
    )
    evidence, trail = restore_evidence(run, incident)
    return Diagnosis(
        run=run,
        chain=_distinct(history, [link.failure for link in links]) or ([run.error] if run.error else []),
        path=[effect for effect in reversed(list(origin.lineage())) if effect in inside] if origin else [],
        finished=[effect for effect in actions if isinstance(effect.outcome, Completed)],
        in_doubt=[effect for effect in actions if not isinstance(effect.outcome, Completed)],
        cut_off=unended if run.status == "interrupted" else [],
        earlier=_earlier(history, failed, incident),
        is_bound=is_bound,
        evidence=evidence,
        warnings=trail.warnings,
        commands=[*next_commands(run), *redo] if is_bound else next_commands(run, links[0].failure if links else None),
    )


def restore_evidence(run: Run[Any], incident: str | None = None) -> tuple[dict[str, str], Trail]:
    """Write whatever the run's folder lacks, and return the paths that are worth opening."""
    history = run.journal
    has_folder = history.root.start.kind == "workflow" or any(setback_at(history, entry) for entry in history.entries)
    if not has_folder or run.status == "running":  # the folder of a running run is its driver's to write
        return {}, Trail()
    evidence = Evidence(home(), history)
    trail, chronicle = evidence.restore(), evidence.chronicle
    origin = chronicle.origins.get(incident or "", {})
    paths = {
        "call": origin.get("resultPath"),
        "transcript": origin.get("transcriptPath"),
        "journal": f"{chronicle.runtime}/journal.ndjson",
        "result": f"{chronicle.runtime}/result.json",
        "index": evidence.index_path,
    }
    return {name: str(path) for name, path in paths.items() if path and os.path.exists(path)}, trail  # noqa: PTH110


def next_commands(run: Run[Any], cause: Failure | None = None) -> list[Command]:
    history, name = run.journal, shlex.quote(run.journal.run_id)
    if is_over(history.root) or run.status == "running" or (cause and cause.code in _NEEDS_A_NEW_RUN):
        return []
    waits = run.pending if run.status == "waiting" else answerable(history)
    commands = [command for wait in waits for command in commands_for(wait, name)]
    advised = _COMMAND.search(cause.fix or CATALOG[cause.code].fix) if cause else None
    if advised and "resume" in advised[0] and advised[0] != "stopline resume {run}":
        return [*commands, (advised[0].replace("{run}", name), "")]  # a limit has to be raised in any case
    return commands or [(f"stopline resume {name}", "after mending the cause" if cause else "")]


def commands_for(wait: Wait, run: str) -> list[Command]:
    which = f"{run} {wait.id}"
    commands = {
        "approval": [(f"approve {which}", ""), (f"deny {which}", "add --continue to tell the model and go on")],
        "question": [(f"answer {which} TEXT", "")],
        "unknown_outcome": [
            (f"resolve {which} --result JSON", f"{wait.tool} acted, with this result"),
            (f"resolve {which} --retry", "make the call again"),
            (f"resolve {which} --fail", "it did not act; go on without it"),
        ],
        "divergence": [
            (f"resolve {which} --same", "reuse the recorded call"),
            (f"resolve {which} --new", "make this one too"),
        ],
        "timer": [(f"resume {run}", "when it is due")],
    }[wait.kind]
    return [(f"stopline {command}", meaning) for command, meaning in commands]


def _distinct(history: History, failures: list[Failure]) -> list[StoplineError]:
    unique = {(failure.code, failure.message): failure for failure in failures}
    return [StoplineError.restore(failure, history.run_id) for failure in unique.values()]


def _earlier(history: History, failed: list[Failed], incident: str | None) -> list[StoplineError]:
    """Retries of a model call count too: the first reason is often the real one."""
    first: dict[str, Failure] = {}
    for entry in failed:
        if not entry.final and entry.failure.incident != incident:
            first.setdefault(entry.failure.incident, entry.failure)
    current = {(e.failure.code, e.failure.message) for e in failed if e.failure.incident == incident}
    return _distinct(
        history, [failure for failure in reversed(first.values()) if (failure.code, failure.message) not in current]
    )
