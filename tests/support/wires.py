"""One reply, written as each of the three APIs would send it, whole or streamed."""

import json
from dataclasses import dataclass, field


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is (name, arguments) or (name, arguments, id). Arguments that are text are sent as they are."""
    end: str = "finished"
    """Or "length", or "filter"."""
    thinking: str = ""

    def each_call(self, number):
        for index, (name, arguments, *given) in enumerate(self.calls):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            yield (given[0] if given else f"call_{number}_{index}"), name, text


def pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat(say, number):
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, name, arguments in say.each_call(number)
    ]
    finish = {"finished": "tool_calls" if calls else "stop", "length": "length", "filter": "content_filter"}[say.end]
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 40}}
    message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
    message |= {"reasoning_content": say.thinking} if say.thinking else {}
    events = [chunk(role="assistant"), *(chunk(reasoning_content=piece) for piece in pieces(say.thinking))]
    events += [chunk(content=piece) for piece in pieces(say.text)]
    for index, call in enumerate(calls):
        events.append(chunk(tool_calls=[{**call, "index": index, "function": {**call["function"], "arguments": ""}}]))
        for piece in pieces(call["function"]["arguments"]):
            events.append(chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    return body, [*events, chunk(finish), {"choices": [], "usage": usage}, "[DONE]"]


def responses(say, number):
    output, events = [], [{"type": "response.created", "response": {"status": "in_progress"}}]

    def add(item, empty, delta, text):
        where = {"output_index": len(output), "item_id": item["id"]}
        events.append({"type": "response.output_item.added", **where, "item": item | empty})
        events.extend({"type": f"response.{delta}.delta", **where, "delta": piece} for piece in pieces(text))
        events.append({"type": "response.output_item.done", **where, "item": item})
        output.append(item)

    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        item = {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": "c2lnbmVk"}
        add(item, {"summary": []}, "reasoning_summary_text", say.thinking)
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
        add(item, {"content": []}, "output_text", say.text)
    for id, name, arguments in say.each_call(number):
        item = {"type": "function_call", "id": f"fc_{number}_{len(output)}", "call_id": id, "name": name}
        add(item | {"arguments": arguments}, {"arguments": ""}, "function_call_arguments", arguments)
    reason = {"finished": None, "length": "max_output_tokens", "filter": "content_filter"}[say.end]
    status = "incomplete" if reason else "completed"
    usage = {"input_tokens": 100, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 40}}
    body = {"status": status, "output": output, "usage": usage, "incomplete_details": reason and {"reason": reason}}
    return body, [*events, {"type": f"response.{status}", "response": body}]


def anthropic(say, number):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 10}
    content, events = [], [{"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}}]

    def add(block, empty, deltas):
        events.append({"type": "content_block_start", "index": len(content), "content_block": block | empty})
        events.extend({"type": "content_block_delta", "index": len(content), "delta": delta} for delta in deltas)
        events.extend([{"type": "ping"}, {"type": "content_block_stop", "index": len(content)}])
        content.append(block)

    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(say.thinking)]
        deltas.append({"type": "signature_delta", "signature": "c2lnbmVk"})
        block = {"type": "thinking", "thinking": say.thinking, "signature": "c2lnbmVk"}
        add(block, {"thinking": "", "signature": ""}, deltas)
        add({"type": "redacted_thinking", "data": "aGlkZGVu"}, {}, [])
    if say.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces(say.text)]
        add({"type": "text", "text": say.text}, {"text": ""}, deltas)
    for id, name, arguments in say.each_call(number):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(arguments)]
        try:
            given = json.loads(arguments)
        except ValueError:
            given = arguments
        add({"type": "tool_use", "id": id, "name": name, "input": given}, {"input": {}}, deltas)
    stop = {"finished": "tool_use" if say.calls else "end_turn", "length": "max_tokens", "filter": "refusal"}[say.end]
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}})
    return {"type": "message", "content": content, "stop_reason": stop, "usage": usage}, [
        *events,
        {"type": "message_stop"},
    ]


WRITERS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": anthropic}
