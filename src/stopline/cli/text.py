"""Small pieces of terminal text."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from stopline.errors.render import clip, printable


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows)
    return printable("\n".join(line.rstrip() for line in lines))


def as_call(name: str, arguments: dict[str, Any]) -> str:
    written = (
        f"{key if key.isidentifier() else json.dumps(key)}={json.dumps(value, ensure_ascii=False)}"
        for key, value in arguments.items()
    )
    return f"{name}({', '.join(written)})"


def as_commands(commands: Sequence[tuple[str, str]]) -> str:
    return table([(f"  {command}", meaning and f"# {meaning}") for command, meaning in commands])


def brief(value: object) -> str:
    return clip(json.dumps(value, ensure_ascii=False), 100)


def local(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%F %T}"


def ago(iso: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(iso)).total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"
