"""Checks a request against the types in the providers' own SDKs, and against the rule that calls have results."""

from collections.abc import Iterable
from functools import cache

from pydantic import TypeAdapter


@cache
def adapter(path, streamed):
    if path == "/v1/messages":
        from anthropic.types import message_create_params as module

        prefix = "MessageCreateParams"
    elif path == "/v1/responses":
        from openai.types.responses import response_create_params as module

        prefix = "ResponseCreateParams"
    else:
        from openai.types.chat import completion_create_params as module

        prefix = "CompletionCreateParams"
    return TypeAdapter(getattr(module, prefix + ("Streaming" if streamed else "NonStreaming")))


def check_request(path, body):
    # Validation drops unknown keys, so what comes out has to equal what went in.
    assert _read_through(adapter(path, bool(body.get("stream"))).validate_python(body)) == body
    calls, results = call_ids(body)
    assert calls == results and len(set(calls)) == len(calls) and all(calls)


def call_ids(body):
    """The ids of the tool calls in a request, and of its tool results."""
    calls, results = [], []
    for item in body.get("messages") or body["input"]:
        blocks = item["content"] if isinstance(item.get("content"), list) else []
        calls += [call["id"] for call in item.get("tool_calls", [])]
        calls += [block["id"] for block in blocks if block["type"] == "tool_use"]
        results += [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        results += [item["tool_call_id"]] if "tool_call_id" in item else []
        if "call_id" in item:
            (calls if item["type"] == "function_call" else results).append(item["call_id"])
    return calls, results


def _read_through(value):
    """The SDKs declare lists as Iterable, which Pydantic validates only as they are read."""
    if isinstance(value, dict):
        return {name: _read_through(member) for name, member in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_read_through(item) for item in value]
    return value
