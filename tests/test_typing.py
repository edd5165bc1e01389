"""Users' types survive the API."""

import shutil
import sys
from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import Literal, assert_type

import stopline
from stopline import Agent, Run


@dataclass
class Order:
    cents: int


@stopline.tool(risk="read_only")
def find(order_id: str, ctx: stopline.ToolContext[Order] | None = None) -> Order:
    return Order(1)


@stopline.tool
async def pay(cents: int) -> str:
    return "paid"


@stopline.workflow
async def flow(order_id: str) -> list[Order]:
    assert_type(await stopline.step(pay, 1), str)
    assert_type(await pay(1), str)
    return [assert_type(await stopline.step(find, order_id), Order)]


async def main() -> None:
    assert_type(await Agent("a", tools=[find, pay]).run("Go"), Run[str])
    agent = Agent("a", output=Order)
    assert_type(agent.run_sync("Go", run_id="r"), Run[Order])
    assert_type((await agent.resume("r")).output, Order)
    assert_type(await agent.stream("Go").result(), Run[Order])
    assert_type(Agent("a", output=list[Order]).run_sync("Go").output, list[Order])
    assert_type(Agent("a", output=Literal["y", "n"]).run_sync("Go").output, Literal["y", "n"])
    assert_type(await flow.run("A1"), Run[list[Order]])
    assert_type(await flow("A1"), list[Order])
    await pay("much")  # pyright: ignore[reportArgumentType]
    await agent.run("Go", max_turn=1)  # pyright: ignore[reportCallIssue]
"""


@pytest.mark.skipif(not shutil.which("node"), reason="pyright needs Node.js")
def test_a_strict_checker_sees_the_users_types(project):
    Path("program.py").write_text("# pyright: strict, reportUnnecessaryTypeIgnoreComment=true\n" + PROGRAM)
    assert "0 errors" in project.python("-m", "pyright", "--pythonpath", sys.executable, "program.py").stdout
