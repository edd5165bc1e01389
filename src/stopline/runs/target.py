"""A target: anything that can be run. This is all that a host, a server or the command line knows of one."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, Generic, TypedDict, TypeVar

from stopline.errors import Site, StoplineError
from stopline.runs import checks
from stopline.runs.bridge import block_on
from stopline.runs.children import CHILD_OPTIONS, ChildCall
from stopline.runs.clock import SYSTEM_CLOCK, Clock
from stopline.runs.control import store_with
from stopline.runs.driver import within
from stopline.runs.effects import Effect
from stopline.runs.entries import RunKind
from stopline.runs.guards import Budget, exhausted
from stopline.runs.history import History
from stopline.runs.journal import Listener
from stopline.runs.launch import Launch
from stopline.runs.origin import Birthplace
from stopline.runs.run import Run
from stopline.runs.scope import TAGS, Call, Rehearsal, Scope, current_scope
from stopline.runs.stores import Store, open_store
from stopline.runs.values import Mismatch, canonical, decode
from stopline.runs.waits import Answer

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Input = Mapping[str, bytes]
"""A run's input: named values, each as JSON."""
Options = Mapping[str, Any]

IMPORTING: ContextVar[bool] = ContextVar("stopline_importing", default=False)
"""Set while a module is imported only to find a target in it."""


class ResumeOptions(TypedDict, total=False):
    budget: Budget | None
    deps: Any
    """Live objects for tools, such as clients and secrets. They are never stored, so give them again on resume."""
    store: str | None
    """A store URL, in place of `STOPLINE_STORE`."""
    clock: Clock | None
    redo: Collection[str] | None
    """For a resume: the ids of recorded calls to discard, so that they are made again."""


class StartOptions(TypedDict, total=False):
    run_id: str | None
    label: str | None
    title: str | None
    phase: str | None
    metadata: Mapping[str, Any] | None


class Target(ABC, Generic[T_co]):
    kind: ClassVar[RunKind]
    resume_options: ClassVar[frozenset[str]]
    start_options: ClassVar[frozenset[str]]
    needs_deps = True
    """Its tools may read `deps`, and it has none of its own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.site = Site.of_caller()
        self.birthplace = Birthplace()

    @abstractmethod
    def parse_input(self, text: str | None, data: object) -> Input:
        """The input that a line of text, or JSON data, stands for."""

    @abstractmethod
    async def execute(self, scope: Scope, given: Input, options: Options) -> bytes:
        """Do the work of one attempt, and return the output as JSON."""

    @abstractmethod
    def load_output(self, json: bytes) -> T_co:
        """Raises `Mismatch` if the output does not fit today's type."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its definition, as data for `inspect`."""

    def settings(self, options: Options) -> dict[str, Any]:
        """The options that are stored with the run and hold for every resume, checked and as JSON data."""
        settings: dict[str, Any] = {}
        if (budget := options.get("budget")) is not None:
            settings |= checks.instance(budget, Budget, "budget").options()
        if (metadata := options.get("metadata")) is not None:
            settings["metadata"] = decode(canonical(metadata, "The run's metadata"))
        return settings

    def prepare_child(self, scope: Scope, options: Options) -> None:
        """Raise if a child run with these options could not start. Nothing has been spent yet."""
        return

    def version(self, scope: Scope, options: Options) -> str:
        """Changes when a finished child run of this target should no longer be reused."""
        return ""

    def transcript(self, history: History, run: Effect) -> list[dict[str, Any]]:
        return []

    async def launch(
        self,
        given: Input,
        options: Options,
        listener: Listener | None = None,
        on_start: Callable[[str], None] | None = None,
    ) -> Run[T_co]:
        """Start a run: a child of the current one, if there is one."""
        checks.known(options, self.start_options, f"A run of {self.name}")
        if scope := current_scope():
            return await on_its_loop(scope, ChildCall(self, scope, given, options, listener).make())
        if misplaced := [name for name in CHILD_OPTIONS if options.get(name)]:
            raise StoplineError(
                "invalid_spec", f"{misplaced[0]}= is for a call inside a workflow", location=Site.of_caller().locate()
            )
        if IMPORTING.get():
            raise StoplineError("run_during_import")
        launch = self._launch(open_store(options.get("store")), given, options, listener)
        launch.on_start = on_start
        return self._outcome(launch, await launch.start(options.get("run_id")))

    async def relaunch(
        self,
        run_id: str,
        answers: Sequence[Answer],
        options: Options,
        listener: Listener | None = None,
        rehearsal: Rehearsal | None = None,
    ) -> Run[T_co]:
        checks.known(options, self.resume_options, f"A resume of {self.name}")
        if IMPORTING.get():
            raise StoplineError("run_during_import")
        launch = self._launch(store_with(run_id, options.get("store")), {}, options, listener)
        launch.rehearsal, launch.lacks_deps = rehearsal, self.needs_deps and "deps" not in options
        return self._outcome(launch, await launch.resume(run_id, answers, options.get("redo") or ()))

    def _launch(self, store: Store, given: Input, options: Options, listener: Listener | None) -> Launch:
        call = self.as_call("", given, options)
        if origin := self.birthplace.origin(self, store.folder):
            call.options["origin"] = origin
        if model := os.environ.get("STOPLINE_MODEL"):
            call.options["default_model"] = model
        if options.get("deps") is not None and self.needs_deps:
            call.options["needs_deps"] = True
        clock = options.get("clock") or SYSTEM_CLOCK
        return Launch(store, call, lambda scope: self.body(scope, options), clock, options.get("deps"), listener)

    def as_call(self, key: str, given: Input, options: Options) -> Call:
        label = "" if options.get("label") is None else checks.text(options["label"], "label")
        tags = TAGS.get() | {
            name: checks.text(options[name], name) for name in ("title", "phase") if options.get(name) is not None
        }
        return Call(
            self.kind, self.name, key, given, label=label, options=self.settings(options), site=self.site, tags=tags
        )

    async def body(self, scope: Scope, options: Options) -> bytes:
        given = scope.drive.journal.history.input(scope.effect)
        limit = scope.record.options.get("budget.runtime")
        try:
            execute = partial(self.execute, scope, given, options)
            late = partial(exhausted, scope.record, "runtime", limit or 0)
            output = await (execute() if limit is None else within(scope, limit, execute, late))
            if scope.record.stop:
                raise scope.record.stop
            return output
        except StoplineError as error:
            error.at(self.site.locate())
            raise

    def _outcome(self, launch: Launch, history: History) -> Run[T_co]:
        run = self.view(history, history.root)
        run.trail = launch.trail
        if run.status in ("failed", "cancelled") and run.error:
            error = launch.error if launch.error and launch.error.failure is run.error.failure else run.error
            error.run_id, error.trail = run.id, launch.trail
            raise error
        return run

    def view(self, history: History, effect: Effect) -> Run[T_co]:
        def load(json: bytes) -> T_co:
            try:
                return self.load_output(json)
            except Mismatch as error:
                message = f"The recorded output of {self.name} does not fit its type: {error}"
                raise StoplineError(
                    "recorded_value_mismatch", message, location=self.site.locate(), run_id=history.run_id
                ) from None

        return Run(history, effect, load, self.transcript)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The one bridge for `*_sync`. From a blocking tool, it leads back into the tool's run."""
    scope = current_scope()
    return block_on(coroutine, scope.drive.loop if scope else None)


async def on_its_loop(scope: Scope, coroutine: Coroutine[Any, Any, T]) -> T:
    """A journal belongs to one event loop, but a blocking tool may start another."""
    if scope.drive.is_here:
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, scope.drive.loop))
