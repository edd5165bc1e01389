"""Models that reply as they are told to."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from stopline.errors import StoplineError
from stopline.models import Model, Prompt, Reply, Text, ToolCall
from stopline.models.model import OnDelta
from stopline.runs.usage import Charge
from stopline.runs.values import canonical, encode

Scripted = object
"""Text, a `call(...)`, a list of calls, a `Reply`, an exception to raise, or any other value to answer with as JSON."""


def call(tool: str | Callable[..., Any], /, **arguments: Any) -> ToolCall:
    """A tool call for a fake model to make."""
    name = tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__
    return ToolCall(name, canonical(arguments, "The arguments").decode())


class FunctionModel(Model):
    """A model whose every reply comes from a function of the prompt. It counts four bytes as a token."""

    def __init__(
        self, function: Callable[[Prompt], Scripted | Awaitable[Scripted]], *, name: str = "test:function"
    ) -> None:
        self.name, self._function = name, function
        self.prompts: list[Prompt] = []
        """Each request that it has been sent."""

    async def reply(self, prompt: Prompt, on_delta: OnDelta | None) -> tuple[Reply, Charge]:
        self.prompts.append(seen := replace(prompt, messages=list(prompt.messages)))
        answer = self._function(seen)
        reply = _as_reply(await answer if inspect.isawaitable(answer) else answer)
        if on_delta:
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                on_delta("content", word)
        return reply, Charge(len(encode(prompt.messages)) // 4 + 1, len(encode(reply)) // 4 + 1)


class ScriptedModel(FunctionModel):
    """A model that gives these replies in order.

    It goes by how many replies the conversation already holds, so one script serves many runs, and a resume in
    another process picks up at the right line.
    """

    def __init__(self, *replies: Scripted, name: str = "test:scripted") -> None:
        super().__init__(self._next, name=name)
        self._replies = replies

    def _next(self, prompt: Prompt) -> Scripted:
        position = sum(isinstance(message, Reply) for message in prompt.messages)
        if position >= len(self._replies):
            message = f"The agent asked for reply {position + 1}, and the script ends at {len(self._replies)}"
            raise StoplineError("invalid_capability_result", message, fix="Add a reply to the script.")
        return self._replies[position]


def _as_reply(answer: object) -> Reply:
    if isinstance(answer, BaseException):
        raise answer
    if isinstance(answer, Reply):
        return answer
    if isinstance(answer, str):
        return Reply([Text(answer)])
    items = cast("Sequence[object]", answer) if isinstance(answer, list | tuple) else [answer]
    if any(isinstance(item, ToolCall) for item in items):
        # Copies, because the loop gives each call an id.
        return Reply(
            [
                ToolCall(item.name, item.arguments, item.id) if isinstance(item, ToolCall) else Text(str(item))
                for item in items
            ]
        )
    return Reply([Text(canonical(cast("object", answer), "The scripted reply").decode())])
