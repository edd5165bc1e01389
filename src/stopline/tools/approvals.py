"""Approvals: a policy or a handler decides at once; a person is asked through a wait."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from stopline.errors import StoplineError
from stopline.errors.error import summarize
from stopline.errors.location import where_defined
from stopline.runs.bridge import threads
from stopline.runs.clock import seconds
from stopline.runs.doubts import describe_change
from stopline.runs.effects import Effect
from stopline.runs.entries import Discarded, Risk
from stopline.runs.perform import perform
from stopline.runs.scope import Call, Outcome, Scope
from stopline.runs.values import Mismatch, canonical, decode, encode, identity_of
from stopline.runs.waiting import wait_for_answer
from stopline.runs.waits import Wait, moment, read_answer, read_wait
from stopline.tools.invoke import AnyTool, consult
from stopline.tools.tool import Approval, Arguments, read_only_copy


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """A call that a model wants to make, as an approval handler sees it."""

    tool_name: str
    arguments: Mapping[str, Any]
    risk: Risk
    adapter_shortname: str | None = None
    description: str | None = None
    metadata: Mapping[str, Any] | None = None


class ApprovalDecision(msgspec.Struct, frozen=True, omit_defaults=True):
    verdict: Literal["allow", "deny", "edit"]
    arguments: Mapping[str, Any] | None = None
    reason: str | None = None

    @staticmethod
    def allow(reason: str | None = None) -> "ApprovalDecision":
        return ApprovalDecision("allow", reason=reason)

    @staticmethod
    def deny(reason: str | None = None) -> "ApprovalDecision":
        """The tool does not run, and the model is told why."""
        return ApprovalDecision("deny", reason=reason)

    @staticmethod
    def edit(arguments: Mapping[str, Any], reason: str | None = None) -> "ApprovalDecision":
        """Allow the call with these arguments in place of all the model's."""
        return ApprovalDecision("edit", arguments, reason)


Handler = Callable[[ApprovalRequest], ApprovalDecision | Awaitable[ApprovalDecision]]
Policy = Literal["ask", "allow", "deny"] | Handler


class Denied(Exception):
    """The call may not run, and whoever made it is to be told so and carry on."""


async def ask_handler(scope: Scope, tool: AnyTool, call: Call, risk: Risk, handler: Handler) -> ApprovalDecision:
    """The handler's decision about a call. It is journaled, so a replay does not ask again."""

    async def decide(_: Scope) -> Outcome:
        arguments = read_only_copy(arguments_of(call))
        request = ApprovalRequest(
            tool_name=tool.name, arguments=arguments, risk=risk, description=tool.description, metadata=tool.metadata
        )
        try:
            if inspect.iscoroutinefunction(handler):
                decision: object = handler(request)
            else:
                decision = await scope.drive.loop.run_in_executor(threads(), handler, request)
            decision = await decision if inspect.isawaitable(decision) else decision
        except StoplineError:
            raise
        except Exception as error:
            message = f"The approval handler raised {summarize(error)}, so {tool.name} was not run"
            raise StoplineError("invalid_approval_decision", message, cause=error) from error
        return _checked(tool, decision), None

    question = Call("decision", tool.name, f"{call.key}:{risk}", site=where_defined(handler))
    effect = await perform(scope, scope.identify(question), decide)
    return msgspec.json.decode(scope.drive.journal.history.result(effect), type=ApprovalDecision)


def own_demand(tool: AnyTool, arguments: Arguments) -> Approval | None:
    """The tool's own demand for approval, if it applies to these arguments."""
    demand = tool.approval
    return (
        demand if demand and (demand.when is None or consult(tool, "approval rule", demand.when, arguments)) else None
    )


async def ask_person(scope: Scope, tool: AnyTool, call: Call, risk: Risk, demand: Approval, *, tries: int = 0) -> None:
    """Return once a person has approved the call. Raises `Denied`, or `approval_denied` if that ends the run."""
    journal = scope.drive.journal
    # The input is part of the key, so that an approval never covers arguments that nobody saw.
    key = f"{call.key}:{call.occurrence}:{tries}:{identity_of(call.input)}"
    question = scope.identify(Call("approval", call.name, key))
    if question.recorded is None or question.recorded.outcome is None:
        if not tries and _is_approved_for_run(scope, question, risk):
            return
        if question.recorded is None and scope.is_ordered:
            await _refuse_moving_arguments(scope, call)
    ttl = scope.setting("approval_ttl") or (seconds(demand.ttl, "") if demand.ttl else None)
    wait = Wait(
        kind="approval",
        tool=tool.name,
        arguments=arguments_of(call),
        risk=risk,
        label=call.label or None,
        location=call.location,
        reason=demand.reason,
        message=demand.message,
        expires_at=moment(journal.clock.now() + ttl) if ttl else None,
    )
    answer, effect = await wait_for_answer(scope, question, wait)
    if answer.verdict == "deny":
        message = f"{answer.reviewer or 'A person'} denied {tool.name}" + (
            f": {answer.reason}" if answer.reason else ""
        )
        if answer.go_on:
            raise Denied(message)
        details = {"tool": tool.name, "wait": effect.id, "reviewer": answer.reviewer, "reason": answer.reason}
        raise StoplineError("approval_denied", message, details=details, location=call.location)


def renewal(scope: Scope, tool: AnyTool, call: Call) -> Callable[[int], Awaitable[None]] | None:
    """An `unsafe_once` call has spent its approval by being tried."""
    if tool.idempotency_at("mutating") != "unsafe_once":
        return None
    return lambda tries: ask_person(scope, tool, call, call.risk, tool.approval or Approval(), tries=tries)


def ask_again_on_resume(scope: Scope, error: BaseException | None) -> None:
    """If a denial is ending the whole run, forget it, with any given on the same reply. One that was handled stands."""
    while error is not None and not (isinstance(error, StoplineError) and error.code == "approval_denied"):
        error = error.__cause__ or error.__context__
    journal = scope.drive.journal
    history = journal.history
    denial = next((wait for wait in history.waits if wait.id == error.details.get("wait")), None) if error else None
    if scope.effect.parent or denial is None or denial.parent is None or denial.outcome is None:
        return
    if denial.parent.start.kind != "turn":
        since = (e for e in denial.parent.descendants() if e.start.seq > denial.outcome.seq)
        if not any(effect.start.risk != "read_only" for effect in since):  # else the code has acted on it
            journal.append(Discarded(denial.number, "ask_again"))
        return
    for wait in history.waits:
        if wait.parent is denial.parent and _is_answered_approval(wait, wait.start.name):
            answer = read_answer(history, wait)
            if answer.verdict == "deny" and not answer.go_on:
                journal.append(Discarded(wait.number, "ask_again"))


def arguments_of(call: Call) -> dict[str, Any]:
    return {name: decode(json) for name, json in call.input.items()}


def _checked(tool: AnyTool, decision: object) -> bytes:
    if not isinstance(decision, ApprovalDecision) or decision.verdict not in ("allow", "deny", "edit"):
        problem = f"returned a {type(decision).__name__}"
    elif decision.verdict != "edit":
        return encode(ApprovalDecision(decision.verdict, reason=decision.reason and str(decision.reason)))
    else:
        try:
            edited = canonical(decision.arguments, "The edited arguments")
            tool.signature.load(edited)
            return encode(ApprovalDecision.edit(decode(edited), decision.reason and str(decision.reason)))
        except Mismatch as error:
            problem = f"made an edit that does not fit ({error})"
    raise StoplineError("invalid_approval_decision", f"The approval handler {problem}, so {tool.name} was not run")


def _is_approved_for_run(scope: Scope, question: Call, risk: Risk) -> bool:
    """It holds within one run, since another's tool may share the name, and never for a call that was once denied."""
    history, run = scope.drive.journal.history, scope.effect.run
    if any(asked.outcome for asked in scope.effect.namesakes(question.identity)):
        return False
    answered = (wait for wait in history.waits if _is_answered_approval(wait, question.name) and wait.run is run)
    return any(read_answer(history, wait).for_run and read_wait(history, wait).risk == risk for wait in answered)


async def _refuse_moving_arguments(scope: Scope, call: Call) -> None:
    """Arguments that change on every replay would ask for approval for ever."""
    journal, met = scope.drive.journal, scope.drive.replay.met
    unused = [wait for wait in journal.history.waits if wait not in met and _is_unused_approval(scope, wait, call.name)]
    if unused:
        await scope.drive.order.standstill(scope.effect, until=lambda: met.issuperset(unused))
    for wait in unused:
        if wait not in met and not wait.discarded:
            journal.append(Discarded(wait.number, "ask_again"))
            change = describe_change(read_wait(journal.history, wait).arguments or {}, arguments_of(call))
            message = f"{call.name} was approved, but is now called differently: {change}"
            raise StoplineError("approval_arguments_changed", message, location=call.location)


def _is_unused_approval(scope: Scope, wait: Effect, tool: str) -> bool:
    if wait.parent is not scope.effect or not _is_answered_approval(wait, tool):
        return False
    key, occurrence, *_ = wait.start.key.split(":")
    was_made = scope.effect.find(("tool", tool, key, int(occurrence))) is not None
    return not was_made and read_answer(scope.drive.journal.history, wait).verdict == "approve"


def _is_answered_approval(wait: Effect, tool: str) -> bool:
    return wait.start.kind == "approval" and wait.start.name == tool and wait.outcome is not None and not wait.discarded
