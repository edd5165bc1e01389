"""For the codes that authors meet most: more to say, a program that fails so, and the same program mended.

The programs need no key, and the tests run each of them.
"""

from typing import NamedTuple

PRELUDE = "import stopline\nfrom stopline.testing import ScriptedModel, call\n"


class Example(NamedTuple):
    background: str
    template: str
    """The program, with `{}` where the two versions differ."""
    wrong: str
    right: str

    @property
    def failing(self) -> str:
        return self.template.replace("{}", self.wrong)

    @property
    def mended(self) -> str:
        return self.template.replace("{}", self.right)

    @property
    def lines(self) -> list[tuple[str, str]]:
        return list(zip(self.failing.splitlines(), self.mended.splitlines(), strict=True))


EXAMPLES = {
    "operation_failed": Example(
        "An exception in a tool is a bug or an outage, so it stops the run instead of going to the model. For a "
        "refusal that the model should hear of, raise ToolError, which promises that the tool did not act.",
        """@stopline.tool(risk="read_only")
def price(item: str) -> int:
    if item != "kettle":
        raise {}("We only sell kettles.")
    return 4200


model = ScriptedModel(call(price, item="toaster"), "We have no toasters.")
stopline.Agent("shop", model=model, tools=[price]).run_sync("How much is a toaster?")
""",
        "ValueError",
        "stopline.ToolError",
    ),
    "operation_policy_violation": Example(
        "unsafe_once marks a call that must never be made lightly, so the agent's policy alone may not allow it.",
        """@stopline.tool(idempotency="unsafe_once"{})
def refund(order_id: str) -> str:
    return "refunded"


stopline.Agent("support", tools=[refund])
""",
        "",
        ", approval=True",
    ),
    "invalid_result": Example(
        "The model is told which fields failed, and is asked again max_repairs times. The error has its last reply. "
        "A resume asks afresh, so better instructions take effect, and finished tool calls are not made again.",
        """model = ScriptedModel("about three", "three", "3")
stopline.Agent("counter", model=model, output=int, max_repairs={}).run_sync("How many?")
""",
        "1",
        "2",
    ),
    "missing_step_key": Example(
        "Replay knows a step by its name and arguments. It cannot see a method's object or what a closure has "
        "captured, so it could hand one account's result to another.",
        """class Account:
    def close(self) -> None: ...


@stopline.workflow
async def leave(account_id: str) -> None:
    await stopline.step({})


leave.run_sync("a-17")
""",
        "Account().close",
        "stopline.tool(Account().close, key=account_id)",
    ),
    "non_serializable_snapshot_value": Example(
        "A replay has to return what the first run did. JSON has no tuples, dates or classes, so a value that has "
        "them needs a type from which it can be built again.",
        """def measure(){}:
    return 30, 20


@stopline.workflow
async def area() -> int:
    width, height = await stopline.step(measure)
    return width * height


area.run_sync()
""",
        "",
        " -> tuple[int, int]",
    ),
    "nested_wait": Example(
        "A waiting run holds no process, so the code around a wait runs again from its top when the answer comes. "
        "That is safe for a workflow, and not for a tool that may already have acted.",
        """@stopline.{}
async def confirm() -> str:
    return await stopline.ask("Go ahead?")


@stopline.workflow
async def deploy() -> str:
    return await confirm()


deploy.run_sync()
""",
        "tool",
        "workflow",
    ),
}
