"""The agent loop: turns, typed output, limits, streams and cancellation."""

import asyncio
import pickle
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support import fails, names, told
from support.wires import Say

import stopline
from stopline.runs.events import VOCABULARY
from stopline.testing import FakeClock, FunctionModel, ScriptedModel, call


@stopline.tool(risk="read_only")
def look(what: str = "") -> str:
    return f"saw {what}"


class Ticket(BaseModel):
    title: str
    priority: int = Field(ge=1, le=3)


def for_ever():
    return FunctionModel(lambda prompt: call(look))


async def test_a_turn_and_its_events():
    model = ScriptedModel(call(look, what="it"), "All done")
    stream = stopline.Agent("a", model=model, tools=[look]).stream("Go", metadata={"team": "x"})
    events = [event async for event in stream]
    run = await stream.result()
    assert (run.status, run.output, run.metadata, told(model)) == ("completed", "All done", {"team": "x"}, ["saw it"])
    assert names(events) == [
        "turn.started",
        *("prompt.assembled", "effect.started", "model.message", "effect.completed"),
        *("effect.planned", "effect.started", "effect.completed"),
        *("prompt.assembled", "effect.started", "model.delta", "model.delta", "model.message", "effect.completed"),
        "turn.completed",
    ]
    assert {(event.agent_id, event.run_id, event.name in VOCABULARY) for event in events} == {("a", run.id, True)}
    assert [event.seq for event in events] == sorted({event.seq for event in events})
    assert run.events == stopline.get_run(run.id).events == [e for e in events if e.seq in {s.seq for s in run.events}]


async def test_history_carries_a_conversation_on():
    model = ScriptedModel(call(look), "First", "Second")
    agent = stopline.Agent("a", model=model, tools=[look])
    first = await agent.run("One")
    second = await agent.run("Two", history=first.history)
    assert second.output == "Second"
    assert [message["role"] for message in second.history] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert (await agent.run("Again", history=plain)).output == "First"
    with fails("invalid_input", "history"):
        await agent.run("Go", history=["Hi"])


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        ({"instuctions": "x"}, "invalid_spec", "Did you mean 'instructions'"),
        ({"instructions": " "}, "invalid_spec", "instructions"),
        ({"model": "gpt-5"}, "invalid_spec", "provider:name"),
        ({"model": "opnai:gpt-5"}, "invalid_spec", "Did you mean 'openai'"),
        ({"max_turns": 0}, "invalid_spec", "max_turns"),
        ({"timeout": -1}, "invalid_spec", "timeout"),
        ({"approval": True}, "invalid_spec", "ask, allow, deny"),
        ({"settings": {"temprature": 1}}, "invalid_spec", "temperature"),
        ({"settings": {"extra_headers": {"a": "b\r\nc: d"}}}, "invalid_spec", "line break"),
        ({"tools": look}, "invalid_spec", "list"),
        ({"tools": [lambda: 1]}, "invalid_spec", "<lambda>"),
        ({"tools": ["look"]}, "invalid_operation_handler", "function"),
        ({"tools": [stopline.tool(lambda *words: 1, name="t")]}, "invalid_operation_handler", "*args"),
        ({"tools": [look, look]}, "duplicate_operation", "test_agents.py"),
        (
            {"tools": [stopline.tool(lambda: 1, name="t", idempotency="unsafe_once")]},
            "operation_policy_violation",
            "t is",
        ),
        ({"output": threading.Thread}, "invalid_schema", "Thread"),
    ],
)
def test_a_faulty_definition_raises_at_once(options, code, phrase):
    with fails(code, phrase) as caught:
        stopline.Agent("a", **options)
    assert caught.value.location.file == __file__


def test_an_agent_is_quiet_and_immutable(capsys):
    agent = stopline.Agent("a", model="openai:gpt-5-mini", tools=[look])
    with pytest.raises(AttributeError):
        agent.instructions = "Other"
    assert capsys.readouterr() == ("", "")


async def test_which_model_wins(provider, monkeypatch):
    provider.script(lambda request: request.body["model"])
    with fails("missing_default_model", "Agent(model=", "--model", "STOPLINE_MODEL"):
        await stopline.Agent("a").run("Go", run_id="r")
    monkeypatch.setenv("STOPLINE_MODEL", "openai:environment")
    assert (await stopline.Agent("a").resume("r")).output == "environment"
    agent = stopline.Agent("a", model="openai:own")
    assert [(await agent.run("Go", model=model)).output for model in (None, "openai:call")] == ["own", "call"]


@pytest.mark.parametrize("text", ["", " \n", None])
async def test_input_must_not_be_empty(text):
    stream = stopline.Agent("a", model=ScriptedModel()).stream(text)
    assert names([event async for event in stream]) == ["turn.started", "turn.failed"]
    with fails("missing_input"):
        await stream.result()


async def test_context_is_typed_and_stays_from_the_model():
    @dataclass
    class Customer:
        name: str
        account: int

    def who(ctx: stopline.ToolContext[Customer, dict]) -> str:
        return f"{ctx.context.account + 1} via {ctx.deps['client']}"

    model = ScriptedModel(call(who), "Done")
    agent = stopline.Agent("a", model=model, tools=[who], context=Customer, expose=["name"])
    run = await agent.run("Go", context={"name": "Zoë", "account": "555"})
    await agent.resume(run.id, run.pending[0].approve(), deps={"client": "live"})
    assert told(model) == ["556 via live"]
    assert "Zoë" in model.prompts[0].instructions and "555" not in model.prompts[0].instructions
    assert model.prompts[0].tools[0].parameters["properties"] == {}
    with fails("invalid_context", "account"):
        await agent.run("Go", context={"name": "Zoë"})
    with fails("non_serializable_snapshot_value", "$.lock", "lock"):
        await stopline.Agent("a", model=model).run("Go", context={"lock": threading.Lock()})


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (Ticket, 'Here:\n```json\n{"title": "x", "priority": 1}\n```', Ticket(title="x", priority=1)),
        (Ticket, '<think>{}</think> {"title": "```a```", "priority": 1}', Ticket(title="```a```", priority=1)),
        (Literal["yes", "no"], '{"result": "no"}', "no"),
        (list[int], "[1, 2]", [1, 2]),
        (int | None, '{"result": null}', None),
        (dict[str, int], '{"result": 5}', {"result": 5}),
        (Annotated[int, AfterValidator(lambda n: n * 2)], "4", 8),
    ],
)
async def test_typed_output(output, reply, expected):
    agent = stopline.Agent("a", model=ScriptedModel(reply), output=output)
    assert (await agent.run("Go", run_id="r")).output == expected == (await agent.resume("r")).output


async def test_f22_never_valid():
    model = FunctionModel(
        lambda prompt: (
            {"title": "x", "priority": 9} if "1 to 3" not in prompt.instructions else {"title": "x", "priority": 3}
        )
    )
    with fails(
        "invalid_result", "priority: Input should be less than or equal to 3", '"priority":9', "resume r"
    ) as caught:
        await stopline.Agent("a", model=model, output=Ticket, max_repairs=2).run("Go", run_id="r")
    assert caught.value.run_id == "r"
    assert ["priority" in prompt.messages[-1].content for prompt in model.prompts] == [False, True, True]
    run = await stopline.Agent("a", model=model, output=Ticket, instructions="Priority is 1 to 3.").resume("r")
    assert (run.output.priority, run.usage.requests, len(run.history)) == (3, 4, 2)


async def test_a_failed_turn_keeps_what_came_before_its_last_tool_call():
    made = []
    pay = stopline.tool(lambda: made.append(1), name="pay")
    with fails("invalid_result"):
        await stopline.Agent(
            "a", model=ScriptedModel(call(pay), "no"), tools=[pay], approval="allow", output=int, max_repairs=0
        ).run("Go", run_id="r")
    model = ScriptedModel("never asked", "7")
    assert (await stopline.Agent("a", model=model, tools=[pay], output=int).resume("r")).output == 7
    assert (made, len(model.prompts)) == ([1], 1)


async def test_unknown_tools():
    model = ScriptedModel(call("lok"), call(look), "Done")
    await stopline.Agent("a", model=model, tools=[look]).run("Go")
    assert "Did you mean 'look'" in told(model)[0]
    model = FunctionModel(lambda prompt: "Done" if "found" in str(prompt.messages) else call("find"))
    with fails("unknown_operation", "find", "look"):
        await stopline.Agent("a", model=model, tools=[look]).run("Go", run_id="r")
    find = stopline.tool(lambda: "found", name="find", risk="read_only")
    assert (await stopline.Agent("a", model=model, tools=[find]).resume("r")).output == "Done"


async def test_f30_limits_are_finite_and_a_resume_does_not_reset_them():
    model = FunctionModel(lambda prompt: call("pay"))
    agent = stopline.Agent("a", model=model, tools=[stopline.tool(lambda: 1, name="pay")], approval="deny")
    with fails("max_model_turns_exceeded", "max_turns is 25"):
        await agent.run("Go", run_id="r")
    for options, requests in [({}, 25), ({"max_turns": 27}, 27), ({}, 27)]:
        with fails("max_model_turns_exceeded"):
            await agent.resume("r", **options)
        assert len(model.prompts) == requests


async def test_f30_the_limit_on_tool_calls_stops_the_model_too():
    agent = stopline.Agent("a", model=(model := for_ever()), tools=[look], max_tool_calls=2)
    for _ in range(2):
        with fails("max_tool_calls_exceeded", "max_tool_calls is 2"):
            await agent.run("Go", run_id="r")
        assert len(model.prompts) == 3


async def test_f30_a_budget_counts_children():
    child = stopline.Agent("child", model=(inner := for_ever()), tools=[look])

    @stopline.tool(risk="read_only")
    async def delegate() -> str:
        return (await child.run("Dig")).output

    parent = stopline.Agent("parent", model=ScriptedModel(call(delegate)), tools=[delegate])
    with fails("budget_exhausted", "tokens budget of 300"):
        await parent.run("Go", run_id="r", budget=stopline.Budget(tokens=300))
    spent = len(inner.prompts)
    with fails("budget_exhausted"):
        await parent.resume("r")
    assert 1 < spent == len(inner.prompts) == stopline.get_run("r").usage.requests - 1
    with fails("max_model_turns_exceeded"):
        await parent.resume("r", budget=stopline.Budget(tokens="unbounded"))


async def test_a_cost_budget(provider):
    provider.script(Say(calls=[("look", {})]))
    agent = stopline.Agent("a", model="openai:gpt-5-mini", tools=[look])
    with fails("budget_exhausted", "cost"):
        await agent.run("Go", budget=stopline.Budget(cost=0.0001))
    with fails("unknown_price"):
        await agent.run("Go", model="openai:home-made", budget=stopline.Budget(cost=1))
    assert len(provider.requests) == 3


@pytest.mark.parametrize(
    ("options", "code"),
    [({"timeout": 0.6}, "turn_timeout_exceeded"), ({"budget": stopline.Budget(runtime=0.6)}, "budget_exhausted")],
)
async def test_a_deadline_cuts_off_a_running_call(options, code):
    async def pay() -> None:
        await asyncio.sleep(100)

    agent = stopline.Agent("a", model=ScriptedModel(call(pay)), tools=[pay], approval="allow")
    with fails(code):
        await agent.run("Go", run_id="r", **options)
    with fails(code):
        await agent.resume("r")
    run = await agent.resume("r", timeout=100, budget=stopline.Budget(runtime=100))
    assert run.pending[0].kind == "unknown_outcome"


async def test_a_deadline_leaves_out_waiting():
    clock, pay = FakeClock(), stopline.tool(lambda: 1, name="pay")
    agent = stopline.Agent("a", model=ScriptedModel(call(pay), "Done"), tools=[pay], timeout=60)
    run = await agent.run("Go", clock=clock)
    clock.advance(86400)
    assert (await agent.resume(run.id, run.pending[0].approve(), clock=clock)).output == "Done"


async def test_the_same_id_attaches():
    async def slow(prompt):
        await asyncio.sleep(0.05)
        return "Once"

    agent = stopline.Agent("a", model=(model := FunctionModel(slow)))
    runs = await asyncio.gather(*(agent.run("Go", run_id="r", context={"a": 1, "b": 2}) for _ in range(3)))
    runs.append(await agent.run("Go", run_id="r", context={"b": 2, "a": 1}))
    assert ({run.output for run in runs}, len(model.prompts)) == ({"Once"}, 1)
    with fails("run_conflict", '"Go"', '"Stop"'):
        await agent.run("Stop", run_id="r")
    with fails("run_conflict", "of a, not of b"):
        await stopline.Agent("b").resume("r")
    with fails("run_not_found", "'r'"):
        await agent.resume("rr")
    with fails("invalid_spec", "run id"):
        await agent.run("Go", run_id="a\nb")


async def test_a_refused_stream_raises():
    with fails("run_not_found"):
        async for _ in stopline.Agent("a").resume_stream("nothing"):
            pass


async def test_a_fake_model_that_fails():
    for model in (ScriptedModel(), ScriptedModel(OSError("down"))):
        with fails("invalid_capability_result"):
            await stopline.Agent("a", model=model).run("Go")


async def test_f26_the_sync_api_inside_a_running_loop():
    agent = stopline.Agent("a", model=ScriptedModel(call(look), "Hi"), tools=[look])
    loop = asyncio.get_running_loop()
    assert [agent.run_sync("Go").output for _ in range(2)] == ["Hi", "Hi"]
    assert (await agent.run("Go")).output == "Hi"
    assert asyncio.get_running_loop() is loop and loop.get_task_factory() is None


def test_a_blocking_tool_can_run_an_agent_as_a_child():
    child = stopline.Agent("child", model=(inner := ScriptedModel("Inner")))

    @stopline.tool(risk="read_only")
    def both() -> str:
        return child.run_sync("One").output + asyncio.run(child.run("Two")).output

    @stopline.tool(risk="read_only")
    async def wrong() -> str:
        return child.run_sync("Three").output

    model = ScriptedModel(call(both), call(wrong))
    with fails("blocking_call") as caught:
        stopline.Agent("parent", model=model, tools=[both, wrong]).run_sync("Go")
    assert (told(model), len(inner.prompts), stopline.get_run(caught.value.run_id).usage.requests) == (
        ["InnerInner"],
        2,
        4,
    )


async def test_f27_cancel_during_an_async_tool():
    started = asyncio.Event()

    async def pay() -> None:
        started.set()
        await asyncio.sleep(100)

    agent = stopline.Agent("a", model=(model := ScriptedModel(call(pay), "Next")), tools=[pay], approval="allow")
    running = asyncio.create_task(agent.run("Go", run_id="r"))
    await started.wait()
    assert (await stopline.cancel("r")).status == "cancelled"
    for attempt in (running, agent.resume("r"), agent.run("Go", run_id="r")):
        with fails("cancelled", "pay (c2) was cut off, and may have acted"):
            await attempt
    assert len(model.prompts) == 1 and names(stopline.get_run("r").events).count("turn.cancelled") == 1


async def test_f27_a_conversation_goes_on_after_a_cancel():
    pay = stopline.tool(lambda: 1, name="pay")
    agent = stopline.Agent("a", model=(model := ScriptedModel(call(pay), "Next")), tools=[pay])
    run = await agent.run("Go")
    await stopline.cancel(run.id)
    with fails("missing_pending_effect", "cancelled"):
        await agent.resume(run.id, run.pending[0].approve())
    assert (await agent.run("Never mind", history=run.history)).output == "Next"
    assert "interrupted" in told(model)[0]


@pytest.mark.parametrize("finishes", [True, False])
async def test_f27_cancel_during_a_blocking_tool(finishes):
    started, release = threading.Event(), threading.Event()

    def pay() -> str:
        started.set()
        release.wait(0.5 if finishes else 60)
        return "paid"

    agent = stopline.Agent("a", model=(model := ScriptedModel(call(pay), "Next")), tools=[pay], approval="allow")
    running = asyncio.create_task(agent.run("Go", run_id="r"))
    await asyncio.to_thread(started.wait)
    await stopline.cancel("r")
    with fails("cancelled") as caught:
        await running
    release.set()
    ending = [event for event in stopline.get_run("r").events if event.tool == "pay"][-1]
    assert (ending.name, ending.data.get("reason")) == (
        ("effect.completed", None) if finishes else ("effect.failed", "still_running")
    )
    assert ("could not be stopped" in caught.value.message, len(model.prompts)) == (not finishes, 1)


async def test_a_caller_that_gives_up_leaves_a_run_that_can_go_on():
    pauses = [100, 0]

    async def slow(prompt):
        await asyncio.sleep(pauses.pop(0))
        return "Late"

    agent = stopline.Agent("a", model=FunctionModel(slow))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(agent.run("Go", run_id="r"), 0.6)
    assert stopline.get_run("r").status == "cancelled"
    assert (await agent.resume("r")).output == "Late"


async def test_errors_can_be_pickled():
    with fails("operation_failed") as caught:
        await stopline.Agent(
            "a", model=ScriptedModel(call("t")), tools=[stopline.tool(lambda: 1 / 0, name="t", risk="read_only")]
        ).run("Go")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.to_dict(), copy.run_id) == (
        stopline.StepFailed,
        caught.value.to_dict(),
        caught.value.run_id,
    )


async def test_an_answer_of_the_wrong_shape_is_not_all_defaults():
    class Review(BaseModel):
        blocked: bool = False

    model = ScriptedModel({"type": "object"}, {"result": {"blocked": True}})
    assert (await stopline.Agent("a", model=model, output=Review).run("Go")).output.blocked
    assert "none of the fields blocked" in model.prompts[1].messages[-1].content
