"""How a turn's calls are keyed in the journal, and the conversation that they make up.

A tool call is keyed by its position and arguments, never by the provider's id. A model call is keyed by the effects
that came just before it, so when one of those has to be made again, so do the replies that were built on it.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from stopline.errors import StoplineError
from stopline.models import Message, Reply, ToolCall, ToolResult, ToolResults, UserMessage
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Failed
from stopline.runs.history import History
from stopline.runs.target import Input
from stopline.runs.values import canonical, decode, digest, encode

MODEL_CALL = "model"

read_reply = msgspec.json.Decoder(Reply).decode


def model_key(before: Iterable[Effect]) -> str:
    return ",".join([str(effect.number) for effect in before])


def tool_key(loop_index: int, position: int, call: ToolCall) -> str:
    return f"{loop_index}.{position}.{digest(call.arguments.encode())[:12]}"


def opening(given: Input) -> list[Message]:
    """The conversation that a turn starts from."""
    history = msgspec.json.decode(given["history"], type=list[Message]) if "history" in given else []
    return [*history, UserMessage(decode(given["input"]))]


def result_of(history: History, call: ToolCall, effect: Effect | None) -> ToolResult:
    """What the model is told about a call: a string as it is, anything else as JSON."""
    if effect and isinstance(effect.outcome, Completed):
        json = history.result(effect)
        return ToolResult(call.id, call.name, decode(json) if json.startswith(b'"') else json.decode())
    if effect and isinstance(effect.outcome, Failed) and effect.outcome.final:
        return ToolResult(call.id, call.name, f"Error: {effect.outcome.failure.message}", is_error=True)
    state = "It may have acted." if effect and effect.may_have_acted else "It has no result."
    return ToolResult(call.id, call.name, f"Error: the call was interrupted. {state}", is_error=True)


def transcript(history: History, run: Effect) -> list[dict[str, Any]]:
    """The conversation so far. Every call in it has a result, if only one that says it was interrupted."""
    messages, before = opening(history.input(run)), list[Effect]()
    for loop_index in range(len(history.effects)):
        asked = run.find(("model", MODEL_CALL, model_key(before), 0))
        if asked is None or not isinstance(asked.outcome, Completed):
            break
        if "repair" in asked.start.input:
            messages.append(UserMessage(history.arguments(asked)["repair"]))
        messages.append(reply := read_reply(history.result(asked)))
        made = [run.find(("tool", call.name, tool_key(loop_index, n, call), 0)) for n, call in enumerate(reply.calls)]
        if made:
            messages.append(ToolResults([result_of(history, *pair) for pair in zip(reply.calls, made, strict=True)]))
        before = [asked, *filter(None, made)]
    return msgspec.to_builtins(messages)


def write_history(messages: object) -> bytes:
    """Earlier messages as a turn's input. An assistant's content may also be plain text."""
    data: Any = decode(canonical(messages, "The history"))
    try:
        for message in data:
            if message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        return encode(msgspec.convert(data, list[Message]))
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        fix = 'Pass an earlier run.history, or a list such as [{"role": "user", "content": "Hello"}].'
        raise StoplineError("invalid_input", f"The history is not a list of messages: {error}", fix=fix) from None
