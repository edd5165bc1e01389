"""Random workflows, killed with SIGKILL at random journal boundaries, end as an unbroken run does."""

import json
import random

import pytest
from support.project import KILL_SWITCH, Project

PROGRAM = (
    KILL_SWITCH
    + """
    import json, random

    TREE = json.loads(Path("tree.json").read_text())
    WINNERS = json.loads(os.environ.get("WINNERS", "null"))

    async def dawdle():
        await asyncio.sleep(random.choice([0, 0, 0.001, 0.003]))

    @stopline.tool(risk="read_only")
    async def read(path: str) -> str:
        await dawdle()
        return f"read {path}"

    @stopline.tool
    async def act(line: str) -> str:
        await dawdle(); note(line); await dawdle()
        return f"did {line}"

    @stopline.tool(idempotency="idempotent")
    async def fail(path: str) -> None:
        await dawdle()
        raise OSError(path)

    @stopline.tool(idempotency="idempotent")
    async def nest(members: list, path: str) -> list:
        return await walk(["sequence", members], path)

    @stopline.workflow
    async def child(members: list, path: str) -> list:
        return await walk(["gather", members], path)

    relay = FunctionModel(lambda p: call(act, line=p.messages[0].content) if p.is_first else p.messages[-1].content[0].content)
    agent = stopline.Agent("agent", model=relay, tools=[act])

    async def race(branches, path):
        if WINNERS is not None:  # the unbroken run makes the choices that the broken one made
            first = await branches[(winner := WINNERS[path])]()
            await act(f"{path} won by {winner}")
            return [winner, [first if n == winner else await branch() for n, branch in enumerate(branches)]]
        tasks = [asyncio.create_task(branch()) for branch in branches]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await act(f"{path} won by {(winner := min(map(tasks.index, done)))}")
        return [winner, await asyncio.gather(*tasks)]

    async def walk(node, path):
        kind, members = node
        branches = [lambda n=n, member=member: walk(member, f"{path}.{n}") for n, member in enumerate(members)]
        match kind:
            case "sequence": return [await branch() for branch in branches]
            case "gather": return await asyncio.gather(*(branch() for branch in branches))
            case "parallel": return await stopline.parallel(branches, width=2)
            case "race": return await race(branches, path)
            case "child": return await child(members, path)
            case "nest": return await nest(members, path)
            case "read": return await read(path)
            case "act": return await act(path)
            case "agent": return (await agent.run(path)).output
            case "ask": return await stopline.ask(path)
            case "sleep": return await stopline.sleep(0.001)
        try:
            await fail(path)
        except stopline.StepFailed as error:
            return await act(error.message)

    @stopline.workflow
    async def main() -> list:
        return await walk(TREE, "root")

    def respond(wait):
        if wait.kind != "unknown_outcome":
            return {"approval": wait.approve, "question": lambda: wait.answer(f"yes to {wait.question}")}[wait.kind]()
        line = wait.arguments["line"]
        has_acted = Path("ledger.txt").exists() and line in Path("ledger.txt").read_text().splitlines()
        return wait.resolve(result=f"did {line}") if has_acted else wait.resolve(retry=True)

    run = main.run_sync(run_id="r")
    while run.pending:
        run = main.resume_sync("r", *map(respond, run.pending[: random.randint(1, 3)]))
    print(json.dumps(run.output))
"""
)


def grow(chance, depth):
    if depth == 3 or (depth and chance.random() < 0.2):
        return [chance.choice(["read", "act", "act", "agent", "ask", "fail", "sleep"]), []]
    kind = chance.choice(["sequence", "gather", "parallel", "race", "race", "child", "nest"])
    return [kind, [grow(chance, depth + 1) for _ in range(chance.randint(2, 3))]]


@pytest.mark.parametrize("seed", range(12))
def test_a_killed_workflow_ends_as_an_unbroken_one(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    tree, broken, unbroken = grow(chance, 0), Project(tmp_path / "broken"), Project(tmp_path / "unbroken")
    for project in (broken, unbroken):
        project.write(PROGRAM)
        (project.folder / "tree.json").write_text(json.dumps(tree))
    kills = 0
    while kills < 6:
        monkeypatch.setenv("KILL_AT", str(chance.randint(1, 16)))
        if (done := broken.python("app.py", code=None)).returncode == 0:
            break
        assert done.returncode == -9, done.stderr
        kills += 1
    monkeypatch.delenv("KILL_AT")
    output = broken.python("app.py").stdout
    winners = dict(line.split(" won by ") for line in broken.ledger if " won by " in line)
    monkeypatch.setenv("WINNERS", json.dumps({path: int(winner) for path, winner in winners.items()}))
    assert output == unbroken.python("app.py").stdout
    assert kills and sorted(broken.ledger) == sorted(unbroken.ledger) == sorted(set(broken.ledger))
