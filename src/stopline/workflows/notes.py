"""What a workflow says about itself. None of it is part of any call's identity, so it can be edited freely."""

from stopline.errors.error import encodable
from stopline.runs import checks
from stopline.runs.marks import at_home
from stopline.runs.scope import TAGS, require_scope


def phase(name: str) -> None:
    """Tag the calls and events that follow. Inside a branch, it holds for that branch."""
    scope = require_scope("stopline.phase()")
    TAGS.set(tags := TAGS.get() | {"phase": checks.text(name, "A phase")})
    at_home(scope, lambda: scope.drive.journal.note(scope.effect.run, "phase.started", tags=tags))


def log(message: object) -> None:
    """Add a line to the run's log."""
    scope, tags = require_scope("stopline.log()"), TAGS.get()
    text = encodable(str(message))
    at_home(
        scope,
        lambda: scope.drive.journal.note(scope.effect.run, "log.written", tags=tags, source="script", message=text),
    )
