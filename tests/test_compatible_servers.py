"""The many small ways in which servers that call themselves compatible differ."""

import json
import random

import pytest
from support import fails, turn
from support.provider import Raw
from support.wires import WRITERS, Say, chunk, sse

import stopline

ONE, TWO = '{"text": "one"}', '{"text": "two"}'


@pytest.fixture
def made():
    return []


@pytest.fixture
def agent(made):
    echo = stopline.tool(lambda text: made.append(text), name="echo", risk="read_only")
    return stopline.Agent(
        "a", model="openai-chat:m", tools=[echo], max_parallel_tools=1, retry=stopline.Retry(attempts=1)
    )


def piece(arguments=None, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


TWO_CALLS = {
    "no index": [piece(ONE, "echo", id="a"), piece(TWO[:5], "echo", id="b"), piece(TWO[5:])],
    "no index or id": [piece(ONE, "echo"), piece(TWO, "echo")],
    "always index 0": [piece(ONE, "echo", id="a", index=0), piece("", "echo", id="b", index=0), piece(TWO, index=0)],
    "index from 1": [piece(ONE, "echo", id="a", index=1), piece(TWO, "echo", id="b", index=2)],
    "interleaved": [piece(ONE[:5], "echo", id="a", index=0), piece(TWO[:5], "echo", id="b", index=1), piece(ONE[5:], index=0), piece(TWO[5:], index=1)],
    "interleaved by id": [piece(ONE[:5], "echo", id="a"), piece(TWO[:5], "echo", id="b"), piece(ONE[5:], id="a"), piece(TWO[5:], id="b")],
    "name and id in every piece": [piece(ONE[:5], "echo", id="a", index=0), piece(ONE[5:], "echo", id="a", index=0), piece(TWO, "echo", id="b", index=1)],
    "a new id in every piece": [piece(ONE[:5], "echo", id="a", index=0), piece(ONE[5:], id="x", index=0), piece(TWO, "echo", id="b", index=1)],
    "name in pieces": [piece("", "ec", id="a", index=0), piece(ONE, "ho", index=0), piece(TWO, "echo", id="b", index=1)],
    "name last": [piece(ONE, id="a", index=0), piece(None, "echo", index=0), piece(TWO, "echo", id="b", index=1)],
    "objects": [piece({"text": "one"}, "echo", id="a", index=0), piece({"text": "two"}, "echo", id="b", index=1)],
    "encoded twice": [piece(json.dumps(ONE), "echo", id=7, index=0), piece(TWO, "echo", id=8, index=1)],
    "placeholder first": [piece("{}", "echo", id="a", index=0), piece(ONE, index=0), piece(TWO, "echo", id="b", index=1)],
    "whole again at the end": [piece(ONE[:5], "echo", id="a", index=0), piece(ONE[5:], index=0), piece(ONE, "echo", id="a", index=0), piece(TWO, "echo", id="b", index=1)],
}  # fmt: skip


@pytest.mark.parametrize("quirk", TWO_CALLS)
async def test_streamed_tool_calls(provider, agent, made, quirk):
    provider.script(Raw(sse(*TWO_CALLS[quirk], chunk("stop"), "[DONE]")), "Done")
    await turn(agent, streamed=True)
    assert made == ["one", "two"]


HELLO = sse(chunk(content="Hé"), chunk(content="llo 😀"), chunk("stop"), "[DONE]")
ANSWERS = {
    "CRLF": HELLO.replace("\n", "\r\n"),
    "CR": HELLO.replace("\n", "\r"),
    "no blank lines": HELLO.replace("\n\n", "\n"),
    "no space": HELLO.replace("data: ", "data:"),
    "no final newline": HELLO.removesuffix("\n\ndata: [DONE]\n\n"),
    "no finish reason": sse(chunk(content="Héllo 😀"), "[DONE]"),
    "BOM, comments and ids": "\ufeff: waking up\n\nid: 1\nretry: 5\nevent: message\n" + HELLO,
    "empty data": "data:\n\n" + HELLO,
    "data over two lines": HELLO.replace('{"choices": ', '{"choices":\ndata: '),
    "a filter report first": sse({"choices": [], "prompt_filter_results": []}, {"choices": [{"delta": None}]}) + HELLO,
    "half a surrogate pair": sse(chunk(content="Héllo \ud83d"), chunk(content="\ude00"), chunk("STOP")),
    "the message again": sse(chunk(content="Héllo 😀"), {"choices": [{"message": {"content": "Héllo 😀"}, "finish_reason": "eos"}]}),
    "a body": {"choices": [{"message": {"content": "Héllo 😀", "tool_calls": []}}], "usage": None},
    "a padded body": "\n \n" + json.dumps({"choices": [{"message": {"content": "Héllo 😀"}}], "usage": {"prompt_tokens": None}}),
    "content in parts": {"choices": [{"message": {"content": [{"type": "thinking"}, {"type": "text", "text": "Héllo 😀"}]}}]},
}  # fmt: skip


@pytest.mark.parametrize("size", [0, 7])
@pytest.mark.parametrize("quirk", ANSWERS)
async def test_answers_whatever_was_asked_for(provider, agent, streamed, quirk, size):
    provider.script(Raw(ANSWERS[quirk], piece=size))
    assert (await turn(agent, streamed=streamed)).output == "Héllo 😀"


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([chunk(refusal="I will not."), chunk("stop")], "content_filtered"),
        ([chunk(content="Half"), chunk("error")], "provider_error"),
        ([chunk(content="Half"), chunk("length"), chunk("stop")], "output_truncated"),
        ([chunk(content="Half"), {"error": {"message": "Upstream died"}}], "provider_error"),
        ([chunk(content="I will call it"), chunk("tool_calls")], "provider_error"),
        ([piece(ONE, id="a", index=0), chunk("tool_calls")], "provider_error"),
        ([chunk(content=5), chunk("stop")], "provider_error"),
    ],
)
async def test_what_is_no_answer(provider, agent, made, streamed, events, code):
    provider.script(Raw(sse(*events, "[DONE]")))
    with fails(code):
        await turn(agent, streamed=streamed)
    assert made == []


async def test_signatures_of_routers_go_back(provider, agent):
    provider.is_strict = False  # these fields are theirs, not OpenAI's
    details = [
        {"type": "reasoning.text", "index": 0, "text": "a"},
        {"type": "reasoning.text", "index": 0, "text": "b", "signature": "s"},
    ]
    signed = piece(ONE, "echo", id="a", index=0, extra_content={"google": {"thought_signature": "t"}})
    usage = {"usage": {"prompt_tokens": 1, "cost": 0.25}}
    provider.script(
        Raw(sse(*(chunk(reasoning_details=[d]) for d in details), signed, chunk("stop"), usage)),
        Raw(sse(usage) + HELLO),
    )
    assert (await turn(agent, streamed=True)).usage.cost == 0.5
    sent = provider.requests[1].body["messages"][2]
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]
    assert sent["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "t"}}


@pytest.mark.parametrize("left_out", ["", "response.output_item.done"])
async def test_responses_whose_last_event_has_no_output(provider, agent, made, left_out):
    def bare(say):
        *events, last = WRITERS["/v1/responses"](say, 1)[1]
        return Raw(sse(*(event for event in events if event["type"] != left_out), last | {"response": {"output": []}}))

    provider.script(bare(Say(calls=[("echo", ONE), ("echo", TWO)])), bare(Say("Done")))
    assert (await turn(agent, streamed=True, model="openai:m")).output == "Done"
    assert made == ["one", "two"]


@pytest.mark.parametrize("seed", range(4))
async def test_any_text_survives_any_split(provider, agent, made, model, seed):
    chance = random.Random(seed)
    text = "x" + "".join(chance.choices('ab \n\r\t"\\{}:é漢😀\x00\x1b\u2028\x85', k=40))

    def split(say):
        def reply(request):
            events = (
                event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
                for event in WRITERS[request.path](say, 1)[1]
            )
            return Raw(sse(*events), piece=chance.randint(5, 40))

        return reply

    provider.script(split(Say(calls=[("echo", {"text": text})])), split(Say(text)))
    assert (await turn(agent, streamed=True, model=model)).output == text
    assert made == [text]


@pytest.mark.parametrize("seed", range(3))
async def test_a_damaged_reply_gives_an_answer_or_a_providers_error(provider, agent, model, streamed, seed):
    provider.is_strict, chance = False, random.Random(seed)

    def damage(value):
        if chance.random() < 0.04:
            return chance.choice([None, 5, "x", [], {}, [None], {"type": []}, True])
        if isinstance(value, dict):
            return {name: damage(member) for name, member in value.items() if chance.random() > 0.02}
        return [damage(item) for item in value] if isinstance(value, list) else value

    def reply(request):
        body, events = WRITERS[request.path](Say("Hi", [("echo", ONE)], thinking="Hm"), 1)
        return Raw(sse(*map(damage, events)) if streamed else damage(body))

    for _ in range(40):
        provider.script(reply, "Done")
        try:
            assert (await turn(agent, model=model)).output
        except stopline.StoplineError as error:
            assert error.category == "backend", error.failure.traceback


ONE_CALL = {
    "index only at first": [piece("", "echo", id="a", index=0), piece(ONE, "echo", id="a")],
    "index rises": [piece("", "echo", id="a", index=0), piece(ONE[:5], id="a", index=1), piece(ONE[5:], id="a", index=2)],
    "new id and name each time": [piece("", "echo", id="a", index=0), piece(ONE[:5], "echo", id="b", index=0), piece(ONE[5:], "echo", id="c", index=0)],
    "placeholder, then the name again": [piece("{}", "echo", index=0), piece(ONE, "echo", index=0)],
    "whole again, with no id": [piece(ONE[:5], "echo", index=0), piece(ONE[5:], index=0), piece(ONE, "echo", index=0)],
    "parameters": [chunk(tool_calls=[{"function": {"name": "echo", "parameters": {"text": "one"}}}]), "ping"],
}  # fmt: skip


@pytest.mark.parametrize("quirk", ONE_CALL)
async def test_one_streamed_call_stays_one(provider, agent, made, quirk):
    provider.script(Raw(sse(*ONE_CALL[quirk], chunk("tool_calls")), cut=True), "Done")
    run = await turn(agent, streamed=True)
    assert (made, len(run.history[1]["content"])) == (["one"], 1)


async def test_a_call_whose_arguments_never_came_does_not_run(provider, agent, model):
    def headless(request):
        events = WRITERS[request.path](Say(calls=[("echo", ONE)]), 1)[1]
        ending = {"/v1/messages": events[-1], "/v1/responses": {"type": "response.completed", "response": {}}}
        if request.path == "/v1/responses":
            events[1]["item"]["status"] = "in_progress"
        return Raw(sse(*events[:2], ending.get(request.path, "[DONE]")))

    provider.script(headless)
    with fails("provider_unreachable", "broke off"):
        await turn(agent, streamed=True, model=model)
