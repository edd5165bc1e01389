"""`inspect`: a redacted, JSON-safe view of any value that Stopline hands out."""

import dataclasses
from collections.abc import Mapping, Set
from datetime import timedelta
from typing import Any, cast

import msgspec

from stopline.errors import StoplineError
from stopline.errors.error import encodable
from stopline.errors.redaction import Redactor
from stopline.models import Model, Prompt
from stopline.runs.clock import Clock
from stopline.runs.run import Run
from stopline.runs.sinks import Subscription
from stopline.runs.stream import RunStream
from stopline.runs.target import Target
from stopline.runs.timeline import given_to, timeline
from stopline.runs.values import canonical, decode, type_name
from stopline.runs.waits import Wait, iso_time, moment
from stopline.tools.context import ToolContext
from stopline.tools.tool import Tool

_DEEPEST = 100


def inspect(value: object) -> Any:
    """Show an agent, workflow, tool, run, wait, event, error or any other value as plain data. It calls nothing."""
    return Redactor().data(_view(value, ()))


def _view(value: Any, around: tuple[int, ...]) -> Any:
    if isinstance(value, str):
        return encodable(value)
    if id(value) in around or len(around) > _DEEPEST:
        return "..."
    around = (*around, id(value))
    if isinstance(value, list | tuple | Set):
        return [_view(item, around) for item in cast("list[object]", value)]
    fields = cast("Mapping[object, object]", value) if isinstance(value, Mapping) else _fields(value)
    if fields is not None:
        return {_view(str(name), around): _view(field, around) for name, field in fields.items()}
    return _leaf(cast("object", value))


def _leaf(value: object) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    try:
        return decode(canonical(value, ""))
    except StoplineError:
        return f"<{getattr(value, '__qualname__', type(value).__name__)}>"  # never its repr, which may hold a key


def _fields(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, Target):
        return {
            "type": "agent" if value.kind == "turn" else value.kind,
            "name": value.name,
            "location": value.site.locate(),
            **value.describe(),
        }
    if isinstance(value, Tool):
        return _tool(cast("Tool[..., Any]", value))
    if isinstance(value, Run):
        return _run(cast("Run[Any]", value))
    if isinstance(value, StoplineError):
        return {"run_id": value.run_id, **value.to_dict()}
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "arguments": value.args}
    if isinstance(value, Wait):
        return value.to_dict()
    if isinstance(value, RunStream):
        return {"type": "stream", "run_id": value.run_id}
    if isinstance(value, Model):
        return {"type": "model", "name": value.name}
    if isinstance(value, Clock):
        return {"type": "clock", "now": moment(value.now())}
    if isinstance(value, Subscription):
        return {"type": "subscription", "dropped": value.dropped}
    if isinstance(value, msgspec.Struct):
        tag = value.__struct_config__
        return ({tag.tag_field: tag.tag} if tag.tag else {}) | msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        hidden = ("deps", "memo") if isinstance(value, ToolContext | Prompt) else ()  # live objects, with their keys
        names = [
            field.name for field in dataclasses.fields(cast("Any", value)) if field.repr and field.name not in hidden
        ]
        return {name: getattr(cast("object", value), name, None) for name in names}
    return None


def _tool(tool: Tool[..., Any]) -> dict[str, object]:
    return {
        "type": "tool",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "returns": type_name(tool.signature.result.annotation),
        **{name: getattr(tool, name) for name in ("risk", "risk_rule", "idempotency", "approval", "retry", "timeout")},
        **{name: getattr(tool, name) for name in ("kind", "metadata", "location")},
    }


def _run(run: Run[Any]) -> dict[str, object]:
    history, start = run.journal, run.effect.start
    return {
        "type": "run",
        "run_id": run.id,
        "target": start.name,
        "kind": start.kind,
        "status": run.status,
        "created_at": iso_time(start.at),
        "attempts": run.effect.tries,
        "input": given_to(history, run.effect),
        "output": decode(history.result(run.effect)) if run.status == "completed" else None,
        "pending": run.pending,
        "error": run.error,
        "usage": run.usage,
        "metadata": run.metadata,
        "timeline": timeline(history, run.effect),
    }
