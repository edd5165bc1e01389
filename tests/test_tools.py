"""Tools as a model calls them."""

import asyncio
import enum
import functools
import sys
import threading
import typing
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from support import fails, told

import stopline
from stopline.testing import FakeClock, ScriptedModel, call


def agent_for(*replies, tools, **options):
    model = ScriptedModel(*replies, "Done")
    return stopline.Agent("a", model=model, tools=tools, **{"approval": "allow", **options}), model


class Size(enum.Enum):
    SMALL = "small"


class Item(BaseModel):
    size: Size
    due: date


def test_what_a_tool_declares():
    @stopline.tool
    def order(item: Item, count: Annotated[int, Field(gt=0)] = 1, *, ctx: stopline.ToolContext = None) -> str:
        """Order an item.

        Args:
            count: How many.
        """
        return "plain call"

    assert (order.name, order.description, order.risk, order.idempotency) == (
        "order",
        "Order an item.",
        "mutating",
        "reconcile",
    )
    assert order.parameters["required"] == ["item"]
    assert order.parameters["properties"]["count"] == {
        "type": "integer",
        "exclusiveMinimum": 0,
        "default": 1,
        "description": "How many.",
    }
    assert stopline.tool(order, risk="read_only").idempotency == "idempotent"
    assert order(None) == "plain call"


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"retries": 1}, 'idempotency="idempotent"'),
        ({"retries": -1, "risk": "read_only"}, "0 or more"),
        ({"risk": "readonly"}, "Did you mean 'read_only'"),
        ({"risk": "read_only", "idempotency": "unsafe_once"}, "cannot also be"),
        ({"aproval": True}, "Did you mean 'approval'"),
        ({"approval": "ask"}, "True, False"),
    ],
)
def test_a_faulty_tool(options, phrase):
    with fails("invalid_spec", phrase):
        stopline.tool(**options)(lambda: 1)


async def test_arguments_are_typed_and_results_are_json():
    @dataclass
    class Receipt:
        due: date
        size: Size

    def order(item: Item, count: int = Field(2, gt=0)) -> Receipt:
        assert count == 2
        return Receipt(item.due, item.size)

    def loose():
        return {1: (2, 3)}

    agent, model = agent_for(
        [call(order, item={"size": "small", "due": "2030-01-02"}), call(order, item={}), call(loose)],
        tools=[order, loose],
    )
    await agent.run("Go")
    good, bad, other = told(model)
    assert (good, other) == ('{"due":"2030-01-02","size":"small"}', '{"1":[2,3]}')
    assert "item.size: Field required" in bad


async def test_methods_are_tools():
    class Shop:
        def __init__(self, name):
            self.name = name

        @stopline.tool(risk="read_only")
        async def sign(self, suffix: str) -> str:
            return self.name + suffix

        def plain(self, /, times: int) -> str:
            return self.name * times

    shop = Shop("ab")
    agent, model = agent_for([call("sign", suffix="!"), call("plain", times=2)], tools=[shop.sign, shop.plain])
    await agent.run("Go")
    assert told(model) == ["ab!", "abab"]


async def test_calls_run_side_by_side_and_come_back_in_order():
    barrier, running, most = threading.Barrier(8, timeout=20), set(), []

    def meet(number: int) -> int:
        running.add(number)
        most.append(len(running))
        barrier.wait()
        running.remove(number)
        return number

    agent, model = agent_for([call(meet, number=n) for n in range(16)], tools=[meet])
    await agent.run("Go")
    assert (told(model), max(most)) == ([str(n) for n in range(16)], 8)


async def test_a_refusal_goes_to_the_model_and_is_not_tried_again():
    tries = []

    @stopline.tool(idempotency="idempotent", retries=3)
    def refund() -> str:
        tries.append(1)
        raise stopline.ToolError("Too late for that.")

    gate = stopline.tool(lambda: 1, name="gate", approval=True)
    agent, model = agent_for(call(refund), call(gate), tools=[refund, gate])
    run = await agent.run("Go")
    await agent.resume(run.id, run.pending[0].approve())
    assert (told(model)[0], tries) == ("Error: Too late for that.", [1])


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(3), asyncio.CancelledError(), StopIteration()])
@pytest.mark.parametrize("is_async", [True, False])
async def test_an_exception_stops_the_run_once_its_siblings_have_settled(error, is_async):
    made = []

    def broken() -> None:
        raise error

    async def broken_async() -> None:
        broken()

    async def mail() -> None:
        await asyncio.sleep(0.05)
        made.append("mail")

    tool = stopline.tool(broken_async if is_async else broken, name="broken")
    agent, model = agent_for([call(tool), call(mail)], tools=[tool, mail])
    with fails("operation_failed", "broken raised", "stopline resolve r") as caught:
        await agent.run("Go", run_id="r")
    assert caught.value.location.file == __file__
    assert caught.value.__cause__ is error or isinstance(error, StopIteration | asyncio.CancelledError)
    run = await agent.resume("r")
    assert [(wait.kind, wait.code, wait.tool) for wait in run.pending] == [
        ("unknown_outcome", "outcome_unknown", "broken")
    ]
    await agent.resume("r", run.pending[0].resolve(fail=True, reason="the bank has nothing"))
    assert (told(model), made) == (["Error: broken did not go through: the bank has nothing", "null"], ["mail"])


async def test_retries_share_one_approval_and_one_key():
    seen = []

    @stopline.tool(idempotency="idempotent", retries=2)
    def charge(items: list[int], ctx: stopline.ToolContext) -> str:
        seen.append((ctx.idempotency_key, ctx.attempt, len(items)))
        items.append(0)
        if len(seen) < 5:
            raise ConnectionError
        return "ok"

    clock = FakeClock()
    agent, _ = agent_for(call(charge, items=[1]), tools=[charge], approval="ask")
    run = await agent.run("Go", run_id="r")
    with fails("operation_failed", "ConnectionError"):
        await agent.resume("r", run.pending[0].approve(), clock=clock)
    assert (await agent.resume("r", clock=clock)).output == "Done"
    assert seen == [(seen[0][0], attempt, 1) for attempt in range(1, 6)] and clock.sleeps == [0.1, 0.2, 0.1]
    other = await agent.run("Go", run_id="r", store="sqlite:///other.db")
    await agent.resume("r", other.pending[0].approve(), store="sqlite:///other.db")
    assert seen[-1][0] != seen[0][0]


async def test_dedupe_reuses_an_equal_call():
    made = []
    invite = stopline.tool(lambda to: made.append(to) or len(made), name="invite", idempotency="dedupe")
    agent, model = agent_for(
        [call(invite, to="a"), call(invite, to="a")], call(invite, to="b"), call(invite, to="a"), tools=[invite]
    )
    await agent.run("Go")
    assert (made, told(model)) == (["a", "b"], ["1", "1", "2", "1"])


async def test_a_tool_that_has_become_unsafe_is_not_run_again():
    def sync() -> None:
        raise OSError

    with fails("operation_failed"):
        await agent_for(call(sync), tools=[stopline.tool(sync, idempotency="idempotent")])[0].run("Go", run_id="r")
    assert (await agent_for(call(sync), tools=[sync])[0].resume("r")).pending[0].kind == "unknown_outcome"


async def test_results_that_do_not_fit():
    def count() -> int:
        return "many"

    def handle():
        return {"file": threading.Lock()}

    with fails("invalid_output", "count returned a str"):
        await agent_for(call(count), tools=[count])[0].run("Go")
    with fails("non_serializable_snapshot_value", "$.file", "stopline resolve"):
        await agent_for(call(handle), tools=[handle])[0].run("Go")


async def test_a_tools_own_timeout():
    @stopline.tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.sleep(100)

    agent, _ = agent_for(call(slow), tools=[slow])
    with fails("timeout", "0.05 s"):
        await agent.run("Go", run_id="r")
    assert (await agent.resume("r")).pending[0].kind == "unknown_outcome"


async def test_a_tools_background_task_outlives_it_and_holds_nothing_up():
    tasks = []

    @stopline.tool(risk="read_only")
    async def connect() -> None:
        tasks.append(asyncio.create_task(asyncio.sleep(100)))

    gate = stopline.tool(lambda: 1, name="gate", approval=True)
    async with asyncio.timeout(5):
        assert (await agent_for(call(connect), call(gate), tools=[connect, gate])[0].run("Go")).status == "waiting"
    assert tasks[0].cancel()


async def test_what_a_partial_has_bound_is_not_the_models():
    @stopline.tool(risk="read_only")
    def pay(cents: int, account: str, api_key: str = "live-123", size: Size = Size.SMALL) -> str:
        return f"{cents} from {account}"

    bound = functools.partial(pay, account="mine")
    agent, model = agent_for(
        [call("pay", cents=1), call("pay", cents=1, account="theirs")], tools=[bound], approval="ask"
    )
    await agent.run("Go")
    assert told(model)[0] == "1 from mine" and "account: Extra" in told(model)[1]
    properties = model.prompts[0].tools[0].parameters["properties"]
    assert (list(properties), "default" in properties["api_key"], properties["size"]["default"]) == (
        ["cents", "api_key", "size"],
        False,
        "small",
    )


async def test_other_shapes_of_tool():
    class Line(typing.TypedDict, total=False):
        count: int

    class Logged:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *args, **kwargs):
            return self.__wrapped__(*args, **kwargs)

    @Logged
    def total(lines: list[Line] | None) -> int:
        """Add up.

        Args:
            lines: The order.

        Warning:
            Never for paid orders.
        """
        return sum(line.get("count", 1) for line in lines)

    agent, model = agent_for([call("total", lines=[{"count": "2"}, {}]), call("total", lines="lots")], tools=[total])
    await agent.run("Go")
    assert told(model)[0] == "3" and "not valid" in told(model)[1]
    assert (
        "Never for paid orders" in agent.tools["total"].description
        and "The order" not in agent.tools["total"].description
    )
    with fails("invalid_operation_handler", "outermost"):
        agent_for(tools=[Logged(stopline.tool(total, approval=True))])


async def test_a_nested_refusal_is_a_refusal_unless_a_step_has_acted():
    @stopline.tool(risk="read_only")
    def find() -> None:
        raise stopline.ToolError("No such order.")

    mail = stopline.tool(lambda: None, name="mail")

    def refund(mail_first: bool) -> None:
        if mail_first:
            mail()
        find()

    agent, model = agent_for(call(refund, mail_first=False), call(refund, mail_first=True), tools=[refund])
    with fails("operation_failed", "No such order"):
        await agent.run("Go")
    assert told(model) == ["Error: No such order."]


async def test_an_outage_with_retries_in_a_batch_passes():
    outage = [True]

    @stopline.tool(idempotency="idempotent", retries=1)
    async def save(n: int) -> None:
        await asyncio.sleep(0.02 * n)
        assert not outage

    @stopline.workflow
    async def main():
        await asyncio.gather(save(0), save(1), return_exceptions=False)

    agent, _ = agent_for([call(save, n=0), call(save, n=1)], tools=[save])
    for name, start in (("a", agent.run("Go", run_id="a")), ("w", main.run(run_id="w"))):
        with fails("operation_failed") as caught:
            await start
        assert caught.value.run_id == name
    outage.clear()
    assert [(await agent.resume("a")).status, (await main.resume("w")).status] == ["completed"] * 2


def test_an_exception_that_is_no_exception_does_not_hang():
    agent, _ = agent_for(call("t"), tools=[stopline.tool(lambda: pytest.fail("stop"), name="t")])
    with fails("operation_failed", "Failed: stop"):
        agent.run_sync("Go")

    async def leave():
        sys.exit(3)

    @stopline.workflow
    async def main():
        await asyncio.gather(leave())

    with fails("workflow_failed", "sys.exit(3)"):
        main.run_sync()
