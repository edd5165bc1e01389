"""Asking a person, for as long as it takes."""

from collections.abc import Sequence

from stopline.errors import Site, StoplineError
from stopline.runs import checks
from stopline.runs.clock import Duration, seconds
from stopline.runs.scope import Call, require_scope
from stopline.runs.target import on_its_loop
from stopline.runs.values import digest, encode
from stopline.runs.waiting import wait_for_answer
from stopline.runs.waits import Wait, moment


async def ask(
    question: str, *, choices: Sequence[str] | None = None, timeout: Duration | None = None, label: str | None = None
) -> str:
    """Return a person's answer; until there is one, the run waits. After `timeout`, raises `question_timed_out`."""
    scope = require_scope("stopline.ask()")
    if isinstance(choices, str) or (choices is not None and not choices):
        raise StoplineError("invalid_spec", f"choices must be a list with at least one choice, not {choices!r}")
    wait = Wait(
        kind="question",
        question=checks.text(question, "A question"),
        choices=[checks.text(choice, "A choice") for choice in choices] if choices else None,
        label=label and checks.text(label, "label"),
        location=Site.of_caller().locate(),
        expires_at=None if timeout is None else moment(scope.drive.journal.clock.now() + seconds(timeout, "timeout")),
    )

    async def wait_for_it() -> str:
        call = scope.identify(Call("question", "ask", digest(encode([wait.question, wait.choices]))))
        answer, _ = await wait_for_answer(scope, call, wait)
        return answer.value

    return await on_its_loop(scope, wait_for_it())
