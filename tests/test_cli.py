"""The installed command."""

import json
import shutil

import pexpect
import pytest
from support.project import STOPLINE, Project
from support.wires import Say

SHOP = """
    def a(text: str = "") -> str: note(f"a{text}"); print("noise"); os.system("echo more noise"); return "did a"
    def b() -> str: note("b"); return "did b"

    def think(prompt):
        wish = prompt.messages[0].content
        if not prompt.is_first:
            return " and ".join(result.content for result in prompt.messages[-1].content)
        return {"one": call(a), "two": [call(a), call(b)], "twice": [call(a), call(a, text="2")], "odd": call(a, text="\\x1b[2J[red]\\u202e")}.get(wish, wish)

    agent = stopline.Agent("shop", model=FunctionModel(think), tools=[a, b])
"""


@pytest.fixture
def shop(project):
    project.write(SHOP)
    return project


def test_the_result_alone_goes_to_stdout(shop):
    waiting = shop.cli("run", "app.py:agent", "one", "--id", "ticket 7", code=3)
    assert waiting.stdout == "" and "stopline approve 'ticket 7' w1" in waiting.stderr
    done = shop.cli("approve", "ticket")
    assert (done.stdout, done.stderr) == ("did a\n", "'ticket' is run ticket 7\nnoise\nmore noise\n")


def test_the_json_document(shop):
    state = shop.json("run", "app.py", "one", "--id", "r", code=3)
    (wait,) = state.pop("pending")
    assert state == {"run_id": "r", "status": "waiting", "output": None, "error": None, "usage": state["usage"]}
    assert state["usage"].keys() == {"requests", "input_tokens", "output_tokens", "cost"}
    assert [wait[name] for name in ("id", "kind", "tool", "arguments", "run_id")] == ["w1", "approval", "a", {}, "r"]
    assert [wait[name] for name in ("label", "question", "choices", "recorded")] == [None] * 4
    state = shop.json("deny", "r", "--reason", "no", "--reviewer", "ops", code=1)
    assert (state["status"], state["pending"], state["error"]["message"]) == ("failed", [], "ops denied a: no")
    assert state["error"].keys() >= {"code", "category", "owner", "message", "fix", "location"}
    assert state["error"]["location"].keys() >= {"file", "line", "column"}


def test_f4_a_partial_answer(shop):
    shop.cli("run", "app.py", "two", "--id", "r", code=3)
    assert shop.json("approve", "r", code=2)["error"]["code"] == "invalid_usage"
    assert [wait["id"] for wait in shop.json("approve", "r", "w1", code=3)["pending"]] == ["w2"]
    again = shop.json("approve", "r", "w1", code=1)
    assert (again["status"], again["error"]["code"], shop.ledger) == ("waiting", "approval_already_resolved", [])
    assert shop.json("approve", "r", "w7", code=1)["error"]["details"] == {"pending": ["w2"]}
    assert shop.json("deny", "r", "--continue", "w2", "--reviewer", "ops")["output"] == "did a and Error: ops denied b"
    assert (shop.json("approve", "r", code=1)["error"]["code"], shop.ledger) == ("missing_pending_effect", ["a"])


def test_approving_all_and_resuming_later(shop):
    shop.cli("run", "app.py", "two", code=3)
    assert "stopline resume" in shop.cli("approve", "last", "--all", "--no-resume", code=3).stderr
    assert shop.ledger == []
    assert shop.cli("resume", "last").stdout == shop.cli("resume", "last").stdout == "did a and did b\n"


def test_runs_show_and_cancel(shop):
    assert shop.json("runs") == [] and not (shop.folder / ".stopline").exists()
    shop.cli("run", "app.py", "Hello", "--id", "first-1")
    shop.cli("run", "app.py", "one", "--id", "second-1", code=3)
    assert "second-1, first-1" in shop.json("show", "1", code=1)["error"]["message"]
    assert "Did you mean 'first-1'" in shop.cli("show", "frist-1", code=1).stderr
    assert (
        shop.json("cancel", "sec", code=130)["status"] == shop.json("resume", "sec", code=130)["status"] == "cancelled"
    )
    assert shop.json("cancel", "first")["status"] == "completed"
    assert [line.split()[:3] for line in shop.cli("runs").stdout.splitlines()[1:]] == [
        ["second-1", "cancelled", "shop"],
        ["first-1", "completed", "shop"],
    ]
    assert [(step["kind"], step["status"]) for step in shop.json("show", "last")["timeline"]] == [
        ("model", "completed"),
        ("approval", "withdrawn"),
    ]
    assert "1 model call" in shop.cli("show", "first").stdout


def test_an_error_shows_its_line(project):
    project.write("""
        def divide(n: int) -> float:
            return "é" and 1 / n

        agent = stopline.Agent("a", model=ScriptedModel(call(divide, n=0), "Done"), tools=[divide], approval="allow")
    """)
    assert project.cli("run", "app.py", "Go", "--id", "r", code=1).stderr.partition("   = evidence")[0] == (
        "error[operation_failed]: divide raised ZeroDivisionError: division by zero\n"
        "  --> app.py:26:21\n"
        "   |\n"
        '26 |     return "é" and 1 / n\n'
        "   |                    ^^^^^\n"
        "   = owner: author: whoever wrote the agent, tool or workflow\n"
        "   = help: It may have acted. Find out, mend the cause, then: stopline resolve r --result JSON | --retry | --fail\n"
    )
    project.edit("1 / n", "1 + n")
    assert project.cli("resolve", "r", "--retry").stdout == "Done\n"


def test_text_from_a_model_stays_text(shop):
    shown = shop.cli("run", "app.py", "odd", code=3).stderr + shop.cli("show", "last").stdout
    assert "\x1b" not in shown and "\u202e" not in shown and shown.count("[2J[red]") == 2


@pytest.mark.parametrize(
    ("words", "code", "exit_code"),
    [
        ([], "invalid_usage", 2),
        (["fly"], "invalid_usage", 2),
        (["resolve", "r"], "invalid_usage", 2),
        (["run", "app.py", "--input", "{oops"], "invalid_usage", 2),
        (["run", "app.py", "Go", "--budget", "joy=5"], "invalid_usage", 2),
        (["run", "app.py", "--input", '{"inptu": "x"}'], "invalid_input", 1),
        (["run", "app.py"], "missing_input", 1),
        (["run", "ap.py", "Go"], "target_not_found", 1),
        (["run", "app.py:agnet", "Go"], "target_not_found", 1),
        (["run", "no.such:agent", "Go"], "target_not_found", 1),
        (["run", "broken.py", "Go"], "target_import_failed", 1),
        (["show", "r"], "run_not_found", 1),
    ],
)
def test_mistakes(shop, words, code, exit_code):
    (shop.folder / "broken.py").write_text("def oops(:\n")
    assert shop.json(*words, code=exit_code)["error"]["code"] == code
    done = shop.cli(*words, code=exit_code)
    assert done.stdout == "" and done.stderr.startswith(f"error[{code}]") and "Traceback" not in done.stderr


def test_input_and_source_as_windows_saves_them(shop):
    source = (shop.folder / "app.py").read_text()
    (shop.folder / "app.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    assert shop.json("run", "app.py", "-", input="\ufeffcafé\r\nau lait\r\n")["output"] == "café\nau lait"
    assert shop.json("run", "app.py", "--input", '{"input": "as JSON"}')["output"] == "as JSON"


def test_the_model_and_limits_of_a_run_hold_for_its_resumes(project, provider):
    project.write('agent = stopline.Agent("a", model="openai:own", tools=[note])')
    provider.script(Say(calls=[("note", {"line": "x"})]), "Done")
    project.cli("run", "app.py", "--model", "anthropic:chosen", "Go", "--max-turns", "1", code=3)
    assert project.json("approve", "last", code=1)["error"]["code"] == "max_model_turns_exceeded"
    project.cli("resume", "last", "--max-turns", "2")
    assert [request.body["model"] for request in provider.requests] == ["chosen", "chosen"]


def test_a_run_from_a_script_is_found_from_elsewhere_and_after_a_move(tmp_path, monkeypatch):
    old, new = Project(tmp_path / "old"), Project(tmp_path / "new")
    old.write(SHOP + '\n    if __name__ == "__main__":\n        agent.run_sync("one")', "jobs/app.py")
    old.python("jobs/app.py")
    shutil.move(old.folder, new.folder)
    monkeypatch.setenv("STOPLINE_HOME", str(new.folder / ".stopline"))
    assert (Project(tmp_path).json("approve", "last")["output"], new.ledger) == ("did a", ["a"])


def test_a_target_in_a_package(project):
    project.write(SHOP, "shop/core.py")
    (project.folder / "shop/__init__.py").write_text("")
    (project.folder / "shop/front.py").write_text("from .core import agent as front")
    project.cli("run", "shop.front:front", "one", code=3)
    assert project.cli("approve", "last").stdout == "did a\n"


def test_finding_a_target_never_starts_a_run(project):
    project.write(SHOP + '\n    agent.run_sync("one")')
    project.python("app.py")
    error = project.json("approve", "last", code=1)["error"]
    assert (error["code"], error["location"]["file"].endswith("app.py"), len(project.json("runs"))) == (
        "run_during_import",
        True,
        1,
    )


def test_a_target_that_cannot_be_found_can_be_named(shop):
    shop.write(
        'import app\nfrom copy import copy\nstopline.Agent("shop", model=app.agent.model, tools=[app.a]).run_sync("one")',
        "other.py",
    )
    shop.python("other.py")
    assert "--target" in shop.json("approve", "last", code=1)["error"]["fix"]
    assert shop.cli("approve", "last", "--target", "app.py:agent").stdout == "did a\n"


@pytest.mark.parametrize(
    ("wish", "keys", "exit_code", "ledger"),
    [
        ("two", ["?", "y", "y"], 0, ["a", "b"]),
        ("twice", ["a"], 0, ["a", "a2"]),
        ("two", ["c", "y"], 0, ["b"]),
        ("two", ["n"], 1, []),
        ("two", ["y", "l"], None, []),
        ("odd", ["\x03"], 130, []),
    ],
)
def test_approval_in_place_on_a_terminal(shop, monkeypatch, wish, keys, exit_code, ledger):
    monkeypatch.setenv("TERM", "xterm")
    with pexpect.spawn(STOPLINE, ["run", "app.py", wish, "--id", "r"], encoding="utf-8", timeout=30) as terminal:
        screen = ""
        for key in keys:
            terminal.expect_exact("Approve?")
            screen += terminal.before
            terminal.send(key if key == "\x03" else key + "\n")
        if exit_code is None:
            terminal.expect_exact("Approve?")
            terminal.sendeof()
        screen += terminal.read()
    assert (terminal.exitstatus, sorted(shop.ledger)) == (3 if exit_code is None else exit_code, ledger)
    assert "✓" in screen and "\x1b[2J" not in screen
    assert (
        shop.json("show", "r")["status"] == {0: "completed", 1: "failed", None: "waiting", 130: "cancelled"}[exit_code]
    )


def test_importing_loads_nothing_heavy(project):
    modules = json.loads(
        project.python("-c", "import json, sys, stopline; print(json.dumps(list(sys.modules)))").stdout
    )
    assert not {"aiohttp", "rich", "pydantic", "genai_prices", "argparse", "openai"} & set(modules)
    assert list(project.folder.iterdir()) == []


def test_keys_typed_ahead_approve_nothing(shop):
    with pexpect.spawn(STOPLINE, ["run", "app.py", "one"], encoding="utf-8", timeout=30) as terminal:
        terminal.delaybeforesend = None
        terminal.sendline("y")
        terminal.expect_exact("Approve?")
        terminal.sendline("l")
        terminal.read()
    assert (terminal.exitstatus, shop.ledger) == (3, [])
