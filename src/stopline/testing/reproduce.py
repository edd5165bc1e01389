"""What a test made by `stopline repro` calls."""

import socket
import sys
import tempfile
from collections.abc import Collection, Generator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from stopline.diagnose import recording
from stopline.errors import StoplineError
from stopline.runs.bridge import block_on
from stopline.runs.entries import Started
from stopline.runs.loading import load_target
from stopline.runs.stores import open_store
from stopline.runs.stores.base import Page
from stopline.runs.target import Target
from stopline.runs.values import encode
from stopline.runs.waits import moment
from stopline.testing.clock import FakeClock
from stopline.testing.rehearsal import Offline, Rehearsal


def reproduce(
    path: str | Path,
    *,
    target: str | Target[Any],
    project: str | Path = ".",
    live: Collection[str] = (),
    **options: Any,
) -> None:
    """Raise as the recorded run did, unless today's code gets past that failure.

    Finished calls return what they did, and no connection can be opened. The call that failed runs again only if it is
    `read_only`. The tools named in `live` really run, whatever they do. `options` are those of `resume`.
    """
    __tracebackhide__ = True  # pytest then shows the user's frames first
    recorded = recording.read(Path(path).absolute())
    rehearsal = Rehearsal(recorded.entries, live)
    # A run that was given its model as an object has no name for it. No model is asked in any case.
    root = next(entry for entry in rehearsal.entries if isinstance(entry, Started))
    if rehearsal.failure.code != "missing_default_model":
        root.options.setdefault("default_model", "openai:recorded")
    with tempfile.TemporaryDirectory() as folder, chdir(project), _offline(rehearsal), _imports_undone():
        store = open_store(f"sqlite:///{folder}/store.db")
        store.commit([Page(recorded.run_id, 0, encode(rehearsal.entries), None)], sync=False, wait=True)
        found = load_target(target) if isinstance(target, str) else target
        options = {"clock": FakeClock(moment(recorded.entries[-1].at / 1000)), **options, "store": store.url}
        run = block_on(found.relaunch(recorded.run_id, (), options, rehearsal=rehearsal))
    if run.status != "completed" and (skipped := rehearsal.skipped(run.journal)):
        message = (
            f"The code leaves the recording early: it no longer calls {skipped.start.name} ({skipped.id}) as it did"
        )
        raise StoplineError("recording_unusable", message)


@contextmanager
def _offline(rehearsal: Rehearsal) -> Generator[None]:
    from unittest.mock import patch

    def refuse(*_: object, **__: object) -> NoReturn:
        rehearsal.connections += 1
        raise Offline("a recorded failure is played again without the network")

    with ExitStack() as patches:
        for owner, name in [
            (socket, "getaddrinfo"),
            *((socket.socket, name) for name in ("connect", "connect_ex", "sendto")),
        ]:
            patches.enter_context(patch.object(owner, name, refuse))
        yield


@contextmanager
def _imports_undone() -> Generator[None]:
    path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
