"""Anthropic's Messages API."""

import re
from typing import Any, ClassVar

from stopline.models import schemas
from stopline.models.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult, ToolResults, UserMessage
from stopline.models.model import OnDelta, Prompt
from stopline.models.wire import (
    Json,
    Reader,
    Reported,
    Unusable,
    Wire,
    arguments_text,
    count,
    is_object,
    mend,
    sendable,
    sendable_name,
    tool_choice,
)
from stopline.runs.usage import Charge
from stopline.runs.values import decode, digest

_MAX_TOKENS = 20_000  # the API requires one, and a request for much more has to be streamed
_CACHE = {"type": "ephemeral"}
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicWire(Wire):
    path = "/v1/messages"
    list_name = "messages"
    setting_names: ClassVar = {
        name: name for name in ("max_tokens", "temperature", "top_p", "stop_sequences", "service_tier", "thinking")
    }
    other_settings = frozenset(("tool_choice", "parallel_tool_calls", "cache"))

    def headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def head(self, prompt: Prompt, *, stream: bool) -> tuple[Json, list[Json]]:
        head: Json = {
            "model": self.model,
            "max_tokens": _MAX_TOKENS + count(prompt.settings, "thinking", "budget_tokens"),
        }
        system: Json = {"type": "text", "text": prompt.instructions}
        output: Json = {}
        if self.effort:
            head["thinking"] = {"type": "disabled" if self.effort == "off" else "adaptive"}
            output = {} if self.effort == "off" else {"effort": self.effort.replace("minimal", "low")}
        if schema := prompt.output_schema:
            enforced = None if schemas.is_recursive(schema) else schemas.closed(schema, (), all_required=False)
            if enforced:
                output["format"] = {"type": "json_schema", "schema": enforced}
            if not enforced or not self.is_official:  # others may ignore the format
                system["text"] = schemas.in_words(prompt.instructions, schema)
        if prompt.settings.get("cache", True):
            # One mark for what all of an agent's runs share, and one that the API moves along with the conversation.
            system["cache_control"] = head["cache_control"] = _CACHE
        if prompt.tools:
            head["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in prompt.tools
            ]
            if (choice := _tool_choice(prompt)) != {"type": "auto"}:
                head["tool_choice"] = choice
        head |= {"system": [system], **self.plain_settings(prompt)}
        return head | ({"output_config": output} if output else {}) | ({"stream": True} if stream else {}), []

    def items(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            return [{"role": "user", "content": message.content}]
        if isinstance(message, ToolResults):
            return [{"role": "user", "content": [_result(result) for result in message.content]}]
        blocks: list[Json] = []
        for part in message.content:
            if isinstance(part, ToolCall):
                blocks.append(
                    {
                        "type": "tool_use",
                        "id": _id(part.id),
                        "name": sendable_name(part.name),
                        "input": decode(sendable(part.arguments)),
                    }
                )
            elif isinstance(part, Text):
                blocks += [{"type": "text", "text": part.text}] if part.text.strip() else []  # a blank one is refused
            elif part.native and message.provider == self.provider:
                blocks.append(part.native)
        return [{"role": "assistant", "content": blocks}]

    def reader(self, on_delta: OnDelta | None) -> Reader:
        return _AnthropicReader(on_delta)


class _AnthropicReader(Reader):
    def __init__(self, on_delta: OnDelta | None) -> None:
        super().__init__(on_delta)
        self._blocks: list[tuple[Json, dict[str, list[str]]]] = []
        self._by_index: dict[object, int] = {}
        self._stop: str | None = None

    def read_body(self, body: Json) -> None:
        if body.get("type") == "error" or body.get("error"):
            raise Reported(body)
        content: Any = body["content"] or []
        self._blocks = [
            (block, {}) for block in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
        ]
        self._count(body)
        self._stop = body.get("stop_reason") or "end_turn"

    def read_event(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if name := _DELTA_FIELDS.get(delta.get("type")):
                if event.get("index") not in self._by_index and name == "text":
                    self._open(event, {"type": "text"})
                self._blocks[self._by_index[event.get("index")]][1].setdefault(name, []).append(delta.get(name) or "")
                if name in ("text", "thinking"):
                    self.show("content" if name == "text" else "thinking", delta.get(name) or "")
        elif kind == "content_block_start":
            self._open(event, event["content_block"])
            self.show("content", event["content_block"].get("text") or "")
        elif kind == "message_start":
            self._count(event.get("message") or {})
        elif kind == "message_delta":
            self._count(event)
            self._stop = event["delta"].get("stop_reason") or self._stop
        elif kind == "message_stop":
            calls = (
                pieces for block, pieces in self._blocks if block.get("type") == "tool_use" and not block.get("input")
            )
            if all(is_object("".join(pieces.get("partial_json", ()))) for pieces in calls):
                self._stop = self._stop or "end_turn"
        elif kind == "error" or event.get("error"):
            raise Reported(event)
        return kind == "message_stop"

    def parts(self) -> list[Part]:
        match self._stop:
            case None:
                raise Unusable("dropped")
            case "max_tokens":
                raise Unusable("truncated")
            case "model_context_window_exceeded":
                raise Unusable("overflow")
            case "refusal":
                raise Unusable("filtered", "refusal")
            case "end_turn" | "stop_sequence" | "tool_use":
                parts = [_part(block, pieces) for block, pieces in self._blocks]
                if self._stop == "tool_use" and not any(isinstance(part, ToolCall) for part in parts):
                    raise Unusable("malformed", "it announces tool calls, and has none")
                return parts
            case _:
                raise Unusable("malformed", f"it ended with stop_reason {self._stop!r}")

    def charge(self, tariff: str) -> Charge:
        read, written = count(self.usage, "cache_read_input_tokens"), count(self.usage, "cache_creation_input_tokens")
        return Charge(
            count(self.usage, "input_tokens") + read + written,
            count(self.usage, "output_tokens"),
            read,
            written,
            tariff,
        )

    def _open(self, event: Json, block: Json) -> None:
        self._by_index[event.get("index")] = len(self._blocks)
        self._blocks.append((block, {}))

    def _count(self, holder: Json) -> None:
        usage: Json = holder.get("usage") or {}
        self.usage |= {name: value for name, value in usage.items() if value}


def _part(block: Json, pieces: dict[str, list[str]]) -> Part:
    streamed = {name: mend((block.get(name) or "") + "".join(texts)) for name, texts in pieces.items()}
    if block["type"] == "text":
        return Text(streamed.get("text") or mend(block.get("text") or ""))
    arguments = streamed.pop("partial_json", "").strip()
    if block["type"] == "tool_use":
        return ToolCall(
            block.get("name") or "", arguments_text(arguments or block.get("input")), str(block.get("id") or "")
        )
    return Reasoning(native=block | streamed | ({"input": decode(arguments)} if arguments else {}))


def _result(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": _id(result.id), "content": result.content}
    return block | {"is_error": True} if result.is_error else block


def _tool_choice(prompt: Prompt) -> Json:
    choice = tool_choice(prompt) or "auto"
    if choice == "none":
        return {"type": "none"}
    kind = {"auto": "auto", "required": "any"}.get(choice)
    alone = {"disable_parallel_tool_use": True} if prompt.settings.get("parallel_tool_calls") is False else {}
    return {"type": kind, **alone} if kind else {"type": "tool", "name": choice, **alone}


def _id(call_id: str) -> str:
    """Another provider's ids may hold characters that this one refuses."""
    return call_id if _VALID_ID.fullmatch(call_id) else f"call_{digest(call_id.encode())}"
