"""A run, as its caller sees it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from stopline.errors import StoplineError, Trail
from stopline.runs.artifacts import ArtifactRef, answer_of
from stopline.runs.effects import Effect
from stopline.runs.entries import Failed
from stopline.runs.events import Event, stored_events
from stopline.runs.history import History, Status, is_ok, status_of
from stopline.runs.usage import Usage
from stopline.runs.values import decode
from stopline.runs.waits import Wait, pending

T_co = TypeVar("T_co", covariant=True)


class Run(Generic[T_co]):
    """Where a run stood when this was returned."""

    def __init__(
        self,
        journal: History,
        effect: Effect,
        load: Callable[[bytes], T_co] = decode,
        transcript: Callable[[History, Effect], list[dict[str, Any]]] = lambda journal, effect: [],
        status: Status | None = None,
    ) -> None:
        assert effect.record is not None
        self.id = effect.record.id
        self.status: Status = status or status_of(effect)
        self.journal, self.effect = journal, effect
        self.trail = Trail()
        """Where the failures of this attempt were filed. A run that completes can have got over some."""
        self._record, self._load, self._transcript = effect.record, load, transcript

    @cached_property
    def output(self) -> T_co:
        """The result. Raises, saying why, if there is none."""
        if self.status == "completed":
            return self._load(self.journal.result(self.effect))
        if self.error:
            raise self.error
        waits = ", ".join(
            f"{wait.kind} {wait.id} of {wait.tool or wait.question or 'its timer'}" for wait in self.pending
        )
        message = f"Run {self.id} has no output: it is {self.status}" + (f" for {waits}" if waits else "")
        raise StoplineError("output_not_ready", message, run_id=self.id)

    @property
    def ok(self) -> bool:
        """False if it failed or was cancelled, or is a workflow that returned an object with `ok` false."""
        return is_ok(self.journal, self.effect) and self.status in ("completed", "waiting")

    @property
    def artifact(self) -> ArtifactRef:
        """A reference to a completed agent call's answer."""
        _ = self.output
        return answer_of(self.journal, self.effect).reference

    @cached_property
    def pending(self) -> list[Wait]:
        """What the run waits for, its children's waits included, oldest first."""
        return pending(self.journal, self.effect) if self.status == "waiting" else []

    @cached_property
    def error(self) -> StoplineError | None:
        if isinstance(self.effect.outcome, Failed):
            return StoplineError.restore(self.effect.outcome.failure, self.journal.run_id)
        return self._cancellation() if self.status == "cancelled" else None

    @cached_property
    def usage(self) -> Usage:
        return self._record.meter.usage()

    @cached_property
    def events(self) -> list[Event]:
        """The run's stored events, from all its attempts."""
        return [event for event in stored_events(self.journal) if event.run_id == self.id]

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """An agent's conversation up to here, as JSON data. Pass it as `history=` to carry it on."""
        return self._transcript(self.journal, self.effect)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._record.options.get("metadata", {})

    def _cancellation(self) -> StoplineError:
        message, fix = f"Run {self.id} was cancelled", None
        unsure = [
            e
            for e in self.effect.descendants()
            if e.outcome is None and (e.is_in_doubt or e.stopped == "still_running")
        ]
        for effect in unsure:
            state = "could not be stopped" if effect.stopped == "still_running" else "was cut off"
            message += f". {effect.start.name} ({effect.id}) {state}, and may have acted"
        if self.effect.stopped == "aborted":
            fix = "To go on from where it stood: stopline resume {run}"
        details = {"reason": self.effect.stopped, "in_doubt": [effect.id for effect in unsure]}
        return StoplineError("cancelled", message, fix=fix, details=details, run_id=self.id)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.status}>"
