"""Running a tool's function once, and saying exactly how that went."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, cast

from stopline.errors import StoplineError, ToolError
from stopline.errors.error import summarize
from stopline.errors.location import where_raised
from stopline.errors.redaction import secrets_in
from stopline.runs.bridge import threads
from stopline.runs.driver import GRACE
from stopline.runs.entries import UNREPEATABLE, Risk
from stopline.runs.scope import Call, Fault, Scope
from stopline.runs.values import Mismatch, canonical, decode
from stopline.runs.workspace import workspace_of
from stopline.tools.context import ToolContext
from stopline.tools.tool import RISKS, Arguments, Tool, read_only_copy

AnyTool = Tool[..., Any]

STUCK: set[Future[Any]] = set()
"""Blocking tools that were given up on, and whose threads still run."""

_RESOLVE = "It may have acted. Find out, mend the cause, then: stopline resolve {run} --result JSON | --retry | --fail"


def risk_of(tool: AnyTool, arguments: Arguments) -> Risk:
    if tool.risk_rule is None:
        return tool.risk
    ruled = consult(tool, "risk rule", tool.risk_rule, arguments) or tool.risk
    if ruled not in RISKS:
        message = f"The risk rule of {tool.name} returned {ruled!r}, which is none of {', '.join(RISKS)}"
        raise StoplineError("invalid_spec", message, location=tool.location)
    return RISKS[max(RISKS.index(tool.risk), RISKS.index(ruled))]


def classify(tool: AnyTool, call: Call, risk: Risk) -> None:
    """Set what may be assumed about a call that is going to be made."""
    call.risk, call.idempotency, call.retry = risk, tool.idempotency_at(risk), tool.retry


def consult(tool: AnyTool, what: str, rule: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    """Ask a rule about a call's arguments. It sees the defaults too, since the function will."""
    defaults = {name: p.default for name, p in tool.signature.parameters.items() if p.default is not p.empty}
    try:
        verdict = rule(read_only_copy({**defaults, **arguments}))
    except Exception as error:
        raise step_failed(f"The {what} of {tool.name}", tool, error) from error
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise StoplineError("invalid_spec", f"The {what} of {tool.name} must not be async", location=tool.location)
    return verdict


async def invoke(
    tool: AnyTool, scope: Scope, arguments: Arguments, context: object, deps: object, *, exact: bool
) -> bytes:
    """Return the tool's result as JSON; with `exact`, JSON that leads back to the same value. Raises `Fault`."""
    signature, effect = tool.signature, scope.effect
    if signature.context_name:
        key = f"{scope.drive.journal.history.root.start.key}-{effect.number}"
        given = ToolContext(
            run_id=scope.record.id,
            idempotency_key=key,
            attempt=effect.tries,
            workspace=workspace_of(scope),
            context=context,
            deps=deps,
        )
        arguments = {**arguments, signature.context_name: given}
    fix = _RESOLVE if effect.start.idempotency in UNREPEATABLE else None
    deadline = asyncio.timeout(tool.timeout) if tool.timeout else None
    try:
        if deadline is None:
            result = await _call(tool, scope, arguments)
        else:
            async with deadline:
                result = await _call(tool, scope, arguments)
    except ToolError as error:
        if any(inner.start.risk != "read_only" and not inner.did_nothing for inner in effect.descendants()):
            raise Fault(step_failed(tool.name, tool, error, fix)) from None  # a step of its own has acted
        said = error.message if isinstance(error, StoplineError) else str(error)
        details = {"type": "ToolError", "tool": tool.name}
        refusal = StoplineError(
            "tool_refused", said or f"{tool.name} declined", details=details, location=where_raised(error)
        )
        refusal.__cause__ = error
        raise Fault(refusal, harmless=True) from None
    except StoplineError as error:
        raise Fault(error, retry_after=0) from None
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled(scope):
            raise
        if deadline and deadline.expired():
            message = f"{tool.name} ran past its timeout of {tool.timeout:g} s" + (
                ", and is still running" if scope.is_stuck else ""
            )
            failure = StoplineError("timeout", message, fix=fix, details={"type": "TimeoutError", "tool": tool.name})
            raise Fault(failure.at(tool.location), retry_after=0) from None
        scope.drive.journal.history.learn_secrets()
        secrets = secrets_in(scope.drive.journal.history.arguments(effect))
        raise Fault(step_failed(tool.name, tool, error, fix, secrets), retry_after=0) from None
    try:
        what = f"The result of {tool.name}"
        checked = signature.result.check(result)
        return signature.result.store(checked, what) if exact else signature.result.dump(checked, what)
    except Mismatch as error:
        message = f"{tool.name} returned a {type(result).__name__} that does not fit its return type: {error}"
        raise StoplineError("invalid_output", message, fix=fix, location=tool.location) from None
    except StoplineError as error:
        raise StoplineError(error.code, error.message, fix=fix, details=error.details, location=tool.location) from None


def step_failed(
    who: str, tool: AnyTool, error: BaseException, fix: str | None = None, secrets: Iterable[str] = ()
) -> StoplineError:
    details = {"type": type(error).__name__, "tool": tool.name, "data": _attributes(error)}
    failure = StoplineError(
        "operation_failed", f"{who} raised {summarize(error)}", fix=fix, details=details, cause=error, secrets=secrets
    )
    return failure.at(tool.location)


async def _call(tool: AnyTool, scope: Scope, arguments: Arguments) -> Any:
    if tool.is_async:
        return await tool.signature.call(tool.function, arguments)
    result, error = await _in_thread(scope, lambda: tool.signature.call(tool.function, arguments))
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result


async def _in_thread(scope: Scope, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    # An exception comes back as a value: futures swap a TimeoutError for a bare one, and refuse a StopIteration.
    def guarded() -> tuple[Any, BaseException | None]:
        try:
            return function(), None
        except BaseException as error:
            return None, error

    running = threads().submit(copy_context().run, guarded)
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        # A thread cannot be stopped. When the run is cancelled, give it a moment, so that what it did is recorded.
        if scope.is_shielded and scope.drive.ending in ("operator_stop", "aborted"):
            deadline = scope.drive.loop.time() + GRACE
            while not running.done() and scope.drive.loop.time() < deadline:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)
            if running.done() and not running.cancelled():
                return running.result()
        if not running.done():
            scope.is_stuck = True
            STUCK.add(running)
            running.add_done_callback(STUCK.discard)
        raise


def _is_being_cancelled(scope: Scope) -> bool:
    """If not, the tool has only let the cancellation of some task of its own escape."""
    task = asyncio.current_task()
    return scope.drive.ending is not None or task is None or task.cancelling() > 0


def _attributes(error: BaseException) -> dict[str, Any]:
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {"errno": error.errno, "filename": cast("object", error.filename)}
    data: dict[str, Any] = {}
    for name, value in attributes.items():
        if not name.startswith("_") and value is not None:
            with suppress(StoplineError):
                data[name] = decode(canonical(value, name))
    return data
