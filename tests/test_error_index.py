"""The error index, and the evidence that its rows point to."""

import asyncio
import fcntl
import json
import os
import stat
import sys
from datetime import datetime
from pathlib import Path
from uuid import UUID

import pytest
from support import fails, lines, names

import stopline
from stopline.testing import ScriptedModel, call

INDEX = Path(".stopline/logs/errors.jsonl")


def failing(message="it broke", name="shop"):
    def look():
        raise ValueError(message)

    return stopline.Agent(name, model=ScriptedModel(call(look)), tools=[stopline.tool(look, risk="read_only")])


async def failure_of(agent, **options):
    with fails("operation_failed", "look raised ValueError") as caught:
        await agent.run("a private prompt", **options)
    return caught.value


async def test_a_failed_turn_has_one_row_that_points_to_its_evidence():
    stream = failing("one\r\n\ttwo " + "x" * 2000).stream("a private prompt", run_id="r")
    events = [event async for event in stream]
    with fails("operation_failed") as caught:
        await stream.result()
    (row,) = lines(INDEX)
    paths = {name: Path(row.pop(name)) for name in ("journalPath", "resultPath", "transcriptPath")}
    assert (
        row.pop("id")
        == caught.value.trail.error_id
        == events[-1].error["error_id"]
        == str(UUID(events[-1].error["error_id"]))
    )
    assert UUID(row.pop("incidentId")) and datetime.fromisoformat(row.pop("ts")).utcoffset().total_seconds() == 0
    assert row == {
        "schema": "locus.error.v1",
        "source": "agent",
        "event": "agent_result",
        "status": "failed",
        "runId": "r",
        "code": "operation_failed",
        "owner": "author",
        "cause": "operation-failed",
        "agent": "shop",
        "label": "shop",
        "callId": "call-0001",
        "message": ("look raised ValueError: one two " + "x" * 2000)[:999] + "…",
    }
    assert all(path.is_absolute() for path in paths.values()) and str(paths["resultPath"]) in str(caught.value)
    assert "x" * 2000 in json.loads(paths["resultPath"].read_text())["reason"]
    assert [line["kind"] for line in lines(paths["transcriptPath"])] == ["input", "model", "tool"]
    assert [line["kind"] for line in lines(paths["journalPath"])] == ["log", "agent_start", "agent_end", "run_end"]
    assert [
        "a private prompt" in path.read_text() for path in (INDEX, paths["journalPath"], paths["transcriptPath"])
    ] == [False, False, True]
    assert json.loads(paths["journalPath"].with_name("result.json").read_text())["failureDiagnostic"][
        "evidencePath"
    ] == str(paths["resultPath"])
    modes = {
        (path.is_dir(), stat.S_IMODE(path.stat().st_mode))
        for path in Path(".stopline").rglob("*")
        if path.name not in (".gitignore", ".run")
    }
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_a_workflows_rows():
    broken = stopline.tool(lambda: 1 / 0, name="divide", risk="read_only")
    gated = stopline.Agent("gated", model=ScriptedModel(call("pay")), tools=[stopline.tool(lambda: 1, name="pay")])

    @stopline.workflow
    async def main(forgive: bool):
        await asyncio.gather(failing().run("Go", label="first\ntry"), gated.run("Go"), return_exceptions=True)
        if not forgive:
            await broken()

    run = await main.run(True)
    assert [(row["event"], row["status"], row["label"], row["workflow"]) for row in lines(INDEX)] == [
        ("agent_end", "failed", "first try", "main")
    ]
    run = await main.resume(run.id, run.pending[0].deny())
    assert (run.status, run.trail.error_log_path) == ("completed", str(INDEX.absolute()))
    assert ("blocked", "run-policy-blocked") in [(row["status"], row["cause"]) for row in lines(INDEX)]
    INDEX.unlink()
    run = await main.run(False)
    with fails("operation_failed"):
        await main.resume(run.id, run.pending[0].deny())
    step, whole = lines(INDEX)[-2:]
    assert (step["event"], whole["event"], step["incidentId"]) == ("error", "workflow_result", whole["incidentId"])
    assert step["id"] != whole["id"] and "ZeroDivisionError" in Path(step["resultPath"]).read_text()


async def test_what_gets_no_row_and_what_stays_cancelled():
    pay = stopline.tool(lambda: 1, name="pay")
    agent = stopline.Agent("a", model=ScriptedModel([call("nothing"), call(pay)]), tools=[pay])
    run = await agent.run("Go")
    with fails("invalid_spec"):
        await agent.run("Go", max_turns=0)
    assert not INDEX.exists() and not Path(".stopline/runs").exists()
    await stopline.cancel(run.id)
    await stopline.cancel(run.id)
    assert [(row["status"], row["cause"]) for row in lines(INDEX)] == [("cancelled", "cancelled")]


def test_each_route_to_a_failure_leaves_one_event_and_one_row(project):
    project.write("""
        def pay(): raise OSError
        agent = stopline.Agent("a", model=ScriptedModel(call(pay)), tools=[pay])
    """)

    def api(code):
        return lambda: project.python("-c", f"import asyncio\nfrom app import *\n{code}", code=1)

    def cli(*words):
        return lambda: project.cli(*words, code=1)

    retry = "agent.resume_sync('r').pending[0].resolve(retry=True)"
    project.cli("run", "app.py", "Go", "--id", "r", code=3)
    routes = [
        cli("deny", "r"),
        api("agent.resume_sync('r', agent.resume_sync('r').pending[0].approve())"),
        cli("resolve", "r", "--retry"),
    ]
    routes.append(api(f"async def main(): await agent.resume_stream('r', {retry}).result()\nasyncio.run(main())"))
    for count, route in enumerate([*routes, cli("resume", "r", "--max-turns", "1", "--budget", "runtime=0.001")], 1):
        route()
        assert names(stopline.get_run("r").events).count("turn.failed") == len(lines(INDEX)) == count


def test_sixteen_processes_across_a_rotation(project):
    project.write("""
        def look(): raise ValueError("x" * 900)
        agent = stopline.Agent("a", model=ScriptedModel(call(look)), tools=[stopline.tool(look, risk="read_only")])
        note("ready")
        while not Path("go").exists(): time.sleep(0.01)
        for _ in range(12):
            try:
                agent.run_sync("Go")
            except stopline.StoplineError as error:
                print(error.trail.error_id or error.trail.warnings)
    """)
    INDEX.parent.mkdir(parents=True)
    INDEX.write_text((json.dumps({"id": "x" * 989}) + "\n") * 900)
    processes = [project.start("app.py", program=sys.executable) for _ in range(16)]
    while len(project.ledger) < 16:
        project.wait_for("ready")
    Path("go").touch()
    printed = [line for process in processes for line in process.communicate()[0].splitlines()]
    older = INDEX.with_name("errors.1.jsonl")
    rows = lines(older)[900:] + lines(INDEX)
    assert len(printed) == 192 and all("is locked" in line for line in set(printed) - {row["id"] for row in rows})
    assert len(rows) > 150 and len({row["id"] for row in rows}) == len(rows) and older.stat().st_size <= 2**20


def torn():
    INDEX.write_text('{"half":')


def linked(make):
    Path("elsewhere").write_text("")
    make(Path("elsewhere").absolute())


def folder_linked():
    INDEX.parent.rename("moved")
    INDEX.parent.symlink_to(Path("moved").absolute())


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (torn, "is torn"),
        (INDEX.mkdir, "not a regular file"),
        (lambda: os.mkfifo(INDEX), "not a regular file"),
        (lambda: linked(INDEX.symlink_to), "is a link"),
        (lambda: linked(INDEX.hardlink_to), "is a link"),
        (folder_linked, "symbolic link"),
        (lambda: (INDEX.parent.rmdir(), INDEX.parent.touch()), "File exists"),
    ],
)
async def test_an_index_that_cannot_be_used_leaves_the_failure_intact(spoil, reason):
    INDEX.parent.mkdir(parents=True)
    spoil()
    before = INDEX.read_bytes() if INDEX.is_file() else None
    error = await failure_of(failing())
    (warning,) = error.trail.warnings
    assert warning.startswith("Error index unavailable") and reason in warning and warning in str(error)
    assert (
        error.trail.error_id is None
        and Path(error.trail.evidence_path).is_file()
        and isinstance(error.__cause__, ValueError)
    )
    assert (INDEX.read_bytes() if INDEX.is_file() else None) == before


async def test_a_locked_index_does_not_block_the_event_loop():
    INDEX.parent.mkdir(parents=True)
    with INDEX.with_name("errors.jsonl.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(4242, file=lock, flush=True)
        failure, turns = asyncio.create_task(failure_of(failing())), 0
        while not failure.done():
            await asyncio.sleep(0.01)
            turns += 1
    assert "locked by process 4242" in failure.result().trail.warnings[0] and turns > 5


async def test_a_row_that_is_too_long():
    error = await failure_of(failing(name="n" * 40_000))
    assert "the most is 32,768" in error.trail.warnings[0] and not INDEX.exists()


async def test_a_row_says_so_when_its_evidence_could_not_be_written():
    Path(".stopline").mkdir()
    Path(".stopline/runs").touch()
    error = await failure_of(failing())
    (row,) = lines(INDEX)
    assert "evidenceWarning" in row and not row.keys() & {"journalPath", "resultPath", "transcriptPath"}
    assert error.trail.warnings[0].startswith("Evidence unavailable")


async def test_a_namesake_in_another_store_gets_its_own_evidence():
    first, second = [
        await failure_of(failing(name), run_id="r", store=f"sqlite:///{name}.db") for name in ("one", "two")
    ]
    assert (
        "one" in Path(first.trail.evidence_path).read_text() and "two" in Path(second.trail.evidence_path).read_text()
    )


@pytest.mark.parametrize("room", [0, 3_000_100], ids=["everything", "the index alone"])
@pytest.mark.parametrize("target", ["agent", "main"])
def test_a_full_disk_leaves_the_failure_intact(project, room, target):
    project.write(f"""
        import resource

        def save():
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room} // 3, -1))
            raise ValueError("the real fault")

        agent = stopline.Agent("a", model=ScriptedModel(call(save)), tools=[save], approval="allow")

        @stopline.workflow
        async def main(text: str): await stopline.step(save)
    """)
    INDEX.parent.mkdir(parents=True)
    INDEX.write_text(before := (json.dumps({"id": "x" * 989}) + "\n") * 1000)
    error = project.json("run", f"app.py:{target}", "Go", code=1)["error"]
    assert (error["code"], error["message"], error["error_id"]) == (
        "operation_failed",
        "save raised ValueError: the real fault",
        None,
    )
    assert (
        any(warning.startswith("Error index unavailable") for warning in error["warnings"])
        and INDEX.read_text() == before
    )
    assert any("journal does not have this failure" in warning for warning in error["warnings"]) == (not room)
