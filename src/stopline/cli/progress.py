"""Live progress on a terminal: a tree of phases, groups and calls, with a spinner for each call that is running."""

import time
from dataclasses import dataclass, field

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from stopline.cli.text import as_call
from stopline.errors.redaction import redact
from stopline.errors.render import printable
from stopline.runs.events import Event
from stopline.runs.journal import Listener

_MOST_LINES = 14


@dataclass(slots=True)
class _Running:
    title: str
    parent: str | None
    """The effect id of the call that it is inside."""
    place: str
    """Its phase and group."""
    since: float = field(default_factory=time.monotonic)
    words: list[str] = field(default_factory=list[str])


class Progress:
    def __init__(self) -> None:
        self._running: dict[str, _Running] = {}
        self._workflows: set[str] = set()
        self._place = ""
        self._spinner = Spinner("dots", style="cyan")
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, get_renderable=self._view, transient=True, refresh_per_second=10)
        self._replayed = 0

    def __enter__(self) -> Listener:
        self._live.start()
        return self._take

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _take(self, event: Event) -> None:
        key, data = event.effect_id or "", event.data
        if event.name == "effect.replayed":
            self._replayed += 1
        elif event.name == "effect.started":
            title = data.get("title") or (as_call(data["name"], data["arguments"]) if event.tool else data["name"])
            place = " / ".join(filter(None, (event.phase, data.get("groupLabel"))))
            self._running[key] = _Running(title[:400], event.parent_effect_id, place)
        elif event.name == "model.delta" and key in self._running:
            self._running[key].words.append(data["text"])
        elif event.name in ("effect.completed", "effect.failed") and (call := self._running.pop(key, None)):
            self._finish(call, event)
        elif event.name in ("workflow.started", "workflow.resumed"):
            self._workflows.add(event.run_id)
        elif event.name == "log.written" and data["source"] == "script":
            self._print(("· ", "dim"), (data["message"], "dim"))
        elif event.name == "retry.scheduled":
            self._print(("↻ ", "yellow"), (f"try {data['attempt']} in {data['delay']:.1f}s", ""))

    def _finish(self, call: _Running, event: Event) -> None:
        """In a workflow, what went well inside one of its agent calls is seen only while that call runs."""
        if self._workflows and event.run_id not in self._workflows and not event.error:
            return
        if call.place != self._place and call.place:
            self._print((call.place, "bold"))
        self._place = call.place
        mark = ("✓ ", "green") if event.name == "effect.completed" else ("✗ ", "red")
        why = f"  {event.error['message']}" if event.error else ""
        indent = "  " * (bool(call.place) + (call.parent is not None))
        self._print((indent, ""), mark, (call.title, ""), (f"  {time.monotonic() - call.since:.1f}s{why}", "dim"))

    def _print(self, *parts: tuple[str, str]) -> None:
        if replayed := self._replayed:
            self._replayed = 0
            self._print((f"↺ {replayed} finished call{'s' * (replayed > 1)} reused", "dim"))
        self._console.print(_line(*parts), no_wrap=True, overflow="ellipsis")

    def _view(self) -> Group:
        """Drawn from rich's own thread, so it works on a copy."""
        now, calls = time.monotonic(), dict(self._running)
        frame = self._spinner.frames[int(now * 10) % len(self._spinner.frames)]
        inside: dict[str | None, list[str]] = {}
        for key, call in calls.items():
            inside.setdefault(call.parent if call.parent in calls else None, []).append(key)
        lines: list[Text] = []

        def draw(key: str, depth: int) -> None:
            if len(lines) < _MOST_LINES:
                call = calls[key]
                # Whole words only: the last one may be the start of a secret that cannot be recognized yet.
                words = redact("".join(call.words[-400:])).rpartition(" ")[0][-max(20, self._console.width - 50) :]
                lines.append(
                    _line(
                        (f"{'  ' * depth}{frame} ", "cyan"),
                        (call.title, ""),
                        (f"  {now - call.since:.0f}s  {words}", "dim"),
                    )
                )
                for inner in inside.get(key, ()):
                    draw(inner, depth + 1)

        place = self._place
        for key in inside.get(None, ())[:_MOST_LINES]:
            if calls[key].place not in ("", place):
                lines.append(_line((place := calls[key].place, "bold")))
            draw(key, bool(calls[key].place))
        return Group(
            *lines, *([_line((f"  {len(calls)} calls are running", "dim"))] if len(lines) >= _MOST_LINES else [])
        )


def _line(*parts: tuple[str, str]) -> Text:
    shown = ((printable(text).replace("\n", " "), style) for text, style in parts)
    return Text.assemble(*shown, no_wrap=True, overflow="ellipsis")
