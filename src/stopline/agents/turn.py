"""The agent loop. One turn asks the model and runs its tools until there is an answer; a resume replays the same."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from stopline.agents.batch import Batch
from stopline.agents.output import Output
from stopline.agents.transcript import MODEL_CALL, model_key, read_reply, result_of
from stopline.errors import StoplineError
from stopline.errors.error import summarize
from stopline.errors.redaction import redact
from stopline.errors.render import clip
from stopline.models import Model, Prompt, Reply, ToolResults, UserMessage
from stopline.runs.effects import Effect
from stopline.runs.entries import Discarded
from stopline.runs.guards import Retry, check_budgets
from stopline.runs.perform import perform
from stopline.runs.scope import Call, Fault, Outcome, Scope
from stopline.runs.usage import Charge
from stopline.runs.values import Mismatch, encode
from stopline.tools.approvals import ask_again_on_resume

_MOST_UNKNOWN_ROUNDS = 3


@dataclass(slots=True, kw_only=True)
class Turn:
    scope: Scope
    model: Model
    prompt: Prompt
    batch: Batch
    output: Output[Any]
    retry: Retry
    max_turns: int
    max_tool_calls: int | None
    max_repairs: int
    _has_asked: bool = False
    _call_ids: set[str] = field(default_factory=set[str])
    _fruitless: list[Effect] = field(default_factory=list[Effect])
    """What came after the last call of a real tool. If the turn fails, a resume asks for it again."""

    async def run(self) -> bytes:
        try:
            return await self._loop()
        except StoplineError as error:
            for effect in self._fruitless:
                self.scope.drive.journal.append(Discarded(effect.number, "ask_again"))
            ask_again_on_resume(self.scope, error)
            raise

    async def _loop(self) -> bytes:
        prompt, history = self.prompt, self.scope.drive.journal.history
        self._call_ids.update(
            call.id for message in prompt.messages if isinstance(message, Reply) for call in message.calls
        )
        before: list[Effect] = []
        loop_index = tool_calls = repairs = unknown_rounds = 0
        while True:
            asked, reply = await self._ask(loop_index, before)
            prompt.messages.append(reply)
            prompt.is_first = prompt.is_repair = False
            self._fruitless.append(asked)
            before = [asked]
            if wanted := reply.calls:
                calls = self.batch.identify(loop_index, wanted)
                is_real = any(
                    call.name in self.batch.tools or (call.recorded and not call.recorded.is_refused) for call in calls
                )
                if is_real:
                    self._fruitless.clear()
                tool_calls, unknown_rounds = tool_calls + len(calls), 0 if is_real else unknown_rounds + 1
                if not all(call.recorded for call in calls):
                    self._check_calls(tool_calls, unknown_rounds, wanted[0].name)
                made = await self.batch.run(calls, wanted)
                prompt.messages.append(
                    ToolResults([result_of(history, *pair) for pair in zip(wanted, made, strict=True)])
                )
                self._fruitless += [] if is_real else made
                before += made
            else:
                try:
                    return self._finish(reply)
                except Mismatch as mismatch:
                    repairs += 1
                    self._ask_for_repair(asked, reply, mismatch, repairs)
            loop_index += 1

    async def _ask(self, loop_index: int, before: list[Effect]) -> tuple[Effect, Reply]:
        scope, prompt, journal = self.scope, self.prompt, self.scope.drive.journal
        call = Call(
            "model",
            MODEL_CALL,
            model_key(before),
            label=self.model.name,
            idempotency="idempotent",
            loop_index=loop_index,
            retry=self.retry,
        )
        recorded = scope.identify(call).recorded
        if recorded is None or not recorded.is_settled:
            self._check_request()
            # Only for people to read. The rest of the prompt is in the journal already.
            given = {"repair": encode(prompt.messages[-1].content)} if prompt.is_repair else {}
            call.input = given if self._has_asked else given | {"instructions": encode(prompt.instructions)}
            self._has_asked = True
            if journal.listeners:
                sizes = {"messages": len(prompt.messages), "tools": len(prompt.tools)}
                journal.emit(
                    "prompt.assembled",
                    scope.effect,
                    None,
                    {"model": self.model.name},
                    loop_index=loop_index,
                    measurements=sizes,
                )
        effect = await perform(scope, call, self._request)
        reply = read_reply(journal.history.result(effect))
        self._call_ids.update([call.id for call in reply.calls])
        return effect, reply

    async def _request(self, inner: Scope) -> Outcome:
        journal, run = inner.drive.journal, self.scope.effect
        shown: list[str] = []

        def on_delta(kind: Literal["content", "thinking"], text: str) -> None:
            if text:
                shown.append(text if kind == "content" else "")
                journal.emit("model.delta", run, inner.effect, {"kind": kind, "text": text})

        try:
            reply, charge = await self.model.reply(self.prompt, on_delta if journal.is_streamed else None)
            json = self._accept(reply, charge)
        except (Fault, StoplineError):
            raise
        except Exception as error:
            raise StoplineError(
                "invalid_capability_result", f"{self.model.name} raised {summarize(error)}", cause=error
            ) from error
        if journal.listeners:
            if journal.is_streamed and reply.text.startswith(
                streamed := "".join(shown)
            ):  # a reply that came whole is one delta
                on_delta("content", reply.text[len(streamed) :])
            journal.emit(
                "model.message", run, inner.effect, {"text": reply.text, "tools": [call.name for call in reply.calls]}
            )
        return json, charge

    def _accept(self, reply: Reply, charge: Charge) -> bytes:
        """The reply as it is journaled. Every call has an id by then, and no two in the conversation share one."""
        calls, ids = reply.calls, set[str]()
        if not calls and not reply.text.strip():
            raise Fault(
                StoplineError("empty_llm_response", f"{self.model.name} replied with no text and no tool call"),
                charge=charge,
            )
        for call in calls:
            if not call.id.strip() or call.id in ids or call.id in self._call_ids:
                call.id = os.urandom(5).hex()[:9]  # Mistral takes no other form
            ids.add(call.id)
        return encode(reply)

    def _finish(self, reply: Reply) -> bytes:
        try:
            output = self.output.read(reply.text)
        except Mismatch:
            raise
        except Exception as error:
            self._fruitless.clear()  # the reply is not at fault
            message = f"A validator of the output type raised {summarize(error)}"
            raise StoplineError(
                "invalid_result", message, cause=error, fix="Mend it, then: stopline resume {run}"
            ) from error
        if self.output.schema:
            self.scope.drive.journal.emit("output.validated", self.scope.effect, None, {})
        return output

    def _ask_for_repair(self, asked: Effect, reply: Reply, mismatch: Mismatch, repairs: int) -> None:
        if repairs > self.max_repairs:
            tries = f" in {repairs} tries" if repairs > 1 else ""
            message = f"{self.model.name} gave no answer that fits the output type{tries}"
            message += "".join(f"\n- {problem}" for problem in mismatch.problems)
            message += f"\nLast reply: {clip(redact(reply.text), 500)}"
            raise StoplineError("invalid_result", message, details={"problems": mismatch.problems, "reply": reply.text})
        if self.scope.effect.find(("model", MODEL_CALL, model_key([asked]), 0)) is None:
            problems = [redact(problem) for problem in mismatch.problems]
            self.scope.drive.journal.note(self.scope.effect, "output.repair_requested", problems=problems)
        listed = "".join(f"\n- {problem}" for problem in mismatch.problems)
        self.prompt.messages.append(
            UserMessage(f"That answer does not fit the schema:{listed}\nAnswer again, with only the corrected JSON.")
        )
        self.prompt.is_repair = True

    def _check_request(self) -> None:
        used = self.scope.record.requests
        if used >= self.max_turns:
            message = f"The agent has no answer after model call {used}, and max_turns is {self.max_turns}"
            raise StoplineError("max_model_turns_exceeded", message, details={"limit": self.max_turns, "used": used})
        check_budgets(self.scope.effect, self.model.tariff, self.scope.drive.journal.clock.now())

    def _check_calls(self, tool_calls: int, unknown_rounds: int, name: str) -> None:
        if unknown_rounds >= _MOST_UNKNOWN_ROUNDS:
            known = ", ".join(self.batch.tools) or "none"
            message = f"The model keeps calling tools that do not exist, last {name!r}. It has: {known}"
            raise StoplineError("unknown_operation", message)
        if self.max_tool_calls is not None and tool_calls > self.max_tool_calls:
            message = f"The model asks for tool call {tool_calls}, and max_tool_calls is {self.max_tool_calls}"
            raise StoplineError(
                "max_tool_calls_exceeded", message, details={"limit": self.max_tool_calls, "used": tool_calls}
            )
