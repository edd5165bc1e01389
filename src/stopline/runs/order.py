"""When a branch may go on. Live and on replay the rule is the same, which is why races replay truly.

Each time all branches have come to rest, the first of these that applies is done:

1. Hand over one outcome, the earliest in the journal.
2. Let new calls start.
3. Let calls that may repeat a recorded side effect ask about it.
4. If a wait is open and no call is running, suspend the run.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from heapq import heappop, heappush
from itertools import count

from stopline.runs.branches import Branches, Held
from stopline.runs.effects import Effect
from stopline.runs.guards import Slot, take_branch_slots
from stopline.runs.replay import Replay

# A finished task wakes its parent through callbacks, which take a turn of the loop for each nested `gather`.
_CALM_TURNS = 3
_MOST_TURNS = 100
# How long a branch that is busy outside the journal can hold the others up. It may be a loop that never ends.
_PATIENCE = 10.0
_POLL = 0.002


class Order:
    def __init__(self, branches: Branches, replay: Replay, suspend: Callable[[], None]) -> None:
        self.parked: dict[Effect, Held] = {}
        """The open waits that a branch stands at."""
        self.slots: dict[Effect, Slot] = {}
        """Those of the turns that count against a limit on how many run at once."""
        self._branches, self._replay, self._suspend = branches, replay, suspend
        self._loop = asyncio.get_running_loop()
        self._outcomes: list[tuple[int, int, Held]] = []
        self._starts: list[Held] = []
        self._stalled: dict[Held, Callable[[], bool]] = {}
        self._idle: dict[Effect, float] = {}  # for a blocked turn, less the time at which it became so
        self._queued: dict[Effect, float] = {}
        self._running: dict[Effect, int] = {}
        self._blocked: Counter[Effect] = Counter()  # effects with a parked or stalled call inside
        self._arrivals = count()
        self._pauses = 0
        self._turn: asyncio.Handle | None = None
        self._is_polling = False
        self._calm = self._turns = self._seen = 0
        self._patient_until: float | None = None

    async def outcome(self, place: int) -> None:
        """Wait for the turn of the outcome at this place in the journal."""
        if self._branches.count == 1 and not self._outcomes:
            self._replay.pass_(place)
        else:
            heappush(self._outcomes, (place, next(self._arrivals), turn := Held()))
            self._stir()
            await turn

    @property
    def may_start(self) -> bool:
        return self._branches.count == 1 or (self._replay.is_over and not self._outcomes and not self._pauses)

    async def start(self) -> None:
        """Wait until replay can go no further."""
        if not self.may_start:
            self._starts.append(turn := Held())
            self._stir()
            await turn

    async def standstill(self, inside: Effect, until: Callable[[], bool]) -> None:
        """Wait until nothing else can go on, or until the reason to has gone."""
        self._stalled[turn := Held()] = until
        await self._block(inside, turn)

    async def park(self, wait: Effect) -> None:
        """Stand at an open wait until cancelled. Answers come only with a resume."""
        self.parked[wait] = turn = Held()
        try:
            await self._block(wait, turn)
        finally:
            del self.parked[wait]

    async def pause(self, seconds: float) -> None:
        """Hold every branch that needs its turn, for so long or until cancelled."""
        self._pauses += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self._pauses -= 1
            self._stir()

    async def queue(self, turn: Effect, slot: Slot) -> None:
        """Wait for a place for a turn that has been resumed. Like a wait, this does not count toward its deadline."""
        self._queued.setdefault(turn, self._loop.time())
        try:
            await take_branch_slots()
            await slot.take()
        finally:
            if since := self._queued.pop(turn, None):
                self._idle[turn] = self._idle.get(turn, 0) + self._loop.time() - since

    def running(self, effect: Effect) -> None:
        self._running[effect] = self._running.get(effect, 0) + 1

    def rested(self, effect: Effect) -> None:
        _take(self._running, effect)
        if self.parked or self._stalled:
            self._stir()

    def idle(self, turn: Effect) -> float:
        """Seconds for which a turn has stood at waits in this attempt."""
        now = self._loop.time()
        standing = now if turn in self._blocked and turn in self._idle else 0
        return self._idle.get(turn, 0) + standing + now - self._queued.get(turn, now)

    def close(self) -> None:
        if self._turn:
            self._turn.cancel()

    async def _block(self, inside: Effect, turn: Held) -> None:
        lineage = list(inside.lineage())
        self._count_idle(lineage, -1)
        self._blocked.update(lineage)
        for slot in filter(None, map(self.slots.get, lineage)):
            slot.give_back()  # a turn that waits for a person must not keep others from running
        self._stir()
        try:
            await turn
        finally:
            for effect in lineage:
                _take(self._blocked, effect)
            self._count_idle(lineage, 1)

    def _count_idle(self, lineage: list[Effect], sign: int) -> None:
        for effect in lineage:
            if effect.start.kind == "turn" and effect not in self._blocked:
                self._idle[effect] = self._idle.get(effect, 0) + sign * self._loop.time()

    def _stir(self) -> None:
        if self._turn is None or self._is_polling:
            self.close()
            self._is_polling, self._calm, self._turns, self._seen = False, 0, 0, -1
            self._turn = self._loop.call_soon(self._watch, context=Context())

    def _watch(self) -> None:
        steps = self._branches.steps
        self._calm = self._calm + 1 if steps == self._seen else 0
        self._seen = steps
        self._turns += 1
        if self._calm < _CALM_TURNS and self._turns < _MOST_TURNS:
            self._turn = self._loop.call_soon(self._watch)
        else:
            self._turn = None
            if not self._pauses and self._advance():
                self._stir()

    def _advance(self) -> bool:
        outcomes, replay = self._outcomes, self._replay
        while outcomes and outcomes[0][2].done():  # its branch was cancelled
            replay.pass_(heappop(outcomes)[0])
        if outcomes:
            if replay.script and replay.script[0] < outcomes[0][0] and self._defer():
                return False
            place, _, turn = heappop(outcomes)
            if replay.script and replay.script[0] == place:
                self._patient_until = None
            replay.pass_(place)
            turn.set_result(None)
            return True
        if self._starts:
            if not replay.is_over and self._defer():
                return False
            replay.script.clear()
            return _release(self._starts)
        if needless := [turn for turn, until in self._stalled.items() if until()]:
            return self._unstall(needless)
        if not (self._stalled or self.parked):
            return False
        if any(effect not in self._blocked for effect in self._running):
            self._patient_until = None
        elif not self._defer():
            if self._stalled:
                return self._unstall(list(self._stalled))
            self._suspend()
        return False

    def _unstall(self, turns: list[Held]) -> bool:
        for turn in turns:
            del self._stalled[turn]
        return _release(turns)

    def _defer(self) -> bool:
        """Whether to look again later, because a branch that is busy elsewhere may yet come to the journal."""
        if not self._branches.any_busy_elsewhere():
            self._patient_until = None
            return False
        now = self._loop.time()
        self._patient_until = self._patient_until or now + _PATIENCE
        if now >= self._patient_until:
            return False
        self._is_polling = True
        self._turn = self._loop.call_later(_POLL, self._stir)
        return True


def _release(turns: list[Held]) -> bool:
    for turn in turns:
        if not turn.done():
            turn.set_result(None)
    turns.clear()
    return True


def _take(counter: dict[Effect, int], effect: Effect) -> None:
    left = counter.pop(effect) - 1
    if left:
        counter[effect] = left
