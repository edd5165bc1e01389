"""Every code in the catalog is provoked through the command, and what it prints is compared with a snapshot.

After changing a message, write the snapshots again with UPDATE_SNAPSHOTS=1, and read the diff.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import dedent

import pytest
from support.provider import Raw
from support.wires import Say

from stopline.diagnose.explain import as_page
from stopline.errors.catalog import CATALOG
from stopline.errors.examples import EXAMPLES, PRELUDE

ROOT = Path(__file__).parent.parent
SNAPSHOTS = ROOT / "tests" / "snapshots"
RUN = ["run", "app.py:app", "Go", "--id", "r"]


@dataclass
class Case:
    source: str
    steps: list = field(default_factory=lambda: [RUN])
    """Each is a command's words, or ("edit", old, new), or ("python", code). The last one's stderr is the message."""
    reply: object = "Hi"


def agent(options="", *replies, tool="def pay(cents: int = 5): return 'paid'", steps=None):
    script = ", ".join(replies or ["call(pay)", "'Done'"])
    return Case(
        f"{dedent(tool)}\napp = stopline.Agent('shop', model=ScriptedModel({script}), tools=[pay], {options})",
        steps or [RUN],
    )


def flow(body, above="def pay(cents: int = 5): return 'paid'", steps=None):
    return Case(f"{dedent(above)}\n@stopline.workflow\nasync def app(text: str):\n    {body}", steps or [RUN])


def remote(reply, *words, options=""):
    return Case(f"app = stopline.Agent('shop', model='openai:test-model', {options})", [[*RUN, *words]], reply)


def python(code):
    """Prints the error that a call of the Python API raises."""
    wrapped = f"import stopline, sys\nfrom app import *\nfrom stopline.errors.render import render\ntry:\n    {code}\nexcept stopline.StoplineError as error:\n    print(render(error), file=sys.stderr)"
    return ("python", wrapped)


def sql(statement):
    return (
        "python",
        f"import sqlite3; sqlite3.connect('.stopline/store.db', isolation_level=None).execute({statement!r})",
    )


ALLOW = "approval='allow'"
RAISES = "def pay(cents: int = 5): raise TimeoutError('no answer from the bank')"
PROFILE = "from stopline.workflows import load_profile\nos.makedirs('.agents/agents')\nPath('.agents/agents/reviewer.md').write_text('---\\nname: reviewer\\n{}\\n---')"
ASK = "await stopline.ask('Go on?')"

CASES = {
    "invalid_spec": agent("instuctions='Be kind.'"),
    "invalid_schema": agent("output=asyncio.Lock"),
    "missing_default_model": Case("app = stopline.Agent('shop')"),
    "operation_policy_violation": agent(tool="@stopline.tool(idempotency='unsafe_once')\ndef pay(): ..."),
    "duplicate_operation": Case("def pay(): ...\nother = stopline.tool(print, name='pay')\napp = stopline.Agent('shop', tools=[pay, pay])"),
    "invalid_operation_handler": agent(tool="def pay(*amounts): ..."),
    "missing_step_key": flow("await stopline.step(lambda: text)"),
    "target_not_found": Case("agent = stopline.Agent('shop')"),
    "target_import_failed": Case("PRICES = {}['kettle']"),
    "run_during_import": Case("app = stopline.Agent('shop')\napp.run_sync('Go')"),
    "undeclared_idempotency": agent(steps=[["preflight", "app.py", "Go"]]),
    "missing_dependency": Case("", [python("sys.modules['opentelemetry'] = None; stopline.instrument()")]),
    "invalid_usage": Case("", [["resolve", "r"]]),
    "missing_input": agent(steps=[["run", "app.py", " ", "--id", "r"]]),
    "invalid_input": flow("pass", steps=[["run", "app.py", "--input", '{"text": 5}']]),
    "invalid_context": agent("context=dict[str, int]", steps=[[*RUN, "--input", '{"context": {"account": "mine"}}']]),
    "missing_deps": agent(tool="def pay(ctx: stopline.ToolContext): ...", steps=[python("app.run_sync('Go', run_id='r', deps=1)"), ["approve", "r"]]),
    "missing_provider_credentials": Case("del os.environ['OPENAI_API_KEY']\napp = stopline.Agent('shop', model='openai:test-model')"),
    "provider_auth_failed": remote(Raw({"error": {"message": "Incorrect API key"}}, 401)),
    "model_not_found": remote(Raw({"error": {"code": "model_not_found", "message": "It does not exist"}}, 404)),
    "provider_unreachable": remote(Raw("data: {}\n\n", cut=True)),
    "rate_limited": remote(Raw({"error": {"message": "Slow down"}}, 429, {"retry-after": "900"})),
    "provider_error": remote(Raw({"error": {"message": "Something broke"}}, 500)),
    "context_window_exceeded": remote(Raw({"error": {"message": "The prompt is too long"}}, 400)),
    "output_truncated": remote(Say("Well", end="length")),
    "content_filtered": remote(Say("Well", end="filter")),
    "empty_llm_response": remote(Say()),
    "invalid_capability_result": agent(ALLOW, "call(pay)"),
    "setting_unsupported": remote("Hi", options="settings={'seed': 1}"),
    "invalid_result": agent("output=list[int]", "[1, 'two']", "[1, 'zwei']"),
    "max_model_turns_exceeded": agent(f"{ALLOW}, max_turns=1"),
    "max_tool_calls_exceeded": agent("max_tool_calls=0"),
    "turn_timeout_exceeded": agent(f"{ALLOW}, timeout=0.5", tool="async def pay(): await asyncio.sleep(60)"),
    "budget_exhausted": agent(ALLOW, steps=[[*RUN, "--budget", "tokens=1"]]),
    "unknown_price": remote("Hi", "--budget", "cost=1"),
    "timeout": agent(ALLOW, tool="@stopline.tool(timeout=0.05)\nasync def pay(): await asyncio.sleep(60)"),
    "cancelled": agent(steps=[RUN, ["cancel", "r"], ["resume", "r"]]),
    "unknown_operation": agent("", *["call('refund')"] * 3),
    "invalid_operation_arguments": flow("await stopline.step(pay, 'lots')"),
    "invalid_output": agent(ALLOW, tool="def pay() -> int: return 'paid'"),
    "operation_failed": agent(ALLOW, tool=RAISES),
    "tool_refused": flow("await stopline.step(pay)", "def pay(): raise stopline.ToolError('The card has expired.')"),
    "outcome_unknown": agent(ALLOW, tool=RAISES, steps=[RUN, ["resume", "r"]]),
    "unsafe_once_incomplete_effect": agent(tool="@stopline.tool(idempotency='unsafe_once', approval=True)\ndef pay(): os._exit(9)", steps=[RUN, ["approve", "r"], ["resume", "r"]]),
    "approval_denied": agent(steps=[RUN, ["deny", "r", "--reason", "too much", "--reviewer", "ops"]]),
    "approval_interrupt_mismatch": agent(steps=[RUN, ["approve", "r", "w2"]]),
    "approval_expired": agent(tool="@stopline.tool(approval=stopline.Approval(ttl=0.05))\ndef pay(): ...", steps=[RUN, ("python", "import time; time.sleep(0.05)"), ["approve", "r"]]),
    "approval_already_resolved": agent(steps=[RUN, ["approve", "r", "--reviewer", "ops"], ["deny", "r", "w1"]]),
    "missing_approval_response": agent(steps=[RUN, python("app.resume_sync('r', None)")]),
    "invalid_approval_response": flow("await stopline.ask('Go on?', choices=['yes', 'no'])", steps=[RUN, ["answer", "r", "maybe"]]),
    "invalid_approval_decision": agent("approval=lambda request: 'allow'"),
    "approval_arguments_changed": flow("await pay(5)", "@stopline.tool(approval=True)\ndef pay(cents): ...", [RUN, ("edit", "pay(5)", "pay(6)"), ["approve", "r"]]),
    "workflow_failed": flow("return int(text)"),
    "unjournaled_effect": flow("Path('report.txt').write_text(text)"),
    "step_not_awaited": flow("pay()", "@stopline.tool\ndef pay(): ..."),
    "group_failed": flow("await stopline.pipeline(['1', 'two'], int, str, title='count')"),
    "unknown_agent": flow("load_profile('reveiwer')", PROFILE.format("description: Reviews.")),
    "invalid_profile": Case(PROFILE.format("model: openai:m") + "\nfrom stopline.agents.catalog import profiles; profiles()", [python("pass")]),
    "invalid_role": flow("await helper.run(text, role='reviewer', require_role=True)", "helper = stopline.Agent('helper')"),
    "invalid_prompt": flow("prompt('review.md', FLIE=text)", "from stopline.workflows import prompt\nPath('review.md').write_text('Review {{FILE}}.')"),
    "invalid_artifact": flow("stopline.workflows.publish('../notes.md', text)"),
    "workspace_allocation": flow("pass", steps=[python("app.run_sync('Go', workspace='/')")]),
    "worktree_failed": flow("await stopline.workflows.worktree()", "os.environ['PATH'] = ''"),
    "call_not_found": agent(steps=[RUN, ["resume", "r", "--redo", "c9"]]),
    "question_timed_out": flow("await stopline.ask('Go on?', timeout=0.5)", steps=[RUN, ("python", "import time; time.sleep(0.5)"), ["resume", "r"]]),
    "outside_run": Case("stopline.step(print)"),
    "blocking_call": flow("helper.run_sync(text)", "helper = stopline.Agent('helper')"),
    "nested_wait": flow("await stopline.step(pay)", f"async def pay(): {ASK}"),
    "run_not_found": agent(steps=[["run", "app.py", "Go", "--id", "ticket-7"], ["why", "tiket-7"]]),
    "run_taken": agent(ALLOW, tool="import subprocess, sys\ndef pay(): subprocess.run([sys.executable, '-m', 'stopline', 'resume', 'r'])"),
    "output_not_ready": agent(steps=[python("app.run_sync('Go', run_id='r').output")]),
    "run_conflict": agent(steps=[RUN, ["run", "app.py", "Stop", "--id", "r"]]),
    "missing_pending_effect": agent(ALLOW, steps=[RUN, ["approve", "r"]]),
    "replay_diverged": flow(f"await stopline.step(pay, 4200); {ASK}", steps=[RUN, ("edit", "4200", "4250"), ["resume", "r"]]),
    "recorded_value_mismatch": flow(f"await stopline.step(pay); {ASK}", steps=[RUN, ("edit", "= 5):", "= 5) -> int:"), ["resume", "r"]]),
    "non_serializable_snapshot_value": flow("await stopline.step(pay)", "def pay(): return {'receipt': asyncio.Lock()}"),
    "store_unavailable": agent(steps=[("python", "open('.stopline', 'w').close()"), RUN]),
    "unsupported_store_version": agent(steps=[RUN, sql("PRAGMA user_version = 99"), ["runs"]]),
    "error_index_unavailable": flow("1 / 0", steps=[["run", "app.py", "Go"], ("python", "print(end='{', file=open('.stopline/logs/errors.jsonl', 'a'))"), RUN]),
    "evidence_unavailable": flow("1 / 0", "os.makedirs('.stopline', exist_ok=True); Path('.stopline/runs').touch()"),
    "nothing_to_reproduce": agent(ALLOW, steps=[RUN, ["repro", "r"]]),
    "recording_unusable": Case("", [python("from stopline.testing import reproduce; reproduce('app.py', target='app.py')")]),
    "file_not_written": flow("1 / 0", steps=[RUN, ["repro", "r"], ["repro", "r"]]),
    "internal_error": Case("import stopline.agents.turn\nstopline.agents.turn.model_key = None\napp = stopline.Agent('shop', model=ScriptedModel())"),
}  # fmt: skip


def test_every_code_has_a_case_and_a_snapshot():
    assert CASES.keys() == CATALOG.keys() == {path.stem for path in SNAPSHOTS.iterdir()}


def test_the_source_raises_no_code_that_the_catalog_lacks():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    raised = set(re.findall(r'(?:StoplineError|_fault|_warn)\(\s*"(\w+)"', source))
    assert len(raised) > 50 and raised <= CATALOG.keys()


@pytest.mark.parametrize("code", CASES)
def test_the_message(code, project, provider):
    case = CASES[code]
    provider.script(case.reply)
    header = "import asyncio, os\nfrom pathlib import Path\nimport stopline\nfrom stopline.testing import ScriptedModel, call\n"
    Path("app.py").write_text(f"{header}\n{case.source}\n")
    for step in case.steps:
        if step[0] == "edit":
            project.edit(*step[1:])
        else:
            shown = (project.python("-c", step[1]) if step[0] == "python" else project.cli(*step, code=None)).stderr
    shown = shown.replace(str(project.folder), "PROJECT").replace(provider.url, "http://SERVER")
    shown = re.sub(r"(?s)^Traceback.*?(?=error\[)", "TRACEBACK\n", shown)
    shown = re.sub(r"(?s)  ?--> /\S+/stopline/.*?(?= += owner)", "", shown)
    for varying, name in {r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "TIME", r"process \d+ on \S+": "PROCESS"}.items():
        shown = re.sub(varying, name, shown)
    assert code in shown
    snapshot = SNAPSHOTS / f"{code}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(shown)
    assert shown == snapshot.read_text()


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_examples_are_true(code, project):
    explained = project.json("explain", code)
    assert explained["failing"].startswith(PRELUDE)
    assert f"[{code}]" in project.python("-c", explained["failing"], code=1).stderr
    project.python("-c", explained["mended"])
    assert EXAMPLES[code].right in project.cli("explain", code).stdout.partition("It works with")[2]


def test_explain_and_the_manual_come_from_the_catalog(project):
    assert [entry["code"] for entry in project.json("explain")] == sorted(CATALOG)
    assert len(project.cli("explain").stdout.splitlines()) == len(CATALOG)
    assert "Did you mean 'rate_limited'" in project.cli("explain", "rate_limit", code=2).stderr
    assert (ROOT / "docs/errors.md").read_text() == as_page(), "run `make docs`"
