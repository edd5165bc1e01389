"""Which entries are failures worth filing. A model call that is retried, or a refusal that a model is told, is not."""

import re
import uuid
from typing import NamedTuple

from stopline.errors import Failure
from stopline.errors.catalog import CATALOG, cause_of
from stopline.errors.redaction import redact
from stopline.errors.render import clip
from stopline.runs.effects import Effect
from stopline.runs.entries import Entry, Failed, Noted, Stopped
from stopline.runs.history import History
from stopline.runs.stores.base import FailureRow
from stopline.runs.values import digest


class Setback(NamedTuple):
    source: str
    event: str
    status: str
    failure: Failure
    effect: Effect
    at: int

    def row(self, history: History) -> FailureRow:
        failure, code = self.failure, self.failure.code
        place = (failure.location.file, failure.location.line) if failure.location else (None, None)
        facts = (code, cause_of(code), CATALOG[code].owner, history.root.start.name, one_line(failure.message))
        return FailureRow(
            history.run_id,
            history.root.tries,
            failure.incident,
            self.at,
            *facts,
            *place,
            self.effect.parent is None and self.event != "error",
        )


def setback_at(history: History, entry: Entry) -> Setback | None:
    """What an entry that has just been applied is filed as, if anything."""
    if isinstance(entry, Noted) and entry.failure:  # a branch of a group
        return Setback("workflow", "error", "failed", entry.failure, history.effects[entry.effect], entry.at)
    if not isinstance(entry, Failed | Stopped):
        return None
    effect = history.effects[entry.effect]
    kind, in_workflow = effect.start.kind, effect.parent is not None and effect.parent.run.start.kind == "workflow"
    if isinstance(entry, Failed):
        failure, status = entry.failure, "failed"
    elif kind == "turn" and entry.reason != "waiting":
        incident = stable_id(history, f"cancellation {history.root.tries}")
        failure, status = Failure("cancelled", f"{effect.start.name} was cancelled", incident=incident), "cancelled"
    else:
        return None
    if kind == "turn" and in_workflow:
        status = "blocked" if failure.code == "approval_denied" else status
        return Setback("workflow", "agent_end", status, failure, effect, entry.at)
    if kind == "turn":
        return Setback("agent", "agent_result", status, failure, effect, entry.at)
    if kind == "workflow":
        return Setback("workflow", "workflow_result", status, failure, effect, entry.at)
    return Setback("workflow", "error", status, failure, effect, entry.at) if in_workflow else None


def stable_id(history: History, what: str) -> str:
    """A UUID that is the same whenever this journal is read."""
    return str(uuid.UUID((digest(what.encode())[:16] + history.root.start.key).ljust(32, "0"), version=4))


def one_line(text: str) -> str:
    return clip(re.sub(r"[\r\n\t]+", " ", redact(text)), 1000)
