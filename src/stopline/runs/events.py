"""Events: the one envelope and vocabulary in which runs are watched. Stored events are a view of the entries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from stopline.errors import StoplineError
from stopline.errors.redaction import redact_data
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Discarded, Entry, Failed, Noted, Restarted, Shared, Started, Stopped
from stopline.runs.history import History
from stopline.runs.values import decode

ENDINGS = ("waiting", "completed", "failed", "cancelled")
VOCABULARY = frozenset(
    f"{subject}.{verb}"
    for subject, verbs in {
        "turn": ("started", "resumed", *ENDINGS),
        "workflow": ("started", "resumed", *ENDINGS),
        "effect": ("planned", "started", "completed", "failed", "replayed"),
        "wait": ("opened", "settled", "expired"),
        "prompt": ("assembled",),
        "model": ("delta", "message"),
        "output": ("validated", "repair_requested"),
        "retry": ("scheduled",),
        "warning": ("raised",),
        "phase": ("started",),
        "group": ("started", "completed", "failed"),
        "log": ("written",),
    }.items()
    for verb in verbs
)

_LONGEST_RESULT = 16_384  # a longer one is only in the journal
_RUN_VERBS: dict[type, str] = {Started: "started", Restarted: "resumed", Completed: "completed", Failed: "failed"}
_WAIT_EVENTS: dict[type, str] = {Started: "wait.opened", Completed: "wait.settled", Failed: "wait.expired"}
_CALL_EVENTS: dict[type, str] = {
    Started: "effect.started",
    Restarted: "effect.started",
    Completed: "effect.completed",
    Failed: "effect.failed",
}


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    time: datetime
    agent_id: str
    """The name of whatever runs."""
    run_id: str
    parent_run_id: str | None
    seq: int
    """Rises through the run and across resumes, with gaps."""
    data: Mapping[str, Any] = field(default_factory=dict[str, Any])
    phase: str | None = None
    effect_id: str | None = None
    """Such as `c3`. A further try of the same call is `c3.2`."""
    parent_effect_id: str | None = None
    """The tool call or child run that the effect is inside, if any."""
    effect_kind: str | None = None
    tool: str | None = None
    loop_index: int | None = None
    measurements: Mapping[str, float] = field(default_factory=dict[str, float])
    error: Mapping[str, Any] | None = None


def event(
    name: str, run: Effect, about: Effect | None, seq: int, at: int, data: Mapping[str, Any], **more: Any
) -> Event:
    """An event of `run`, redacted. Deltas are not: they are the run's output, and a secret could span two of them."""
    assert name in VOCABULARY and run.record
    if about is not None:
        start = about.start
        more["effect_id"] = _try_id(about)
        more["parent_effect_id"] = _try_id(about.parent) if about.parent and about.parent.parent else None
        more["effect_kind"], more["loop_index"] = start.kind, start.loop_index
        more["tool"] = start.name if start.kind in ("tool", "approval", "unknown_outcome", "divergence") else None
    phases = (effect.start.tags.get("phase") for effect in (about or run).lineage())
    more["phase"] = more.get("phase") or next(filter(None, phases), None)
    parent = run.parent and run.parent.run.record
    time = datetime.fromtimestamp(at / 1000, UTC)
    shown = redact_data(data) if data and name != "model.delta" else data
    return Event(name, time, run.start.name, run.record.id, parent and parent.id, seq, shown, **more)


def stored_events(history: History) -> Iterator[Event]:
    """The events of a run and its children, as they were when each entry was made."""
    past = History(history.run_id)
    for entry in history.entries:
        past.apply(entry)
        yield from events_of(past, entry)


def last_event(history: History, run: Effect) -> Event:
    """The latest start, resume or ending of a run."""
    entry = next(
        e for e in reversed(history.entries) if not isinstance(e, Shared) and e.effect == run.number and _as_run(e)
    )
    return next(view for view in events_of(history, entry) if view.effect_id is None)


def events_of(history: History, entry: Entry) -> Iterator[Event]:
    """What an entry that has just been applied means. A child run is both an effect of its parent and a run."""
    if isinstance(entry, Shared):
        return
    effect, stamp = history.effects[entry.effect], (entry.seq, entry.at)
    if isinstance(entry, Noted):
        is_call = not effect.is_run or entry.name.startswith("effect.")
        run = effect.parent.run if is_call and effect.parent else effect
        yield event(
            entry.name, run, effect if is_call else None, *stamp, entry.tags | entry.data, phase=entry.tags.get("phase")
        )
        return
    views: list[Event] = []
    facts = _facts(effect, entry)
    if effect.parent and (name := _as_effect(effect, entry)):
        views.append(event(name, effect.parent.run, effect, *stamp, _data(history, effect, entry), **facts))
    if effect.is_run and (verb := _as_run(entry)):
        data = {"reason": entry.reason} if isinstance(entry, Stopped) and verb == "cancelled" else {}
        views.append(event(f"{effect.start.kind}.{verb}", effect, None, *stamp, data, **facts))
    yield from views if isinstance(entry, Started | Restarted) else reversed(views)


def _try_id(effect: Effect) -> str:
    return effect.id if effect.tries == 1 else f"{effect.id}.{effect.tries}"


def _as_run(entry: Entry) -> str | None:
    if isinstance(entry, Stopped):
        return "waiting" if entry.reason == "waiting" else "cancelled"
    return _RUN_VERBS.get(type(entry))


def _as_effect(effect: Effect, entry: Entry) -> str | None:
    if effect.is_wait:
        if isinstance(entry, Discarded):
            return {"expired": "wait.expired", "withdrawn": "wait.settled"}.get(entry.reason)
        return _WAIT_EVENTS.get(type(entry))
    if effect.start.kind in ("mark", "decision"):
        return None
    if isinstance(entry, Stopped):
        return None if entry.reason == "waiting" else "effect.failed"
    return _CALL_EVENTS.get(type(entry))


def _data(history: History, effect: Effect, entry: Entry) -> dict[str, Any]:
    data: dict[str, Any] = {"name": effect.start.label or effect.start.name, **effect.start.tags}
    if effect.record:
        data["run_id"] = effect.record.id
    if isinstance(entry, Stopped | Discarded):
        data["reason"] = entry.reason
    elif isinstance(entry, Started) and effect.is_wait:
        data |= history.arguments(effect)
    elif isinstance(entry, Started | Restarted) and effect.start.kind == "tool":
        data["arguments"] = history.arguments(effect)
    elif isinstance(entry, Completed) and effect.is_wait:
        data["answer"] = decode(history.result(effect))
    elif isinstance(entry, Completed) and effect.start.kind == "tool":
        json = history.result(effect)
        data |= {"result": decode(json)} if len(json) <= _LONGEST_RESULT else {"result_bytes": len(json)}
    return data


def _facts(effect: Effect, entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, Completed | Failed):
        return {}
    measurements = {"duration_ms": entry.at - effect.start.at}
    if entry.charge:
        charge = entry.charge
        measurements |= {
            "input_tokens": charge.input,
            "output_tokens": charge.output,
            "cached_tokens": charge.cache_read,
        }
    record = effect.run.record
    error = StoplineError.restore(entry.failure, record and record.id).to_dict() if isinstance(entry, Failed) else None
    return {"measurements": measurements, "error": error}
