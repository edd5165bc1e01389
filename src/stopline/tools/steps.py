"""Steps: calls of tools that code makes, as opposed to a model."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

from stopline.errors import Site, StoplineError
from stopline.runs import checks
from stopline.runs.bridge import block_on
from stopline.runs.perform import perform
from stopline.runs.scope import Call, Outcome, Scope, require_scope
from stopline.runs.target import on_its_loop
from stopline.runs.values import Mismatch, canonical, identity_of, type_name
from stopline.tools.approvals import Denied, ask_person, own_demand, renewal
from stopline.tools.invoke import AnyTool, classify, invoke, risk_of
from stopline.tools.tool import Tool

T = TypeVar("T")

_PLAIN = (Any, str, int, bool, type(None), dict, list)  # which are the same with no annotation
_IMMUTABLE = frozenset((str, int, float, bool, type(None)))


@overload
def step(function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]: ...
@overload
def step(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]: ...
def step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Call a function or tool once, however often the run is resumed. Its exception arrives as `StepFailed`.

    `label=` names the call in the evidence, unless the function has a parameter of that name.
    """
    scope = require_scope("stopline.step()")
    tool = cast("AnyTool", function) if isinstance(function, Tool) else _undeclared(function)
    return _begin(scope, tool, args, kwargs)


def call_directly(scope: Scope, tool: AnyTool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Inside a run, calling a tool is a step, in whichever form the caller can take."""
    if tool.is_async:
        return _begin(scope, tool, args, kwargs)
    if not scope.drive.is_here:
        return block_on(_begin(scope, tool, args, kwargs), scope.drive.loop)
    if scope.effect.start.kind == "workflow":
        coroutine = _begin(scope, tool, args, kwargs)
        scope.drive.notes.setdefault(scope, []).append((coroutine, tool.name, Site.of_caller()))
        return coroutine
    if tool.approval or tool.risk != "read_only":
        message = (
            f"{tool.name} has side effects, so async code has to call it as: await stopline.step({tool.name}, ...)"
        )
        raise StoplineError("blocking_call", message, location=Site.of_caller().locate())
    return tool.function(*args, **kwargs)


def check_all_awaited(scope: Scope) -> None:
    """A blocking tool looks as if calling it were enough, and its step would be skipped in silence."""
    forgotten = [
        call for call in scope.drive.notes.pop(scope, ()) if inspect.getcoroutinestate(call[0]) == "CORO_CREATED"
    ]
    for coroutine, _, _ in forgotten:
        coroutine.close()
    if forgotten:
        _, name, site = forgotten[0]
        raise StoplineError(
            "step_not_awaited", f"{name} was called without await, so it never ran", location=site.locate()
        )


def _begin(scope: Scope, tool: AnyTool, args: Sequence[Any], kwargs: dict[str, Any]) -> Coroutine[Any, Any, Any]:
    coroutine = _step(scope, tool, args, kwargs, Site.of_caller())
    return coroutine if scope.drive.is_here else on_its_loop(scope, coroutine)


async def _step(scope: Scope, tool: AnyTool, args: Sequence[Any], kwargs: dict[str, Any], site: Site) -> Any:
    try:
        call, arguments = _prepare(scope, tool, args, kwargs, site)
    except StoplineError as error:
        error.at(site.locate())
        raise

    async def act(inner: Scope) -> Outcome:
        return await invoke(
            tool, inner, _copy(arguments) if tool.retry else arguments, None, scope.drive.deps, exact=True
        ), None

    try:
        if scope.identify(call).recorded is None and tool.approval and (demand := own_demand(tool, arguments)):
            await ask_person(scope, tool, call, call.risk, demand)
        effect = await perform(scope, call, act)
    except Denied as denial:
        details = {"type": "ToolError", "tool": tool.name}
        raise StoplineError.restore(
            StoplineError("tool_refused", str(denial), details=details).at(site.locate()).failure
        ) from None
    if (recorded := effect.start.options.get("returns")) and tool.signature.result.annotation is Any:
        message = f"{tool.name} returned a {recorded}, and no longer says what it returns"
        raise StoplineError("recorded_value_mismatch", message, location=site.locate())
    try:
        return tool.signature.result.load(scope.drive.journal.history.result(effect))
    except Mismatch as error:
        message = (
            f"The recorded result of {tool.name} does not fit {type_name(tool.signature.result.annotation)}: {error}"
        )
        raise StoplineError("recorded_value_mismatch", message, location=site.locate()) from None


def _prepare(
    scope: Scope, tool: AnyTool, args: Sequence[Any], kwargs: dict[str, Any], site: Site
) -> tuple[Call, dict[str, Any]]:
    signature, label = tool.signature, ""
    if "label" in kwargs and "label" not in signature.parameters:
        label = checks.text(kwargs.pop("label"), "label")
    name = tool.step_name
    if tool.key is None and (first := scope.drive.notes.setdefault(("step", name), tool)) is not tool:
        _check_unambiguous(first, tool)
    if tool.key is None and not inspect.isfunction(tool.function):
        _check_unbound(tool.function)
    try:
        bound = signature.bind(args, kwargs)
        given = {name: canonical(value, f"The argument {name} of {tool.name}") for name, value in bound.items()}
        arguments = _copy(signature.arguments.check(bound))  # now, since the caller may change them while this waits
    except (TypeError, Mismatch) as error:
        raise StoplineError(
            "invalid_operation_arguments", f"{tool.name} cannot take these arguments: {error}"
        ) from None
    if tool.key is not None:  # among the input, so that it also tells calls apart where people compare them
        given["(key)"] = canonical(tool.key, "The key")
    call = Call("tool", name, identity_of(given), given, label=label, site=site, accept=signature.result.load)
    classify(tool, call, risk_of(tool, arguments))
    if signature.result.annotation not in _PLAIN:
        call.options = {"returns": type_name(signature.result.annotation)}
    call.reapprove = renewal(scope, tool, call)
    return call, arguments


def _copy(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in _IMMUTABLE else copy.deepcopy(value) for name, value in arguments.items()}


def _undeclared(function: Callable[..., Any]) -> AnyTool:
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        message = f"step() takes a function and its arguments, as in step(send, mail); got a {type(function).__name__}"
        raise StoplineError("invalid_operation_handler", message, location=Site.of_caller().locate())
    _check_unbound(function)
    name = getattr(function, "__qualname__", "")
    if name.endswith("<lambda>") or ("<locals>" in name and getattr(inspect.unwrap(function), "__closure__", None)):
        raise _needs_key(
            f"{name.rpartition('.')[2]} is a lambda or a closure, so it can depend on more than its arguments"
        )
    return _tool_for(function)


@functools.lru_cache(maxsize=1024)
def _tool_for(function: Callable[..., Any]) -> AnyTool:
    return Tool(function)


def _check_unbound(function: Callable[..., Any]) -> None:
    owner = getattr(function, "__self__", None)
    is_bound = owner is not None and not inspect.ismodule(owner) and not inspect.isclass(owner)
    if is_bound or not (inspect.isroutine(function) or inspect.isclass(function)):
        name = getattr(function, "__qualname__", type(function).__name__)
        raise _needs_key(f"{name} is bound to an object, which the journal cannot tell from another")


def _check_unambiguous(first: AnyTool, second: AnyTool) -> None:
    """Only the order of their calls would tell two such functions apart, and an edit can change that."""
    if first.function is not second.function and _captured(first) != _captured(second):
        fix = "Give one of them its own name or key: stopline.tool(function, name=...)"
        message = f"Two different functions are both steps named {first.step_name}"
        raise StoplineError("missing_step_key", message, fix=fix)


def _captured(tool: AnyTool) -> list[object]:
    parts = ("__code__", "__closure__", "__defaults__", "__kwdefaults__", "__module__")
    return [getattr(tool.function, part, None) for part in parts]


def _needs_key(message: str) -> StoplineError:
    return StoplineError("missing_step_key", message, location=Site.of_caller().locate())
