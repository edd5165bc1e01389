"""How a command says where a run stands: as one JSON document, or as a result and some advice."""

import json
import os
import shlex
import sys
from contextlib import suppress
from typing import Any

from stopline.cli.text import as_call, as_commands
from stopline.diagnose.why import commands_for
from stopline.errors import StoplineError
from stopline.errors.render import place, printable, render
from stopline.runs.control import get_run
from stopline.runs.run import Run
from stopline.runs.usage import Usage
from stopline.runs.values import decode
from stopline.runs.waits import Wait

EXIT_CODES = {"completed": 0, "failed": 1, "waiting": 3, "cancelled": 130}


class Report:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.store_url: str | None = None
        """Where to read the run that an error names."""
        self._out = 1

    def take_stdout(self) -> None:
        """Keep stdout for the result. What the user's code or its subprocesses print goes to stderr."""
        sys.stdout.flush()
        self._out = os.dup(1)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def result(self, text: str) -> None:
        """A terminal would obey control characters, so it is shown them. A pipe gets the text as it is."""
        data = ((printable(text) if os.isatty(self._out) else text) + "\n").encode(errors="backslashreplace")
        try:
            while data:
                data = data[os.write(self._out, data) :]
        except BrokenPipeError:  # as with `| head`
            return
        except OSError as error:
            self.as_json = False
            fix = "Nothing is lost: stopline show last"
            raise StoplineError(
                "file_not_written", f"The result cannot be written to stdout: {error}", fix=fix
            ) from None

    def data(self, document: object) -> None:
        self.result(json.dumps(document, indent=2 if os.isatty(self._out) else None))

    def say(self, text: str) -> None:
        if not self.as_json:
            print(printable(text), file=sys.stderr, flush=True)

    def outcome(self, run: Run[Any]) -> int:
        if self.as_json:
            self.data(document(run))
        elif run.status == "completed":
            output = output_of(run)
            self.result(output if isinstance(output, str) else json.dumps(output, ensure_ascii=False, indent=2))
        else:
            self.say(advice(run))
        for name, text in run.trail.notes():
            self.say(f"{name}: {text}")
        return 4 if run.status == "completed" and not run.ok else EXIT_CODES.get(run.status, 1)

    def error(self, error: StoplineError) -> int:
        if self.as_json:
            run = None
            with suppress(StoplineError):
                run = get_run(error.run_id, store=self.store_url) if error.run_id else None
            self.data(document(run) | {"error": error.to_dict()})
        else:
            trace = error.failure.traceback if error.code == "internal_error" else None
            more = (
                f"\n   = more: stopline why {shlex.quote(error.run_id)}" if error.run_id and error.trail.notes() else ""
            )
            self.say((trace or "") + render(error) + more)
        return {"invalid_usage": 2, "cancelled": 130}.get(error.code, 1)


def document(run: Run[Any] | None) -> dict[str, Any]:
    if run is None:
        return dict.fromkeys(("run_id", "status", "output", "error", "usage")) | {"pending": []}
    usage = run.usage
    return {
        "run_id": run.id,
        "status": run.status,
        "output": output_of(run) if run.status == "completed" else None,
        "pending": [wait.to_dict() for wait in run.pending],
        "error": run.error and run.error.to_dict(),
        "usage": {name: getattr(usage, name) for name in ("requests", "input_tokens", "output_tokens", "cost")},
    }


def output_of(run: Run[Any]) -> object:
    return decode(run.journal.result(run.effect))


def advice(run: Run[Any]) -> str:
    """Why a run has no result, and the commands that would take it further."""
    name = shlex.quote(run.id)
    if run.error:
        return render(run.error)
    if run.status == "running":
        return f"Run {run.id} is still running."
    if not run.pending:
        state = "has its answers" if run.status == "waiting" else "was interrupted: its process died"
        return f"Run {run.id} {state}.\n  stopline resume {name}"
    blocks = [f"{describe(wait)}\n{as_commands(commands_for(wait, name))}" for wait in run.pending]
    return "\n\n".join([f"Run {run.id} is waiting.", *blocks])


def describe(wait: Wait) -> str:
    """A wait in full. Nothing is cut short, since a person decides on the strength of it."""
    shown = wait.to_dict()
    if wait.kind == "question":
        lines = [shown["question"], *([f"choices: {', '.join(shown['choices'])}"] if wait.choices else [])]
        lines += [f"about: {artifact['name']} ({artifact['artifactId']})" for artifact in shown["artifacts"] or ()]
    elif wait.kind == "timer":
        lines = [f"due at {wait.expires_at:%F %T} UTC"]
    else:
        lines = [as_call(shown["tool"], shown["arguments"]) + (f"  [{wait.risk}]" if wait.risk else "")]
        if wait.kind == "divergence":
            lines.append("recorded: " + as_call(shown["recorded"]["tool"], shown["recorded"]["arguments"]))
        lines += [shown["message"]] if wait.message else []
    if wait.expires_at and wait.kind != "timer":
        lines.append(f"expires at {wait.expires_at:%F %T} UTC")
    if wait.location:
        lines.append(f"at {place(wait.location)}")
    return f"{wait.id} {wait.code or wait.kind}: " + "\n".join(lines).replace("\n", "\n    ")


def usage_line(usage: Usage) -> str:
    cost = "" if usage.cost is None else f", ${usage.cost:.4f}" if usage.cost >= 0.001 else f", ${usage.cost:.6f}"
    calls = f"{usage.requests} model call{'s' * (usage.requests != 1)}"
    return f"{calls}, {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}"
