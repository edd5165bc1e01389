"""Checks on the parts of an agent's definition. A faulty one raises at once, and a sound one says nothing."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from stopline.errors import StoplineError
from stopline.errors.redaction import is_secret_name, protect_key
from stopline.errors.render import place
from stopline.models import Model, Settings, roles
from stopline.runs import checks
from stopline.runs.clock import seconds
from stopline.runs.values import Codec, Mismatch, canonical
from stopline.tools.invoke import AnyTool
from stopline.tools.questions import ask, asking_tool
from stopline.tools.tool import Tool

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_tools(given: Iterable[Callable[..., Any]]) -> dict[str, AnyTool]:
    if isinstance(given, str) or not isinstance(given, Iterable):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise StoplineError("invalid_spec", f"tools must be a list of functions or tools, not {given!r}")
    tools: dict[str, AnyTool] = {}
    for function in given:
        function = asking_tool() if function is ask else function
        tool = cast("AnyTool", function) if isinstance(function, Tool) else Tool(function)
        if not _TOOL_NAME.fullmatch(tool.name):
            message = f"A model cannot call {tool.name!r}: a tool's name is up to 64 ASCII letters, digits, _ and -"
            raise StoplineError(
                "invalid_spec", message, fix="Name it with stopline.tool(name=...).", location=tool.location
            )
        if tool.signature.takes_any_number:
            message = f"{tool.name} takes *args or **kwargs, which cannot be described to a model"
            raise StoplineError("invalid_operation_handler", message, location=tool.location)
        if next(iter(tool.signature.parameters), None) == "self":
            message = f"{tool.name} is a method, so it has to come from an object, as in tools=[shop.{tool.name}]"
            raise StoplineError("invalid_operation_handler", message, location=tool.location)
        if tool.idempotency_at("mutating") == "unsafe_once" and tool.approval is None:
            message = f"{tool.name} is unsafe_once, but does not ask for approval"
            raise StoplineError("operation_policy_violation", message, location=tool.location)
        if twin := tools.get(tool.name):
            message = (
                f"Two tools are named {tool.name}: one at {place(twin.location)}, and one at {place(tool.location)}"
            )
            raise StoplineError("duplicate_operation", message, location=tool.location)
        tools[tool.name] = tool
    return tools


def check_model(model: object) -> str | Model:
    return model if isinstance(model, Model) else roles.check_selector(model)


def check_settings(settings: Settings, tools: Mapping[str, AnyTool]) -> Settings:
    if not isinstance(settings, Mapping):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise StoplineError("invalid_spec", f"settings must be a dict, not {settings!r}")
    checks.known(settings, Settings.__optional_keys__, "settings")
    settings = cast("Settings", {name: value for name, value in settings.items() if value is not None})
    if settings:
        try:
            Codec[Any](Settings, "settings").check(settings)
        except Mismatch as error:
            raise StoplineError("invalid_spec", f"settings.{error}") from None
        canonical(settings, "settings")
    if "timeout" in settings:
        seconds(settings["timeout"], "settings.timeout")
    if "max_tokens" in settings:
        checks.whole(settings["max_tokens"], "settings.max_tokens")
    if "tool_choice" in settings:
        checks.one_of(settings["tool_choice"], ("auto", "none", "required", *tools), "settings.tool_choice")
    for name, value in settings.get("extra_headers", {}).items():
        if not f"{checks.text(name, 'A header name')}{checks.text(value, f'The header {name}')}".isprintable():
            raise StoplineError("invalid_spec", f"The header {name!r} holds a line break or a control character")
        if is_secret_name(name):
            protect_key(value.split()[-1])
    return settings


def check_limits(options: Mapping[str, Any]) -> dict[str, Any]:
    """The limits that are given, as JSON data."""
    limits: dict[str, Any] = {}
    for name, least in (("max_turns", 1), ("max_tool_calls", 0)):
        if options.get(name) is not None:
            limits[name] = checks.whole(options[name], name, least)
    for name in ("timeout", "approval_ttl"):
        if options.get(name) is not None:
            limits[name] = seconds(options[name], name)
    return limits
