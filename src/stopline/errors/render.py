"""Errors as terminal text."""

import logging
import re
from pathlib import Path

from stopline.errors.error import StoplineError
from stopline.errors.location import Location

# Control characters, and marks that reorder or hide text, would let a model or a tool mislead the reader.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)
OWNERS = {
    "author": "whoever wrote the agent, tool or workflow",
    "setup": "whoever looks after the keys, packages, servers and disk",
    "provider": "whoever serves the model",
    "operator": "whoever starts and answers runs",
    "stopline": "a bug in Stopline",
}


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey written out as an escape. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def render(error: StoplineError, level: str = "error") -> str:
    """The message, the line of source with the span marked, the owner, the fix and the evidence."""
    excerpt, margin = _excerpt(error.location, error.failure.source) if error.location else ([], "  ")
    notes = [("owner", f"{error.owner}: {OWNERS[error.owner]}"), ("help", error.fix), *error.trail.notes()]
    lines = [f"{level}[{error.code}]: " + error.message.replace("\n", "\n    "), *excerpt]
    return printable("\n".join([*lines, *(f"{margin} = {name}: {text}" for name, text in notes)]))


def warn(warning: StoplineError) -> None:
    """Log a warning, which by default reaches stderr."""
    logging.getLogger("stopline").warning("%s", render(warning, "warning"))


def place(location: Location) -> str:
    return f"{relative(location.file)}:{location.line}:{location.column}"


def relative(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}/")


def _excerpt(location: Location, source: str | None) -> tuple[list[str], str]:
    margin = " " * max(2, len(str(location.line)))
    lines = [f"{margin}--> {place(location)}"]
    if source:
        shown, raw = source.expandtabs(4), source.encode()
        start = len(raw[: location.column - 1].decode(errors="ignore").expandtabs(4))
        end = len(raw[: (location.end_column or len(raw) + 1) - 1].decode(errors="ignore").expandtabs(4))
        start = max(start, len(shown) - len(shown.lstrip()))
        lines += [
            f"{margin} |",
            f"{location.line:>{len(margin)}} | {shown}",
            f"{margin} | {' ' * start}{'^' * max(1, min(end, len(shown)) - start)}",
        ]
    return lines, margin
