"""Live progress on a terminal: a line for each finished call, and a spinner for each that is running."""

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

_MOST_SPINNERS = 8


@dataclass(slots=True)
class _Running:
    title: str
    since: float = field(default_factory=time.monotonic)
    words: list[str] = field(default_factory=list[str])


class Progress:
    def __init__(self) -> None:
        self._running: dict[str, _Running] = {}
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
            if self._replayed:
                self._print(
                    ("↺ ", "dim"), (f"{self._replayed} finished call{'s' * (self._replayed > 1)} reused", "dim")
                )
                self._replayed = 0
            title = as_call(data["name"], data["arguments"]) if event.tool else data["name"]
            self._running[key] = _Running("  " * (event.parent_run_id is not None) + title[:400])
        elif event.name == "model.delta" and key in self._running:
            self._running[key].words.append(data["text"])
        elif event.name in ("effect.completed", "effect.failed") and (call := self._running.pop(key, None)):
            mark = ("✓ ", "green") if event.name == "effect.completed" else ("✗ ", "red")
            why = f"  {event.error['message']}" if event.error else ""
            self._print(mark, (call.title, ""), (f"  {time.monotonic() - call.since:.1f}s{why}", "dim"))
        elif event.name == "retry.scheduled":
            self._print(("↻ ", "yellow"), (f"try {data['attempt']} in {data['delay']:.1f}s", ""))
        elif event.name == "warning.raised":
            self._print(("! ", "yellow"), (data["message"], ""))

    def _print(self, *parts: tuple[str, str]) -> None:
        self._console.print(_line(*parts), no_wrap=True, overflow="ellipsis")

    def _view(self) -> Group:
        """Drawn from rich's own thread, so it works on a copy."""
        now, calls = time.monotonic(), list(self._running.values())
        frame = self._spinner.frames[int(now * 10) % len(self._spinner.frames)]
        lines: list[Text] = []
        for call in calls[-_MOST_SPINNERS:]:
            # Whole words only: the last one may be the start of a secret that cannot be recognized yet.
            words = redact("".join(call.words[-400:])).rpartition(" ")[0][-max(20, self._console.width - 40) :]
            lines.append(_line((f"{frame} ", "cyan"), (call.title, ""), (f"  {now - call.since:.0f}s  {words}", "dim")))
        if len(calls) > _MOST_SPINNERS:
            lines.append(_line((f"  and {len(calls) - _MOST_SPINNERS} more", "dim")))
        return Group(*lines)


def _line(*parts: tuple[str, str]) -> Text:
    shown = ((printable(text).replace("\n", " "), style) for text, style in parts)
    return Text.assemble(*shown, no_wrap=True, overflow="ellipsis")
