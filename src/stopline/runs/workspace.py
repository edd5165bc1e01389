"""The workspace: the folder for a workflow's files, which it shares with its children and keeps on resume."""

import os
from contextlib import suppress
from pathlib import Path

from stopline.errors import StoplineError
from stopline.runs.history import CHILD_MARK, History
from stopline.runs.home import home, make_folder
from stopline.runs.scope import Scope


def workspace_of(scope: Scope) -> Path | None:
    """The worktree that a call is in, else the workspace. It is made when it is first asked for."""
    drive = scope.drive
    for effect in scope.effect.lineage():
        if worktree := drive.notes.get(("worktree", effect)):
            return worktree
    if "workspace" not in drive.notes:
        path = drive.notes["workspace"] = locate(drive.journal.home or home(), drive.journal.history)
        if path and drive.journal.home:
            try:
                make_folder(Path(drive.journal.home), ignored=True)
                make_folder(path)
            except OSError as error:
                del drive.notes["workspace"]
                raise StoplineError("workspace_allocation", f"The workspace {path} cannot be made: {error}") from None
    return drive.notes["workspace"]


def locate(home: str, history: History) -> Path | None:
    root = history.root
    if root.start.kind != "workflow" or root.record is None:
        return None
    chosen = root.record.options.get("workspace")
    return Path.cwd() / chosen if chosen else Path(home, "workspaces", root.start.key)


def inside_project(folder: str | Path) -> str:
    """The folder's path from the project's, with links followed."""
    project = Path.cwd().resolve()
    path = (project / folder).resolve()
    if not path.is_relative_to(project):
        raise StoplineError("workspace_allocation", f"The workspace {path} is outside the project, {project}")
    return os.path.relpath(path, project)


def claim_workspace(scope: Scope) -> None:
    """A folder that was chosen serves one running run at a time. One that was generated is nobody else's."""
    if scope.effect.parent or not (chosen := scope.record.options.get("workspace")):
        return
    store, name = scope.drive.journal.store, f"{CHILD_MARK}workspace {Path.cwd() / inside_project(chosen)}"
    if not store.claim(name):
        raise StoplineError(
            "workspace_allocation",
            f"Another run is using the workspace {chosen}",
            fix="Wait for it, then: stopline resume {run}",
        )
    scope.drive.at_end.append(lambda: store.release(name))


def remove_if_empty(home: str, history: History) -> None:
    with suppress(OSError):
        Path(home, "workspaces", history.root.start.key).rmdir()
