"""Retention: removing old runs, with their evidence."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from stopline.errors import StoplineError
from stopline.runs.evidence.folder import remove_folders
from stopline.runs.stores import Store

_AT_ONCE = 200  # so that other writers are never kept waiting long


class Pruned(NamedTuple):
    removed: list[str]
    kept: list[str]
    """Old enough, but able to go on."""


def prune(store: Store, home: Path, before: int, *, unfinished: bool, dry_run: bool) -> Pruned:
    """Remove the runs that last changed before this time. One that has a driver always stays."""
    old, pruned = store.idle_since(before), Pruned([], [])
    for start in range(0, len(old), _AT_ONCE):
        with ExitStack() as claims:
            doomed: list[str] = []
            for run in old[start : start + _AT_ONCE]:
                is_free = (run.is_over or unfinished) and store.claim(run.id)
                if is_free:
                    claims.callback(store.release, run.id)
                # Looked at again under the claim, since it may have been resumed in between.
                (doomed if is_free and store.summary(run.id) == run else pruned.kept).append(run.id)
            if doomed and not dry_run:
                try:
                    remove_folders(home, store, doomed)  # first, since a folder without its run would stay for ever
                except OSError as error:
                    raise StoplineError(
                        "evidence_unavailable",
                        f"A run's folder cannot be removed: {error}",
                        fix="Check its permissions.",
                    ) from None
                store.remove(doomed)
            pruned.removed.extend(doomed)
    return pruned
