"""Who may say that a call runs."""

import asyncio
from contextlib import nullcontext

import msgspec
import pytest
from pydantic import BaseModel
from support import fails, names, told

import stopline
from stopline import ApprovalDecision
from stopline.testing import FakeClock, ScriptedModel, call


class Shop:
    def __init__(self):
        self.made = []

    def tool(self, name, **options):
        def function(cents: int = 1) -> str:
            self.made.append((name, cents))
            return f"{name} {cents}"

        return stopline.tool(function, name=name, **options)

    def agent(self, *replies, tools=None, **options):
        self.model = ScriptedModel(*replies, "Done")
        tools = tools or [self.tool("a"), self.tool("b"), self.tool("c", risk="read_only")]
        return stopline.Agent("shop", model=self.model, tools=tools, **options)


@pytest.fixture
def shop():
    return Shop()


async def test_a_call_with_side_effects_waits_by_default(shop):
    agent = shop.agent(call("c"), call("a", cents=5))
    run = await agent.run("Go")
    (wait,) = run.pending
    assert (run.status, wait.id, wait.kind, wait.tool, wait.arguments, wait.risk) == (
        "waiting",
        "w1",
        "approval",
        "a",
        {"cents": 5},
        "mutating",
    )
    with fails("output_not_ready", "waiting for approval w1 of a"):
        _ = run.output
    run = await agent.resume(run.id, wait.approve(reviewer="ops"))
    assert (run.output, shop.made, len(shop.model.prompts)) == ("Done", [("c", 1), ("a", 5)], 3)
    assert [name for name in names(run.events) if not name.startswith("effect")] == [
        *("turn.started", "wait.opened", "turn.waiting"),
        *("wait.settled", "turn.resumed", "turn.completed"),
    ]


async def test_a_resume_with_no_answer_changes_nothing(shop):
    agent = shop.agent(call("c"), call("a"))
    run = await agent.run("Go")
    again = await agent.resume(run.id)
    assert (again.pending, again.events, stopline.get_run(run.id).events) == (run.pending, run.events, run.events)
    assert [event async for event in agent.resume_stream(run.id)] == run.events[-1:]


async def test_f3_crossed_answers(shop):
    agent = shop.agent([call("a"), call("b"), call("c")])
    run = await agent.run("Go")
    a, b = run.pending
    assert (a.id, a.tool, b.id, b.tool, shop.made) == ("w1", "a", "w2", "b", [])
    assert (await agent.resume(run.id, b.deny("not that", go_on=True))).pending == [a]
    await agent.resume(run.id, a.approve())
    assert sorted(shop.made) == [("a", 1), ("c", 1)]
    assert told(shop.model) == ["a 1", "Error: A person denied b: not that", "c 1"]


async def test_a_denial_ends_the_turn_and_a_resume_asks_again(shop):
    agent = shop.agent([call("a"), call("b")])
    run = await agent.run("Go")
    with fails("approval_denied", "ops denied a: too much"):
        await agent.resume(run.id, *(wait.deny("too much", reviewer="ops") for wait in run.pending))
    run = await agent.resume(run.id)
    assert ([wait.id for wait in run.pending], shop.made, len(shop.model.prompts)) == (["w3", "w4"], [], 1)
    assert (await agent.resume(run.id, *(wait.approve() for wait in run.pending))).output == "Done"


async def test_bad_answers_leave_the_run_waiting(shop):
    agent = shop.agent(call("a"))
    run, other = await agent.run("Go"), await agent.run("Go")
    (wait,) = run.pending
    for code, answers in [
        ("missing_approval_response", [None]),
        ("invalid_approval_response", ["yes"]),
        ("invalid_approval_response", [wait.answer("yes")]),
        ("invalid_approval_response", [wait.approve(reason=5)]),
        ("approval_interrupt_mismatch", [msgspec.structs.replace(wait.approve(), wait_id="w9")]),
        ("approval_interrupt_mismatch", [other.pending[0].approve()]),
        ("approval_interrupt_mismatch", [wait.approve(), wait.deny()]),
    ]:
        with fails(code):
            await agent.resume(run.id, *answers)
    assert (stopline.get_run(run.id).events, shop.made) == (run.events, [])
    await agent.resume(run.id, wait.approve(reviewer="ops"))
    with fails("approval_already_resolved", "by ops"):
        await agent.resume(run.id, wait.approve())
    assert shop.made == [("a", 1)]


async def test_an_expired_approval_is_issued_again(shop):
    clock = FakeClock()
    agent = shop.agent(call("a"), tools=[shop.tool("a", approval=stopline.Approval(ttl=60, message="Sure?"))])
    run = await agent.run("Go", clock=clock)
    assert ((run.pending[0].expires_at - run.pending[0].created_at).seconds, run.pending[0].message) == (60, "Sure?")
    clock.advance(61)
    with fails("approval_expired", "00:01:00", "00:01:01"):
        await agent.resume(run.id, run.pending[0].approve(), clock=clock)
    run = await agent.resume(run.id, clock=clock)
    assert run.pending[0].id == "w2" and "wait.expired" in names(run.events)
    assert (await agent.resume(run.id, run.pending[0].approve(), clock=clock)).output == "Done"


async def test_allow_for_this_run_holds_per_tool(shop):
    agent = shop.agent(call("a"), call("a", cents=2), call("b"))
    run = await agent.run("Go")
    run = await agent.resume(run.id, run.pending[0].approve(for_run=True))
    assert (shop.made, run.pending[0].tool) == ([("a", 1), ("a", 2)], "b")


async def test_policies(shop):
    await shop.agent([call("a"), call("c")], approval="deny").run("Go")
    assert (shop.made, "denied" in told(shop.model)[0]) == ([("c", 1)], True)
    large = shop.tool("a", approval=lambda arguments: arguments["cents"] > 100)
    for policy in ("allow", lambda request: ApprovalDecision.allow()):
        run = await shop.agent(call("a"), call("a", cents=500), tools=[large], approval=policy).run("Go")
        assert [wait.arguments for wait in run.pending] == [{"cents": 500}]
    for required in (True, ["c"]):
        assert (await shop.agent(call("c"), approval="allow").run("Go", require_approval=required)).pending[
            0
        ].tool == "c"


async def test_a_risk_rule_raises_and_never_lowers(shop):
    rule = {"risk_rule": lambda arguments: "sensitive" if arguments["cents"] > 9 else "read_only"}
    tools = [shop.tool("a", **rule), shop.tool("c", risk="read_only", **rule)]
    run = await shop.agent([call("a"), call("c"), call("c", cents=10)], tools=tools).run("Go")
    assert [(wait.tool, wait.risk) for wait in run.pending] == [("a", "mutating"), ("c", "sensitive")]


async def test_a_handler_decides_once_and_may_edit(shop):
    seen = []

    async def handler(request):
        seen.append((request.tool_name, request.arguments["cents"], request.risk))
        with pytest.raises(TypeError):
            request.arguments["cents"] = 0
        if request.tool_name == "b":
            return ApprovalDecision.deny(reason="closed today")
        return ApprovalDecision.edit({"cents": 50}) if request.risk == "mutating" else ApprovalDecision.allow()

    a = shop.tool("a", approval=True, risk_rule=lambda arguments: "sensitive" if arguments["cents"] > 9 else None)
    agent = shop.agent([call("a", cents=1), call("b", cents=2)], tools=[a, shop.tool("b")], approval=handler)
    run = await agent.run("Go")
    assert run.pending[0].arguments == {"cents": 50}
    await agent.resume(run.id, run.pending[0].approve())
    assert sorted(seen) == [("a", 1, "mutating"), ("a", 50, "sensitive"), ("b", 2, "mutating")]
    assert (shop.made, told(shop.model)) == ([("a", 50)], ["a 50", "Error: b was denied: closed today"])


@pytest.mark.parametrize(
    "handler",
    [
        lambda _: "allow",
        lambda _: True,
        lambda _: {"verdict": "allow"},
        lambda _: 1 / 0,
        lambda _: ApprovalDecision.edit({"cents": "lots"}),
        lambda _: ApprovalDecision.edit(None),
    ],
)
async def test_a_faulty_handler_runs_nothing(shop, handler):
    with fails("invalid_approval_decision", "a was not run"):
        await shop.agent(call("a"), approval=handler).run("Go")
    assert shop.made == []


async def test_an_unsafe_once_retry_needs_a_fresh_approval():
    tries = []

    @stopline.tool(idempotency="unsafe_once", approval=True)
    def refund() -> str:
        tries.append(1)
        if len(tries) < 3:
            raise TimeoutError
        return "ok"

    agent = stopline.Agent("a", model=ScriptedModel(call(refund), "Done"), tools=[refund])
    run = await agent.run("Go", run_id="r")
    for count in (1, 2):
        with fails("operation_failed"):
            await agent.resume("r", run.pending[0].approve())
        run = await agent.resume("r")
        assert run.pending[0].code == "unsafe_once_incomplete_effect"
        run = await agent.resume("r", run.pending[0].resolve(retry=True))
        assert (run.pending[0].kind, len(tries)) == ("approval", count)
    assert (await agent.resume("r", run.pending[0].approve())).output == "Done"


async def test_allow_for_this_run_never_covers_a_denied_call(shop):
    agent = shop.agent([call("a", cents=666), call("a")])
    bad, good = (await agent.run("Go", run_id="r")).pending
    with fails("approval_denied"):
        await agent.resume("r", bad.deny(), good.approve(for_run=True))
    assert ([wait.arguments for wait in (await agent.resume("r")).pending], shop.made) == ([{"cents": 666}], [])


async def test_allow_for_this_run_does_not_reach_another_agent(shop):
    @stopline.workflow
    async def main():
        await shop.agent(call("a")).run("One")
        await shop.agent(call("a")).run("Two")

    run = await main.run()
    run = await main.resume(run.id, run.pending[0].approve(for_run=True))
    assert (len(run.pending), len(shop.made)) == (1, 1)


async def test_a_denial_that_the_code_handled_stands(shop):
    agent = shop.agent(call("a"))

    @stopline.workflow
    async def main():
        return len(await asyncio.gather(*(agent.run(f"Ticket {n}") for n in range(4)), return_exceptions=True))

    run = await main.run()
    for _ in range(4):
        run = await main.resume(run.id, run.pending[0].deny())
    assert (run.output, shop.made) == (4, [])


async def test_a_denied_step_that_was_compensated_is_not_asked_again(shop):
    ship, unbook = shop.tool("ship", approval=True), shop.tool("unbook")

    @stopline.workflow
    async def main(compensate: bool):
        try:
            await ship()
        except stopline.StoplineError as error:
            if compensate:
                await unbook()
            raise RuntimeError("not shipped") from error

    for compensate in (False, True):
        run = await main.run(compensate)
        with fails("workflow_failed"):
            await main.resume(run.id, run.pending[0].deny())
        with fails("workflow_failed") if compensate else nullcontext():
            assert (await main.resume(run.id)).pending[0].id == "w2"


async def test_staggered_branches_keep_their_approvals(shop):
    pay = shop.tool("a", approval=True)

    async def branch(n):
        await asyncio.sleep(0.05 * n)
        await pay(n)
        await pay(n + 10)

    @stopline.workflow
    async def main():
        await asyncio.gather(branch(0), branch(1))

    run = await main.run()
    while run.pending:
        run = await main.resume(run.id, *(wait.approve() for wait in run.pending))
    assert sorted(cents for _, cents in shop.made) == [0, 1, 10, 11]


async def test_an_unsafe_once_step_that_declined_has_spent_its_approval():
    @stopline.tool(idempotency="unsafe_once", approval=True)
    def wire() -> None:
        raise stopline.ToolError("The bank is closed.")

    @stopline.workflow
    async def main():
        await wire()

    run = await main.run()
    with fails("tool_refused"):
        await main.resume(run.id, run.pending[0].approve())
    assert (await main.resume(run.id)).pending[0].kind == "approval"


async def test_a_childs_deadline_leaves_out_its_wait_while_siblings_run(shop):
    agent, slow = shop.agent(call("a"), timeout=1), stopline.tool(asyncio.sleep, risk="read_only")

    @stopline.workflow
    async def main():
        return (await asyncio.gather(agent.run("Go"), slow(1.4)))[0].output

    run = await main.run()
    assert (await main.resume(run.id, run.pending[0].approve())).output == "Done"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("ls # -----BEGIN PRIVATE KEY-----\nrm everything", "rm everything"),
        ('login --password="$(rm everything)"', "rm everything"),
        ("login --password=hunter2 now", "login --password=[REDACTED:password] now"),
    ],
)
async def test_a_model_cannot_hide_what_it_asks_for_behind_redaction(shop, command, shown):
    shell = stopline.tool(lambda command: None, name="shell")
    run = await shop.agent(call(shell, command=command), tools=[shell]).run("Go")
    assert shown in run.pending[0].to_dict()["arguments"]["command"]


async def test_what_is_approved_is_what_runs(shop):
    class Options(BaseModel):
        dry_run: bool = False

    def pay(amount: float, options: Options | None = None) -> None:
        shop.made.append(amount)

    gated = stopline.tool(pay, approval=lambda arguments: arguments["amount"] > 100)
    calls = [call(pay, amount="NaN"), call(pay, amount=1, options={"dryRun": True})]
    await shop.agent(calls, tools=[gated], approval="allow").run("Go")
    assert shop.made == [] and "finite" in told(shop.model)[0] and "options.dryRun" in told(shop.model)[1]


async def test_a_resume_without_the_runs_deps_spends_no_approval(shop):
    def send(ctx: stopline.ToolContext) -> str:
        return ctx.deps

    agent = shop.agent(call(send), tools=[send])
    run = await agent.run("Go", deps="client")
    with fails("missing_deps"):
        await agent.resume(run.id, run.pending[0].approve())
    assert (await agent.resume(run.id, run.pending[0].approve(), deps="client")).output == "Done"
