"""Programs that repeat a side effect, or give a wrong result, on a simple journal. Each resume is a new process."""

import json

import pytest

KILLED = -9
MAIN = "app.py:main"


def start(project, source, code=0):
    project.write(source)
    done = project.cli("run", MAIN, "--id", "r", "--json", code=code)
    return json.loads(done.stdout) if done.stdout else None


def only_wait(state):
    (wait,) = state["pending"]
    return wait


def test_an_agent_whose_prompt_is_edited_after_it_refunded(project):
    source = """
        def refund(cents: int): note(f"refund {cents}")
        agent = stopline.Agent("a", model=ScriptedModel(call(refund, cents=5), "Done"), tools=[refund], approval="allow")

        @stopline.workflow
        async def main():
            run = await agent.run("Refund it")
            die_once()
            return run.output
    """
    start(project, source, KILLED)
    project.edit("Refund it", "Please refund it")
    assert only_wait(project.json("resume", "r", code=3))["kind"] == "divergence"
    assert project.json("resolve", "r", "--same")["output"] == "Done"
    assert project.ledger == ["refund 5"]


def test_a_random_id_in_a_call_that_was_killed(project):
    source = """
        import uuid
        def charge(cents, key): note("charge"); die_once()

        @stopline.workflow
        async def main():
            await stopline.step(charge, 5, str(uuid.uuid4()))
    """
    start(project, source, KILLED)
    wait = only_wait(project.json("resume", "r", code=3))
    assert wait["code"] == "replay_diverged" and "key=" in wait["message"] and "stopline.uuid()" in wait["message"]
    assert project.ledger == ["charge"]


def test_a_call_that_raised_and_was_edited(project):
    source = """
        def charge(cents):
            note(f"charge {cents}")
            if cents == 5: raise TimeoutError
        def mail(): note("mail")

        @stopline.workflow
        async def main():
            await stopline.step(charge, 5)
            die_once()
            await stopline.step(mail)
    """
    start(project, source, 1)
    project.edit("charge, 5", "charge, 6")
    wait = only_wait(project.json("resume", "r", code=3))
    assert (wait["arguments"], wait["recorded"]["arguments"], project.ledger) == (
        {"cents": 6},
        {"cents": 5},
        ["charge 5"],
    )
    project.cli("resolve", "r", "--new", code=KILLED)
    project.cli("resume", "r")
    assert project.ledger == ["charge 5", "charge 6", "mail"]


def test_a_renamed_step_is_settled_for_good(project):
    source = """
        def pay(): note("paid"); return "receipt"

        @stopline.workflow
        async def main():
            receipt = await stopline.step(pay)
            return receipt + await stopline.ask("More?")
    """
    start(project, source, 3)
    project.edit("pay", "settle")
    assert only_wait(project.json("resume", "r", code=3))["recorded"]["tool"] == "pay"
    assert only_wait(project.json("resolve", "r", "--same", code=3))["kind"] == "question"
    assert (project.json("answer", "r", "!")["output"], project.ledger) == ("receipt!", ["paid"])


def test_saying_that_one_call_is_new_does_not_excuse_another(project):
    source = """
        def pay(cents): note(f"pay {cents}")
        def greet(): note("greet")

        @stopline.workflow
        async def main():
            await stopline.step(pay, 5)
            die_once()
    """
    start(project, source, KILLED)
    project.edit("await stopline.step(pay, 5)", "await stopline.step(greet); await stopline.step(pay, 6)")
    project.cli("resume", "r", code=3)
    assert only_wait(project.json("resolve", "r", "--new", code=3))["tool"] == "pay"
    project.edit("pay, 6", "pay, 5")
    project.cli("resume", "r")
    assert project.ledger == ["pay 5", "greet"]


def test_a_race_has_the_same_winner(project):
    source = """
        @stopline.tool(risk="read_only")
        async def quote(name, delay):
            await asyncio.sleep(delay)
            return name
        def buy(name): note(f"buy {name}")

        @stopline.workflow
        async def main():
            tasks = [asyncio.create_task(quote("slow", 0.5)), asyncio.create_task(quote("fast", 0))]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await stopline.step(buy, next(task for task in tasks if task in done).result())
            await asyncio.gather(*tasks)
            die_once()
    """
    start(project, source, KILLED)
    project.cli("resume", "r")
    assert project.ledger == ["buy fast"]


def test_equal_calls_in_two_branches_keep_their_results(project):
    source = """
        @stopline.tool(risk="read_only")
        async def pause(delay): await asyncio.sleep(delay)
        def alloc(): note("alloc"); return len(open("ledger.txt").readlines())

        async def branch(delay):
            await pause(delay)
            return await stopline.step(alloc)

        @stopline.workflow
        async def main():
            slots = await asyncio.gather(branch(0.5), branch(0))
            die_once()
            return slots
    """
    start(project, source, KILLED)
    assert project.json("resume", "r")["output"] == [2, 1]


def test_a_question_in_one_branch_is_no_divergence(project):
    source = """
        def pay(who): note(who)
        async def careful():
            await stopline.ask("Pay a?")
            await stopline.step(pay, "a")
        async def late():
            await asyncio.sleep(0.2)
            await stopline.step(pay, "b")

        @stopline.workflow
        async def main():
            await asyncio.gather(careful(), late())
    """
    start(project, source, 3)
    assert project.ledger == ["b"]
    project.cli("answer", "r", "yes")
    assert project.ledger == ["b", "a"]


def test_a_time_out_takes_the_same_path(project):
    source = """
        async def sms(): await asyncio.sleep(1.5); note("sms")
        def mail(): note("mail")

        @stopline.workflow
        async def main():
            try:
                await asyncio.wait_for(stopline.step(sms), 0.5)
                way = "sms"
            except TimeoutError:
                await stopline.step(mail)
                way = "mail"
            await stopline.ask("Done?")
            return way
    """
    start(project, source, 3)
    assert (project.json("answer", "r", "yes")["output"], project.ledger) == ("mail", ["mail", "sms"])


def test_waiting_does_not_run_a_finally(project):
    source = """
        def destroy(): note("destroy")

        @stopline.workflow
        async def main():
            try:
                await stopline.ask("Ready?", choices=["yes"])
            finally:
                await stopline.step(destroy)
    """
    start(project, source, 3)
    assert project.json("answer", "r", "no", code=1)["error"]["code"] == "invalid_approval_response"
    assert project.ledger == []
    project.cli("answer", "r", "yes")
    assert project.ledger == ["destroy"]


def test_siblings_of_a_failed_branch_finish(project):
    source = """
        async def mail(n): await asyncio.sleep(0.5); note(n)

        @stopline.tool(risk="read_only")
        async def check():
            await asyncio.sleep(0.05)
            assert not first_time("outage")

        @stopline.workflow
        async def main():
            async with asyncio.TaskGroup() as group:
                for n in range(3):
                    group.create_task(stopline.step(mail, n))
                group.create_task(check())
    """
    assert start(project, source, 1)["error"]["code"] == "operation_failed"
    project.cli("resume", "r")
    assert project.ledger == ["0", "1", "2"]


def test_a_wrapped_outage_passes(project):
    source = """
        @stopline.tool(risk="read_only")
        def read():
            if first_time("outage"): raise ConnectionError
            return "data"

        @stopline.workflow
        async def main():
            try:
                return await read()
            except stopline.StepFailed as error:
                raise RuntimeError("no data") from error
    """
    error = start(project, source, 1)["error"]
    assert (error["code"], error["location"]["file"].endswith("app.py")) == ("workflow_failed", True)
    assert project.json("resume", "r")["output"] == "data"


def test_a_failure_that_was_acted_on_is_raised_again(project):
    source = """
        def book(): note("book")
        def unbook(): note("unbook")

        @stopline.tool(idempotency="idempotent")
        def ship():
            if first_time("outage"): raise ConnectionError
            note("ship")

        @stopline.workflow
        async def main():
            await stopline.step(book)
            try:
                await ship()
            except stopline.StepFailed:
                await stopline.step(unbook)
                raise
    """
    assert start(project, source, 1)["error"]["traceback"] == project.json("resume", "r", code=1)["error"]["traceback"]
    assert project.ledger == ["book", "unbook"]


def test_a_hand_written_retry_loop_waits(project):
    source = """
        def charge():
            note("charge")
            if first_time("outage"): raise TimeoutError
            return "second"

        @stopline.workflow
        async def main():
            for _ in range(3):
                try:
                    return await stopline.step(charge)
                except stopline.StepFailed:
                    pass
    """
    assert only_wait(start(project, source, 3))["kind"] == "unknown_outcome"
    assert (project.json("resolve", "r", "--result", '"first"')["output"], project.ledger) == ("first", ["charge"])


def test_a_retry_loop_around_an_agent_that_refunded_waits(project):
    source = """
        def refund(): note("refund")
        agent = stopline.Agent("a", model=ScriptedModel(call(refund), "no", "no"), tools=[refund], approval="allow", output=int)

        @stopline.workflow
        async def main():
            for _ in range(3):
                try:
                    return (await agent.run("Refund")).output
                except stopline.StoplineError:
                    pass
    """
    assert only_wait(start(project, source, 3))["kind"] == "unknown_outcome"
    assert (project.json("resolve", "r", "--result", "7")["output"], project.ledger) == (7, ["refund"])


def test_a_retry_after_giving_up_takes_the_first_tries_result(project):
    source = """
        async def charge(): note("charge"); await asyncio.sleep(1); return "receipt"

        @stopline.workflow
        async def main():
            for patience in (0.5, 30):
                try:
                    return await asyncio.wait_for(stopline.step(charge), patience)
                except TimeoutError:
                    pass
    """
    assert (start(project, source)["output"], project.ledger) == ("receipt", ["charge"])


def test_a_timestamp_in_a_gated_call(project):
    source = """
        @stopline.tool(approval=True)
        def deploy(at): note("deploy")

        @stopline.workflow
        async def main():
            await deploy(time.time())
    """
    start(project, source, 3)
    error = project.json("approve", "r", code=1)["error"]
    assert (
        error["code"] == "approval_arguments_changed"
        and "at=" in error["message"]
        and "stopline.now()" in error["message"]
    )
    project.edit("deploy(time.time())", "deploy(stopline.now())")
    project.cli("resume", "r", code=3)
    project.cli("approve", "r")
    assert project.ledger == ["deploy"]


def test_time_and_chance_are_recorded(project):
    source = """
        def draw(): return [stopline.now().isoformat(), stopline.random(), str(stopline.uuid())]

        @stopline.workflow
        async def main():
            note(draw())
            before = time.monotonic()
            await stopline.sleep(1)
            note(time.monotonic() - before >= 0.9)
            die_once()
            await stopline.sleep(3600)
    """
    start(project, source, KILLED)
    assert only_wait(project.json("resume", "r", code=3))["kind"] == "timer"
    first, slept, again, slept_again = project.ledger
    assert (again, slept, slept_again) == (first, "True", "False")


def test_a_reading_goes_stale_also_inside_an_agent(project):
    source = """
        @stopline.tool(idempotency="idempotent")
        def build(version): Path("built").write_text(version)

        @stopline.tool(risk="read_only")
        def test(): return Path("built").read_text() + " passed"

        relay = FunctionModel(lambda prompt: call(test) if prompt.is_first else prompt.messages[-1].content[0].content)
        tester = stopline.Agent("tester", model=relay, tools=[test])
        poet = stopline.Agent("poet", model=FunctionModel(lambda prompt: note("poem") or "roses"))

        @stopline.workflow
        async def main():
            await build("v1")
            if Path("edited").exists(): die_once()
            results = [await test(), (await tester.run("Test")).output, (await poet.run("Go")).output]
            await stopline.ask("Ship?")
            return results
    """
    start(project, source, 3)
    project.edit('"v1"', '"v2"')
    (project.folder / "edited").touch()
    project.cli("answer", "r", "yes", code=KILLED)
    assert (project.json("resume", "r")["output"], project.ledger) == (["v2 passed", "v2 passed", "roses"], ["poem"])


def test_an_unchanged_reading_is_reused(project):
    source = """
        @stopline.tool(risk="read_only")
        def price(): note("price"); return 5

        @stopline.tool(idempotency="idempotent")
        async def charge(n):
            if n == 2: await asyncio.sleep(0.6); die_once()

        async def charges(): await charge(1); await charge(2); await charge(3)
        async def prices(): await asyncio.sleep(0.02); return await price()

        @stopline.workflow
        async def main():
            return await asyncio.gather(charges(), prices())
    """
    start(project, source, KILLED)
    assert (project.json("resume", "r")["output"], project.ledger) == ([None, 5], ["price"])


def test_a_nested_step_does_not_shift_occurrences(project):
    source = """
        def pay(cents): note("pay")
        async def order(): await stopline.step(pay, 5)

        @stopline.workflow
        async def main():
            await stopline.step(order)
            die_once()
            await stopline.step(pay, 5)
    """
    start(project, source, KILLED)
    project.cli("resume", "r")
    assert project.ledger == ["pay", "pay"]


def test_waits_inside_steps_and_child_workflows(project):
    source = """
        def refund(): note("refund")
        def mail(): note("mail")
        agent = stopline.Agent("a", model=ScriptedModel(call(refund), "Done"), tools=[refund])

        @stopline.tool(idempotency="idempotent")
        async def handle():
            await stopline.step(mail)
            return (await agent.run("Go")).output

        @stopline.workflow
        async def child(): return await handle()

        @stopline.workflow
        async def main(): return await child()

        @stopline.workflow
        async def unsafe(): return await stopline.step(handle.function)
    """
    wait = only_wait(start(project, source, 3))
    assert project.json("show", wait["run_id"])["target"] == "a"
    before = project.json("show", "r")
    project.cli("resume", "r", code=3)
    assert project.json("show", "r") == before
    assert (project.json("approve", "r")["output"], project.ledger) == ("Done", ["mail", "refund"])
    assert project.json("run", "app.py:unsafe", code=1)["error"]["code"] == "nested_wait"


def test_a_set_is_the_same_input_in_every_process(project, monkeypatch):
    source = """
        def mail(to: set[str]): note("mail")

        @stopline.workflow
        async def main():
            await stopline.step(mail, set("abcdefgh"))
            die_once()
    """
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    start(project, source, KILLED)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    project.cli("resume", "r")
    assert project.ledger == ["mail"]


def test_an_exception_is_the_same_live_and_on_replay(project):
    source = """
        class Awkward(Exception):
            def __init__(self, status, body):
                super().__init__(f"status {status}")
                self.status, self.socket = status, object()

        @stopline.tool(risk="read_only")
        def fetch(): raise Awkward(503, "")
        def report(facts): note(facts)

        @stopline.workflow
        async def main():
            try:
                await fetch()
            except stopline.StepFailed as error:
                await stopline.step(report, [error.type, error.message, error.data, str(error)])
            die_once()
    """
    start(project, source, KILLED)
    project.cli("resume", "r")
    (line,) = project.ledger
    assert line.startswith("['Awkward', 'fetch raised Awkward: status 503', {'status': 503}")


def test_a_gated_tool_that_is_awaited_directly(project):
    source = """
        @stopline.tool(approval=True)
        def deploy(): note("deploy")

        @stopline.workflow
        async def main():
            await deploy()
            die_once()
    """
    assert (only_wait(start(project, source, 3))["kind"], project.ledger) == ("approval", [])
    project.cli("approve", "r", code=KILLED)
    project.cli("resume", "r")
    assert project.ledger == ["deploy"]


def test_f1_a_wait_at_any_depth(project):
    source = """
        @stopline.workflow
        async def main(depth: int = 5):
            if depth:
                return await main(depth - 1)
            await stopline.step(note, "mail")
            return await stopline.ask("Sent?")
    """
    assert start(project, source, 3)["pending"] == project.json("resume", "r", code=3)["pending"]
    assert (project.json("answer", "r", "w1", "yes")["output"], project.ledger) == ("yes", ["mail"])
    assert [step["kind"] for step in project.json("show", "r")["timeline"]].count("question") == 1


def test_f9_the_class_of_a_result_is_gone(project):
    (project.folder / "shapes.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\n")
    source = """
        from shapes import Point
        def locate() -> "Point": return Point(1)

        @stopline.workflow
        async def main():
            point = await stopline.step(locate)
            await stopline.ask("Go on?")
            return point.x
    """
    start(project, source, 3)
    project.edit("from shapes import Point", "")
    error = project.json("answer", "r", "yes", code=1)["error"]
    assert "locate" in error["message"] and "Point" in error["message"]
    project.edit(' -> "Point"', "")
    error = project.json("resume", "r", code=1)["error"]
    assert error["code"] == "recorded_value_mismatch" and "locate" in error["message"] and "Point" in error["message"]
    assert project.json("show", "r")["timeline"][0]["result"] == {"x": 1}


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("open('/no/such/file')", "FileNotFoundError"),
        ("import pydantic; pydantic.TypeAdapter(int).validate_python('x')", "ValidationError"),
        ("import urllib.error; raise urllib.error.HTTPError('u', 503, 'Busy', None, None)", "HTTPError"),
    ],
)
def test_f10_f14_a_failure_is_the_same_input_on_replay(project, statement, kind):
    source = f"""
        def fetch(): {statement}

        @stopline.workflow
        async def main():
            try:
                await stopline.step(fetch)
            except stopline.StepFailed as error:
                await stopline.step(note, repr([error.type, error.message, error.data, error.details]))
                die_once()
                raise
    """
    start(project, source, KILLED)
    project.cli("resume", "r", code=1)
    (project.folder / "app.py").unlink()
    error = project.json("why")["error"]
    assert (error["details"]["type"], "in fetch" in error["traceback"], len(project.ledger)) == (kind, True, 1)


def test_f12_an_edit_while_it_sleeps(project):
    source = """
        @stopline.workflow
        async def main():
            ticket = str(stopline.uuid())
            await stopline.step(note, ticket)
            await stopline.sleep(3600)
    """
    timer = only_wait(start(project, source, 3))
    project.edit("ticket = ", "stopline.random(); ticket = ")
    assert only_wait(project.json("resume", "r", code=3))["id"] == timer["id"]
    project.edit("note, ticket", "note, ticket + '!'")
    wait = only_wait(project.json("resume", "r", code=3))
    assert (wait["tool"], wait["arguments"]["line"]) == ("note", wait["recorded"]["arguments"]["line"] + "!")
    project.edit("note, ticket + '!'", "note, ticket")
    assert (only_wait(project.json("resume", "r", code=3))["expires_at"], len(project.ledger)) == (
        timer["expires_at"],
        1,
    )


def test_f13_another_order_after_a_crash(project):
    source = """
        async def double(n): note(n); return 2 * n

        async def after(delay, n):
            await asyncio.sleep(delay)
            return await stopline.step(double, n)

        @stopline.workflow
        async def main():
            delays = [0, 0.2, 0.4] if first_time("order") else [0.4, 0.2, 0]
            results = await asyncio.gather(*map(after, delays, [1, 2, 3]))
            die_once()
            return results
    """
    start(project, source, KILLED)
    assert (project.json("resume", "r")["output"], project.ledger) == ([2, 4, 6], ["1", "2", "3"])


def test_a_dry_run_and_a_redo(project):
    source = """
        def pay(cents): note(f"pay {cents}"); return len(open("ledger.txt").readlines())
        writer = stopline.Agent("writer", model=FunctionModel(lambda prompt: note("asked") or "text"))

        @stopline.workflow
        async def main():
            receipt = await stopline.step(pay, 5)
            await writer.run("Write", label="draft")
            1 / 0
            return [receipt, await stopline.step(pay, 6)]
    """
    start(project, source, 1)
    before = project.json("show", "r")
    assert project.json("resume", "r", "--dry-run")["would_fail"]["code"] == "workflow_failed"
    project.edit("1 / 0", "pass")
    dry = project.json("resume", "r", "--dry-run")
    assert ([step["id"] for step in dry["reused"]], [step["arguments"] for step in dry["would_run"]]) == (
        ["c1", "c2"],
        [{"cents": 6}],
    )
    assert "for draft" in project.cli("resume", "r", "--dry-run", "--redo", "call-0001").stdout
    project.edit("pay, 5", "pay, 4")
    assert project.json("resume", "r", "--dry-run")["would_wait"][0]["kind"] == "divergence"
    assert (project.json("show", "r"), project.ledger) == (before, ["pay 5", "asked"])
    project.edit("pay, 4", "pay, 5")
    assert project.json("resume", "r")["output"] == [1, 3]
    assert project.json("resume", "r", "--redo", "c1", "--redo", "r~2")["output"] == [4, 3]
    assert project.ledger == ["pay 5", "asked", "pay 6", "pay 5", "asked"]
