"""Git worktrees for agent calls. None is ever merged, and one with changes is never removed."""

import asyncio
import os
import subprocess
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stopline.errors import StoplineError
from stopline.runs.bridge import threads
from stopline.runs.effects import Effect
from stopline.runs.evidence.folder import RunFolder
from stopline.runs.home import home
from stopline.runs.journal import Journal
from stopline.runs.perform import record
from stopline.runs.scope import Call, Scope
from stopline.runs.values import decode, digest, encode

_one_git_at_a_time = threading.Lock()  # two `git worktree add` at once can trip over each other's half-made entries


@dataclass(frozen=True, slots=True)
class Worktree:
    """A detached checkout of one commit."""

    path: Path
    commit: str


async def allocate(scope: Scope, ref: str, *, is_shared: bool) -> Worktree:
    """The same worktree, at the same commit, on every resume. If it was removed as unchanged, it is made again."""
    drive, loop = scope.drive, scope.drive.loop
    call = scope.identify(Call("mark", "worktree", ref))  # before any await, so that its place is the same on replay
    if call.recorded is None:
        commit = await loop.run_in_executor(
            threads(), _git, Path.cwd(), "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        )
        record(scope, call, encode(commit))
    assert call.recorded is not None
    tree = _tree_of(drive.journal, call.recorded)
    if is_shared and drive.rehearsal and drive.rehearsal.asks_about_doubts and not tree.path.exists():
        await drive.order.park(call.recorded)  # a dry run makes no worktree, and the code after this may need it
    if drive.journal.home:
        await drive.journal.stored()
        project = Path.cwd()
        await asyncio.shield(loop.run_in_executor(threads(), _check_out, project, tree))
        if is_shared:  # for this attempt only, since mending the workflow changes the main checkout
            checkout = _Checkout(project, scope.setting("workspace"))
            before = await loop.run_in_executor(threads(), checkout.state)
            drive.notes[tree] = partial(_verify, checkout, tree, before)
            drive.at_end.append(drive.notes[tree])
        tidy_at_end(scope)
    return tree


async def enter_worktree(scope: Scope, wanted: bool | Worktree) -> None:
    """Have a call work in a worktree of its own, or in a shared one that is still as it was allocated."""
    tree = wanted if isinstance(wanted, Worktree) else await allocate(scope, "HEAD", is_shared=False)
    if verify := scope.drive.notes.get(tree):
        await scope.drive.loop.run_in_executor(threads(), verify)
    scope.drive.notes["worktree", scope.effect] = tree.path
    scope.drive.journal.log(scope.effect, "worktree", str(tree.path), facts={"worktreePath": str(tree.path)})


def tidy_at_end(scope: Scope) -> None:
    """Unless the run then waits, remove its worktrees that have no changes, those of earlier attempts too."""
    drive = scope.drive

    def tidy() -> None:
        marks = (
            e
            for e in drive.journal.history.effects
            if e.start.name == "worktree" and e.start.kind == "mark" and e.outcome
        )
        if drive.ending != "waiting":
            _remove_unchanged([_tree_of(drive.journal, mark) for mark in marks])

    if drive.journal.home and drive.notes.setdefault("tidy worktrees", tidy) is tidy:
        drive.at_end.insert(0, tidy)  # last, after any shared one has been verified


def _tree_of(journal: Journal, mark: Effect) -> Worktree:
    folder = RunFolder(journal.home or home(), journal.history)
    return Worktree(Path(folder.path, "runtime", "worktrees", mark.id), decode(journal.history.result(mark)))


def _check_out(project: Path, tree: Worktree) -> None:
    with _one_git_at_a_time:
        if not tree.path.exists():
            _git(project, "worktree", "add", "--force", "--detach", str(tree.path), tree.commit)


def _verify(checkout: "_Checkout", tree: Worktree, before: str) -> None:
    if _git(tree.path, "rev-parse", "HEAD") != tree.commit:
        raise StoplineError(
            "worktree_failed", f"HEAD of the shared worktree {tree.path} has moved from {tree.commit[:12]}"
        )
    if checkout.state() != before:
        raise StoplineError("worktree_failed", f"The main checkout changed while the worktree {tree.path} was in use")


def _remove_unchanged(trees: list[Worktree]) -> None:
    for tree in trees:
        with _one_git_at_a_time:
            is_in_place = tree.path.exists() and _git(tree.path, "rev-parse", "HEAD") == tree.commit
            if is_in_place and not _git(tree.path, "status", "--porcelain", "--ignored", "--untracked-files=all"):
                _git(tree.path, "worktree", "remove", str(tree.path))


class _Checkout(NamedTuple):
    """The main checkout, less the workspace, where the run is meant to write."""

    folder: Path
    workspace: str | None

    def state(self) -> str:
        paths = ("--", ":/", *([f":(exclude,literal){self.workspace}"] if self.workspace else []))
        status, diff = (
            ("status", "--porcelain", "--untracked-files=all", *paths),
            ("diff", "--no-ext-diff", "HEAD", *paths),
        )
        return digest("\0".join(_git(self.folder, *words) for words in (("rev-parse", "HEAD"), status, diff)).encode())


def _git(folder: Path, *words: str) -> str:
    # Inside a git hook these point at the main checkout, whatever the folder.
    environment = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        done = subprocess.run(
            ["git", *words],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    except OSError as error:
        raise StoplineError("worktree_failed", f"git cannot be run: {error}") from None
    if done.returncode:
        raise StoplineError("worktree_failed", f"git {' '.join(words)} failed: {done.stderr.strip()}")
    return done.stdout.strip()
