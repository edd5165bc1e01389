"""Driving a run from the command line: signals, live progress, and asking in place when there is a terminal."""

import asyncio
import getpass
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from typing import Any

from stopline.cli.prompts import ask_in_place
from stopline.cli.report import Report, usage_line
from stopline.errors import StoplineError
from stopline.runs import control
from stopline.runs.journal import Listener
from stopline.runs.run import Run
from stopline.runs.stores import Store
from stopline.runs.target import Input, Target
from stopline.runs.waits import Answer

Attempt = Callable[[Listener | None], Coroutine[Any, Any, Run[Any]]]


class Driver:
    def __init__(self, target: Target[Any], store: Store, options: dict[str, Any], report: Report) -> None:
        self._target, self._store, self._report = target, store, report
        self._options = options | {"store": store.url}  # pinned, since the working directory may change
        report.store_url = store.url
        self._run_id: str | None = None
        self._is_watched = sys.stderr.isatty() and not report.as_json

    def start(self, given: Input, run_id: str | None) -> int:
        def on_start(run_id: str) -> None:
            self._run_id = run_id

        options = self._options | {"run_id": run_id}
        return self._drive(lambda listener: self._target.launch(given, options, listener, on_start))

    def resume(self, run_id: str, answers: Sequence[Answer], redo: Sequence[str] | None) -> int:
        self._run_id = run_id
        return self._drive(self._resuming(run_id, answers, redo))

    def _resuming(self, run_id: str, answers: Sequence[Answer], redo: Sequence[str] | None = None) -> Attempt:
        return lambda listener: self._target.relaunch(run_id, answers, self._options | {"redo": redo}, listener)

    def _drive(self, attempt: Attempt) -> int:
        with asyncio.Runner() as runner:  # one loop throughout, for the sake of the clients that tools keep
            run = runner.run(self._attempt(attempt))
            while run.status == "waiting" and self._is_watched and sys.stdin and sys.stdin.isatty():
                try:
                    answers = ask_in_place(run.pending, user_name())
                except KeyboardInterrupt:
                    self._report.say("")
                    run = runner.run(control.cancel(run.id, store=self._store.url))
                    break
                if not answers:
                    break
                run = runner.run(self._attempt(self._resuming(run.id, answers)))
        code = self._report.outcome(run)
        if self._is_watched and run.status == "completed":
            self._report.say(f"Run {run.id} completed" + (f": {usage_line(run.usage)}" if run.usage.requests else ""))
        return code

    async def _attempt(self, attempt: Attempt) -> Run[Any]:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        signals: list[int] = []

        def interrupt(number: int, _: object) -> None:
            if signals:  # the journal is ready for a sudden death at any moment
                os._exit(130)
            signals.append(number)
            loop.call_soon_threadsafe(task.cancel)

        before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with self._progress() as listener:
                return await attempt(listener)
        except asyncio.CancelledError:
            if self._run_id is None:
                raise StoplineError("cancelled", "Interrupted before the run began", fix="Nothing was done.") from None
            return control.read(self._store, self._run_id)
        except StoplineError as error:
            error.run_id = error.run_id or self._run_id
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _progress(self) -> Any:
        if not self._is_watched:
            return nullcontext()
        from stopline.cli.progress import Progress  # which loads rich

        return Progress()


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
