"""The tool calls of one reply. All are checked and approved before any starts; then they run side by side."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stopline.agents.transcript import tool_key
from stopline.errors import StoplineError, near
from stopline.errors.render import clip
from stopline.models import ToolCall
from stopline.runs.effects import Effect
from stopline.runs.perform import perform, record
from stopline.runs.scope import Call, Outcome, Scope
from stopline.runs.values import Mismatch, encode, join_object, normal, split_object
from stopline.tools.approvals import Denied, Policy, ask_handler, ask_person, own_demand, renewal
from stopline.tools.invoke import AnyTool, classify, invoke, risk_of, step_failed
from stopline.tools.tool import RISKS, Approval, Arguments

_BY_POLICY = Approval(reason="approval_policy")
_BY_RUN = Approval(reason="required_by_run")


@dataclass(slots=True)
class Batch:
    scope: Scope
    tools: Mapping[str, AnyTool]
    policy: Policy
    width: int
    context: object
    deps: object

    def identify(self, loop_index: int, asked: Sequence[ToolCall]) -> list[Call]:
        calls = (Call("tool", c.name, tool_key(loop_index, n, c), loop_index=loop_index) for n, c in enumerate(asked))
        return [self.scope.identify(call) for call in calls]

    async def run(self, calls: Sequence[Call], asked: Sequence[ToolCall]) -> list[Effect]:
        """Return one effect with an outcome for each call. Raises, once the others have settled, if a tool raised."""
        if len(calls) == 1:
            return [await self._run(calls[0], await self._admit(calls[0], asked[0]))]
        admitted = await asyncio.gather(*(self._admit(*pair) for pair in zip(calls, asked, strict=True)))
        places = asyncio.Semaphore(self.width)
        failures: list[StoplineError] = []

        async def in_its_turn(call: Call, arguments: Arguments | None) -> None:
            async with places:
                try:
                    if not failures:
                        await self._run(call, arguments)
                except StoplineError as error:
                    failures.append(error)

        await asyncio.gather(*map(in_its_turn, calls, admitted))
        if failures:
            raise failures[0]
        return [call.recorded for call in calls if call.recorded]

    async def _admit(self, call: Call, asked: ToolCall) -> Arguments | None:
        """Return the arguments to make a call with; or `None` if it has an outcome, which may be a refusal."""
        journal, tool = self.scope.drive.journal, self.tools.get(call.name)
        if call.recorded:
            return self._readmit(call, call.recorded)
        if journal.listeners:
            data = {"arguments": asked.arguments}
            journal.emit("effect.planned", self.scope.effect, None, data, tool=call.name, loop_index=call.loop_index)
        if tool is None:
            known = f"The tools are: {', '.join(self.tools)}." if self.tools else "There are no tools."
            return self._refuse(
                call, "unknown_operation", f"There is no tool {call.name!r}.{near(call.name, self.tools)} {known}"
            )
        call.site = tool.location
        try:
            call.input = normal(split_object(asked.arguments.encode()))
        except (ValueError, RecursionError):
            message = (
                f"{tool.name} was not run: its arguments are not a JSON object. They were: {clip(asked.arguments, 300)}"
            )
            return self._refuse(call, "invalid_operation_arguments", message)
        try:
            return await self._approve(tool, call)
        except Mismatch as error:
            return self._refuse(
                call, "invalid_operation_arguments", f"{tool.name} was not run: its arguments are not valid. {error}"
            )
        except Denied as denial:
            return self._refuse(call, "approval_denied", str(denial))

    def _readmit(self, call: Call, effect: Effect) -> Arguments | None:
        """It was approved before, perhaps with other arguments than the model's."""
        call.input, call.idempotency = self.scope.drive.journal.history.input(effect), effect.start.idempotency
        if effect.is_settled:
            return None
        tool = self.tools.get(call.name)
        if tool is None:
            raise StoplineError("unknown_operation", f"The run had started {call.name}, which the agent no longer has")
        try:
            arguments = _validate(tool, call)
        except Mismatch as error:
            message = f"The recorded arguments of {tool.name} do not fit its parameters: {error}"
            raise StoplineError("recorded_value_mismatch", message, location=tool.location) from None
        classify(tool, call, risk_of(tool, arguments))
        call.site, call.reapprove = tool.location, renewal(self.scope, tool, call)
        return arguments

    async def _approve(self, tool: AnyTool, call: Call) -> Arguments:
        scope, policy, arguments = self.scope, self.policy, _validate(tool, call)
        risk = risk_of(tool, arguments)
        if risk != "read_only" and policy == "deny":
            raise Denied(f"{tool.name} was denied: this agent may only read")
        while risk != "read_only" and callable(policy):
            decision = await ask_handler(scope, tool, call, risk, policy)
            if decision.verdict == "deny":
                raise Denied(f"{tool.name} was denied" + (f": {decision.reason}" if decision.reason else ""))
            if decision.verdict == "allow":
                break
            call.input = normal(split_object(encode(decision.arguments)))
            arguments, judged = _validate(tool, call), risk
            risk = risk_of(tool, arguments)
            if RISKS.index(risk) <= RISKS.index(judged):
                break
        demand = own_demand(tool, arguments) or (_BY_RUN if self._run_requires(tool) else None)
        if demand or (risk != "read_only" and policy == "ask"):
            await ask_person(scope, tool, call, risk, demand or _BY_POLICY)
        classify(tool, call, risk)
        return arguments

    def _refuse(self, call: Call, code: str, message: str) -> None:
        record(self.scope, call, StoplineError(code, message))

    async def _run(self, call: Call, arguments: Arguments | None) -> Effect:
        async def act(inner: Scope) -> Outcome:
            tool = self.tools[call.name]
            is_fresh = arguments is not None and inner.effect.tries == 1  # an earlier try may have changed them
            given = arguments if arguments and is_fresh else _validate(tool, call)
            return await invoke(tool, inner, given, self.context, self.deps, exact=False), None

        if call.recorded and call.recorded.is_refused:
            return call.recorded
        try:
            return await perform(self.scope, call, act)
        except Denied as denial:
            return record(
                self.scope, call, StoplineError("approval_denied", f"{denial}. Its earlier try may have acted.")
            )
        except StoplineError:
            if call.recorded and call.recorded.is_refused:
                return call.recorded
            raise

    def _run_requires(self, tool: AnyTool) -> bool:
        """A requirement on any run above holds here too."""
        records = (effect.record for effect in self.scope.effect.lineage() if effect.record)
        requirements = (record.options.get("require_approval") for record in records)
        return any(required is True or (required and tool.name in required) for required in requirements)


def _validate(tool: AnyTool, call: Call) -> dict[str, Any]:
    try:
        return tool.signature.load(join_object(call.input))
    except Mismatch:
        raise
    except Exception as error:
        raise step_failed(f"A validator of {tool.name}", tool, error) from error
