"""`explain`, and the page of the manual that lists every code. Both are the catalog, set out."""

import textwrap
from typing import Any

from stopline.errors import StoplineError, near
from stopline.errors.catalog import CATALOG, cause_of
from stopline.errors.error import fix_for
from stopline.errors.examples import EXAMPLES, PRELUDE
from stopline.errors.render import OWNERS


def entry(code: str) -> dict[str, Any]:
    if code not in CATALOG:
        raise StoplineError(
            "invalid_usage", f"There is no code {code!r}.{near(code, CATALOG)}", fix="List them: stopline explain"
        )
    known, example = CATALOG[code], EXAMPLES.get(code)
    return {
        "code": code,
        "category": known.category,
        "owner": known.owner,
        "cause": cause_of(code),
        "explanation": " ".join([known.meaning, *([example.background] if example else [])]),
        "fix": fix_for(code, "RUN"),
        "failing": example and f"{PRELUDE}\n\n{example.failing}",
        "mended": example and f"{PRELUDE}\n\n{example.mended}",
    }


def as_text(code: str) -> str:
    facts = entry(code)
    notes = {"owner": f"{facts['owner']}, {OWNERS[facts['owner']]}", "fix": facts["fix"], "cause": facts["cause"]}
    parts = [
        f"{code} ({facts['category']})",
        textwrap.fill(facts["explanation"], 100),
        "\n".join(f"{name + ':':6} {text}" for name, text in notes.items()),
    ]
    if example := EXAMPLES.get(code):
        parts += ["This fails:", textwrap.indent(facts["failing"].rstrip(), "    ")]
        changed = [new for old, new in example.lines if old != new]
        parts += ["It works with:", textwrap.indent("\n".join(changed), "    ")]
    return "\n\n".join(parts)


def as_page() -> str:
    owners = "\n".join(
        f"| `{owner}` | {meaning.capitalize().replace('stopline', 'Stopline')} |" for owner, meaning in OWNERS.items()
    )
    parts = [
        "# Error codes",
        "<!-- Made from the catalog by `make docs`. -->",
        "A code never changes its meaning. `stopline explain CODE` prints the same in a terminal, and\n"
        "[troubleshooting](troubleshooting.md) starts from the symptom. The *cause* is the code's name in the\n"
        "[error index](evidence.md#the-error-index).",
        f"| Owner | Who can mend it |\n|---|---|\n{owners}",
    ]
    for code in sorted(CATALOG):
        facts = entry(code)
        parts += [f"## {code}", f"Category `{facts['category']}`, owner `{facts['owner']}`, cause `{facts['cause']}`."]
        parts += [_markdown(facts["explanation"]), _markdown(f"**Fix:** {facts['fix']}")]
        if example := EXAMPLES.get(code):
            lines = (f" {old}".rstrip() if old == new else f"-{old}\n+{new}" for old, new in example.lines)
            parts.append("\n".join(["```diff", *lines, "```"]))
    return "\n\n".join(parts) + "\n"


def _markdown(text: str) -> str:
    sentence, marker, command = text.partition(": stopline ")
    text = f"{sentence}: `stopline {command}`" if marker and ". " not in command else text
    return textwrap.fill(text, 120, break_on_hyphens=False)
