"""OpenAI's Chat Completions, as OpenAI and the many servers that call themselves compatible speak it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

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

_FINISHED = (
    "stop",
    "tool_calls",
    "tool_call",
    "function_call",
    "eos",
    "eos_token",
    "end_turn",
    "tool_use",
    "stop_sequence",
)
_TRUNCATED = ("length", "max_tokens", "model_length", "max_output_tokens")
_FILTERED = (
    "content_filter",
    "safety",
    "recitation",
    "sensitive",
    "refusal",
    "prohibited_content",
    "guardrail_intervened",
)
_PLAIN = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "service_tier")


class ChatWire(Wire):
    path = "/chat/completions"
    list_name = "messages"
    setting_names: ClassVar = {**{name: name for name in _PLAIN}, "stop_sequences": "stop", "max_tokens": "max_tokens"}
    other_settings = frozenset(("tool_choice", "parallel_tool_calls"))

    def head(self, prompt: Prompt, *, stream: bool) -> tuple[Json, list[Json]]:
        head, instructions, tools = (
            {"model": self.model, **self.plain_settings(prompt)},
            prompt.instructions,
            prompt.tools,
        )
        if self.is_official and "max_tokens" in head:  # its reasoning models refuse the old name
            head["max_completion_tokens"] = head.pop("max_tokens")
        if self.effort:
            head["reasoning_effort"] = "none" if self.effort == "off" else self.effort
        if schema := prompt.output_schema:
            # Other servers enforce a schema on every reply, which leaves the model unable to call a tool.
            if tools and not self.is_official and not prompt.is_repair:
                instructions = schemas.in_words(instructions, schema)
            else:
                head["response_format"] = {"type": "json_schema", "json_schema": schemas.strict_or_whole(schema)}
                tools = tools if self.is_official else ()
        if tools:
            functions = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools)
            head["tools"] = [{"type": "function", "function": function} for function in functions]
            if choice := tool_choice(prompt):
                named = {"type": "function", "function": {"name": choice}}
                head["tool_choice"] = choice if choice in ("auto", "none", "required") else named
            if "parallel_tool_calls" in prompt.settings:
                head["parallel_tool_calls"] = prompt.settings["parallel_tool_calls"]
        if stream:
            head |= {"stream": True, "stream_options": {"include_usage": True}}
        return head, [{"role": "system", "content": instructions}]

    def items(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            return [{"role": "user", "content": message.content}]
        if isinstance(message, ToolResults):
            return [
                {"role": "tool", "tool_call_id": result.id, "content": result.content} for result in message.content
            ]
        item: Json = {"role": "assistant", "content": None}
        for part in message.content:
            native = part.native if part.native and message.provider == self.provider else {}
            if isinstance(part, ToolCall):
                function = {"name": sendable_name(part.name), "arguments": sendable(part.arguments)}
                item.setdefault("tool_calls", []).append(
                    {"id": part.id, "type": "function", "function": function, **native}
                )
            elif isinstance(part, Text):
                item["content"] = (item["content"] or "") + part.text
            else:
                item |= native
        return [item]

    def reader(self, on_delta: OnDelta | None) -> Reader:
        return _ChatReader(on_delta)


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    pieces: list[Any] = field(default_factory=list[Any])
    native: Json | None = None

    @property
    def arguments(self) -> object:
        return self.pieces[0] if len(self.pieces) == 1 else "".join(self.pieces)

    @property
    def is_placeholder(self) -> bool:
        return self.pieces in (["{}"], [{}])

    @property
    def is_whole(self) -> bool:
        if not self.pieces or not isinstance(self.pieces[-1], str):
            return bool(self.pieces)
        return self.pieces[-1].rstrip().endswith("}") and is_object("".join(self.pieces))


class _ChatReader(Reader):
    def __init__(self, on_delta: OnDelta | None) -> None:
        super().__init__(on_delta)
        self._text: list[str] = []
        self._refusal = ""
        self._thinking: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._finish: str | None = None

    def read_body(self, body: Json) -> None:
        choice = self._choice(body)
        if choice is None:
            raise Unusable("malformed", "it has no choices")
        message = choice["message"]
        self._read_words(message)
        for call in _calls_in(message):
            self._calls.append(_Call(call.get("id") or ""))
            _extend(self._calls[-1], call)
        self._finish = self._finish or "stop"

    def read_event(self, event: Json) -> bool:
        choice = self._choice(event)
        # A few servers send the whole message, either instead of the deltas or again after them.
        if choice and (delta := choice.get("delta") or (not self._text and not self._calls and choice.get("message"))):
            self._read_words(delta)
            for piece in _calls_in(delta):
                _extend(self._call_for(piece), piece)
        return False  # the usage may still come

    def read_done(self) -> None:
        # Some servers give no finish reason. But a proxy also says [DONE] when what is behind it has died.
        if all(call.is_whole for call in self._calls):
            self._finish = self._finish or "stop"

    def parts(self) -> list[Part]:
        finish = self._finish
        if finish is None:
            raise Unusable("dropped")
        if finish in _TRUNCATED:
            raise Unusable("truncated")
        if finish in _FILTERED or self._refusal:
            raise Unusable("filtered", self._refusal or finish)
        if finish not in _FINISHED:
            raise Unusable("malformed", f"it ended with finish_reason {finish!r}")
        if finish.startswith(("tool_", "function_")) and not self._calls:
            raise Unusable("malformed", "it announces tool calls, and has none")
        parts: list[Part] = []
        if self._thinking or self._details:
            native: Json = {name: mend("".join(pieces)) for name, pieces in self._thinking.items()}
            parts.append(Reasoning(native=native | ({"reasoning_details": self._details} if self._details else {})))
        if self._text:
            parts.append(Text(mend("".join(self._text))))
        return parts + [
            ToolCall(call.name, arguments_text(call.arguments), str(call.id), native=call.native)
            for call in self._calls
        ]

    def charge(self, tariff: str) -> Charge:
        usage, cost = self.usage, self.usage.get("cost")
        return Charge(
            count(usage, "prompt_tokens"),
            count(usage, "completion_tokens"),
            count(usage, "prompt_tokens_details", "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
            count(usage, "prompt_tokens_details", "cache_write_tokens"),
            tariff,
            cost if isinstance(cost, int | float) else None,
        )

    def _choice(self, body: Json) -> Json | None:
        if body.get("error") or body.get("object") == "error":
            raise Reported(body)
        if isinstance(usage := body.get("usage") or (body.get("x_groq") or _NOTHING).get("usage"), dict):
            self.usage = cast("Json", usage)
        choice: Json | None = next((choice for choice in body.get("choices") or () if not choice.get("index")), None)
        if choice is not None:
            if choice.get("error"):
                raise Reported(choice)
            finish, native = choice.get("finish_reason"), str(choice.get("native_finish_reason")).lower()
            finish = native if native in _TRUNCATED or native in _FILTERED else finish
            if finish and finish != "null" and self._finish in (None, *_FINISHED):  # bad news is not taken back
                self._finish = finish.lower()
        return choice

    def _read_words(self, message: Json) -> None:
        for name in ("reasoning_content", "reasoning"):
            if isinstance(thought := message.get(name), str) and thought:
                self._thinking.setdefault(name, []).append(thought)
                if name == "reasoning_content" or not message.get("reasoning_content"):
                    self.show("thinking", thought)
        for detail in message.get("reasoning_details") or ():
            _merge_detail(self._details, detail)
        if content := message.get("content"):
            if not isinstance(content, str):
                self._refusal += "".join(part["refusal"] for part in content if part.get("type") == "refusal")
                content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
            self._text.append(content)
            self.show("content", content)
        self._refusal += message.get("refusal") or ""

    def _call_for(self, piece: Json) -> _Call:
        """Which call a piece belongs to. Servers leave out the index or the id, repeat them, or change them midway.

        Where a piece could be a new call or more of an old one, it is more: one call too few does no harm.
        """
        index, call_id, function = piece.get("index"), piece.get("id") or "", piece.get("function") or _NOTHING
        name, arguments = function.get("name"), function.get("arguments")
        at_index = self._by_index.get(index)
        with_id = next((call for call in reversed(self._calls) if call.id == call_id), None) if call_id else None
        call = at_index if at_index and (with_id is None or at_index.id == call_id) else with_id
        if not name:
            call = call or (self._calls[-1] if self._calls and not call_id else None)
        elif call and call.name:
            has_other_id = bool(call_id and call.id and call_id != call.id)
            if name != call.name:  # the rest of its name, if nothing else has come yet
                is_more = call is at_index and not call.pieces and not has_other_id
            elif has_other_id or call is not at_index:
                is_more = not call.is_whole and not (call.pieces and str(arguments).lstrip().startswith("{"))
            else:
                is_more = not call.is_whole or call.is_placeholder or not arguments or arguments == call.arguments
            call = call if is_more else None
        if call is None:
            self._calls.append(call := _Call(call_id))
        call.id = call.id or call_id
        self._by_index[index] = call
        return call


_NOTHING: Json = {}


def _calls_in(message: Json) -> list[Json]:
    return message.get("tool_calls") or (
        [{"function": message["function_call"]}] if message.get("function_call") else []
    )


def _extend(call: _Call, piece: Json) -> None:
    function = piece.get("function") or _NOTHING
    if (name := function.get("name")) and name != call.name:
        call.name += name
    if (arguments := function.get("arguments", function.get("parameters"))) not in (None, ""):
        if call.is_placeholder:
            call.pieces.clear()
        if not (call.is_whole and arguments == call.arguments):  # some send the whole again at the end
            call.pieces.append(arguments)
    if "extra_content" in piece:  # Gemini's signature of the thinking behind the call
        call.native = {"extra_content": piece["extra_content"]}


def _merge_detail(details: list[Json], piece: Json) -> None:
    """A streamed reasoning block comes in pieces, and has to go back whole."""
    last = details[-1] if details else _NOTHING
    words = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    if (
        words
        and not last.get("signature")
        and (last.get("type"), last.get("index")) == (piece["type"], piece.get("index"))
    ):
        text = (last.get(words) or "") + (piece.get(words) or "")
        last |= {name: value for name, value in piece.items() if value} | {words: text}
    else:
        details.append(dict(piece))
