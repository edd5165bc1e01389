"""`preflight`: what a run would begin with, and what would go wrong, without starting one."""

import os
from dataclasses import dataclass
from typing import Any

from stopline.agents import Agent
from stopline.errors import StoplineError
from stopline.models import Model, Prompt, providers
from stopline.runs import checks
from stopline.runs.launch import check_id
from stopline.runs.target import Input, Options, Target
from stopline.runs.values import decode
from stopline.workflows import Workflow


@dataclass(frozen=True, slots=True)
class Preflight:
    target: str
    input: dict[str, Any]
    warnings: list[StoplineError]
    model: str | None = None
    prompt: Prompt | None = None
    """An agent's first prompt."""
    request: dict[str, Any] | None = None
    """The `url` and the exact `body` of that prompt on the wire, when it is not streamed."""


def preflight(target: Agent[Any] | Workflow[..., Any], /, *args: Any, **kwargs: Any) -> Preflight:
    """Take what `run` takes, and validate it as a run would. No model, tool or store is touched."""
    if isinstance(target, Workflow):
        return check(target, *target.split_arguments(args, kwargs))
    if not isinstance(target, Agent) or len(args) > 1:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise StoplineError("invalid_spec", "preflight() takes an agent and its input, or a workflow and its arguments")
    return check(target, target.write_input(args[0] if args else kwargs.pop("input", None), kwargs), kwargs)


def check(target: Target[Any], given: Input, options: Options) -> Preflight:
    checks.known(options, target.start_options, f"A run of {target.name}")
    target.settings(options)
    if options.get("run_id") is not None:
        check_id(options["run_id"])
    shown = {name: decode(json) for name, json in given.items()}
    if not isinstance(target, Agent):
        return Preflight(target.name, shown, [])
    warnings = [
        StoplineError(
            "undeclared_idempotency", f"{tool.name} does not say whether it can be repeated", location=tool.location
        )
        for tool in target.tools.values()
        if not tool.is_declared
    ]
    try:
        prompt, _ = target.prepare(given)
    except StoplineError as error:
        raise error.at(target.site.locate()) from None
    model: Model | None = None
    request = None
    try:
        chosen = target.choose_model(options, lambda _: os.environ.get("STOPLINE_MODEL")).model
        if not chosen:
            raise StoplineError("missing_default_model", f"{target.name} has no model")
        model = chosen if isinstance(chosen, Model) else providers.connect(chosen)
        warnings += model.cautions(prompt.settings)
        request = model.preview(prompt)
        model.check_ready()
    except StoplineError as error:  # the prompt is worth seeing all the same
        warnings.append(error)
    return Preflight(
        target.name,
        shown,
        [warning.at(target.site.locate()) for warning in warnings],
        model and model.name,
        prompt,
        request,
    )
