"""Playing a recorded run again, up to its failure, with today's code and without the world."""

from collections.abc import Collection, Mapping
from typing import Any

from stopline.errors import StoplineError
from stopline.errors.redaction import Redactor
from stopline.runs.doubts import CLOCK_OR_ID
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Discarded, Entry, Failed, Restarted, Started, Stopped
from stopline.runs.history import History
from stopline.runs.scope import Act, Call, Fault, Outcome, Scope
from stopline.runs.values import decode


class Offline(OSError):
    """What a connection raises during a rehearsal."""


class Rehearsal:
    """Finished calls are replayed. The call that failed runs again if that is harmless. No other call is made."""

    asks_about_doubts = False

    def __init__(self, entries: list[Entry], live: Collection[str]) -> None:
        last = entries[-1]
        assert isinstance(last, Failed)
        self.failure = last.failure
        self.connections = 0
        """How many the code has tried to open."""
        self._live, self._redactor = live, Redactor(keep_types=True)
        self._failures = {entry.effect: entry.failure for entry in entries if isinstance(entry, Failed)}
        self._culprits: dict[int, Started] = {}  # the calls that the failure came through
        self._met: set[int] = set()
        self._unmet: dict[int, dict[tuple[str, str], list[Effect]]] = {}
        self._failed_at = min(
            e.seq for e in entries if isinstance(e, Failed) and e.failure.incident == last.failure.incident
        )
        self.entries = self._before_the_failure(entries)

    def match(self, scope: Scope, call: Call) -> Effect | None:
        """Keys are digests of exact values, which a redacted recording does not have. So calls are compared."""
        history = scope.drive.journal.history
        if call.kind == "model":
            found = call.recorded
        else:
            candidates = self._candidates(scope.effect).get((call.kind, call.name), [])
            is_positional = (call.kind != "tool" and not call.input) or not scope.is_ordered
            found = next(
                (e for e in candidates if is_positional or self._is_alike(history.arguments(e), call.input)), None
            )
            if found:
                candidates.remove(found)
        if found:
            self._met.add(found.number)
            found.binding |= found.abandoned is not None  # so that the code gives up on it again
        return found

    def stand_in(self, call: Call, act: Act) -> Act:
        failure = self._failures.get(call.recorded.number) if call.recorded else None
        if call.kind in ("turn", "workflow") or (call.kind == "tool" and call.name in self._live):
            return act

        async def instead(inner: Scope) -> Outcome:
            is_suspect = call.kind == "tool" and any(call.name == start.name for start in self._culprits.values())
            if failure is None and not (call.risk == "read_only" and (is_suspect or inner.effect.children)):
                await inner.drive.order.park(inner.effect)  # the recording ends here
            if failure and (call.kind == "model" or call.risk != "read_only"):
                raise Fault(StoplineError.restore(failure))
            before = self.connections
            try:
                return await act(inner)
            except (Fault, StoplineError):
                if failure and self.connections > before:  # so it has failed for want of the network
                    raise Fault(StoplineError.restore(failure)) from None
                raise

        return instead

    def skipped(self, history: History) -> Effect | None:
        """If the code has not come to the failure: a call before it that the code no longer makes."""
        if self._met & (self._culprits.keys() - {effect.number for effect in history.effects if effect.is_run}):
            return None
        for effect in history.effects[1:]:
            is_earlier = isinstance(effect.outcome, Completed) and effect.outcome.seq < self._failed_at
            is_expected = effect.parent is history.root and effect.start.kind in ("model", "tool", "turn", "workflow")
            if is_earlier and is_expected and not effect.discarded and effect.number not in self._met:
                return effect
        return None

    def _before_the_failure(self, entries: list[Entry]) -> list[Entry]:
        """The journal as it would be had the process died instead of failing."""
        starts = {entry.effect: entry for entry in entries if isinstance(entry, Started)}
        attempt = max(entry.seq for entry in entries if isinstance(entry, Started | Restarted) and entry.effect == 0)
        kept: list[Entry] = []
        for entry in entries:
            if isinstance(entry, Failed) and entry.failure.incident == self.failure.incident:
                self._culprits[entry.effect] = starts[entry.effect]
            elif (
                isinstance(entry, Completed)
                and starts[entry.effect].kind == "tool"
                and starts[entry.effect].name in self._live
            ):
                pass
            else:
                is_forgetting = isinstance(entry, Discarded) and entry.reason == "ask_again" and entry.seq > attempt
                kept += [] if is_forgetting else [entry]
                continue
            kept.append(Stopped(entry.effect, "cut_off", seq=entry.seq, at=entry.at))
        return kept

    def _candidates(self, parent: Effect) -> dict[tuple[str, str], list[Effect]]:
        if parent.number not in self._unmet:
            by_name = self._unmet[parent.number] = {}
            children = (child for child in parent.each_child() if not child.discarded)
            for child in sorted(children, key=lambda child: child.number):
                by_name.setdefault((child.start.kind, child.start.name), []).append(child)
        return self._unmet[parent.number]

    def _is_alike(self, recorded: dict[str, Any], given: Mapping[str, bytes]) -> bool:
        current = self._redactor.data({name: decode(json) for name, json in given.items()})
        return recorded.keys() == current.keys() and all(
            value == current[name] or "[REDACTED:" in str(value) or _both_vary(value, current[name])
            for name, value in recorded.items()
        )


def _both_vary(recorded: object, current: object) -> bool:
    """A time or a random id differs on every run, so the difference is no fix."""
    return all(CLOCK_OR_ID.search(str(value)) for value in (recorded, current))
