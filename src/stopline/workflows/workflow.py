"""A workflow: an async function that is run again from the top on every resume, with its finished steps replayed."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, cast

from stopline.errors import Site, StoplineError
from stopline.errors.error import summarize
from stopline.errors.location import caller_frame, where_raised
from stopline.models import roles
from stopline.runs.evidence.folder import has_worktrees, identify_script
from stopline.runs.journal import Listener
from stopline.runs.run import Run
from stopline.runs.scope import Scope
from stopline.runs.stream import RunStream
from stopline.runs.target import Input, Options, ResumeOptions, StartOptions, Target, run_blocking
from stopline.runs.values import Mismatch, join_object, split_object, type_name
from stopline.runs.waits import Answer
from stopline.runs.workspace import claim_workspace, inside_project
from stopline.runs.worktrees import tidy_at_end
from stopline.tools.approvals import ask_again_on_resume
from stopline.tools.signature import Signature, describe
from stopline.tools.steps import check_all_awaited
from stopline.workflows import lint

P = ParamSpec("P")
T = TypeVar("T")


class WorkflowResumeOptions(ResumeOptions, total=False):
    model: str | None
    """The model of the run's agents that name none."""
    workspace: str | Path | None
    """A folder inside the project for the run's files, in place of one under `.stopline/workspaces/`."""


class Workflow(Target[T], Generic[P, T]):
    """Its `run` takes the function's arguments and a run's options together. Where names clash, the function's win."""

    kind = "workflow"
    resume_options = WorkflowResumeOptions.__optional_keys__
    start_options = resume_options - {"redo"} | StartOptions.__optional_keys__

    def __init__(self, function: Callable[P, Coroutine[Any, Any, T]]) -> None:
        if not inspect.iscoroutinefunction(function):
            message = f"A workflow is an async function, and {getattr(function, '__name__', function)} is not"
            raise StoplineError(
                "invalid_spec", message, fix="Define it with async def.", location=Site.of_caller().locate()
            )
        super().__init__(function.__name__)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._namespace = caller_frame().f_locals

    async def run(self, *args: Any, **kwargs: Any) -> Run[T]:
        """Return when the run has completed or waits. A failure raises `StoplineError`."""
        return await self._start(args, kwargs, None)

    def run_sync(self, *args: Any, **kwargs: Any) -> Run[T]:
        return run_blocking(self.run(*args, **kwargs))

    def stream(self, *args: Any, **kwargs: Any) -> RunStream[T]:
        return RunStream(lambda listener: self._start(args, kwargs, listener))

    async def resume(self, run_id: str, *answers: Answer, **options: Unpack[WorkflowResumeOptions]) -> Run[T]:
        """Go on with a run, in any process, after recording the answers."""
        return await self.relaunch(run_id, answers, options)

    def resume_sync(self, run_id: str, *answers: Answer, **options: Unpack[WorkflowResumeOptions]) -> Run[T]:
        return run_blocking(self.relaunch(run_id, answers, options))

    def resume_stream(self, run_id: str, *answers: Answer, **options: Unpack[WorkflowResumeOptions]) -> RunStream[T]:
        return RunStream(lambda listener: self.relaunch(run_id, answers, options, listener))

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run it, as a child of the current run if there is one, and return its output."""
        return (await self.launch(self.write_input(args, kwargs), {})).output

    def parse_input(self, text: str | None, data: object) -> Input:
        if data is not None and not isinstance(data, dict):
            raise StoplineError("invalid_input", f"The input of {self.name} must be a JSON object of its arguments")
        return self.write_input(() if text is None else (text,), cast("dict[str, Any]", data or {}))

    def settings(self, options: Options) -> dict[str, Any]:
        settings = super().settings(options) | ({"script": self._script} if self._script else {})
        if options.get("model") is not None:
            settings["run_model"] = roles.check_selector(options["model"])
        if options.get("workspace") is not None:
            settings["workspace"] = inside_project(options["workspace"])
        return settings

    def describe(self) -> dict[str, Any]:
        signature, (description, documented) = self._signature, describe(self.function)
        return {
            "description": description,
            "parameters": signature.schema(documented),
            "output": type_name(signature.result.annotation),
        }

    def load_output(self, json: bytes) -> T:
        return self._signature.result.load(json)

    async def execute(self, scope: Scope, given: Input, options: Options) -> bytes:
        signature = self._signature
        lint.arm()
        claim_workspace(scope)
        if (
            scope.effect.tries > 1
            and scope.drive.journal.home
            and has_worktrees(scope.drive.journal.home, scope.record.id)
        ):
            tidy_at_end(scope)
        try:
            arguments = signature.arguments.load(join_object(given))
        except Mismatch as error:
            message = f"The recorded input does not fit the parameters of {self.name}: {error}"
            raise StoplineError("recorded_value_mismatch", message) from None
        try:
            try:
                result = await signature.call(self.function, arguments)
            finally:
                check_all_awaited(scope)
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            failure = self._failure(error)
            ask_again_on_resume(scope, failure)
            raise failure from failure.__cause__
        try:
            return signature.result.store(signature.result.check(result), f"The result of {self.name}")
        except Mismatch as error:
            message = f"{self.name} returned a {type(result).__name__} that does not fit its return type: {error}"
            raise StoplineError("invalid_output", message) from None

    @functools.cached_property
    def _script(self) -> dict[str, str] | None:
        return identify_script(self.function.__code__.co_filename)

    @functools.cached_property
    def _signature(self) -> Signature:
        return Signature.read(self.function, self.name, self._namespace)

    async def _start(self, args: Sequence[Any], kwargs: Mapping[str, Any], listener: Listener | None) -> Run[T]:
        return await self.launch(*self.split_arguments(args, kwargs), listener)

    def split_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Input, Options]:
        names = self.start_options - self._signature.parameters.keys()
        given = self.write_input(args, {name: value for name, value in kwargs.items() if name not in names})
        return given, {name: value for name, value in kwargs.items() if name in names}

    def write_input(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Input:
        codec, what = self._signature.arguments, f"The input of {self.name}"
        try:
            arguments = codec.check(self._signature.bind(args, kwargs))
        except (TypeError, Mismatch) as error:
            raise StoplineError(
                "invalid_input", f"{self.name} cannot take this input: {error}", location=self.site.locate()
            ) from None
        return split_object(codec.store(arguments, what, ordered=True))

    def _failure(self, error: BaseException) -> StoplineError:
        while isinstance(error, BaseExceptionGroup):  # a task group's first failure is what ended it
            error = cast("BaseExceptionGroup[BaseException]", error).exceptions[0]
        if isinstance(error, StoplineError):
            return error.at(where_raised(error))
        return StoplineError("workflow_failed", f"{self.name} raised {summarize(error)}", cause=error)


def workflow(function: Callable[P, Coroutine[Any, Any, T]]) -> Workflow[P, T]:
    """Make an async function durable. Whatever it does to the world belongs in a `step`."""
    return Workflow(function)
