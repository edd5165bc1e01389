"""Sinks, and OpenTelemetry with the real SDK."""

import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from support import fails, names
from support.wires import Say

import stopline
from stopline.runs.events import VOCABULARY
from stopline.testing import ScriptedModel, call

hello = stopline.Agent("hello", model=ScriptedModel("Hi there"))


async def test_patterns():
    everything, endings, waited = [], [], []

    async def slowly(event):
        waited.append(event)

    with (
        stopline.subscribe(everything.append),
        stopline.subscribe(endings.append, "*.completed"),
        stopline.subscribe(slowly, "turn.**"),
    ):
        run = await hello.run("Go")
    await hello.run("Go")
    assert names(endings) == ["effect.completed", "turn.completed"] and names(waited) == [
        "turn.started",
        "turn.completed",
    ]
    assert {(event.name in VOCABULARY, event.agent_id, event.run_id) for event in everything} == {
        (True, "hello", run.id)
    }
    assert len(everything) == 6
    with fails("invalid_spec", "turn.failed"):
        stopline.subscribe(print, "turn.faild")


async def test_a_sink_never_affects_a_run(provider, caplog):
    provider.script("Hi")
    release = threading.Event()

    def vandal(event):
        event.data.clear()
        raise SystemExit

    with stopline.subscribe(vandal), stopline.subscribe(lambda event: release.wait()):
        assert (await stopline.Agent("a", model="openai:m").run("Go")).output == "Hi"
        events = [event async for event in hello.stream("Go")]
        release.set()
    assert "stream" not in provider.requests[0].body and events[2].data["name"] == "test:scripted"
    assert caplog.text.count("A sink raised SystemExit") == 1


async def test_sampling_is_by_run_and_the_same_everywhere():
    picks = []
    for store in ("sqlite:///a.db", "sqlite:///b.db"):
        seen = []
        with stopline.subscribe(seen.append, "turn.*", sample=0.25), stopline.subscribe(pytest.fail, sample=0):
            for number in range(100):
                await hello.run("Go", run_id=f"run-{number}", store=store)
        picks.append([event.run_id for event in seen])
    assert picks[0] == picks[1] and 10 < len(set(picks[0])) < 40 and len(picks[0]) == 2 * len(set(picks[0]))


@pytest.fixture
def traces():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def family(spans):
    by_id = {span.context.span_id: span.name for span in spans}
    return sorted((span.name, by_id.get(span.parent and span.parent.span_id, "")) for span in spans)


async def test_spans_follow_the_conventions(provider, traces):
    tracer_provider, exporter = traces

    @stopline.tool(idempotency="idempotent")
    async def delegate(task: str) -> str:
        return (await hello.run(task)).output

    agent = stopline.Agent("boss", model="openai-chat:gpt-5-mini", tools=[delegate])

    @stopline.workflow
    async def main():
        await agent.run("a private prompt")

    provider.script(Say(calls=[("delegate", {"task": "a private task"})]), "a private answer")
    with stopline.instrument(tracer_provider), tracer_provider.get_tracer("app").start_as_current_span("request"):
        run = await main.run()
        await main.resume(run.id, run.pending[0].approve())
    spans = exporter.get_finished_spans()
    assert family(spans) == sorted(
        [
            ("request", ""),
            *[("invoke_workflow main", "request"), ("invoke_agent boss", "invoke_workflow main")] * 2,
            *[("chat gpt-5-mini", "invoke_agent boss"), ("approval delegate", "invoke_agent boss")] * 2,
            ("execute_tool delegate", "invoke_agent boss"),
            ("invoke_agent hello", "execute_tool delegate"),
            ("chat scripted", "invoke_agent hello"),
        ]
    )
    chat = next(span for span in spans if span.name == "chat gpt-5-mini")
    assert chat.kind == SpanKind.CLIENT and chat.end_time >= chat.start_time
    assert {name: value for name, value in chat.attributes.items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5-mini",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "gen_ai.usage.cache_read.input_tokens": 40,
    }
    assert "private" not in "".join(span.to_json() for span in spans)


@pytest.mark.parametrize("opt_in", ["content", "paths", "exceptions"])
async def test_each_kind_of_detail_needs_its_own_opt_in(traces, opt_in):
    tracer_provider, exporter = traces

    @stopline.tool(risk="read_only")
    def look(what: str) -> None:
        raise ValueError("the exception's text")

    with stopline.instrument(tracer_provider, **{opt_in: True}), fails("operation_failed"):
        await stopline.Agent("a", model=ScriptedModel(call(look, what="the argument")), tools=[look]).run("Go")
    spans = exporter.get_finished_spans()
    text = "".join(span.to_json() for span in spans)
    markers = {"content": "the argument", "paths": "test_sinks.py", "exceptions": "the exception's text"}
    assert [name for name, marker in markers.items() if marker in text] == [opt_in]
    assert [(span.status.status_code, span.attributes["error.type"]) for span in spans[1:]] == [
        (StatusCode.ERROR, "operation_failed")
    ] * 2
