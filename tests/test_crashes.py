"""Real kills and real rivals. Side effects are counted in a ledger outside the journal."""

import json
import random
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from support.project import KILL_SWITCH, Project

KILLED = -9

ERRANDS = (
    KILL_SWITCH
    + """
    def work():
        time.sleep(float(os.environ.get("PACE", 0)))

    @stopline.tool(risk="read_only")
    def look() -> str:
        work()
        return "looked"

    def send(what: str) -> str:
        work(); note(what); work()
        return f"sent {what}"

    @stopline.tool(idempotency="idempotent")
    async def save(ctx: stopline.ToolContext) -> str:
        work(); note(f"key {ctx.idempotency_key}")
        return "saved"

    @stopline.tool(idempotency="unsafe_once", approval=True)
    async def pay(what: str) -> str:
        work(); note(what); work()
        return f"sent {what}"

    STEPS = [call(look), [call(send, what="a"), call(send, what="b"), call(save)], call(pay, what="c"), call(send, what="d")]

    def think(prompt):
        batches = prompt.messages[2::2]
        note(f"asked {len(batches)}"); work()
        return STEPS[len(batches)] if len(batches) < len(STEPS) else ", ".join(r.content for b in batches for r in b.content)

    agent = stopline.Agent("errands", model=FunctionModel(think), tools=[look, send, save, pay], approval="allow")

    def see_it_through():
        '''What an operator would do: approve, and look in the ledger when an outcome is unknown.'''
        note("ready")
        run = agent.run_sync("Go", run_id="r")
        while run.pending:
            wait, ledger = run.pending[0], Path("ledger.txt").read_text().splitlines()
            if wait.kind == "approval":
                answer = wait.approve()
            elif wait.arguments["what"] in ledger:
                answer = wait.resolve(result=f"sent {wait.arguments['what']}")
            else:
                answer = wait.resolve(retry=True)
            run = agent.resume_sync("r", answer)
        print(run.output)

    if __name__ == "__main__":
        see_it_through()
"""
)


def finish_and_check(project, kills):
    recorded = []
    if (project.folder / ".stopline/store.db").exists():
        shown = project.json("show", "r", code=None)
        recorded = [
            step for step in shown.get("timeline", []) if step["kind"] == "model" and step["status"] == "completed"
        ]
    before = len(project.ledger)
    assert project.python("app.py").stdout == "looked, sent a, sent b, saved, sent c, sent d\n"
    ledger = project.ledger
    assert sorted(line for line in ledger if len(line) == 1) == ["a", "b", "c", "d"]
    assert len({line for line in ledger if line.startswith("key")}) == 1
    assert [line for line in ledger[before:] if line.startswith("asked")] == [
        f"asked {n}" for n in range(len(recorded), 5)
    ]
    assert sum(line.startswith("asked") for line in ledger) <= 5 + kills


@pytest.mark.parametrize("first", [1, 2])
def test_a_kill_at_every_journal_boundary(tmp_path, monkeypatch, first):
    for boundary in range(first, 200, 2):
        with Project(tmp_path / str(boundary)) as project:
            project.write(ERRANDS)
            with monkeypatch.context() as patch:
                patch.setenv("KILL_AT", str(boundary))
                if project.python("app.py", code=None).returncode == 0:
                    break
            finish_and_check(project, kills=1)
    assert 30 < boundary < 190


@pytest.mark.parametrize("seed", range(10))
def test_kills_at_random_instants(project, monkeypatch, seed):
    chance = random.Random(seed)
    project.write(ERRANDS)
    monkeypatch.setenv("PACE", "0.01")
    for kill in range(3):
        process = project.start("app.py", program=sys.executable)
        while project.ledger.count("ready") <= kill:
            assert process.poll() in (None, 0)
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.09))
        process.kill()
        process.wait()
    finish_and_check(project, kills=3)


PAYMENT = """
    @stopline.tool(approval=True, idempotency=os.environ.get("IDEMPOTENCY", "reconcile"))
    def pay(cents: int, ctx: stopline.ToolContext) -> str:
        note(ctx.idempotency_key if "IDEMPOTENCY" in os.environ else "pay")
        if "DIE" in os.environ: die_once()
        while "HANG" in os.environ and not Path("go").exists(): time.sleep(0.01)
        return "receipt"

    relay = FunctionModel(lambda prompt: call(pay, cents=5) if prompt.is_first else prompt.messages[-1].content[0].content)
    agent = stopline.Agent("payer", model=relay, tools=[pay])
"""


@pytest.fixture
def waiting(project):
    project.write(PAYMENT)
    project.cli("run", "app.py", "Go", "--id", "r", code=3)
    return project


def test_f2_a_crash_after_the_effect(waiting, monkeypatch):
    monkeypatch.setenv("DIE", "1")
    waiting.cli("approve", "r", code=KILLED)
    assert [row["status"] for row in waiting.json("runs", "--status", "interrupted")] == ["interrupted"]
    for _ in range(2):
        (wait,) = waiting.json("resume", "r", code=3)["pending"]
        assert (wait["id"], wait["kind"], wait["code"], wait["arguments"]) == (
            "w2",
            "unknown_outcome",
            "outcome_unknown",
            {"cents": 5},
        )
    assert (waiting.json("resolve", "r", "--result", '"by hand"')["output"], waiting.ledger) == ("by hand", ["pay"])


def test_f2_an_interrupted_run_can_be_resolved_without_a_resume_first(waiting, monkeypatch):
    monkeypatch.setenv("DIE", "1")
    waiting.cli("approve", "r", code=KILLED)
    waiting.cli("resolve", "r", "--retry", "--no-resume", code=None)
    assert (waiting.json("resume", "r")["output"], waiting.ledger) == ("receipt", ["pay", "pay"])


def test_f2_a_repeatable_tool_runs_again_with_the_same_key(waiting, monkeypatch):
    monkeypatch.setenv("DIE", "1")
    monkeypatch.setenv("IDEMPOTENCY", "idempotent")
    waiting.cli("approve", "r", code=KILLED)
    waiting.cli("resume", "r")
    first, second = waiting.ledger
    assert first == second


def test_f15_several_processes_resume_at_once(waiting):
    waiting.cli("approve", "r", "--no-resume", code=3)
    processes = [waiting.start("resume", "r", "--json") for _ in range(5)]
    states = [json.loads(process.communicate()[0]) for process in processes]
    assert {state["error"]["code"] if state["error"] else state["output"] for state in states} - {"run_taken"} == {
        "receipt"
    }
    assert waiting.ledger == ["pay"]


def test_f16_a_slow_or_frozen_driver_keeps_its_claim(waiting, monkeypatch):
    monkeypatch.setenv("HANG", "1")
    driver = waiting.start("approve", "r")
    waiting.wait_for("pay")
    driver.send_signal(signal.SIGSTOP)
    for command in (["resume", "r"], ["resolve", "r", "--retry"]):
        state = waiting.json(*command, code=1)
        assert (state["status"], state["error"]["code"]) == ("running", "run_taken")
        assert f"process {driver.pid}" in state["error"]["message"]
    driver.send_signal(signal.SIGCONT)
    (waiting.folder / "go").touch()
    assert (driver.communicate()[0], waiting.ledger) == ("receipt\n", ["pay"])


def test_f16_a_driver_that_lost_its_claim_cannot_write(waiting, monkeypatch):
    monkeypatch.setenv("HANG", "1")
    stale = waiting.start("approve", "r", "--json")
    waiting.wait_for("pay")
    (waiting.folder / ".stopline/store.db-claims").unlink()
    assert waiting.json("resolve", "r", "--result", '"by hand"')["output"] == "by hand"
    (waiting.folder / "go").touch()
    assert json.loads(stale.communicate()[0])["error"]["code"] == "run_taken"
    assert (waiting.json("show", "r")["output"], waiting.ledger) == ("by hand", ["pay"])


def test_f27_a_cancel_from_another_process_survives_the_drivers_death(waiting, monkeypatch):
    monkeypatch.setenv("HANG", "1")
    driver = waiting.start("approve", "r")
    waiting.wait_for("pay")
    driver.send_signal(signal.SIGSTOP)
    canceller = waiting.start("cancel", "r")
    with closing(sqlite3.connect(".stopline/store.db")) as db:
        while not db.execute("SELECT cancel_requested FROM runs").fetchone()[0]:
            time.sleep(0.01)
    for process in (canceller, driver):
        process.kill()
        process.wait()
    state = waiting.json("resume", "r", code=130)
    assert (state["status"], state["usage"]["requests"], waiting.ledger) == ("cancelled", 1, ["pay"])
    assert "may have acted" in state["error"]["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_a_blocking_tool_finish_and_leaves_a_run_that_can_go_on(waiting, monkeypatch, number):
    monkeypatch.setenv("HANG", "1")
    driver = waiting.start("approve", "r", "--json")
    waiting.wait_for("pay")
    driver.send_signal(number)
    time.sleep(0.3)
    (waiting.folder / "go").touch()
    assert (json.loads(driver.communicate()[0])["status"], driver.returncode) == ("cancelled", 130)
    assert (waiting.json("resume", "r")["output"], waiting.ledger) == ("receipt", ["pay"])


def test_a_deadline_ends_the_command_even_if_a_tool_hangs(waiting, monkeypatch):
    monkeypatch.setenv("HANG", "1")
    assert waiting.json("approve", "r", "--timeout", "1", code=1)["error"]["code"] == "turn_timeout_exceeded"
    assert waiting.json("show", "r")["timeline"][-1]["status"] == "still_running"
