"""Asking a person, for as long as it takes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from stopline.errors import Site, StoplineError, ToolError
from stopline.runs import checks
from stopline.runs.artifacts import ArtifactRef
from stopline.runs.clock import Duration, seconds
from stopline.runs.scope import Call, require_scope
from stopline.runs.target import on_its_loop
from stopline.runs.values import digest, encode
from stopline.runs.waiting import wait_for_answer
from stopline.runs.waits import Wait, moment
from stopline.tools.tool import Tool


async def ask(
    question: str,
    *,
    choices: Sequence[str] | None = None,
    artifacts: Sequence[ArtifactRef] = (),
    timeout: Duration | None = None,
    label: str | None = None,
) -> str | None:
    """Return a person's answer, or `None` if they decline. Until then the run waits.

    After `timeout` it raises `question_timed_out`. An agent that has this among its tools can ask too.
    """
    scope = require_scope("stopline.ask()")
    if isinstance(choices, str) or (choices is not None and not choices):
        raise StoplineError("invalid_spec", f"choices must be a list with at least one choice, not {choices!r}")
    wait = Wait(
        kind="question",
        question=checks.text(question, "A question"),
        choices=[checks.text(choice, "A choice") for choice in choices] if choices else None,
        artifacts=[msgspec.to_builtins(checks.instance(ref, ArtifactRef, "An artifact")) for ref in artifacts] or None,
        label=label and checks.text(label, "label"),
        location=Site.of_caller().locate(),
        expires_at=None if timeout is None else moment(scope.drive.journal.clock.now() + seconds(timeout, "timeout")),
    )

    async def wait_for_it() -> str | None:
        # An answer about one document is no answer about another, so their digests are part of the question.
        key = digest(encode([wait.question, wait.choices, [ref.sha256 for ref in artifacts]]))
        answer, _ = await wait_for_answer(scope, scope.identify(Call("question", "ask", key)), wait)
        return answer.value

    return await on_its_loop(scope, wait_for_it())


@cache
def asking_tool() -> Tool[..., Any]:
    async def for_a_model(question: str, choices: list[str] | None = None) -> str:
        """Ask the person in charge, and wait for the answer. Give choices only if the answer must be one of them."""
        if not question.strip() or not all(choice.strip() for choice in choices or ()):
            raise ToolError("The question and its choices must not be blank.")
        answer = await ask(question, choices=choices or None)
        return "The person declined to answer." if answer is None else answer

    return Tool(for_a_model, name="ask", risk="read_only", idempotency="pure")
