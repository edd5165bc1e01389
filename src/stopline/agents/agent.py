"""An agent: its definition, and the ways to run it."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Never, Unpack, cast

from typing_extensions import TypeForm, TypeVar

from stopline.agents import spec
from stopline.agents.batch import Batch
from stopline.agents.output import Output
from stopline.agents.transcript import opening, transcript, write_history
from stopline.agents.turn import Turn
from stopline.errors import StoplineError
from stopline.errors.render import warn
from stopline.models import Model, Prompt, Settings, ToolSpec, providers, roles
from stopline.runs import checks
from stopline.runs.clock import Duration
from stopline.runs.driver import within
from stopline.runs.effects import Effect
from stopline.runs.guards import Retry
from stopline.runs.history import History
from stopline.runs.journal import Listener
from stopline.runs.run import Run
from stopline.runs.scope import Scope
from stopline.runs.stream import RunStream
from stopline.runs.target import Input, Options, ResumeOptions, StartOptions, Target, run_blocking
from stopline.runs.values import (
    Codec,
    Mismatch,
    canonical,
    decode,
    digest,
    encode,
    join_object,
    split_object,
    type_name,
)
from stopline.runs.waits import Answer
from stopline.runs.workspace import workspace_of
from stopline.runs.worktrees import Worktree
from stopline.tools.approvals import Policy

T = TypeVar("T", default=str)


class TurnResumeOptions(ResumeOptions, total=False):
    model: str | Model | None
    role: str | None
    """A name from the table of roles, if no `model` is given."""
    require_role: bool
    max_turns: int | None
    max_tool_calls: int | None
    timeout: Duration | None
    require_approval: bool | Collection[str] | None
    """Ask a person about all this run's tool calls, or those of the named tools, whatever the policy."""
    approval_ttl: Duration | None


class TurnOptions(TurnResumeOptions, StartOptions, total=False):
    context: object
    report: bool
    """This and the rest are for a call inside a workflow. The output becomes a report, even of a provider's failure."""
    attempts: int
    worktree: bool | Worktree
    history: Sequence[Mapping[str, Any]] | None


class Agent(Target[T]):
    """A model with instructions and tools. It cannot be changed, and any number of runs can share it."""

    kind = "turn"
    resume_options = TurnResumeOptions.__optional_keys__
    start_options = TurnOptions.__optional_keys__ - {"redo"}
    _is_frozen = False

    def __init__(
        self,
        name: str,
        *,
        model: str | Model | None = None,
        effort: str | None = None,
        instructions: str = "You are a helpful assistant.",
        tools: Iterable[Callable[..., Any]] = (),
        output: TypeForm[T] = str,
        context: TypeForm[Any] | None = None,
        expose: Collection[str] = (),
        deps: object = None,
        approval: Policy = "ask",
        settings: Settings | None = None,
        max_turns: int | None = None,
        max_tool_calls: int | None = None,
        max_parallel_tools: int = 8,
        max_repairs: int = 1,
        timeout: Duration | None = None,
        retry: Retry | None = None,
        metadata: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> None:
        super().__init__(name)
        try:
            if unknown:
                checks.known(unknown, list(inspect.signature(Agent).parameters)[:-1], "An agent")
            checks.text(name, "An agent's name")
            self.model = None if model is None else spec.check_model(model)
            self.effort = effort and checks.one_of(effort, providers.EFFORTS, "effort")
            self.instructions = checks.text(instructions, "instructions")
            self.tools = MappingProxyType(spec.check_tools(tools))
            self.approval: Policy = (
                approval if callable(approval) else checks.one_of(approval, ("ask", "allow", "deny"), "approval")
            )
            self.expose = tuple(
                checks.text(key, "A key in expose") for key in ([expose] if isinstance(expose, str) else expose)
            )
            self.metadata = MappingProxyType(dict(metadata or {}))
            self._settings = spec.check_settings(settings or {}, self.tools)
            self._limits = spec.check_limits(
                {"max_turns": max_turns, "max_tool_calls": max_tool_calls, "timeout": timeout}
            )
            self._width = checks.whole(max_parallel_tools, "max_parallel_tools")
            self._max_repairs = checks.whole(max_repairs, "max_repairs", least=0)
            self._retry, self._deps = checks.instance(retry or Retry(), Retry, "retry"), deps
            self.needs_deps = deps is None and any(tool.signature.context_name for tool in self.tools.values())
            self._output: Output[T] = Output(output)
            self._context = None if context is None else Codec[Any](context, "The context type")
            self._specs = [ToolSpec(tool.name, tool.description, tool.parameters) for tool in self.tools.values()]
        except StoplineError as error:
            error.at(self.site.locate())
            raise
        self._is_frozen = True

    async def run(self, input: str, **options: Unpack[TurnOptions]) -> Run[T]:
        """Return when the turn has completed or waits. A failure raises `StoplineError`, and can be resumed."""
        return await self._start(input, options, None)

    def run_sync(self, input: str, **options: Unpack[TurnOptions]) -> Run[T]:
        return run_blocking(self._start(input, options, None))

    def stream(self, input: str, **options: Unpack[TurnOptions]) -> RunStream[T]:
        return RunStream(lambda listener: self._start(input, options, listener))

    async def resume(self, run_id: str, *answers: Answer, **options: Unpack[TurnResumeOptions]) -> Run[T]:
        """Go on with a run, in any process, after recording the answers. Finished calls are not made again."""
        return await self.relaunch(run_id, answers, options)

    def resume_sync(self, run_id: str, *answers: Answer, **options: Unpack[TurnResumeOptions]) -> Run[T]:
        return run_blocking(self.relaunch(run_id, answers, options))

    def resume_stream(self, run_id: str, *answers: Answer, **options: Unpack[TurnResumeOptions]) -> RunStream[T]:
        return RunStream(lambda listener: self.relaunch(run_id, answers, options, listener))

    def parse_input(self, text: str | None, data: object) -> Input:
        fields = cast("dict[str, Any]", data) if isinstance(data, dict) else {"input": data}
        if unknown := sorted(fields.keys() - {"input", "context", "history"}):
            raise StoplineError("invalid_input", f'An agent takes "input", "context" and "history", not {unknown[0]!r}')
        if text is not None and fields.get("input") is not None:
            raise StoplineError("invalid_usage", "The input is given twice: as INPUT, and in --input")
        return self.write_input(fields.get("input") if text is None else text, fields)

    def settings(self, options: Options) -> dict[str, Any]:
        settings = super().settings(options) | spec.check_limits(options)
        facts = {
            "profile": self.birthplace.profile,
            "is_typed": self._output.schema,
            "effort": self.effort,
        }  # for the evidence
        settings |= {name: fact if isinstance(fact, str) else True for name, fact in facts.items() if fact}
        if options.get("model") is not None and isinstance(model := spec.check_model(options["model"]), str):
            settings["model"] = model
        if options.get("role") is not None:
            settings |= {"role": roles.check_name(options["role"]), "require_role": bool(options.get("require_role"))}
        if required := options.get("require_approval"):
            names: Any = [required] if isinstance(required, str) else required
            settings["require_approval"] = names is True or [
                checks.one_of(name, self.tools, "A tool in require_approval") for name in names
            ]
        return settings

    def choose_model(self, options: Options, setting: Callable[[str], Any]) -> roles.Choice:
        wanted = options.get("model") or options.get("role") or self.model
        run_model = setting("run_model") or setting("default_model")
        choice = roles.choose(wanted, run_model, is_required=bool(options.get("require_role")))
        if self.effort and isinstance(choice.model, str) and providers.parse(choice.model).effort is None:
            return choice._replace(model=f"{choice.model}:{self.effort}")
        return choice

    def prepare_child(self, scope: Scope, options: Options) -> None:
        if options.get("report") and self._output.schema:
            raise StoplineError("invalid_spec", f"report= is for text, and {self.name} has an output type")

    def version(self, scope: Scope, options: Options) -> str:
        model = self.choose_model(options, scope.setting).model
        return digest(
            encode([self.instructions, model.name if isinstance(model, Model) else model, self._output.schema])
        )

    def load_output(self, json: bytes) -> T:
        return self._output.load(json)

    def transcript(self, history: History, run: Effect) -> list[dict[str, Any]]:
        return transcript(history, run)

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "instructions": self.instructions,
            "tools": list(self.tools.values()),
            "output": self._output.schema or "text",
            "context": self._context and type_name(self._context.annotation),
            "expose": self.expose,
            "approval": self.approval,
            "settings": self._settings,
            "limits": {"max_turns": 25}
            | self._limits
            | {"max_parallel_tools": self._width, "max_repairs": self._max_repairs},
            "retry": self._retry,
            "metadata": self.metadata,
        }

    def prepare(self, given: Input) -> tuple[Prompt, object]:
        """A turn's first prompt and its validated context."""
        if not decode(given["input"]).strip():
            raise StoplineError("missing_input", f"{self.name} was given no input")
        context = self._read_context(given)
        return Prompt(
            self._instructions(given), opening(given), self._specs, self._output.schema, self._settings
        ), context

    async def execute(self, scope: Scope, given: Input, options: Options) -> bytes:
        prompt, context = self.prepare(given)
        limits = self._limits_in(scope)
        if workspace := workspace_of(scope):
            prompt.instructions += f"\n\nThe folder for this run's files is {workspace}"
        deps = next((deps for deps in (options.get("deps"), self._deps, scope.drive.deps) if deps is not None), None)
        turn = Turn(
            scope=scope,
            model=self._model(scope, options),
            prompt=prompt,
            batch=Batch(scope, self.tools, self.approval, self._width, context, deps),
            output=self._output,
            retry=self._retry,
            max_turns=limits.get("max_turns", 25) or sys.maxsize,
            max_tool_calls=limits.get("max_tool_calls"),
            max_repairs=self._max_repairs,
        )
        if (timeout := limits.get("timeout")) is None:
            return await turn.run()
        message = f"{self.name} ran past its timeout of {timeout:g} s"
        return await within(
            scope,
            timeout,
            turn.run,
            lambda used: StoplineError("turn_timeout_exceeded", message, details={"limit": timeout, "used": used}),
        )

    async def _start(self, text: object, options: Options, listener: Listener | None) -> Run[T]:
        return await self.launch(self.write_input(text, options), options, listener)

    def write_input(self, text: object, options: Options) -> Input:
        if text is not None and not isinstance(text, str):
            raise StoplineError(
                "invalid_input", f"An agent's input is text, not {type(text).__name__}", fix="Pass data as context=."
            )
        given = {"input": canonical(text or "", "The input")}
        if (context := options.get("context")) is not None:
            given["context"] = self._write_context(context)
        if options.get("history"):
            given["history"] = write_history(options["history"])
        return given

    def _write_context(self, context: object) -> bytes:
        if self._context is not None:
            try:
                return self._context.store(self._context.check(context), "The context", ordered=True)
            except Mismatch:
                pass  # reported by the run, so that it has its events
        return canonical(context, "The context")

    def _read_context(self, given: Input) -> object:
        if self._context is None:
            return decode(given["context"]) if "context" in given else None
        try:
            return self._context.load(given.get("context", b"{}"))
        except Mismatch as error:
            message = f"The context is not a valid {type_name(self._context.annotation)}: {error}"
            raise StoplineError("invalid_context", message, details={"problems": error.problems}) from None

    def _instructions(self, given: Input) -> str:
        context = given.get("context", b"")
        fields = split_object(context) if self.expose and context.startswith(b"{") else {}
        shown = {key: fields[key] for key in self.expose if key in fields}
        return f"{self.instructions}\n\nContext:\n{join_object(shown).decode()}" if shown else self.instructions

    def _model(self, scope: Scope, options: Options) -> Model:
        stored = {name: scope.record.options.get(name) for name in ("model", "role", "require_role")}
        choice = self.choose_model(
            stored | {name: options[name] for name in stored if options.get(name)}, scope.setting
        )
        if choice.model is None:
            raise StoplineError("missing_default_model", f"{self.name} has no model")
        model = choice.model if isinstance(choice.model, Model) else providers.connect(choice.model)
        if choice.role:
            outcome = f"is unassigned, so {self.name} uses {model.name}" if choice.is_fallback else f"is {model.name}"
            facts = {"modelRole": choice.role, "modelRoleFallback": choice.is_fallback}
            scope.drive.journal.log(scope.effect, "role", f"{choice.role} {outcome}", facts=facts)
        if self._settings and scope.effect.tries == 1:
            for warning in model.cautions(self._settings):
                warn(warning.at(self.site.locate()))
                scope.drive.journal.note(scope.effect, "warning.raised", code=warning.code, message=warning.message)
        return model

    def _limits_in(self, scope: Scope) -> dict[str, Any]:
        """The call's own win. Otherwise the stricter of the agent's and of the budget's of the runs above."""
        limits, own = dict(self._limits), scope.record.options
        records = [run.record for run in scope.effect.lineage() if run.record] if scope.effect.parent or own else []
        for name, axis in (
            ("max_turns", "budget.turns"),
            ("max_tool_calls", "budget.tool_calls"),
            ("timeout", "budget.timeout"),
        ):
            for budget in [record.options[axis] for record in records if axis in record.options][:1]:
                limits[name] = min((limit for limit in (budget, limits.get(name)) if limit is not None), default=None)
                if budget is not None and own.get(name, 0) > budget:
                    scope.drive.journal.log(
                        scope.effect, "budget", f"{self.name} raises {name} from {budget:g} to {own[name]:g}"
                    )
        return limits | own

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_frozen and name != "__orig_class__":
            raise AttributeError(f"An agent cannot be changed. Define another with the {name} that you want.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"
