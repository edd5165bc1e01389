"""OpenAI's Responses API, used statelessly: the provider stores nothing, and each request holds the conversation."""

from typing import Any, ClassVar

from stopline.models import schemas
from stopline.models.messages import Message, Part, Reasoning, Text, ToolCall, ToolResults, UserMessage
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

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")  # these refuse a request for encrypted reasoning
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_THINKING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class ResponsesWire(Wire):
    path = "/responses"
    list_name = "input"
    setting_names: ClassVar = {
        **{name: name for name in ("temperature", "top_p", "service_tier", "parallel_tool_calls")},
        "max_tokens": "max_output_tokens",
    }
    other_settings = frozenset(("tool_choice",))

    def head(self, prompt: Prompt, *, stream: bool) -> tuple[Json, list[Json]]:
        head: Json = {
            "model": self.model,
            "instructions": prompt.instructions,
            "store": False,
            **self.plain_settings(prompt),
        }
        if not self.model.removeprefix("ft:").startswith(_WITHOUT_REASONING) and "-chat" not in self.model:
            head["include"] = ["reasoning.encrypted_content"]
        if self.effort:
            head["reasoning"] = {"effort": "none" if self.effort == "off" else self.effort}
        if prompt.output_schema:
            head["text"] = {"format": {"type": "json_schema", **schemas.strict_or_whole(prompt.output_schema)}}
            if not self.is_official:  # others may ignore the format
                head["instructions"] = schemas.in_words(prompt.instructions, prompt.output_schema)
        if prompt.tools:
            head["tools"] = [
                {
                    "type": "function",
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.parameters,
                    "strict": False,
                }
                for t in prompt.tools
            ]
            if choice := tool_choice(prompt):
                head["tool_choice"] = (
                    choice if choice in ("auto", "none", "required") else {"type": "function", "name": choice}
                )
        if stream:
            head["stream"] = True
        return head, []

    def items(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            return [{"role": "user", "content": message.content}]
        if isinstance(message, ToolResults):
            return [{"type": "function_call_output", "call_id": r.id, "output": r.content} for r in message.content]
        items: list[Json] = []
        for part in message.content:
            native = part.native if part.native and message.provider == self.provider else {}
            if isinstance(part, ToolCall):
                arguments = sendable(part.arguments)
                items.append(
                    {
                        "type": "function_call",
                        "call_id": part.id,
                        "name": sendable_name(part.name),
                        "arguments": arguments,
                        **native,
                    }
                )
            elif isinstance(part, Text) and "id" in native:
                content = [{"type": "output_text", "text": part.text, "annotations": list[Json]()}]
                items.append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": content, **native}
                )
            elif isinstance(part, Text):
                items.append({"type": "message", "role": "assistant", "content": part.text, **native})
            elif native:
                items.append(native)
        return items

    def reader(self, on_delta: OnDelta | None) -> Reader:
        return _ResponsesReader(on_delta)


class _ResponsesReader(Reader):
    def __init__(self, on_delta: OnDelta | None) -> None:
        super().__init__(on_delta)
        self._response: Json | None = None
        # The last event should repeat the whole output. For servers whose does not, items are also kept as they come.
        self._items: list[Json] = []
        self._pieces: list[list[str]] = []

    def read_body(self, body: Json) -> None:
        self.usage = body.get("usage") or {}
        if body.get("error") or body.get("status") == "failed":
            raise Reported(body)
        if "output" not in body and not self._items and body.get("status") != "incomplete":
            raise Unusable("malformed", "it has no output")
        self._response = body

    def read_event(self, event: Json) -> bool:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.function_call_arguments.delta"):
            if not self._items:
                self._place({}, {"type": "message"}, is_new=True)
            place = self._find(event.get("item_id"), event.get("output_index"))
            self._pieces[place].append(event["delta"])
            if kind == "response.output_text.delta":
                self.show("thinking" if self._items[place].get("phase") == "commentary" else "content", event["delta"])
        elif kind == "response.function_call_arguments.done":
            place = self._find(event.get("item_id"), event.get("output_index"))
            self._items[place] = self._items[place] | {"arguments": event["arguments"], "status": "completed"}
        elif kind in _THINKING:
            self.show("thinking", event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._place(event, event["item"], is_new=kind.endswith("added"))
        elif kind in _ENDS:
            self.read_body({"status": kind.removeprefix("response.").replace("done", "completed"), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise Reported(event)
        return self._response is not None

    def parts(self) -> list[Part]:
        if self._response is None:
            raise Unusable("dropped")
        status = self._response.get("status") or "completed"
        if (
            reason := (self._response.get("incomplete_details") or dict[str, Any]()).get("reason")
            or status == "incomplete"
        ):
            raise Unusable("filtered", "content_filter") if reason == "content_filter" else Unusable("truncated")
        if status != "completed":
            raise Unusable("malformed", f"its status is {status!r}")
        output: list[Json] = self._response.get("output") or [self._whole(place) for place in range(len(self._items))]
        return [_part(item) for item in output]

    def charge(self, tariff: str) -> Charge:
        usage = self.usage
        cached = (count(usage, "input_tokens_details", name) for name in ("cached_tokens", "cache_write_tokens"))
        return Charge(count(usage, "input_tokens"), count(usage, "output_tokens"), next(cached), next(cached), tariff)

    def _place(self, event: Json, item: Json, *, is_new: bool) -> None:
        if is_new or not any(known.get("id") == item.get("id") for known in self._items):
            self._items.append(item)
            self._pieces.append([])
        else:
            self._items[self._find(item.get("id"), event.get("output_index"))] = item

    def _find(self, item_id: object, index: object) -> int:
        places = reversed(range(len(self._items)))
        fallback = index if isinstance(index, int) and 0 <= index < len(self._items) else len(self._items) - 1
        return next((place for place in places if item_id and self._items[place].get("id") == item_id), fallback)

    def _whole(self, place: int) -> Json:
        item = self._items[place]
        name = {"function_call": "arguments", "message": "content"}.get(item.get("type", ""))
        return item | {name: "".join(self._pieces[place])} if name and not item.get(name) else item


def _part(item: Json) -> Part:
    if item.get("status") == "incomplete":
        raise Unusable("truncated")
    native = {name: item[name] for name in ("id", "phase") if item.get(name)} or None
    if item.get("type") == "function_call":
        if item.get("status") == "in_progress" and not is_object(str(item.get("arguments"))):
            raise Unusable("dropped")
        call_id = str(item.get("call_id") or "")
        return ToolCall(item.get("name") or "", arguments_text(item.get("arguments")), call_id, native=native)
    if item.get("type", "message") != "message":
        return Reasoning(native={name: value for name, value in item.items() if value is not None})
    content: Any = item.get("content") or ""
    if not isinstance(content, str):
        if refusals := [part.get("refusal") or "refusal" for part in content if part.get("type") == "refusal"]:
            raise Unusable("filtered", " ".join(refusals))
        content = "".join(part["text"] for part in content if part.get("type") in ("output_text", "text"))
    return Text(mend(content), native=native)
