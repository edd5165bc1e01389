"""Against a real model on loopback. `make test-all` starts one."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from pydantic import BaseModel
from support import turn
from support.provider import Raw

import stopline

URL = os.environ.get("LOCAL_MODEL_URL")
pytestmark = pytest.mark.skipif(not URL, reason="needs the local model: make test-all")


@pytest.fixture
def relay(provider):
    """Passes each request on to the real server, and has it checked against the official SDK's types."""

    def forward(request):
        asking = urllib.request.Request(
            URL + request.path, json.dumps(request.body).encode(), {"content-type": "application/json"}
        )
        with urllib.request.urlopen(asking) as response:
            return Raw(response.read())

    provider.script(forward)


@pytest.fixture
def made():
    return []


@pytest.fixture
def find_order(made):
    @stopline.tool(risk="read_only")
    def find_order(order_id: str) -> str:
        """Look up what was bought in an order."""
        made.append(order_id)
        return "a kettle"

    return find_order


async def test_each_wire_format_completes_a_turn_with_a_tool(relay, model, streamed, find_order, made):
    run = await turn(stopline.Agent("a", model=model, tools=[find_order]), "Look up order A1001", streamed=streamed)
    assert made == ["A1001"] and "kettle" in run.output
    assert run.usage.requests == 2 and run.usage.input_tokens > 100 and run.usage.output_tokens > 10


async def test_typed_output_after_a_tool_call(monkeypatch, find_order, made):
    class Purchase(BaseModel):
        item: str

    monkeypatch.setenv("LLAMACPP_BASE_URL", f"{URL}/v1")
    agent = stopline.Agent("a", model="llamacpp:local", tools=[find_order], output=Purchase)
    run = await turn(agent, "Look up order A1001", streamed=True)
    assert made == ["A1001"] and "kettle" in run.output.item


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("refund", ["Killed by SIGKILL", "Refunds in shop.db: 1 [('A1001', 4200)]", "Made again after it: 0"]),
        ("review", ["Would be reused (8)", '{"replayedCalls": 8, "freshCalls": 0}', "- src/stopline/runs/marks.py: "]),
    ],
)
def test_the_demos(monkeypatch, tmp_path, name, phrases):
    for variable, value in {
        "STOPLINE_MODEL": "llamacpp:local",
        "LLAMACPP_BASE_URL": f"{URL}/v1",
        "TMPDIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(variable, value)
    demo = subprocess.run(
        [sys.executable, Path(__file__).parent.parent / f"examples/{name}/demo.py"], capture_output=True, text=True
    )
    assert demo.returncode == 0 and all(phrase in demo.stdout for phrase in phrases), demo.stdout + demo.stderr
