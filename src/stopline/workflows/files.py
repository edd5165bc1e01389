"""A workflow's files: its prompts, its workspace and worktrees, and the artifacts that it publishes and imports."""

import hashlib
import re
from pathlib import Path
from typing import Any

import msgspec

from stopline.errors import Site, StoplineError
from stopline.runs import checks, control
from stopline.runs.artifacts import ARTIFACT, Artifact, ArtifactRef, answer_of, artifact_in
from stopline.runs.entries import Completed
from stopline.runs.history import History
from stopline.runs.marks import at_home, mark
from stopline.runs.scope import TAGS, Scope, current_scope, require_scope
from stopline.runs.values import canonical, digest
from stopline.runs.workspace import workspace_of
from stopline.runs.worktrees import Worktree, allocate

_SLOT = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
_NAME = re.compile(r"(?!\.)[^/\\]{1,120}")


def prompt(file: str | Path, /, **variables: object) -> str:
    """A file beside the caller's, with its `{{NAME}}` slots filled. Slots inside the values are left as they are."""
    site = Site.of_caller()
    path = Path(site.code.co_filename).parent / file
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StoplineError(
            "invalid_prompt", f"{path} cannot be read as UTF-8 text: {error}", location=site.locate()
        ) from None
    slots = set(_SLOT.findall(text))
    mismatches = {"has no value for": slots - variables.keys(), "has no slot for": variables.keys() - slots}
    if problems := [f"{problem} {', '.join(sorted(names))}" for problem, names in mismatches.items() if names]:
        raise StoplineError("invalid_prompt", f"{path.name} {', and '.join(problems)}", location=site.locate())
    return _SLOT.sub(lambda slot: str(variables[slot[1]]), text).strip()


def workspace() -> Path:
    """The folder for this run's files. Its agents are told of it, and its tools have it as `ctx.workspace`."""
    folder = workspace_of(require_scope("workspace()"))
    if folder is None:
        raise StoplineError("outside_run", "Only a run that was started as a workflow has a workspace")
    return folder


async def worktree(ref: str = "HEAD") -> Worktree:
    """A detached git worktree that several agent calls can share, as `worktree=`."""
    return await allocate(require_scope("worktree()"), checks.text(ref, "ref"), is_shared=True)


def publish(name: str, text: str, *, primary: bool = False) -> ArtifactRef:
    """Keep a text as an artifact, with a copy in the run's `outputs/`. A run can have one that is `primary`."""
    scope = require_scope("publish()")
    if not isinstance(name, str) or not _NAME.fullmatch(name) or not name.isprintable() or len(name.encode()) > 200:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise _invalid(f"An artifact's name is a short file name with no folder in it, not {name!r}")
    if not isinstance(text, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise _invalid(f"An artifact is text, not {type(text).__name__}")
    if primary:
        _become_primary(scope, "document")
    return _keep(scope, {"kind": "primary" if primary else "published", "name": name, "text": text})


def publish_file(path: str | Path) -> dict[str, Any]:
    """Name a file in the workspace as the run's primary one. Returns its `path`, `size` and `sha256`."""
    scope, folder = require_scope("publish_file()"), workspace().resolve()
    file = (folder / path).resolve()
    if not file.is_relative_to(folder):
        raise _invalid(f"{path} leads outside the workspace")
    if not file.is_file() or not file.stat().st_size:
        raise _invalid(f"{file} is not a file with something in it")
    with file.open("rb") as content:
        facts = {
            "path": str(file),
            "size": file.stat().st_size,
            "sha256": hashlib.file_digest(content, "sha256").hexdigest(),
        }
    _become_primary(scope, "file")
    at_home(scope, lambda: scope.drive.journal.log(scope.effect.run, "artifact", file.name, primaryFile=facts))
    return facts


def read_artifact(reference: ArtifactRef, *, store: str | None = None) -> str:
    """The text that a reference stands for, checked against its digest."""
    scope = current_scope()
    return _find(_history_of(scope, checks.instance(reference, ArtifactRef, "A reference"), store), reference).text


def import_artifact(reference: ArtifactRef) -> str:
    """The text of an artifact of an earlier run that ended well. This run keeps a copy, so that one can be pruned."""
    scope = require_scope("import_artifact()")
    source = msgspec.to_builtins(checks.instance(reference, ArtifactRef, "A reference"))

    def fetch() -> dict[str, Any]:
        run = control.read(scope.drive.journal.store, reference.run_id)
        if run.status != "completed" or not run.ok:
            raise _invalid(f"Run {run.id} did not end well, so its artifacts cannot be imported")
        return {"kind": "input", "name": reference.name, "text": _find(run.journal, reference).text, "source": source}

    return at_home(scope, lambda: _announce(scope, mark(scope, ARTIFACT, digest(canonical(source, "")), fetch)).text)


def _keep(scope: Scope, facts: dict[str, Any]) -> ArtifactRef:
    key = digest(canonical(facts, "The artifact"))
    return at_home(scope, lambda: _announce(scope, mark(scope, ARTIFACT, key, lambda: facts)).reference)


def _announce(scope: Scope, effect: Any) -> Artifact:
    """On every attempt, so that each one's folder has just what that attempt's code published."""
    artifact = artifact_in(scope.drive.journal.history, effect)
    scope.drive.journal.log(
        scope.effect.run, "artifact", artifact.reference.name, artifact=effect.number, tags=TAGS.get()
    )
    return artifact


def _become_primary(scope: Scope, what: str) -> None:
    key = ("primary", what, scope.effect.run)
    if key in scope.drive.notes:
        raise _invalid(f"This run already has a primary {what}")
    scope.drive.notes[key] = True


def _history_of(scope: Scope | None, reference: ArtifactRef, url: str | None) -> History:
    if scope and scope.drive.journal.run_id == reference.run_id:
        return scope.drive.journal.history
    return control.load(
        scope.drive.journal.store if scope and not url else control.store_with(reference.run_id, url), reference.run_id
    )


def _find(history: History, reference: ArtifactRef) -> Artifact:
    number = reference.artifact_id.removeprefix("artifact-")
    effect = history.effects[int(number)] if number.isdecimal() and int(number) < len(history.effects) else None
    if effect and isinstance(effect.outcome, Completed):
        is_kept = effect.start.kind == "mark" and effect.start.name == ARTIFACT
        artifact = (
            artifact_in(history, effect) if is_kept else answer_of(history, effect) if effect.turn_number else None
        )
        if artifact and artifact.reference == reference:
            return artifact
    raise _invalid(f"Run {history.run_id} has no artifact {reference.artifact_id} with that name and digest")


def _invalid(message: str) -> StoplineError:
    return StoplineError("invalid_artifact", message, location=Site.of_caller().locate())
