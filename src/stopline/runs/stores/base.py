"""What a journal needs from a database."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from stopline.runs.history import Status


class Summary(NamedTuple):
    """A run's line in the list of runs. It repeats what the journal says, so that listing reads no journal."""

    id: str
    kind: str
    name: str
    status: Status
    created: int
    updated: int
    code: str | None
    driver: str
    is_over: bool
    """It completed, or was cancelled for good."""


class FailureRow(NamedTuple):
    """A failure's line in the list of failures, which also only repeats what a journal says."""

    run_id: str
    attempt: int
    incident: str
    at: int
    code: str
    cause: str
    owner: str
    target: str
    message: str
    file: str | None
    line: int | None
    is_fatal: bool
    """It ended the attempt, as opposed to being retried or handled."""


class Page(NamedTuple):
    """The entries that one run adds in one commit.

    A run's pages are numbered without gaps, and the store takes each number once. That is the fence: after a new
    driver has written a page, the old driver's next page has a number that is taken.
    """

    run_id: str
    number: int
    entries: bytes
    summary: Summary | None
    failures: Sequence[FailureRow] = ()


class Receipt(NamedTuple):
    refused: Sequence[str]
    """Runs whose page was not stored, because another driver had written it first."""
    cancelled: Sequence[str]
    """Running runs that someone has asked to stop."""


class Busy(Exception):
    """The commit would have had to wait, and the caller asked it not to."""


class Store(Protocol):
    """Every method blocks, may be called from any thread, and raises `store_unavailable` when the database fails."""

    url: str
    folder: Path

    def commit(self, pages: Sequence[Page], *, sync: bool, wait: bool) -> Receipt:
        """Store the pages so that they survive the death of this process; with `sync`, that of the machine too."""
        ...

    def pages(self, run_id: str) -> list[bytes]: ...

    def summary(self, run_id: str) -> Summary | None: ...

    def recent(self, limit: int, *, containing: str = "", status: Status | None = None) -> list[Summary]:
        """The newest runs first, by their recorded status. A limit of -1 is none."""
        ...

    def unfinished(self, limit: int) -> list[Summary]:
        """Runs that are not over, those that changed last first."""
        ...

    def failures(
        self, limit: int, since: int, equal: Mapping[str, str], *, only_open: bool
    ) -> list[tuple[FailureRow, Summary]]:
        """The newest failures whose fields have these values, each with its run as it stands now."""
        ...

    def idle_since(self, before: int) -> list[Summary]: ...

    def remove(self, run_ids: Sequence[str]) -> None:
        """Delete runs whose claims the caller holds."""
        ...

    def check(self) -> list[str]:
        """What is wrong with the stored data, if anything."""
        ...

    def request_cancel(self, run_id: str) -> None: ...

    def cancel_requests(self) -> Sequence[str]: ...

    def claim(self, run_id: str) -> bool:
        """Become the run's one driver, unless it has one."""
        ...

    def release(self, run_id: str) -> None: ...

    def is_claimed(self, run_id: str) -> bool: ...
