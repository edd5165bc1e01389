"""`inspect` and `preflight`."""

import json
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from support import fails
from support.provider import KEY

import stopline
from stopline.testing import FakeClock, ScriptedModel, call


async def test_every_public_value_can_be_shown():
    contexts, requests = [], []

    @stopline.tool(approval=stopline.Approval(when=bool, ttl=timedelta(hours=1)), risk_rule=lambda arguments: None)
    def pay(password: str, ctx: stopline.ToolContext) -> None:
        contexts.append(ctx)
        raise OSError

    def handler(request):
        requests.append(request)
        return stopline.ApprovalDecision.allow()

    @stopline.workflow
    async def flow(count: int) -> None: ...

    model = ScriptedModel(call(pay, password="hunter2"))
    settings = {"extra_headers": {"Authorization": "hunter2"}}
    agent = stopline.Agent(
        "a",
        model=model,
        tools=[pay],
        approval=handler,
        deps={"pin": "hunter2"},
        settings=settings,
        metadata={"lock": threading.Lock()},
    )
    stream = agent.stream("Go")
    run = await stream.result()
    with pytest.raises(stopline.StepFailed) as caught:
        await agent.resume(run.id, answer := run.pending[0].approve())
    circular = []
    circular.append(circular)
    with stopline.subscribe(print) as subscription:
        values = [
            agent,
            flow,
            pay,
            pay.approval,
            run,
            stream,
            run.pending[0],
            answer,
            run.usage,
            run.events[0],
            caught.value,
        ]
        values += [
            *contexts,
            *requests,
            handler(requests[0]),
            stopline.Budget(tokens=5),
            stopline.Retry(),
            stopline.ToolError("no"),
        ]
        values += [
            stopline.StoplineError("cancelled"),
            model,
            model.prompts[0],
            FakeClock(),
            subscription,
            stopline.preflight(agent, "Go"),
        ]
        values += [stopline.get_run(run.id), circular, {1: {b"\xff", float("nan"), "\ud800"}}, stopline.Agent, object()]
        views = json.dumps([stopline.inspect(value) for value in values], allow_nan=False)
    classes = {value for name in stopline.__all__ if isinstance(value := getattr(stopline, name), type)}
    assert classes <= {type(value) for value in values} and "hunter2" not in views
    assert all(isinstance(stopline.inspect(value), dict) for value in values[:-4])
    assert [step["kind"] for step in stopline.inspect(run)["timeline"]] == ["model", "decision", "approval"]
    assert stopline.inspect(agent)["tools"][0]["approval"]["ttl"] == 3600


async def test_preflight_gives_the_exact_first_request(provider, model):
    def pay(cents: int) -> None: ...

    declared = stopline.tool(pay, name="declared", idempotency="reconcile")
    agent = stopline.Agent("a", model=model, tools=[pay, declared], output=list[int], expose=["name"])
    options = {"context": {"name": "x", "account": 5}, "history": [{"role": "user", "content": "Earlier"}]}
    found = stopline.preflight(agent, "Go", **options)
    assert (provider.requests, Path(".stopline").exists()) == ([], False)
    assert [(warning.code, warning.message.split()[0]) for warning in found.warnings] == [
        ("undeclared_idempotency", "pay")
    ]
    provider.script("[1]")
    await agent.run("Go", **options)
    assert found.request == {"url": provider.url + provider.requests[0].path, "body": provider.requests[0].body}


def test_preflight_warns_of_the_set_up_and_refuses_bad_input():
    @stopline.workflow
    async def flow(count: int) -> None: ...

    agent = stopline.Agent("a", context=dict[str, int])
    assert [warning.code for warning in stopline.preflight(agent, "Go").warnings] == ["missing_default_model"]
    assert [warning.code for warning in stopline.preflight(agent, "Go", model="groq:m").warnings] == [
        "missing_provider_credentials"
    ]
    assert stopline.preflight(flow, "3").input == {"count": 3}
    for code, target, args, options in [
        ("missing_input", agent, [""], {}),
        ("invalid_context", agent, ["Go"], {"context": {"a": "b"}}),
        ("invalid_input", flow, ["x"], {}),
    ]:
        with fails(code):
            stopline.preflight(target, *args, **options)


def test_from_the_command_line(project, provider):
    project.write("""
        agent = stopline.Agent("a", model="openai:m", instructions="Use " + os.environ["OPENAI_API_KEY"], tools=[note])

        @stopline.workflow
        async def flow(count: int) -> None:
            "Count."
    """)
    assert project.json("inspect", "app.py:agent")["tools"][0]["idempotency"] == "reconcile"
    assert project.json("inspect", "app.py:flow")["parameters"]["required"] == ["count"]
    assert project.json("preflight", "app.py:agent", "Go", "--model", "anthropic:m")["request"]["body"]["messages"] == [
        {"role": "user", "content": "Go"}
    ]
    outputs = [
        project.cli(*words)
        for words in (
            ["inspect", "app.py:agent"],
            ["inspect", "app.py:flow"],
            ["preflight", "app.py:agent", "Go"],
            ["preflight", "app.py:flow", "3"],
        )
    ]
    assert "note(line)" in outputs[0].stdout and "Count." in outputs[1].stdout and "POST " in outputs[2].stdout
    assert not [done for done in outputs if KEY in done.stdout + done.stderr]
    assert (provider.requests, project.ledger, Path(".stopline").exists()) == ([], [], False)


def test_show_has_the_prompts_and_only_the_names_of_the_context(project):
    project.write('agent = stopline.Agent("a", model=ScriptedModel("Hi"), instructions="Be brief.")')
    project.cli("run", "app.py", "Go", "--input", '{"context": {"account": "A-77"}}')
    shown = project.cli("show", "last", "--prompts").stdout
    assert "instructions: Be brief." in shown and '["account"]' in shown
    assert "A-77" not in shown + project.cli("show", "last", "--json").stdout
