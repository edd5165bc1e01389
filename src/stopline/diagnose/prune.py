"""Retention: removing old runs, with their evidence."""

from contextlib import ExitStack
from typing import NamedTuple

from stopline.errors import StoplineError
from stopline.runs.evidence.folder import has_worktrees, remove_folder
from stopline.runs.history import History
from stopline.runs.stores import Store
from stopline.runs.workspace import remove_if_empty

_AT_ONCE = 200  # so that other writers are never kept waiting long


class Pruned(NamedTuple):
    removed: list[str]
    kept: list[str]
    """Old enough, but able to go on, or holding a worktree with changes."""


def prune(store: Store, home: str, before: int, *, unfinished: bool, dry_run: bool) -> Pruned:
    """Remove the runs that last changed before this time. One that has a driver always stays."""
    old, pruned = store.idle_since(before), Pruned([], [])
    for start in range(0, len(old), _AT_ONCE):
        with ExitStack() as claims:
            doomed: list[str] = []
            for run in old[start : start + _AT_ONCE]:
                is_free = (run.is_over or unfinished) and not has_worktrees(home, run.id) and store.claim(run.id)
                if is_free:
                    claims.callback(store.release, run.id)
                # Looked at again under the claim, since it may have been resumed in between.
                (doomed if is_free and store.summary(run.id) == run else pruned.kept).append(run.id)
            if doomed and not dry_run:
                try:
                    for run_id in doomed:  # first, since a folder without its run would stay for ever
                        first_page = History(run_id, store.pages(run_id)[:1])
                        remove_folder(home, first_page)
                        remove_if_empty(home, first_page)
                except OSError as error:
                    raise StoplineError(
                        "evidence_unavailable",
                        f"A run's folder cannot be removed: {error}",
                        fix="Check its permissions.",
                    ) from None
                store.remove(doomed)
            pruned.removed.extend(doomed)
    return pruned
