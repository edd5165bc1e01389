"""`repro`: the test that it writes is run by a real pytest, with no key and no store."""

import shutil
from pathlib import Path

import pytest
from support.provider import Raw
from support.wires import Say


@pytest.fixture
def reproduced(project, monkeypatch):
    def make(source, *words, code=1):
        project.write(source)
        project.cli("run", *words, "--id", 'odd "id"', code=code)

    def run_test(expected):
        if not Path("tests").exists():
            project.cli("repro", "last")
            shutil.rmtree(".stopline")
            monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        ledger = project.ledger
        output = project.python(
            "-m", "pytest", "-q", "-p", "no:asyncio", "-p", "no:cacheprovider", code=1 if expected else 0
        ).stdout
        assert (f"[{expected}]" if expected else "1 passed") in output
        assert project.ledger == ledger and not Path(".stopline").exists()
        return output

    return make, run_test


SHOP = """
    PRICES = {"kettle": 1}

    def refund(order: str, password: str) -> str:
        note("refund")
        return "refunded"

    @stopline.tool(risk="read_only")
    def price(item: str) -> int:
        return PRICES[item]

    agent = stopline.Agent("a", model="openai:m", tools=[refund, price], approval="allow")
"""
REFUND = Say(calls=[("refund", {"order": "A" * 3000, "password": "hunter2"})])


def test_a_tools_bug(project, provider, reproduced):
    make, run_test = reproduced
    provider.script(REFUND, Say(calls=[("price", {"item": "toaster"}), ("refund", {"order": "B", "password": ""})]))
    make(SHOP, "app.py", "Go")
    assert "KeyError: 'toaster'" in run_test("operation_failed")
    project.edit('"kettle"', '"toaster"')
    run_test(None)
    assert len(provider.requests) == 2
    assert not [
        path
        for path in Path("tests").glob("*.*")
        if "hunter2" in path.read_text() or str(project.folder) in path.read_text()
    ]


def test_a_tool_with_side_effects_runs_only_when_named(project, provider, reproduced):
    make, run_test = reproduced
    provider.script(REFUND)
    make(SHOP.replace('return "refunded"', "return 1 / 0"), "app.py", "Go")
    run_test("operation_failed")
    project.edit('note("refund")\n    return 1 / 0', 'return "fake"')
    run_test("operation_failed")
    (test,) = Path("tests").glob("test_*.py")
    assert "'refund' has side effects" in test.read_text()
    project.edit("live=[]", 'live=["refund"]', test)
    run_test(None)


@pytest.mark.parametrize(
    ("options", "replies", "code", "mended"),
    [
        ("output=int", ["2.5"], "invalid_result", "output=float"),
        ("max_turns=1", [REFUND], "max_model_turns_exceeded", "max_turns=2"),
        ("timeout=1.5", [REFUND, Raw(delay=4)], "turn_timeout_exceeded", "timeout=60"),
        ("max_turns=9", [REFUND, Raw(status=401)], "provider_auth_failed", None),
    ],
)
def test_failures_of_the_turn(project, provider, reproduced, options, replies, code, mended):
    make, run_test = reproduced
    provider.script(*replies)
    make(SHOP.replace('approval="allow"', f'approval="allow", {options}'), "app.py", "Go")
    run_test(code)
    if mended:
        project.edit(options, mended)
        run_test(None)


def test_a_denial(project, provider, reproduced):
    make, run_test = reproduced
    provider.script(REFUND)
    make(SHOP.replace('"allow"', '"ask"'), "app.py", "Go", code=3)
    project.cli("deny", "last", code=1)
    run_test("approval_denied")


WORKFLOW = """
    writer = stopline.Agent("writer", model=FunctionModel(lambda prompt: note("asked") or "seven"))

    def login(token: str) -> dict:
        note("login")
        return {"token": token, "at": stopline.now().isoformat()}

    def fetch(session: dict, page: int) -> int:
        note("fetch")
        return page

    @stopline.workflow
    async def main():
        session = await stopline.step(login, "a-secret-value")
        pages = await asyncio.gather(*(stopline.step(fetch, session, page) for page in (1, 2)))
        await stopline.ask("Go on?")
        count = int((await writer.run(f"Count {pages}")).output)
        await stopline.step(note, "published")
"""


def test_a_workflows_own_bug_behind_redacted_values(project, reproduced):
    make, run_test = reproduced
    make(WORKFLOW, "app.py:main", code=3)
    project.cli("answer", "last", "yes", code=1)
    assert "invalid literal for int()" in run_test("workflow_failed")
    assert "a-secret-value" not in next(Path("tests").glob("*.json")).read_text()
    project.edit("(1, 2)", "(1, 3)")
    run_test("recording_unusable")
    project.edit("(1, 3)", "(1, 2)")
    project.edit("count = int(", "count = len(")
    run_test(None)


def test_a_reading_that_needs_the_network_is_not_given_it(project, provider, reproduced):
    make, run_test = reproduced
    provider.is_strict = False
    provider.script(Raw(status=503))
    source = f"""
        import urllib.request

        @stopline.tool(risk="read_only")
        def fetch(): urllib.request.urlopen("{provider.url}", b"{{}}")

        @stopline.workflow
        async def main():
            await fetch()
    """
    make(source, "app.py")
    assert "HTTP Error 503" in run_test("operation_failed") and len(provider.requests) == 1
    project.edit("await fetch()", "await asyncio.gather(fetch(), return_exceptions=True)")
    run_test(None)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("sum(await asyncio.gather(broken(0), return_exceptions=True))", "workflow_failed"),
        ("await asyncio.wait_for(stopline.step(slow), 0.4)", "workflow_failed"),
        ("await broken(time.time())", "operation_failed"),
        ("await stopline.step(broken.function, time.time())", "operation_failed"),
        ("assert (await stopline.step(page))['is_secret'] is not True", "workflow_failed"),
    ],
)
def test_unchanged_code_never_passes(reproduced, body, code):
    make, run_test = reproduced
    source = f"""
        @stopline.tool(risk="read_only")
        def broken(at): raise OSError
        async def slow(): await asyncio.sleep(1)
        def page() -> dict[str, bool | int]: return {{"is_secret": True, "next_token": 5}}

        @stopline.workflow
        async def main():
            {body}
    """
    make(source, "app.py")
    run_test(code)
