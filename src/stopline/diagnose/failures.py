"""Recent failures, grouped by cause. They are read from the store, so this works without the error index."""

from collections.abc import Iterable
from typing import Any

from stopline.runs.stores.base import FailureRow, Summary
from stopline.runs.waits import iso_time

STATES = ("open", "mended", "absorbed", "cancelled")


def state_of(failure: FailureRow, run: Summary) -> str:
    if not failure.is_fatal:
        return "absorbed"
    if run.status == "completed":
        return "mended"
    return "cancelled" if run.is_over else "open"


def group(failures: Iterable[tuple[FailureRow, Summary]]) -> list[dict[str, Any]]:
    """Takes and returns the latest first. A group is one code, from one line of one target."""
    groups: dict[object, dict[str, Any]] = {}
    for failure, run in failures:
        facts = groups.setdefault(
            (failure.code, failure.target, failure.file, failure.line),
            {
                "cause": failure.cause,
                "code": failure.code,
                "owner": failure.owner,
                "target": failure.target,
                "location": failure.file and {"file": failure.file, "line": failure.line},
                "message": failure.message,
                "count": 0,
                **dict.fromkeys(STATES, 0),
                "last_at": iso_time(failure.at),
                "runs": {},
            },
        )
        state = state_of(failure, run)
        facts["count"] += 1
        facts[state] += 1
        facts["first_at"] = failure.at
        facts["runs"].setdefault(run.id, {"run_id": run.id, "status": run.status, "state": state})
    return [
        facts | {"first_at": iso_time(facts["first_at"]), "runs": list(facts["runs"].values())}
        for facts in groups.values()
    ]
