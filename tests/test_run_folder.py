"""A workflow's outcome, its folder, its artifacts, and the places where its agents work."""

import asyncio
import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pexpect
import pytest
from support import fails, flow, lines
from support.project import STOPLINE

import stopline
from stopline.testing import ScriptedModel, call
from stopline.workflows import ArtifactRef, import_artifact, publish, publish_file, read_artifact, workspace, worktree

RUNS = Path(".stopline/runs")


def result_of(folder):
    return json.loads((RUNS / folder / "runtime/result.json").read_text())


def jq(*words):
    return [
        json.loads(line)
        for line in subprocess.run(["jq", "-c", *words], capture_output=True, check=True).stdout.splitlines()
    ]


VERDICTS = """
    broken = stopline.Agent("broken", model=ScriptedModel(""))

    @stopline.workflow
    async def verdict(): return {"ok": False, "why": "tests fail"}

    @stopline.workflow
    async def parent(): return [await verdict()]

    @stopline.workflow
    async def forgiving():
        stopline.phase("trying")
        await stopline.parallel([broken.run("Go", report=True, label="first"), stopline.step(note, "x")], title="both")
        await asyncio.gather(stopline.step(int, "x"), return_exceptions=True)
"""


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_outcomes_and_the_jq_filters(project):
    project.write(VERDICTS)
    state = project.json("run", "app.py:verdict", "--id", "no", code=4)
    assert (state["status"], state["error"], state["output"]["why"]) == ("completed", None, "tests fail")
    assert result_of("no")["ok"] is False and not result_of("no").keys() & {"error", "failureDiagnostic"}
    project.cli("run", "app.py:parent")
    assert not Path(".stopline/logs/errors.jsonl").exists()

    assert "errors.jsonl" in project.cli("run", "app.py:forgiving", "--id", "ID").stderr
    rows = jq('select(.runId=="ID")', ".stopline/logs/errors.jsonl")
    assert [(row["event"], row["cause"], row["phase"]) for row in rows] == [
        ("agent_end", "empty-answer", "trying"),
        ("error", "operation-failed", "trying"),
    ]
    found = jq('select((.kind=="agent_end" and .status!="completed") or .kind=="error")', rows[0]["journalPath"])
    assert [(line["label"], line["resultArtifact"]) for line in found] == [
        (row["label"], row["resultPath"]) for row in rows
    ]


def test_the_folder_is_written_as_the_run_goes_and_old_evidence_stays(project):
    project.write("""
        writer = stopline.Agent("writer", model=ScriptedModel("the answer"))

        @stopline.workflow
        async def child(): return (await writer.run("the prompt")).output

        @stopline.workflow
        async def main():
            text = await child()
            stopline.workflows.publish("draft.md", text)
            await stopline.step(time.sleep, 0.3)
            die_once()
            return text
    """)
    project.cli("run", "app.py:main", "--id", "r", code=-9)
    runtime, child = RUNS / "r/runtime", RUNS / "r/children/r~1/runtime"
    assert not (runtime / "result.json").exists() and result_of("r/children/r~1")["lineage"]["parentRunId"] == "r"
    assert (
        "the prompt" in next(child.glob("artifacts/transcripts/*/*")).read_text()
        and "the " not in (child / "journal.ndjson").read_text()
    )
    (script,) = runtime.glob("script-*")
    assert script.read_bytes() == Path("app.py").read_bytes() and not script.stat().st_mode & 0o200
    before = {path: path.read_bytes() for path in RUNS.rglob("*") if path.is_file()}

    project.cli("resume", "r")
    result, outputs = result_of("r/attempts/2"), RUNS / "r/attempts/2/outputs"
    assert (result["replay"], result["scriptIdentity"]["scriptSha256"]) == (
        {"replayedCalls": 2, "freshCalls": 0},
        hashlib.sha256(script.read_bytes()).hexdigest(),
    )
    assert [(outputs / name).read_text() for name in ("draft.md", "workflow-result.md")] == ["the answer"] * 2
    assert "| totalAgents | 10000 | 1 |" in (outputs / "README.md").read_text()
    assert any(
        "[workflow:child-skip]" in line.get("message", "") for line in lines(outputs.parent / "runtime/journal.ndjson")
    )
    assert {path: path.read_bytes() for path in before} == before


async def test_artifacts():
    @stopline.workflow
    async def first(is_ok: bool) -> dict[str, bool | list[ArtifactRef]]:
        answer = (await stopline.Agent("a", model=ScriptedModel("the answer")).run("Go")).artifact
        references = [publish("README.md", "mine"), publish("plan.md", "é\r\n", primary=True), answer]
        (workspace() / "out.csv").write_text("a,b")
        publish_file("out.csv")
        await stopline.ask("Good?", artifacts=references[1:2])
        return {"ok": is_ok, "references": references}

    async def made(is_ok):
        run = await first.run(is_ok, run_id=f"first-{is_ok}")
        assert run.pending[0].artifacts[0]["name"] == "plan.md"
        return (await first.resume(run.id, run.pending[0].answer("yes"))).output["references"]

    @stopline.workflow
    async def second(reference: ArtifactRef) -> str:
        return import_artifact(reference)

    references = await made(True)
    assert [read_artifact(reference) for reference in references] == ["mine", "é\r\n", "the answer"]
    index = json.loads((RUNS / "first-True/runtime/artifacts/index.json").read_text())["artifacts"]
    assert [entry["kind"] for entry in index] == ["answer", "published", "primary"]
    for entry in index:
        assert (
            hashlib.sha256((RUNS / "first-True/runtime/artifacts" / entry["relativePath"]).read_bytes()).hexdigest()
            == entry["sha256"]
        )
    assert (
        result_of("first-True")["primaryFile"]["size"] == 3 and len(list((RUNS / "first-True/outputs").iterdir())) == 3
    )
    assert (await second.run(references[1])).output == "é\r\n"
    for reference in (msgspec.structs.replace(references[1], sha256="0" * 64), (await made(False))[0]):
        with fails("invalid_artifact"):
            await second.run(reference)

    async def escape():
        Path("secret").write_text("x")
        (workspace() / "link").symlink_to(Path("secret").absolute())
        publish_file("link")

    with fails("invalid_artifact", "outside the workspace"):
        await flow(escape).run()


def scribbler(text="x"):
    def scribble(ctx: stopline.ToolContext) -> str:
        if text:
            (ctx.workspace / "notes.txt").write_text(text)
        return str(ctx.workspace)

    return stopline.Agent("scribbler", model=ScriptedModel(call(scribble), "Done"), tools=[scribble], approval="allow")


async def test_a_workspace_serves_one_run_at_a_time():
    agent, started, release = scribbler(), asyncio.Event(), asyncio.Event()

    async def body():
        await agent.run("Go")
        started.set()
        await release.wait()

    running = asyncio.create_task(flow(body).run(workspace="work"))
    await started.wait()
    with fails("workspace_allocation", "Another run"):
        await flow(body).run(workspace="./work/", run_id="second")
    release.set()
    await running
    assert (await flow(body).resume("second")).status == "completed"
    assert Path("work/notes.txt").exists() and str(Path("work").absolute()) in agent.model.prompts[0].instructions


def git(*words, folder="."):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *words], cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def repository():
    if not shutil.which("git"):
        pytest.skip("needs git")
    git("init")
    Path("file.txt").write_text("one")
    git("add", ".")
    git("commit", "-m", "One")


async def test_worktrees_with_changes_are_kept_and_never_merged(repository, project):
    def version(text):
        async def body():
            await asyncio.gather(scribbler("").run("Look", worktree=True), scribbler().run(text, worktree=True))
            await stopline.ask("More?")

        return flow(body)

    run = await version("Write").run(run_id="r")
    assert (await version("Write again").resume("r")).pending[0].kind == "divergence"
    run = await version("Write").resume("r")
    await version("Write").resume("r", run.pending[0].answer("no"))
    (kept,) = (RUNS / "r/runtime/worktrees").iterdir()
    assert sorted(path.name for path in kept.iterdir()) == [".git", "file.txt", "notes.txt"]
    assert (git("status", "--porcelain"), len(git("worktree", "list").splitlines())) == ("", 2)
    assert project.json("prune", "--older-than", "0")["kept"] == ["r"]


@pytest.mark.parametrize("meddling", ["", "has moved", "main checkout changed"])
async def test_a_shared_worktree_has_to_stay_as_it_was(repository, meddling):
    async def body():
        tree = await worktree()
        await scribbler().run("One", worktree=tree)
        await scribbler("").run("Two", worktree=tree)
        if meddling == "has moved":
            git("commit", "--allow-empty", "-m", "Two", folder=tree.path)
        elif meddling:
            Path("file.txt").write_text("two")
        return (tree.path / "notes.txt").read_text()

    if meddling:
        with fails("worktree_failed", meddling):
            await flow(body).run()
    else:
        assert (await flow(body).run()).output == "x"
    assert len(git("worktree", "list").splitlines()) == 2


def test_a_terminal_shows_phases_and_calls(project, monkeypatch):
    project.write(VERDICTS)
    monkeypatch.setenv("TERM", "xterm")
    screen, code = pexpect.run(f"{STOPLINE} run app.py:forgiving", encoding="utf-8", withexitstatus=True)
    assert code == 0 and all(text in screen for text in ("trying / both", "✗", "first", 'note(line="x")'))


def test_the_skills_install_and_name_only_real_commands(project):
    paths = [Path(path) for path in project.json("skills", "install")]
    assert [path.parent.name for path in paths] == ["stopline-authoring", "stopline-operating"]
    for path in paths:
        assert f"---\nname: {path.parent.name}\ndescription: " in path.read_text()
        for command in set(re.findall(r"(?:^ *|`)stopline (\w+)", path.read_text(), re.M)):
            project.cli(command, "--help")
    paths[0].write_text("mine")
    project.cli("skills", "install", code=1)
    assert paths[0].read_text() == "mine"
