"""OpenTelemetry spans, as a view of the events. Names and attributes follow the GenAI semantic conventions."""

import json
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from stopline.runs.events import ENDINGS, Event

_PROVIDERS = {"openai-chat": "openai", "mistral": "mistral_ai", "xai": "x_ai"}
_TOKENS = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
}


class Spans:
    """A sink. Each attempt at a run is one span, with its calls, waits and child runs beneath it."""

    def __init__(self, provider: trace.TracerProvider | None, *, content: bool, paths: bool, exceptions: bool) -> None:
        self._tracer = trace.get_tracer("stopline", tracer_provider=provider)
        self._content, self._paths, self._exceptions = content, paths, exceptions
        self._runs: dict[str, Span] = {}
        self._calls: dict[str, dict[str, Span]] = {}  # by run, then by effect id
        self._homes: dict[str, Span | None] = {}  # the span under which a child run is about to start
        self._answers: dict[str, list[Event]] = {}  # they are recorded just before their run resumes

    def __call__(self, event: Event) -> None:
        subject, _, verb = event.name.partition(".")
        if subject in ("turn", "workflow"):
            if verb in ENDINGS:
                self._end_run(event, verb)
            else:
                self._start_run(event, subject)
        elif event.run_id not in self._runs:
            if event.name == "wait.settled":
                self._answers.setdefault(event.run_id, []).append(event)
                if len(self._answers) > 1000:  # answers that no resume in this process followed
                    del self._answers[next(iter(self._answers))]
        elif subject == "wait":
            self._wait(event)
        elif event.name == "effect.started":
            self._start_call(event)
        elif event.name in ("effect.completed", "effect.failed"):
            if span := self._calls[event.run_id].pop(event.effect_id or "", None):
                self._end(span, event)
        elif event.name == "model.message":
            if self._content and (span := self._calls[event.run_id].get(event.effect_id or "")):
                parts = [{"type": "text", "content": event.data["text"]}] if event.data["text"] else []
                parts += [{"type": "tool_call", "name": name} for name in event.data["tools"]]
                message = {
                    "role": "assistant",
                    "parts": parts,
                    "finish_reason": "tool_call" if event.data["tools"] else "stop",
                }
                span.set_attribute("gen_ai.output.messages", json.dumps([message]))
        elif event.name in ("retry.scheduled", "output.repair_requested", "warning.raised"):
            facts = {name: event.data[name] for name in ("attempt", "delay", "code") if name in event.data}
            self._runs[event.run_id].add_event(event.name, facts, _nanoseconds(event))

    def _start_run(self, event: Event, kind: str) -> None:
        operation, name = (
            ("invoke_agent", "gen_ai.agent.name") if kind == "turn" else ("invoke_workflow", "gen_ai.workflow.name")
        )
        attributes = {name: event.agent_id, "stopline.run.resumed": event.name.endswith("resumed")}
        parent = self._homes.pop(event.run_id, None)
        self._runs[event.run_id] = self._start(operation, event.agent_id, event, parent, attributes)
        self._calls[event.run_id] = {}
        for answer in self._answers.pop(event.run_id, ()):
            self._wait(answer)

    def _end_run(self, event: Event, status: str) -> None:
        for call in self._calls.pop(event.run_id, {}).values():  # one that stands at a wait has no ending of its own
            call.end(_nanoseconds(event))
        if span := self._runs.pop(event.run_id, None):
            span.set_attribute("stopline.run.status", status)
            self._end(span, event)

    def _start_call(self, event: Event) -> None:
        parent, name = self._parent(event), event.data["name"]
        if event.effect_kind == "model":
            provider, _, model = name.partition(":")
            attributes = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model}
            self._runs[event.run_id].set_attributes(attributes)
            span = self._start("chat", model, event, parent, attributes, SpanKind.CLIENT)
        elif event.tool:
            attributes = {
                "gen_ai.tool.name": event.tool,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": event.effect_id,
            }
            content = {"gen_ai.tool.call.arguments": json.dumps(event.data["arguments"])} if self._content else {}
            span = self._start("execute_tool", event.tool, event, parent, attributes | content)
        else:
            self._homes[event.data["run_id"]] = parent
            return
        self._calls[event.run_id][event.effect_id or ""] = span

    def _wait(self, event: Event) -> None:
        """A wait can outlast any process, so its opening and its answer are each a span of no length."""
        outcome = event.data.get("answer") or {
            "verdict": event.data.get("reason") if event.name == "wait.settled" else None
        }
        attributes = {
            "stopline.run.id": event.run_id,
            "stopline.wait.id": event.effect_id,
            "stopline.wait.state": event.name.removeprefix("wait."),
            "stopline.wait.verdict": outcome.get("verdict"),
            "stopline.wait.duration_ms": event.measurements.get("duration_ms"),
            "gen_ai.tool.name": event.tool,
        }
        known = {name: value for name, value in attributes.items() if value is not None}
        context, time = trace.set_span_in_context(self._parent(event)), _nanoseconds(event)
        self._tracer.start_span(
            f"{event.effect_kind} {event.tool or ''}".strip(), context, attributes=known, start_time=time
        ).end(time)

    def _parent(self, event: Event) -> Span:
        return self._calls[event.run_id].get(event.parent_effect_id or "") or self._runs[event.run_id]

    def _start(
        self,
        operation: str,
        name: str,
        event: Event,
        parent: Span | None,
        attributes: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        context = parent and trace.set_span_in_context(parent)  # with none, the span that the caller was in
        attributes = {"gen_ai.operation.name": operation, "stopline.run.id": event.run_id, **attributes}
        return self._tracer.start_span(f"{operation} {name}", context, kind, attributes, start_time=_nanoseconds(event))

    def _end(self, span: Span, event: Event) -> None:
        span.set_attributes(
            {name: event.measurements[key] for key, name in _TOKENS.items() if key in event.measurements}
        )
        if self._content and event.tool and "result" in event.data:
            span.set_attribute("gen_ai.tool.call.result", json.dumps(event.data["result"]))
        if error := event.error:
            span.set_attributes({"error.type": error["code"], "stopline.error.owner": error["owner"]})
            span.set_status(StatusCode.ERROR, error["message"] if self._exceptions else error["code"])
            if self._paths and (place := error["location"]):
                span.set_attributes({"code.file.path": place["file"], "code.line.number": place["line"]})
            if self._exceptions:
                facts = {
                    "exception.type": error["details"].get("type", error["code"]),
                    "exception.message": error["message"],
                }
                stack = {"exception.stacktrace": error["traceback"]} if self._paths and error["traceback"] else {}
                span.add_event("exception", facts | stack, _nanoseconds(event))
        elif event.name == "effect.failed":
            span.set_attribute("error.type", event.data["reason"])
            span.set_status(StatusCode.ERROR)
        span.end(_nanoseconds(event))


def _nanoseconds(event: Event) -> int:
    return round(event.time.timestamp() * 1000) * 1_000_000
