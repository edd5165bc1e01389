"""What the journal holds that this attempt's code has not come to yet."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Mapping

from stopline.runs.effects import Effect
from stopline.runs.entries import Completed
from stopline.runs.history import History
from stopline.runs.values import identity_of, normal

_ORDERED_KINDS = frozenset(("tool", "turn", "workflow", "question", "timer"))


class EqualCalls:
    """The calls of a `dedupe` tool with one input, which share the first success."""

    def __init__(self) -> None:
        self.one_at_a_time = asyncio.Lock()
        self.result: bytes | None = None


class Replay:
    def __init__(self, history: History) -> None:
        self._history = history
        self.actions: dict[Effect, None] = {}
        """Unrepeatable calls that may have acted, and that the code has not made again."""
        self.readings: dict[Effect, None] = {}
        self.script: deque[int] = deque()
        """The places in the journal of the outcomes that the code is expected to ask for, in their first order."""
        self.doubts: dict[tuple[str, str, str], dict[Effect, None]] = {}
        """By kind, name and input: the calls that may have acted, and whose success the code has not seen."""
        self.equals: defaultdict[tuple[str, str], EqualCalls] = defaultdict(EqualCalls)
        self.reused = 0
        """How many of the workflows' own calls have been answered from the journal."""
        self.met: set[Effect] = set()
        """The recorded waits that the code has come to."""
        if history.effects:
            self.expect(history.root)

    @property
    def is_over(self) -> bool:
        return not (self.script or self.actions or self.readings)

    def expect(self, parent: Effect) -> None:
        """The code of `parent` is about to run again."""
        places = list(self.script)
        self._survey(parent, places, is_entered=True, is_sealed=False)
        self.script = deque(sorted(places))

    def reach(self, effect: Effect) -> None:
        if effect.is_wait:
            self.met.add(effect)
        self.actions.pop(effect, None)
        self.readings.pop(effect, None)
        if effect.children and (effect.is_settled or effect.is_sealed):
            for descendant in effect.descendants():
                self.actions.pop(descendant, None)
                self.readings.pop(descendant, None)

    def pass_(self, place: int) -> None:
        while self.script and self.script[0] <= place:
            self.script.popleft()

    def rivals(self, name: str) -> list[Effect]:
        """The unreached actions that a new call with side effects might be repeating, the likeliest first."""
        rivals = [effect for effect in self.actions if effect.excused is None or effect.start.name == name]
        return sorted(rivals, key=lambda effect: (effect.start.name != name, effect.number))

    def doubt(self, effect: Effect) -> None:
        """The code is leaving this call without its result, and might well try again."""
        inner = list(effect.descendants())
        if effect.may_have_acted or any(descendant.may_have_acted for descendant in inner):
            for doubt in (effect, *(descendant for descendant in inner if descendant.is_in_doubt)):
                self.doubts.setdefault(self._likeness(doubt), {})[doubt] = None

    def twin(self, kind: str, name: str, given: Mapping[str, bytes]) -> Effect | None:
        """The latest call in doubt that this one would repeat."""
        return next(reversed(self.doubts.get((kind, name, identity_of(normal(given))), {})), None)

    def clear(self, doubt: Effect) -> None:
        for effect in (doubt, *doubt.descendants()):
            self.doubts.get(self._likeness(effect), {}).pop(effect, None)

    def _likeness(self, effect: Effect) -> tuple[str, str, str]:
        return effect.start.kind, effect.start.name, identity_of(normal(self._history.input(effect)))

    def _survey(self, parent: Effect, places: list[int], *, is_entered: bool, is_sealed: bool) -> None:
        for effect in parent.each_child():
            if effect.discarded:
                continue
            if effect.may_have_acted and effect.excused != "wholly":
                self.actions[effect] = None
            elif effect.is_reading and not is_sealed and isinstance(effect.outcome, Completed):
                self.readings[effect] = None
            if effect.start.idempotency == "dedupe" and isinstance(effect.outcome, Completed):
                self.equals[self._likeness(effect)[1:]].result = self._history.result(effect)
            if is_entered and parent.start.kind != "turn" and effect.start.kind in _ORDERED_KINDS:
                if effect.abandoned and effect.binding:
                    places.append(effect.abandoned.seq)
                elif effect.outcome and effect.is_settled:
                    places.append(effect.outcome.seq)
            if effect.children:
                # Readings inside an unrepeatable call can never be taken again, so they never go stale.
                enters = is_entered and not effect.is_settled and not effect.is_sealed
                self._survey(effect, places, is_entered=enters, is_sealed=is_sealed or effect.is_sealed)
