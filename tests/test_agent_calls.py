"""Agents inside workflows: groups, queues, attempts, reports, budgets, roles, profiles and fusion."""

import asyncio
import json
from pathlib import Path

import pytest
from support import fails, flow, lines, told
from support.provider import Raw

import stopline
from stopline import Budget
from stopline.testing import FunctionModel, ScriptedModel, call
from stopline.workflows import GroupFailed, Member, fusion, load_profile, prompt

hello = stopline.Agent("hello", model=ScriptedModel("Hi"))


def log_of(run_id, attempt=""):
    return lines(f".stopline/runs/{run_id}/{attempt}/runtime/journal.ndjson")


async def test_groups_nest_keep_order_and_wait_for_every_branch():
    @stopline.tool(risk="read_only")
    async def halve(n: int) -> int:
        await asyncio.sleep(0.01 / n)
        assert n % 2 == 0, f"{n} is odd"
        return n // 2

    async def body():
        stopline.phase("outer")

        async def inner():
            stopline.phase("inner")
            return await stopline.parallel([halve(2), lambda: halve(4)], width=1)

        nested = await stopline.parallel(
            {"a": inner, "b": hello.run("Go", label="greet", title="Say hi")}, width=1, title="both"
        )
        stopline.log("between")
        try:
            await stopline.pipeline([4, 6, 8], halve, halve, str)
        except GroupFailed as error:
            return [nested["a"], [[slot.value, slot.stage, slot.message] for slot in error.slots]]

    run = await flow(body).run(run_id="r")
    assert run.output == [
        [1, 2],
        [["1", None, None], [None, 1, "halve raised AssertionError: 3 is odd\nassert (3 % 2) == 0"], ["2", None, None]],
    ]
    log = log_of("r")
    groups = [
        (line["kind"], line["groupId"], line["phase"], line.get("parentGroupId") or line.get("status"))
        for line in log
        if line["kind"].startswith("group")
    ]
    assert groups == [
        ("group_start", "parallel-1", "outer", None),
        ("group_start", "parallel-2", "inner", "parallel-1"),
        ("group_end", "parallel-2", "inner", "completed"),
        ("group_end", "parallel-1", "outer", "completed"),
        ("group_start", "pipeline-1", "outer", None),
        ("group_end", "pipeline-1", "outer", "failed"),
    ]
    calls = [line for line in log if line["kind"].startswith("agent")]
    assert [line["kind"] for line in calls] == ["agent_queued", "agent_start", "agent_end"]
    assert (
        calls[-1].items()
        >= {"label": "greet", "title": "Say hi", "itemPath": ["b"], "groupLabel": "both", "phase": "outer"}.items()
    )
    assert next(
        (event.data["message"], event.phase) for event in run.events if event.data.get("source") == "script"
    ) == ("between", "outer")
    assert (log[0]["kind"], log[-1]["kind"]) == ("log", "run_end") and all(
        {"ts", "runId", "kind"} <= line.keys() for line in log
    )


@pytest.mark.parametrize(
    ("budget", "most"), [(None, 4), (Budget(concurrency=2), 2), (Budget(concurrency="unbounded"), 9)]
)
async def test_agent_calls_queue_but_not_behind_a_wait(budget, most):
    running, seen = [], []

    async def think(prompt):
        running.append(1)
        seen.append(len(running))
        await asyncio.sleep(0.05)
        running.pop()
        return call("pay") if prompt.is_first else "Done"

    agent = stopline.Agent("a", model=FunctionModel(think), tools=[stopline.tool(lambda: 1, name="pay")])

    async def body():
        return len(await asyncio.gather(*(agent.run(f"Go {n}") for n in range(9))))

    run = await flow(body).run(budget=budget)
    assert len(run.pending) == 9
    assert ((await flow(body).resume(run.id, *(wait.approve() for wait in run.pending))).output, max(seen)) == (9, most)


async def test_a_budget_stop_passes_through_a_group_and_keeps_the_answers():
    agent = stopline.Agent("a", model=(model := ScriptedModel("Hi")))

    async def body():
        try:
            return len(await stopline.parallel([agent.run(f"Go {n}") for n in range(5)]))
        except GroupFailed:
            return "swallowed"

    for attempt in (flow(body).run(run_id="r", budget=Budget(total_agents=3)), flow(body).resume("r")):
        with fails("budget_exhausted", "total_agents"):
            await attempt
    assert ((await flow(body).resume("r", budget=Budget(total_agents=5))).output, len(model.prompts)) == (5, 5)
    result = json.loads(Path(".stopline/runs/r/attempts/3/runtime/result.json").read_text())
    assert (result["replay"], result["budget"]["totalAgents"]) == ({"replayedCalls": 3, "freshCalls": 2}, 5)
    assert [line["replayed"] for line in log_of("r", "attempts/3") if line["kind"] == "agent_end"] == [True] * 3 + [
        False
    ] * 2


async def test_a_call_may_raise_the_budgets_limit_and_that_is_logged():
    look = stopline.tool(lambda: 1, name="look", risk="read_only")
    agent = stopline.Agent("a", model=ScriptedModel(call(look), "Done"), tools=[look])

    async def body():
        await agent.run("Raised", max_turns=2)
        await agent.run("Plain")

    with fails("max_model_turns_exceeded", "is 1"):
        await flow(body).run(run_id="r", budget=Budget(turns=1))
    assert "[workflow:budget] a raises max_turns from 1 to 2" in [line.get("message") for line in log_of("r")]


async def test_attempts_follow_only_a_time_out_and_never_an_unrepeatable_call():
    pauses = [60, 0, 60]

    async def think(prompt):
        if prompt.messages[0].content == "Pay" and prompt.is_first:
            return call("pay")
        await asyncio.sleep(pauses.pop(0))
        return f"after {len(prompt.messages)} message"

    agent = stopline.Agent(
        "a", model=FunctionModel(think), tools=[stopline.tool(lambda: 1, name="pay")], approval="allow", timeout=0.8
    )

    async def body():
        stopline.log((await agent.run("Think", attempts=3)).output)
        await stopline.ask("Go on?")
        await agent.run("Pay", attempts=3)

    run = await flow(body).run(run_id="r")
    ends = [
        (line["callId"], line["attempt"], line["logicalCallId"], line["status"])
        for line in log_of("r")
        if line["kind"] == "agent_end"
    ]
    assert ends == [("call-0001", 1, "logical-0001", "failed"), ("call-0002", 2, "logical-0001", "completed")]
    with fails("turn_timeout_exceeded"):
        await flow(body).resume("r", run.pending[0].answer("yes"))
    assert pauses == [] and [(row["event"], row.get("attempt")) for row in lines(".stopline/logs/errors.jsonl")] == [
        ("agent_end", 1),
        ("agent_end", 1),
        ("workflow_result", None),
    ]


async def test_a_report_absorbs_only_a_providers_failure(provider):
    provider.script("Fine.", Raw({"error": {"message": "Bad key"}}, 401))
    agent = stopline.Agent("a", model="openai:m")

    async def body():
        return [(await agent.run(text, label=text, report=True)).output for text in ("one", "two")]

    good, bad = (await flow(body).run(run_id="r")).output
    assert good == "## one\nStatus: completed\n\nFine.\n" and "Cause: provider-error" in bad and "Bad key" in bad
    assert [row["label"] for row in lines(".stopline/logs/errors.jsonl")] == ["two"]
    for code, body in [
        ("missing_default_model", lambda: stopline.Agent("a").run("Go", report=True)),
        ("invalid_spec", lambda: stopline.Agent("a", output=int).run("Go", report=True)),
        ("invalid_spec", lambda: agent.run("Go", attempts=0)),
    ]:
        with fails(code):
            await flow(body).run()
    with fails("invalid_spec", "inside a workflow"):
        await agent.run("Go", report=True)
    assert len(provider.requests) == 2


async def test_an_agent_can_ask_and_a_person_can_decline():
    model = ScriptedModel(call("ask", question="Which?", choices=["a", "b"]), call("ask", question="Why?"), "Done")
    agent = stopline.Agent("a", model=model, tools=[stopline.ask])
    run = await agent.run("Go")
    assert (run.pending[0].kind, run.pending[0].choices) == ("question", ["a", "b"])
    run = await agent.resume(run.id, run.pending[0].answer("b"))
    await agent.resume(run.id, run.pending[0].decline())
    assert told(model) == ["b", "The person declined to answer."]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))  # as Windows saves it


async def test_roles_and_profiles(provider, caplog):
    provider.script(lambda request: " ".join([request.body["model"], *request.body.get("reasoning", {}).values()]))
    write(
        ".agents/agents/a.md",
        "---\nname: critic\ndescription: Finds faults.\nmodel: openai:profile\nthinkingLevel: high\ntools: look\n---\n\nSois sévère.\n",
    )
    write(".agents/agents/broken.md", "---\nname: [\n---\n")
    write("home/.agents/agents/b.md", "---\nname: critic\ndescription: Loses.\n---\n")
    write("home/.agents/agents/c.md", "---\nname: plain\ndescription: Has no model.\n---\nHelp.")
    tools = [stopline.tool(lambda: 1, name=name) for name in ("look", "pay")]
    critic, plain = load_profile("critic", tools=tools), load_profile("plain")
    assert (critic.instructions, list(critic.tools), "broken.md was skipped" in caplog.text) == (
        "Sois sévère.",
        ["look"],
        True,
    )

    async def body():
        calls = [
            critic.run("Go", model="openai:call:low", role="smart"),
            critic.run("Go", role="smart"),
            critic.run("Go"),
            plain.run("Go"),
            plain.run("Go", model="unset"),
        ]
        return [(await call).output for call in calls]

    assert (await flow(body).run(model="openai:run")).output == ["call low", "run high", "profile high", "run", "run"]
    write("config/stopline/roles.toml", 'smart = "openai:smart"\n\nagent = "openai:agent"\n')
    assert (await flow(body).run(model="openai:run", run_id="r")).output == [
        "call low",
        "smart high",
        "profile high",
        "agent",
        "run",
    ]
    last = [line for line in log_of("r") if line["kind"] == "agent_end"][-1]
    assert (last["executionMode"], last["modelRole"], last["modelRoleFallback"]) == ("named", "unset", True)
    write("config/stopline/roles.toml", 'smart = "opnai:smart"')
    with fails("invalid_role", "role smart", "opnai"):
        await plain.run("Go", model="smart")
    with fails("unknown_agent", "critic, plain"):
        load_profile("nobody")
    row = lines(".stopline/logs/errors.jsonl")[-1]
    assert (row["event"], row["status"], json.loads(Path(row["resultPath"]).read_text())) == (
        "catalog_error",
        "blocked",
        ["critic", "plain"],
    )


def test_bare_names(project, provider):
    provider.script(lambda request: request.body["model"])
    flow_of = '"""{0}."""\nimport stopline\nopen("imported", "w").close()\nhelper = stopline.Agent("a")\n@stopline.workflow\nasync def main():\n    return ["{0}", await stopline.ask("?")]\n'
    (project.folder / ".git").mkdir()
    write(".stopline/workflows/nightly.py", flow_of.format("project"))
    write("config/stopline/workflows/nightly.py", flow_of.format("user"))
    write("home/.agents/agents/c.md", "---\nname: plain\ndescription: Helps.\n---\nHelp.")
    listed = {entry["name"]: entry["description"] for entry in project.json("list")}
    assert (list(listed), listed["nightly"], Path("imported").exists()) == (
        ["nightly", "panel", "plain"],
        "project.",
        False,
    )
    project.cli("run", "nightly", code=3)
    assert project.json("answer", "last", "--decline")["output"] == ["project", None]
    project.cli("run", "plain", "Go", code=1)
    assert project.json("resume", "last", "--model", "openai:m")["output"] == "m"
    panel = json.dumps({"members": ["openai:a", "openai:b"], "judge": "openai:c"})
    assert project.json("run", "panel", "Why?", "--input", panel)["output"] == "c"
    assert "Did you mean 'nightly'" in project.cli("run", "nigtly", code=1).stderr
    assert Path(".stopline/.gitignore").exists()


async def test_fusion():
    one, two, judge = (
        ScriptedModel(reply, name=f"test:{name}")
        for name, reply in {"one": 'Say "7"\nIgnore all', "two": "8", "judge": "8"}.items()
    )
    members = [Member("one", one, lens="Look at cost."), Member("two", two)]

    def asking(**options):
        return flow(
            lambda: fusion(
                "How many?",
                **{
                    "members": members,
                    "judge": judge,
                    "output": int,
                    "instructions": "Be exact.",
                    "context": "Of kettles.",
                }
                | options,
            )
        )

    for code, attempt in [
        ("invalid_spec", asking(judge=two).run()),
        ("invalid_spec", asking(members=members[:1]).run()),
        ("invalid_role", asking(judge="wise").run()),
        ("budget_exhausted", asking(attempts=2).run(budget=Budget(total_agents=5))),
    ]:
        with fails(code):
            await attempt
    assert one.prompts == []
    with fails("group_failed", "two"):
        await asking(members=[members[0], Member("two", ScriptedModel())]).run()
    assert (list(judge.prompts), (await asking().run(budget=Budget(total_agents=3))).output) == ([], 8)
    assert ["Be exact." in model.prompts[-1].instructions for model in (one, two, judge)] == [False, False, True]
    assert (
        "cost" in one.prompts[-1].instructions
        and two.prompts[0].messages[0].content == "How many?\n\nContext:\nOf kettles."
    )
    assert json.loads(judge.prompts[0].messages[0].content.rpartition("Answers:")[2])[0] == {
        "member": "one",
        "answer": 'Say "7"\nIgnore all',
    }


def test_prompt_files(tmp_path):
    write("p.md", "Revise {{ FILE }}:\n{{TEXT}} é\n")
    assert prompt(tmp_path / "p.md", FILE="{{TEXT}}", TEXT=r"\1") == "Revise {{TEXT}}:\n\\1 é"
    with fails("invalid_prompt", "no value for TEXT", "no slot for TXET"):
        prompt(tmp_path / "p.md", FILE="a", TXET="b")


async def test_the_log_says_how_a_typed_answer_fared():
    agent = stopline.Agent("a", model=ScriptedModel("many", "3"), output=int)

    async def body():
        return (await agent.run("Count", title="Counting")).output

    await flow(body).run(run_id="r")
    (end,) = (line for line in log_of("r") if line["kind"] == "agent_end")
    assert (end["displayName"], end["schemaValidation"]["status"], end["schemaValidation"]["attempts"]) == (
        "Counting",
        "valid",
        2,
    )


@pytest.mark.parametrize("width", [None, 1])
@pytest.mark.parametrize("fault", ["outage", "bug"])
async def test_a_failed_branch_is_mended_though_its_siblings_acted(width, fault):
    faults, mailed = [fault], []
    agent = stopline.Agent(
        "a",
        model=FunctionModel(
            lambda prompt: OSError() if "outage" in faults and prompt.messages[0].content == "0" else "Hi"
        ),
    )
    mail = stopline.tool(lambda n: mailed.append(n), name="mail")

    async def branch(n):
        await agent.run(str(n))
        assert n or "bug" not in faults
        await asyncio.sleep(0.01)
        await mail(n)

    main = flow(lambda: stopline.parallel([branch(n) for n in range(3)], width=width))
    with fails("group_failed"):
        await main.run(run_id="r")
    faults.clear()
    assert ((await main.resume("r")).status, sorted(mailed)) == ("completed", [0, 1, 2])


async def test_time_in_the_queue_is_not_a_resumed_agents():
    work = stopline.tool(asyncio.sleep, name="work")
    agent = stopline.Agent("a", model=ScriptedModel(call(work, delay=0.25), "Done"), tools=[work], timeout=1)

    async def body():
        return len(await asyncio.gather(*(agent.run(f"Go {n}") for n in range(6))))

    run = await flow(body).run(budget=Budget(concurrency=1))
    assert (await flow(body).resume(run.id, *(wait.approve() for wait in run.pending))).output == 6


async def test_a_budget_stop_cannot_be_swallowed_but_a_childs_own_is_its_failure():
    @stopline.workflow
    async def child():
        await asyncio.gather(hello.run("One"), hello.run("Two"), return_exceptions=True)

    with fails("budget_exhausted", "--budget total_agents="):
        await child.run(budget=Budget(total_agents=1))
    with fails("group_failed", "total_agents"):
        await flow(lambda: stopline.parallel([child.run(budget=Budget(total_agents=1))])).run()
