"""Steps, questions and timers, in one process."""

import asyncio
import random
import threading
from contextlib import suppress
from dataclasses import dataclass

import pytest
from support import fails, flow, names

import stopline
from stopline.testing import FakeClock, ScriptedModel, call


@dataclass
class Point:
    x: int


class Account:
    def __init__(self, name):
        self.name = name

    def close(self) -> str:
        return self.name


async def test_typed_input_and_output():
    @stopline.tool(risk="read_only")
    def move(point: Point, /, *steps: int, **named: int) -> Point:
        point.x += sum(steps) + sum(named.values())
        return point

    @stopline.workflow
    async def main(start: Point, label: str = "") -> tuple[Point, Point, str]:
        return start, await stopline.step(move, start, 1, 2, far=10, label="first move"), label

    run = await main.run({"x": 1}, label="mine", run_id="r")
    assert run.output == (Point(1), Point(14), "mine")
    assert [event.data["name"] for event in run.events if event.name == "effect.started"] == ["first move"]
    with fails("invalid_input", "start.x"):
        await main.run({"x": "one"})


async def test_a_bound_method_or_closure_needs_a_key():
    def closer(name):
        return stopline.tool(lambda: name, name="close")

    async def twins():
        return [await closer("a")(), await closer("b")()]

    for body in (lambda: stopline.step(Account("a").close), lambda: stopline.step(lambda: 1), twins):
        with fails("missing_step_key"):
            await flow(body).run()

    async def keyed():
        return [await stopline.step(stopline.tool(Account(name).close, key=name)) for name in "ab"]

    assert (await flow(keyed).run()).output == ["a", "b"]


@pytest.mark.parametrize(
    ("value", "path"),
    [({1: (2, 3)}, "$ "), ({"a": [Point(1)]}, "$.a[0]"), ([threading.Lock()], "$[0]"), ("\ud800", "$ ")],
)
async def test_a_value_that_would_come_back_changed_is_refused(value, path):
    with fails("non_serializable_snapshot_value", path):
        await flow(stopline.tool(lambda: value, name="make")).run()


async def test_a_recorded_value_whose_type_has_changed():
    def version(returns):
        def make():
            return Point(1)

        make.__annotations__["return"] = returns
        made = stopline.tool(make, key="make")

        async def body():
            await stopline.step(made)
            await stopline.ask("Go on?")

        return flow(body)

    await version(Point).run(run_id="r")
    with fails("recorded_value_mismatch", "make", "list[int]"):
        await version(list[int]).resume("r")


async def test_a_result_given_by_hand_has_to_fit():
    @stopline.tool
    def count() -> int:
        raise OSError

    main = flow(count)
    with fails("operation_failed"):
        await main.run(run_id="r")
    with fails("invalid_output", "--result"):
        await main.resume("r", (await main.resume("r")).pending[0].resolve(result="many"))
    assert (await main.resume("r", (await main.resume("r")).pending[0].resolve(result=3))).output == 3


async def test_misuse():
    mail = stopline.tool(lambda to: None, name="mail")

    async def forgetful():
        mail("a")

    with fails("step_not_awaited", "mail") as caught:
        await flow(forgetful).run()
    assert caught.value.location.line == forgetful.__code__.co_firstlineno + 1
    with fails("invalid_operation_arguments", "to"):
        await flow(mail).run()
    with fails("outside_run"):
        await stopline.step(mail, "a")
    with fails("invalid_spec", "async"):
        stopline.workflow(lambda: None)


async def test_timers_and_time_outs_hold_no_process():
    async def body():
        await stopline.sleep(3600)
        try:
            return await stopline.ask("Anyone?", timeout=60)
        except stopline.StoplineError as error:
            return error.code

    main, clock = flow(body), FakeClock()
    assert (await main.run(run_id="r", clock=clock)).pending[0].kind == "timer"
    clock.advance(3000)
    assert (await main.resume("r", clock=clock)).pending[0].id == "w1"
    clock.advance(590)
    assert ((await main.resume("r", clock=clock)).pending[0].kind, clock.sleeps) == ("question", [10])
    clock.advance(61)
    assert (await main.resume("r", clock=clock)).output == "question_timed_out"


async def test_a_wait_that_is_no_longer_reached_is_withdrawn():
    await flow(lambda: stopline.ask("Old?")).run(run_id="r")
    run = await flow(lambda: stopline.ask("New?")).resume("r")
    assert [(wait.id, wait.question) for wait in run.pending] == [("w2", "New?")]


async def test_a_cancel_cannot_be_caught():
    started, made = asyncio.Event(), []

    async def body():
        try:
            started.set()
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            await stopline.tool(lambda: made.append(1), name="cleanup")()

    running = asyncio.create_task(flow(body).run(run_id="r"))
    await started.wait()
    await stopline.cancel("r")
    with fails("cancelled"):
        await running
    assert made == []


async def test_a_child_can_be_streamed():
    agent, seen = stopline.Agent("a", model=ScriptedModel("Hi")), []

    async def body():
        seen.append(names([event async for event in agent.stream("Go")]))
        await stopline.ask("More?")

    await flow(body).run(run_id="r")
    await flow(body).resume("r")
    assert (seen[0][0], "model.delta" in seen[0], seen[0][-1], seen[1]) == (
        "turn.started",
        True,
        "turn.completed",
        ["turn.completed"],
    )


@pytest.mark.parametrize("seed", range(60))
async def test_a_random_program_takes_the_same_path_on_every_replay(seed):
    """It is interrupted at random, and asks questions. Whatever it saw before must be what it sees again."""
    chance, ledger, seen = random.Random(seed), [], {}

    def grow(depth):
        kind = chance.choice(
            ["read", "act", "act", "fail", "ask"] if depth == 3 else ["sequence", "gather", "race", "child", "act"]
        )
        return kind, [grow(depth + 1) for _ in range(chance.randint(2, 3))] if kind in (
            "sequence",
            "gather",
            "race",
            "child",
        ) else []

    @stopline.tool(risk="read_only")
    async def read() -> float:
        await asyncio.sleep(chance.choice([0, 0, 0.002]))
        return chance.random()

    @stopline.tool
    async def act(path: str, why: str) -> int:
        ledger.append(path)
        await asyncio.sleep(chance.choice([0, 0, 0.002]))
        return len(ledger)

    @stopline.tool(idempotency="idempotent")
    async def fail() -> None:
        raise OSError(chance.random())

    @stopline.workflow
    async def child(node: list, path: str) -> str:
        return await walk(("gather", node), path)

    async def walk(node, path):
        kind, members = node
        branches = [lambda n=n, member=member: walk(member, f"{path}.{n}") for n, member in enumerate(members)]
        if kind == "sequence":
            result = [await branch() for branch in branches]
        elif kind == "gather":
            result = await asyncio.gather(*(branch() for branch in branches))
        elif kind == "race":
            tasks = [asyncio.create_task(branch()) for branch in branches]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await act(f"{path} winner", str([task in done for task in tasks]))
            result = await asyncio.gather(*tasks)
        elif kind == "child":
            result = await child(as_lists(members), path)
        elif kind == "fail":
            try:
                await fail()
            except stopline.StepFailed as error:
                result = await act(path, error.message)
        else:
            result = await {"read": read, "act": lambda: act(path, ""), "ask": lambda: stopline.ask(path)}[kind]()
        if kind != "fail":
            assert seen.setdefault(path, str(result)) == str(result)
        return str(result)

    def as_lists(members):
        return [[kind, as_lists(inner)] for kind, inner in members]

    tree = ("gather", [grow(1) for _ in range(3)])
    main, answers = flow(lambda: walk(tree, "root")), []
    for attempt in range(300):
        stream = main.resume_stream("r", *answers) if attempt else main.stream(run_id="r")
        patience, answers = chance.randint(1, 60), []
        async for event in stream:
            if event.name.startswith("effect") and not (patience := patience - 1):
                await stream.cancel()
        run = stopline.get_run("r")
        assert run.status != "failed", run.error.failure.traceback
        if run.status == "completed":
            break
        for wait in run.pending[: chance.randint(1, 3)]:
            assert wait.kind != "divergence", wait.message
            answers.append(wait.answer("ok") if wait.kind == "question" else wait.resolve(result=0))
    assert run.status == "completed"
    assert len(set(ledger)) == len(ledger) > 0


class Mail:
    @staticmethod
    def send(text):
        return "mail"


class Sms:
    @staticmethod
    def send(text):
        return "sms"


def send(text):
    return "plain"


async def test_functions_that_share_a_name_are_not_taken_for_each_other():
    def sending(*functions):
        async def body():
            results = [await stopline.step(function, "hi") for function in functions]
            await stopline.ask("More?")
            return results

        return flow(body)

    await sending(Mail.send).run(run_id="r")
    assert (await sending(Sms.send, Mail.send).resume("r")).pending[0].kind == "divergence"
    with fails("missing_step_key", "different functions"):
        await sending(send, stopline.tool(Sms.send, name="send")).run()


async def test_dedupe_holds_across_a_resume():
    made = []
    welcome = stopline.tool(lambda: made.append(1), name="welcome", idempotency="dedupe")
    agent = stopline.Agent("a", model=ScriptedModel(call(welcome), "Done"), tools=[welcome], approval="allow")

    async def body():
        await agent.run("One")
        await stopline.ask("More?")
        await agent.run("Two")

    run = await flow(body).run()
    assert ((await flow(body).resume(run.id, run.pending[0].answer("yes"))).status, made) == ("completed", [1])


async def test_a_side_effect_that_runs_again_outdates_later_readings():
    tries = []

    @stopline.tool(idempotency="idempotent")
    def build():
        tries.append(1)
        assert len(tries) > 1

    healthy = stopline.tool(lambda: len(tries) > 1, name="healthy", risk="read_only")

    async def body():
        with suppress(stopline.StepFailed):
            await build()
        assert await healthy()

    with fails("workflow_failed"):
        await flow(body).run(run_id="r")
    assert (await flow(body).resume("r")).status == "completed"


async def test_a_deadline_over_several_steps_takes_the_same_path():
    lookup, sms = (
        stopline.tool(asyncio.sleep, name=name, risk=risk)
        for name, risk in (("lookup", "read_only"), ("sms", "mutating"))
    )
    mail = stopline.tool(lambda: "mail", name="mail")

    async def body():
        try:
            async with asyncio.timeout(2.2):
                await lookup(1.5)
                way = await sms(1, "sms")
        except TimeoutError:
            way = await mail()
        await stopline.ask("Done?")
        return way

    run = await flow(body).run()
    assert (await flow(body).resume(run.id, run.pending[0].answer("yes"))).output == "mail"


async def test_completing_without_a_recorded_side_effect_is_a_warning(caplog):
    async def before():
        await stopline.step(send, "hi")
        await stopline.ask("More?")

    await flow(before).run(run_id="r")
    await flow(lambda: asyncio.sleep(0)).resume("r")
    assert "warning[replay_diverged]" in caplog.text and "send (c1)" in caplog.text
