"""The SQLite store, and the values in it."""

import asyncio
import math
import random
import sqlite3
import stat
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import pytest
from pydantic import BaseModel, Field
from support import fails, told
from support.wires import Say

import stopline
from stopline.runs.stores import schema
from stopline.runs.stores.sqlite import SqliteStore
from stopline.testing import FunctionModel, ScriptedModel, call

hello = stopline.Agent("hello", model=ScriptedModel("Hi"))


def sql(statement, path=".stopline/store.db"):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def stored_bytes():
    return sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]


def test_the_default_store_is_private_and_ignores_itself():
    hello.run_sync("Go")
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (Path(".stopline"), *Path(".stopline").glob("store*"))
    }
    assert modes.pop(".stopline") == 0o700 and set(modes.values()) == {0o600}
    assert Path(".stopline/.gitignore").read_text().startswith("*\n")


def test_the_store_can_be_moved(monkeypatch):
    monkeypatch.setenv("STOPLINE_HOME", "home")
    hello.run_sync("Go")
    monkeypatch.setenv("STOPLINE_STORE", "sqlite:///data/é #1?.db")
    hello.run_sync("Go")
    assert sorted(map(str, Path().rglob("*.db"))) == ["data/é #1?.db", "home/store.db"]


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@127.0.0.1/db",
        "sqlite:///:memory:",
        "sqlite:///junk/x.db",
        "sqlite:///junk",
        "sqlite:///other.db",
    ],
)
def test_a_store_that_cannot_be_used_is_left_alone(url):
    Path("junk").write_text("This is no database. " * 100)
    sql("CREATE TABLE mine (x)", "other.db")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with fails("store_unavailable") as caught:
        hello.run_sync("Go", store=url)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before and "hunter2" not in str(caught.value)


def test_a_newer_store_is_refused(project):
    project.write('agent = stopline.Agent("a", model=ScriptedModel("Hi"))')
    project.cli("run", "app.py", "Go")
    sql("PRAGMA user_version = 99")
    assert project.json("run", "app.py", "Go", code=1)["error"]["code"] == "unsupported_store_version"
    assert sql("SELECT count(*) FROM runs") == [(1,)]


def test_a_migration_is_all_or_nothing(project, monkeypatch):
    project.write('agent = stopline.Agent("a", model=ScriptedModel("Hi"))')
    project.cli("run", "app.py", "Go", "--id", "r")
    released, add = schema.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra"
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, (add, "NOT SQL")))
    with fails("store_unavailable"):
        stopline.get_run("r")
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, (add,)))
    assert (stopline.get_run("r").output, sql("PRAGMA user_version")) == ("Hi", [(len(released) + 1,)])


def test_a_damaged_journal_is_named():
    hello.run_sync("Go", run_id="r")
    sql("UPDATE pages SET entries = x'5b7b' WHERE number = 1")
    with fails("store_unavailable", "Page 2", "damaged"):
        hello.resume_sync("r")


def test_many_processes_make_and_share_one_store(project):
    project.write("""
        agent = stopline.Agent("a", model=ScriptedModel(call(note, line="x"), "Hi"), tools=[note], approval="allow")

        @stopline.workflow
        async def main():
            for n in range(20): await agent.run(f"Go {n}")
    """)
    processes = [project.start("run", "app.py:main") for _ in range(6)]
    assert [process.communicate()[1] for process in processes] == [""] * 6
    assert (len(project.ledger), [row["status"] for row in project.json("runs")]) == (120, ["completed"] * 6)


def test_a_full_disk_starts_no_call_and_loses_nothing(project):
    project.write("""
        import resource

        def fill() -> None:
            note("fill")
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))

        async def first() -> None: fill()
        agent = stopline.Agent("a", model=ScriptedModel(call(first), call(note, line="second"), "Done"), tools=[first, note], approval="allow")
    """)
    assert project.json("run", "app.py", "Go", code=1)["error"]["code"] == "store_unavailable"
    assert project.ledger == ["fill"]
    project.cli("resolve", "last", "--result", "null")
    assert project.ledger == ["fill", "second"]


async def test_a_locked_store_does_not_block_the_event_loop():
    await hello.run("Go")
    with closing(sqlite3.connect(".stopline/store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        running = asyncio.create_task(hello.run("Go"))
        await asyncio.sleep(0.1)
        assert not running.done()
    assert (await running).output == "Hi"


async def test_what_is_synced_and_what_is_shared(monkeypatch):
    log, commit = [], SqliteStore.commit

    def spy(store, pages, *, sync, wait):
        receipt = commit(store, pages, sync=sync, wait=wait)
        log.append(("sync" if store._writer.execute("PRAGMA synchronous").fetchone() == (2,) else "write", len(pages)))
        return receipt

    async def pay() -> None:
        log.append(("pay", 0))

    monkeypatch.setattr(SqliteStore, "commit", spy)
    agent = stopline.Agent("a", model=ScriptedModel(call(pay), "Done"), tools=[pay], approval="allow")
    await agent.run("Go")
    assert [what for what, _ in log] == ["write", "write", "write", "sync", "pay", "write", "write", "sync"]
    log.clear()
    await asyncio.gather(*(agent.run("Go") for _ in range(50)))
    assert [pages for what, pages in log if what == "sync"] == [50, 50]


async def test_f11_nul(provider, model, project):
    echo = stopline.tool(lambda text: text + "\x00!", name="echo", approval=True)
    provider.script(Say(calls=[("echo", {"text": "a\x00b"})]), "c\x00d")
    agent = stopline.Agent("a", model=model, tools=[echo])
    run = await agent.run("in\x00put")
    await agent.resume(run.id, run.pending[0].approve())
    shown = project.json("show", run.id)
    assert (shown["input"], shown["timeline"][2]["result"], shown["output"]) == (
        {"input": "in\x00put"},
        "a\x00b\x00!",
        "c\x00d",
    )
    assert "in\\u0000put" in provider.requests[1].text and "a\\u0000b\\u0000!" in provider.requests[1].text


async def test_disk_grows_with_unique_content():
    chance = random.Random(0)
    page = stopline.tool(lambda: chance.randbytes(2500).hex(), name="page", risk="read_only")
    model = FunctionModel(lambda prompt: call(page) if len(prompt.messages) < 200 else "Done")
    await stopline.Agent("a", model=model, tools=[page], max_turns=200).run(chance.randbytes(400_000).hex())
    assert len(told(model)) == 100 and (first := stored_bytes()) < 1.5 * 1_300_000
    measure = stopline.tool(lambda text, n: len(text), name="measure", risk="read_only")

    @stopline.workflow
    async def main(text: str):
        return [await measure(text, n) for n in range(100)]

    await main.run(chance.randbytes(250_000).hex())
    assert stored_bytes() - first < 1.5 * 500_000


class Aliased(BaseModel):
    from_: date = Field(alias="from")
    tags: frozenset[str]


async def round_trip(annotation, value):
    """The value as a step gets it back, live and on replay."""
    seen = []

    def echo(given):
        return given

    echo.__annotations__.update({"given": annotation, "return": annotation})
    step = stopline.tool(echo)

    async def main(given):
        seen.append(await step(given))
        await stopline.ask("Again?")

    main.__annotations__["given"] = annotation
    run = await stopline.workflow(main).run(value)
    await stopline.workflow(main).resume(run.id, run.pending[0].answer("yes"))
    return seen


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict[int, tuple[int, int]], {1: (2, 3)}),
        (Aliased, Aliased(**{"from": date(2030, 1, 1), "tags": {"b", "a"}})),
        (list[datetime | None], [datetime(2030, 1, 1, tzinfo=UTC), None]),
        (tuple[Decimal, UUID, timedelta, Path], (Decimal("1.10"), UUID(int=5), timedelta(1), Path("a/b"))),
        (float, math.inf),
        (bytes, b"\xff\x00"),
        (Any, {"z": 1, "a": 2**70, "$shared": "$shared:00"}),
        (str, "$shared:00"),
    ],
)
async def test_typed_values_survive(annotation, value):
    live, replayed = await round_trip(annotation, value)
    assert live == replayed == value and type(live) is type(value)
    assert not isinstance(value, dict) or list(replayed) == list(value)


@pytest.mark.parametrize("seed", range(30))
async def test_any_json_survives(seed):
    chance = random.Random(seed)

    def text():
        return "".join(chance.choices('a"\\\x00\n$é😀', k=chance.choice([0, 3, 3000])))

    def grow(depth):
        leaves = [
            None,
            True,
            chance.randint(-(2**66), 2**66),
            chance.uniform(-1, 1) * 10 ** chance.randint(-300, 300),
            text(),
        ]
        if depth > 3 or chance.random() < 0.3:
            return chance.choice(leaves)
        members = [grow(depth + 1) for _ in range(chance.randint(0, 3))]
        return members if chance.random() < 0.5 else {text(): member for member in members}

    value = grow(0)
    assert list(map(repr, await round_trip(Any, value))) == [repr(value)] * 2
