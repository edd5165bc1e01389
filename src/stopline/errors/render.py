"""Errors as terminal text."""

import linecache
import re
from pathlib import Path

from stopline.errors.error import StoplineError
from stopline.errors.location import Location
from stopline.errors.redaction import redact

# Control characters, and the marks that reorder text, would let a model or a tool redraw the screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_OWNERS = {
    "author": "whoever wrote the agent, tool or workflow can mend this",
    "setup": "whoever set up this machine can mend this",
    "provider": "the fault is on the model provider's side",
    "operator": "whoever operates the run can mend this",
    "stopline": "this is a bug in Stopline",
}


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey written out as an escape. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def render(error: StoplineError) -> str:
    """The message, the line of source with the span marked, the owner and the fix."""
    excerpt, margin = _excerpt(error.location) if error.location else ([], "  ")
    lines = [
        f"error[{error.code}]: " + error.message.replace("\n", "\n    "),
        *excerpt,
        f"{margin} = note: {_OWNERS[error.owner]}",
        f"{margin} = help: {error.fix}",
    ]
    return printable("\n".join(lines))


def place(location: Location) -> str:
    path = Path(location.file)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{location.line}:{location.column}"


def _excerpt(location: Location) -> tuple[list[str], str]:
    margin = " " * max(2, len(str(location.line)))
    lines = [f"{margin}--> {place(location)}"]
    source = linecache.getline(location.file, location.line).rstrip()
    if source:
        shown, raw = redact(source).expandtabs(4), source.encode()
        start = len(raw[: location.column - 1].decode(errors="ignore").expandtabs(4))
        end = len(raw[: (location.end_column or len(raw) + 1) - 1].decode(errors="ignore").expandtabs(4))
        start = max(start, len(shown) - len(shown.lstrip()))
        lines += [
            f"{margin} |",
            f"{location.line:>{len(margin)}} | {shown}",
            f"{margin} | {' ' * start}{'^' * max(1, min(end, len(shown)) - start)}",
        ]
    return lines, margin
