"""`why`, `errors`, `doctor` and `prune`."""

import shlex
import shutil
import stat
from pathlib import Path

import pytest
from support.provider import Raw

import stopline
from stopline.testing import FakeClock, ScriptedModel

NESTED = """
    PRICES = {"kettle": 1}

    @stopline.tool(risk="read_only", retries=1)
    def price(item: str) -> int:
        return PRICES[item]

    def mail(to: str) -> str:
        note(to)
        return "sent"

    model = ScriptedModel(call(mail, to="customer"), call(price, item="toaster"), "Done")
    support = stopline.Agent("support", model=model, tools=[price, mail], approval="allow")

    @stopline.workflow
    async def inner():
        return (await support.run("Price?")).output

    @stopline.workflow
    async def main():
        await stopline.step(mail, "boss")
        try:
            return await inner()
        except stopline.StoplineError as error:
            raise RuntimeError("no price") from error
"""


def follow(project, command, code=0):
    return project.cli(*shlex.split(command)[1:], code=code)


def test_why_follows_children_and_retries_to_the_root_cause(project):
    project.write(NESTED)
    project.cli("run", "app.py:main", "--id", "it's 7", code=1)
    why = project.json("why")
    assert (why["run_id"], why["status"], why["error"]["code"], why["error"]["owner"]) == (
        "it's 7",
        "failed",
        "operation_failed",
        "author",
    )
    assert why["error"]["source"] == "    return PRICES[item]" and "KeyError: 'toaster'" in why["error"]["traceback"]
    assert [(step["name"], step["tries"]) for step in why["path"]] == [
        ("main", 1),
        ("inner", 1),
        ("support", 1),
        ("price", 2),
    ]
    assert [error["code"] for error in why["led_to"]] == ["workflow_failed"]
    assert [step["arguments"] for step in why["side_effects"]["finished"]] == [{"to": "boss"}, {"to": "customer"}]
    assert "toaster" in Path(why["evidence"]["transcript"]).read_text() and "children" in why["evidence"]["call"]
    assert project.json("why", why["path"][2]["run_id"])["side_effects"]["finished"][0]["arguments"] == {
        "to": "customer"
    }

    project.edit("PRICES[item]", "PRICES.get(item, 0)")
    text = project.cli("why").stdout
    assert (
        "|     return PRICES[item]" in text and "the file has changed" in text and "stopline/runs/perform" not in text
    )
    assert (follow(project, why["next"][0]).stdout, project.ledger) == ("Done\n", ["boss", "customer"])
    assert project.json("why")["error"] is None and "operation_failed" in project.cli("why").stdout


def test_why_shows_what_is_in_doubt(project):
    project.write("""
        def pay(cents: int) -> str:
            note("pay")
            die_once()
            raise TimeoutError

        agent = stopline.Agent("a", model=ScriptedModel(call(pay, cents=5), "Done"), tools=[pay])
    """)
    project.cli("run", "app.py", "Go", "--id", "r", code=3)
    assert project.json("why")["next"] == ["stopline approve r w1", "stopline deny r w1"]
    assert "w1 approval: pay(cents=5)" in project.cli("why").stdout
    project.cli("approve", "r", code=-9)
    for status, code in (("interrupted", 1), ("failed", 1)):
        why = project.json("why")
        assert (why["status"], [step["name"] for step in why["side_effects"]["in_doubt"]]) == (status, ["pay"])
        assert "in doubt:\n  c3  pay(cents=5)" in project.cli("why").stdout
        follow(project, why["next"][1], code)
    assert follow(project, project.json("why")["next"][0].replace("JSON", "1")).stdout == "Done\n"


def test_why_names_the_command_that_helps(project, provider):
    project.write("""
        look = stopline.tool(lambda: 1, name="look", risk="read_only")
        looping = stopline.Agent("a", model=FunctionModel(lambda prompt: call(look)), tools=[look], max_turns=2)
        remote = stopline.Agent("b", model="openai:m")

        @stopline.workflow
        async def undone():
            try:
                await stopline.tool(lambda: 1 / 0, name="ship", risk="read_only")()
            finally:
                await stopline.step(note, "unbook")
    """)
    project.cli("run", "app.py:looping", "Go", "--id", "a", code=1)
    assert project.json("why")["next"] == ["stopline resume a --max-turns N"]
    provider.script(Raw({"error": {"message": "Overloaded"}}, 503), Raw({"error": {"message": "Bad key"}}, 401))
    project.cli("run", "app.py:remote", "Go", code=1)
    why = project.json("why")
    assert (why["error"]["owner"], why["path"][-1]["tries"], why["earlier"][0]["code"]) == (
        "setup",
        2,
        "provider_error",
    )
    project.cli("run", "app.py:undone", code=1)
    assert project.json("why")["raised_again_on_resume"] and "--redo c1" in project.cli("why").stdout


def test_why_writes_missing_evidence_again_and_adds_no_rows(project):
    project.write(NESTED)
    project.cli("run", "app.py:main", code=1)
    project.cli("resume", "last", code=1)

    def files():
        return {
            path: path.read_bytes()
            for folder in ("runs", "logs")
            for path in Path(".stopline", folder).rglob("*")
            if path.is_file()
        }

    before = files()
    assert any("attempts/2" in str(path) for path in before)
    for command in ("why", "show"):
        shutil.rmtree(".stopline/runs")
        project.cli(command, "last")
        project.cli(command, "last")
        assert files() == before


def test_errors_groups_by_cause_and_knows_what_was_mended(project):
    assert project.json("errors") == []
    project.write(
        NESTED
        + """
    @stopline.workflow
    async def forgiving():
        try:
            await price("mug")
        except stopline.StepFailed:
            pass

    nameless = stopline.Agent("nameless")
    """
    )
    for run_id in "abc":
        project.cli("run", "app.py:main", "--id", run_id, code=1)
    project.cli("run", "app.py:forgiving", "--id", "d")
    project.cli("run", "app.py:nameless", "Go", code=1)
    project.edit('"kettle"', '"toaster"')
    project.cli("resume", "a")
    shutil.rmtree(".stopline/logs")

    def summary(*filters):
        return [
            (group["target"], group["count"], group["open"], group["mended"], group["absorbed"])
            for group in project.json("errors", *filters)
        ]

    assert summary() == [("nameless", 1, 1, 0, 0), ("forgiving", 2, 0, 0, 2), ("main", 3, 2, 1, 0)]
    assert (
        summary("--owner", "setup")
        == summary("--code", "missing_default_model")
        == summary("--limit", "1")
        == summary()[:1]
    )
    assert summary("--open", "--cause", "operation-failed") == [("main", 2, 2, 0, 0)]
    assert summary("--run", "a", "--target", "main", "--since", "1h") == [("main", 1, 0, 1, 0)]
    assert summary("--since", "0.001s") == []
    assert "3 x operation_failed in main at app.py:" in project.cli("errors").stdout
    project.cli("errors", "--code", "operation_faild", code=2)
    project.cli("errors", "--cause", "operation_failed", code=2)


def checks(project, *words, code):
    return {check["check"]: check["status"] for check in project.json("doctor", *words, code=code)["checks"]}


def test_doctor(project, monkeypatch):
    assert checks(project, code=0)["keys"] == "warning" and not Path(".stopline").exists()
    monkeypatch.setenv("STOPLINE_MODEL", "anthropic:m")
    assert checks(project, code=1)["keys"] == "problem"
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-of-mine")
    project.write(NESTED)
    project.cli("run", "app.py:main", code=1)
    assert set(checks(project, code=0).values()) == {"ok"} and "a-key-of-mine" not in project.cli("doctor").stdout

    index = Path(".stopline/logs/errors.jsonl")
    whole = index.read_bytes()
    index.write_bytes(whole + b'{"torn":')
    Path(".stopline/store.db").chmod(0o644)
    assert checks(project, code=1).items() >= {"index": "problem", "permissions": "warning"}.items()
    assert checks(project, "--fix", code=0).items() >= {"index": "fixed", "permissions": "fixed"}.items()
    assert (index.read_bytes(), next(index.parent.glob("errors.torn*")).read_bytes()) == (whole, b'{"torn":')
    assert stat.S_IMODE(Path(".stopline/store.db").stat().st_mode) == 0o600

    with Path(".stopline/store.db").open("r+b") as store:
        store.seek(4096)
        store.write(b"\xff" * 8192)
    assert checks(project, "--fix", code=1)["store"] == "problem"


def folders():
    return sorted(path.name for path in Path(".stopline/runs").iterdir())


async def test_prune_keeps_what_can_go_on(project):
    old = FakeClock(stopline.now().replace(year=2020, day=1))
    pay = stopline.tool(lambda: 1, name="pay")
    gated = stopline.Agent("gated", model=ScriptedModel(stopline.testing.call(pay)), tools=[pay])
    hello, broken = stopline.Agent("hello", model=ScriptedModel("Hi")), stopline.Agent("broken")
    await hello.run("a marker of the old run", run_id="done", clock=old)
    await hello.run("Go", run_id="new")
    await gated.run("Go", run_id="waiting", clock=old)
    for run_id in ("failed", "../mended"):
        with pytest.raises(stopline.StoplineError):
            await broken.run("Go", run_id=run_id, clock=old)
    await broken.resume("../mended", model=hello.model, clock=old)
    assert folders() == ["%2E.%2Fmended", "failed"]

    def left():
        return sorted(row["run_id"] for row in project.json("runs"))

    project.cli("prune", "--older-than", "30", code=2)
    assert project.json("prune", "--dry-run") == {
        "removed": ["done", "../mended"],
        "kept": ["waiting", "failed"],
        "dry_run": True,
    }
    assert len(left()) == 5
    assert project.cli("prune").stdout == "done\n../mended\n"
    assert (left(), folders(), len(project.json("errors"))) == (
        ["failed", "new", "waiting"],
        ["failed"],
        1,
    )
    assert not any(
        b"a marker of the old run" in path.read_bytes()
        for path in Path(".stopline").glob("store*")
        if "claims" not in path.name
    )
    project.cli("prune", "--unfinished")
    assert (left(), project.json("errors")) == (["new"], [])


def test_prune_never_removes_a_running_run(project):
    project.write("""
        def wait():
            note("started")
            while not Path("go").exists(): time.sleep(0.01)

        agent = stopline.Agent("a", model=ScriptedModel(call(wait), "Done"), tools=[wait], approval="allow")
    """)
    running = project.start("run", "app.py", "Go", "--id", "r")
    project.wait_for("started")
    assert project.json("prune", "--older-than", "0", "--unfinished")["kept"] == ["r"]
    assert project.json("why")["status"] == "running"
    Path("go").touch()
    assert running.communicate()[0] == "Done\n"


def test_prune_and_doctor_leave_the_users_files_alone(project, monkeypatch):
    monkeypatch.setenv("STOPLINE_HOME", "h")
    monkeypatch.setenv("STOPLINE_STORE", "sqlite:///app")
    project.write('agent = stopline.Agent("a", model=ScriptedModel("Hi"))\nbroken = stopline.Agent("b")')
    for name in ("one", "two"):
        project.write("", f"h/runs/{name}/mine.py")
    project.cli("run", "app.py:agent", "Go", "--id", "one")
    project.cli("run", "app.py:broken", "Go", "--id", "two", code=1)
    mode = Path("app.py").stat().st_mode
    project.cli("doctor", "--fix")
    project.cli("prune", "--older-than", "0", "--unfinished")
    assert sorted(str(path) for path in Path("h/runs").glob("*/*")) == ["h/runs/one/mine.py", "h/runs/two/mine.py"]
    assert Path("app.py").stat().st_mode == mode


def test_a_call_in_doubt_can_be_resolved_though_a_cleanup_followed_it(project):
    project.write("""
        def pay(): note("pay"); raise TimeoutError

        @stopline.workflow
        async def main():
            try:
                return await stopline.step(pay)
            finally:
                await stopline.step(note, "cleanup")
    """)
    project.cli("run", "app.py", code=1)
    assert follow(project, project.json("why")["next"][0].replace("JSON", "7")).stdout == "7\n"
    assert project.ledger == ["pay", "cleanup"]


def test_a_bug_in_an_except_block_is_its_own_cause(project):
    project.write("""
        @stopline.workflow
        async def main():
            try:
                await stopline.tool(lambda: {}["miss"], name="cache", risk="read_only")()
            except stopline.StepFailed:
                await stopline.step(note, "fallback")
                return tpyo
    """)
    project.cli("run", "app.py", "--id", "r", code=1)
    why = project.json("why")
    assert ("NameError" in why["error"]["message"], why["next"]) == (True, ["stopline resume r"])
    assert [(group["code"], group["open"], group["absorbed"]) for group in project.json("errors")] == [
        ("workflow_failed", 1, 0),
        ("operation_failed", 0, 1),
    ]
