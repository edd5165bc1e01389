"""The three wire formats, over real HTTP. Every request is also checked against the official SDK's types."""

import asyncio
import json
import socket
import ssl
import time
from dataclasses import dataclass
from email.utils import formatdate

import pytest
import trustme
from pydantic import BaseModel, Field
from support import fails, names, turn
from support.official import call_ids, check_request
from support.provider import KEY, FakeProvider, Raw
from support.wires import WRITERS, Say, sse

import stopline
from stopline.testing import FakeClock


@pytest.fixture
def made():
    return []


@pytest.fixture
def agent(model, made):
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        made.append((a, b))
        return a + b

    def ping() -> str:
        made.append("ping")
        return "pong"

    return stopline.Agent("sums", model=model, tools=[add, ping], approval="allow", retry=stopline.Retry(delay=0))


async def test_a_turn_with_parallel_calls(provider, agent, made, streamed):
    provider.script(Say("Let me see.", [("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 40})]), "3 and 70, café ☕")
    run = await turn(agent, streamed=streamed)
    assert run.output == "3 and 70, café ☕"
    assert sorted(made) == [(1, 2), (30, 40)]
    assert provider.requests[1].text.index('"3"') < provider.requests[1].text.index('"70"')
    assert (run.usage.requests, run.usage.input_tokens, run.usage.output_tokens, run.usage.cached_tokens) == (
        2,
        200,
        20,
        80,
    )
    assert run.usage.cost is None
    assert provider.requests[0].port == provider.requests[1].port
    assert bool(provider.requests[0].body.get("stream")) == streamed


def test_the_check_against_the_sdk_catches_a_bad_request():
    for message in ({"role": "user", "content": "x", "colour": "red"}, {"role": "nobody", "content": "x"}):
        with pytest.raises((AssertionError, ValueError)):
            check_request("/v1/chat/completions", {"model": "m", "messages": [message]})


async def test_nothing_is_sent_unless_set(provider, model):
    provider.script("Hi")
    await stopline.Agent("a", model=model).run("Hi")
    assert (
        provider.requests[0].body.keys()
        == {
            "openai-chat": {"model", "messages"},
            "openai": {"model", "instructions", "input", "store", "include"},
            "anthropic": {"model", "max_tokens", "system", "messages", "cache_control"},
        }[model.partition(":")[0]]
    )
    assert KEY in (provider.requests[0].headers.get("x-api-key") or provider.requests[0].headers["authorization"])


async def test_settings_and_effort(provider, model, agent):
    provider.script(Say(calls=[("ping", {})]), "Done")
    settings = {
        "max_tokens": 77,
        "tool_choice": "ping",
        "parallel_tool_calls": False,
        "seed": 5,
        "extra_headers": {"X-Team": "a"},
    }
    tuned = stopline.Agent("a", model=f"{model}:high", tools=agent.tools.values(), approval="allow", settings=settings)
    run = await tuned.run("Go")
    first, second = provider.requests
    assert (first.body.get("max_tokens") or first.body["max_output_tokens"], first.headers["x-team"]) == (77, "a")
    assert first.body["model"] == "test-model" and 'effort": "high"' in first.text
    assert "ping" in json.dumps(first.body["tool_choice"]) and "ping" not in json.dumps(second.body.get("tool_choice"))
    warnings = [event.data["code"] for event in run.events if event.name == "warning.raised"]
    assert warnings == ([] if "seed" in first.body else ["setting_unsupported"])


async def test_anthropic_prompt_caching_can_be_turned_off(provider):
    provider.script("Hi")
    for cache in (True, False):
        await stopline.Agent("a", model="anthropic:m", settings={"cache": cache}).run("Hi")
    assert [request.text.count("ephemeral") for request in provider.requests] == [2, 0]


@pytest.mark.parametrize("selector", ["ollama:qwen3:8b", "groq/qwen3:8b", "openrouter:qwen3:8b:low"])
async def test_presets(provider, monkeypatch, selector):
    name = selector.replace("/", ":").partition(":")[0].upper()
    monkeypatch.setenv(f"{name}_BASE_URL", f"{provider.url}/v1/")
    if name != "OLLAMA":
        monkeypatch.setenv(f"{name}_API_KEY", " its-own-key\n")
    provider.script("Hi")
    assert (await stopline.Agent("a", model=selector).run("Hi")).output == "Hi"
    assert provider.requests[0].body["model"] == "qwen3:8b"
    assert provider.requests[0].headers.get("authorization") == (None if name == "OLLAMA" else "Bearer its-own-key")


async def test_cost_comes_from_the_price_list(provider):
    provider.script("Hi")
    run = await stopline.Agent("a", model="openai:gpt-5-mini").run("Hi")
    assert run.usage.cost == pytest.approx((60 * 0.25 + 40 * 0.025 + 10 * 2) / 1e6)


class Ticket(BaseModel):
    title: str
    priority: int = Field(ge=1, le=3)


@dataclass
class Tree:
    label: str
    children: list["Tree"]


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (Ticket, '{"title": "x", "priority": 2}', Ticket(title="x", priority=2)),
        (list[Ticket], '{"result": [{"title": "x", "priority": 2}]}', [Ticket(title="x", priority=2)]),
        (dict[str, int], '{"result": {"a": 1}}', {"a": 1}),
        (Tree, '{"label": "a", "children": [{"label": "b", "children": []}]}', Tree("a", [Tree("b", [])])),
    ],
)
async def test_typed_output(provider, model, streamed, output, reply, expected):
    provider.script(reply)
    assert (await turn(stopline.Agent("a", model=model, output=output), streamed=streamed)).output == expected
    body = provider.requests[0].body
    has_schema = body.keys() & {"response_format", "text", "output_config"}
    assert has_schema or (
        model.startswith("anthropic") and output in (dict[str, int], Tree) and "schema" in body["system"][0]["text"]
    )


async def test_a_compatible_server_gets_the_schema_only_when_it_cannot_block_a_tool(provider):
    provider.script("It is urgent.", '{"title": "x", "priority": 1}')
    await stopline.Agent("a", model="openai-chat:m", output=Ticket, tools=[stopline.tool(lambda: 1, name="one")]).run(
        "Go"
    )
    first, repair = provider.requests
    assert "tools" in first.body and "response_format" not in first.body and "priority" in first.text
    assert "tools" not in repair.body and repair.body["response_format"]["json_schema"]["strict"]


@pytest.mark.parametrize("arguments", ["", "null", " "])
async def test_f17_empty_arguments(provider, agent, made, streamed, arguments):
    provider.script(Say(calls=[("ping", arguments)]), "Done")
    await turn(agent, streamed=streamed)
    assert made == ["ping"]
    assert '"arguments": "{}"' in provider.requests[1].text or '"input": {}' in provider.requests[1].text


@pytest.mark.parametrize("given", ["", None, "same"])
async def test_f18_calls_get_ids_that_last(provider, agent, made, streamed, given):
    provider.script(*[Say(calls=[("ping", {}, given), ("add", {"a": 1, "b": 1}, given)])] * 2, Raw(status=400), "Done")
    with fails("provider_error"):
        await turn(agent, streamed=streamed, run_id="r")
    await agent.resume("r")
    before, after = (call_ids(request.body) for request in provider.requests[2:])
    assert before == after and len(set(after[0])) == len(made) == 4


def test_f19_signed_thinking_goes_back_intact_from_another_process(provider, project, model, streamed):
    say = Say("Paying.", [("pay", {})], thinking="Hmm…\n\n ok ")
    provider.script(say, "Done")
    project.write(f"""
        agent = stopline.Agent("a", model="{model}", tools=[stopline.tool(lambda: "paid", name="pay")])

        async def main():
            await (agent.stream("Go").result() if {streamed} else agent.run("Go"))

        if __name__ == "__main__":
            asyncio.run(main())
    """)
    project.python("app.py")
    assert project.cli("approve", "last").stdout == "Done\n"
    request = provider.requests[1]
    sent, _ = WRITERS[request.path](say, 1)
    if "content" in sent:
        assert request.body["messages"][1]["content"] == sent["content"]
    elif "output" in sent:
        assert request.body["input"][1] == sent["output"][0]
        assert [item["id"] for item in request.body["input"][1:4]] == [item["id"] for item in sent["output"]]
    else:
        assert request.body["messages"][2].pop("reasoning_content") == say.thinking  # not in OpenAI's own types


async def test_thinking_is_kept_from_another_provider(provider, agent):
    provider.script(Say(calls=[("ping", {}, "odd id!")], thinking="private"), Raw(status=400), "Done")
    with fails("provider_error"):
        await agent.run("Go", run_id="r", model="openai:m")
    assert (await agent.resume("r", model="anthropic:m")).output == "Done"
    assert "private" not in provider.requests[2].text and "odd id!" not in provider.requests[2].text


async def test_f20_retry_after_is_honoured_and_recorded(provider):
    provider.script(Raw(status=429, headers={"Retry-After": "2"}), "Hi")
    run = await stopline.Agent("a", model="openai:m").run("Hi")
    assert provider.requests[1].time - provider.requests[0].time >= 2
    assert [event.data["delay"] for event in run.events if event.name == "retry.scheduled"] == [2]
    assert run.usage.requests == 1


async def test_f20_retry_after_as_a_date_and_bounded_attempts(provider, model):
    provider.script(Raw(status=429, headers={"Retry-After": formatdate(time.time() + 100, usegmt=True)}))
    clock = FakeClock()
    with fails("rate_limited", "asks for a wait"):
        await stopline.Agent("a", model=model).run("Hi", clock=clock)
    assert len(provider.requests) == 3 and clock.sleeps == pytest.approx([95, 95], abs=5)


async def test_f20_the_wait_can_be_cancelled(provider):
    provider.script(Raw(status=429, headers={"Retry-After": "200"}))
    async with stopline.Agent("a", model="openai:m").stream("Hi") as stream:
        async for event in stream:
            if event.name == "retry.scheduled":
                await stream.cancel()
    assert (event.name, len(provider.requests)) == ("turn.cancelled", 1)


async def test_backoff_doubles(provider):
    provider.script(Raw(status=503), Raw(status=529), "Hi")
    await stopline.Agent("a", model="openai:m").run("Hi", clock=(clock := FakeClock()))
    assert clock.sleeps == [0.1, 0.2]


@pytest.mark.parametrize(
    ("say", "code"),
    [
        (Say(calls=[("add", '{"a": 1, "b')], end="length"), "output_truncated"),
        (Say(calls=[("add", {"a": 1, "b": 2})], end="length"), "output_truncated"),
        (Say("The answer is", end="length"), "output_truncated"),
        (Say("Well", end="filter"), "content_filtered"),
        (Say(" \n"), "empty_llm_response"),
        (Say(thinking="only this"), "empty_llm_response"),
    ],
)
async def test_f21_a_reply_that_is_no_answer(provider, agent, made, streamed, say, code):
    provider.script(say, "Better")
    with fails(code):
        await turn(agent, streamed=streamed, run_id="r")
    assert (made, len(provider.requests)) == ([], 1)
    run = await agent.resume("r")
    assert (run.output, run.usage.input_tokens) == ("Better", 200)


@pytest.mark.parametrize(
    "arguments", ['{"a": 1, "b": 2', "[1, 2]", '{"a": 1, "b": 2}{"a": 1}', '{"a": 1}', '{"a": 1, "b": 2, "c": 3}']
)
async def test_broken_arguments_never_run(provider, agent, made, streamed, arguments):
    provider.script(Say(calls=[("add", arguments)]), "Sorry")
    await turn(agent, streamed=streamed)
    assert made == [] and "add was not run" in provider.requests[1].text


@pytest.mark.parametrize("cut", [False, True], ids=["closed", "dropped"])
async def test_a_stream_that_ends_early_at_any_event_is_no_answer(provider, agent, made, cut):
    say = Say("Adding", [("add", {"a": 1, "b": 2})])
    for length in range(1, 100):

        def early(request, length=length):
            events = WRITERS[request.path](say, 1)[1]
            ends = [
                n
                for n, event in enumerate(events)
                if any(word in json.dumps(event) for word in ('reason": "tool', "response.completed"))
            ]
            return Raw(sse(*events[:length]), cut=cut) if length <= ends[0] else Raw(status=418)

        provider.script(early)
        with pytest.raises(stopline.StoplineError) as caught:
            await turn(agent, streamed=True)
        if caught.value.details.get("status") == 418:
            break
        assert caught.value.code == "provider_unreachable"
    assert made == [] and 5 < length < 99


async def test_a_dropped_stream_is_asked_again_under_a_new_effect_id(provider, agent):
    provider.script(
        lambda request: Raw(sse(*WRITERS[request.path](Say("Half of it"), 1)[1][:4]), cut=True), "All of it"
    )
    assert (await turn(agent, streamed=True)).output == "All of it"


@pytest.mark.parametrize(
    ("status", "body", "code", "tries"),
    [
        (401, {"error": {"message": "Bad key"}}, "provider_auth_failed", 1),
        (403, "<html>Forbidden</html>", "provider_auth_failed", 1),
        (404, {"type": "error", "error": {"type": "not_found_error", "message": "model: x"}}, "model_not_found", 1),
        (400, {"error": {"code": "model_not_found", "message": "Nope"}}, "model_not_found", 1),
        (404, "404 page not found", "provider_error", 1),
        (429, {"error": {"type": "insufficient_quota", "message": "Pay"}}, "rate_limited", 1),
        (429, [{"error": {"message": "Slow down"}}], "rate_limited", 3),
        (400, {"error": {"message": "prompt is too long: 9 > 8"}}, "context_window_exceeded", 1),
        (400, {"detail": "Odd"}, "provider_error", 1),
        (307, "", "provider_error", 1),
        (502, b"\xff\xfe bad gateway", "provider_error", 3),
        (200, {"error": {"type": "overloaded_error", "message": "Busy"}}, "provider_error", 3),
        (200, 'event: error\ndata: {"error": {"code": 429}}\n\n', "rate_limited", 3),
        (200, "<html>Sign in to the wifi</html>", "provider_error", 3),
        (200, "", "provider_error", 3),
        (200, {}, "provider_error", 3),
        (200, [], "provider_error", 3),
        (200, {"choices": 5, "output": 5, "content": 5}, "provider_error", 3),
        (200, "data: {broken\n\n", "provider_error", 3),
    ],
)
async def test_provider_faults(provider, agent, status, body, code, tries):
    provider.script(Raw(body, status, {"location": f"{provider.url}/elsewhere"}))
    with fails(code, provider.url) as caught:
        await agent.run("Go")
    assert len(provider.requests) == tries
    assert names(stopline.get_run(caught.value.run_id).events).count("turn.failed") == 1


async def test_a_full_context_says_what_takes_the_room(provider):
    provider.script(Say(calls=[("dump", {})]), Raw({"error": {"code": "context_length_exceeded"}}, 400))
    dump = stopline.tool(lambda: "x" * 2_000_000, name="dump", risk="read_only")
    with fails("context_window_exceeded", "results of dump (2,000,000 characters)"):
        await stopline.Agent("a", model="openai:m", tools=[dump]).run("Go")


async def test_no_key_means_no_request(provider, agent, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name)
    with fails("missing_provider_credentials", "_API_KEY"):
        await agent.run("Go", run_id="r")
    assert provider.requests == []
    provider.point_at(monkeypatch)
    provider.script("Hi")
    assert (await agent.resume("r")).output == "Hi"


async def test_a_server_that_is_down_or_slow(provider, monkeypatch):
    provider.script(Raw(delay=1))
    agent = stopline.Agent("a", model="openai:m", settings={"timeout": 0.05}, retry=stopline.Retry(attempts=1))
    with fails("provider_unreachable", "within 0.05 s"):
        await agent.run("Go")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", url := f"http://127.0.0.1:{closed.getsockname()[1]}")
        with fails("provider_unreachable", url):
            await agent.run("Go")
    monkeypatch.setenv("OPENAI_BASE_URL", "127.0.0.1/v1")
    with fails("invalid_spec", "OPENAI_BASE_URL"):
        await agent.run("Go")


async def test_proxies(provider, monkeypatch):
    provider.script("Direct")
    with FakeProvider() as proxy:
        proxy.script("Through the proxy")
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:pw@"))
        agent = stopline.Agent("a", model="openai:m")
        assert (await agent.run("Go")).output == "Through the proxy"
        assert proxy.requests[0].target == f"{provider.url}/v1/responses"
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await agent.run("Go")).output == "Direct"


def test_tls_is_verified(project, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    project.write('agent = stopline.Agent("a", model="anthropic:m")')
    with FakeProvider(tls) as server:
        server.point_at(monkeypatch)
        server.script("Hi")
        assert "certificate" in project.json("run", "app.py", "Go", code=1)["error"]["message"].lower()
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        assert project.json("resume", "last")["output"] == "Hi"


async def test_more_runs_at_once_than_a_default_pool_holds(provider):
    provider.request_queue_size, provider.is_strict = 500, False
    provider.socket.listen(500)
    provider.script(lambda request: (time.sleep(0.3), "Hi")[1])
    agent = stopline.Agent("a", model="openai-chat:m")
    runs = await asyncio.gather(*(agent.run("Go") for _ in range(150)))
    assert len({run.id for run in runs}) == 150 and {run.output for run in runs} == {"Hi"}


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:{port}", "http://me:pass/word#1@127.0.0.1:{port}"])
async def test_a_proxy_that_cannot_be_used(provider, monkeypatch, proxy):
    provider.script("Direct")
    monkeypatch.setenv("ALL_PROXY", proxy.format(port=provider.server_port))
    with fails("provider_unreachable", "ALL_PROXY") as caught:
        await stopline.Agent("a", model="openai:m").run("Go")
    assert "word" not in caught.value.message and provider.requests == []
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    assert (await stopline.Agent("a", model="openai:m").run("Go")).output == "Direct"
