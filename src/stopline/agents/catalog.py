"""The agent catalog: profiles, which are Markdown files of instructions with YAML front matter."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import msgspec

from stopline.agents import spec
from stopline.agents.agent import Agent
from stopline.errors import Location, Site, StoplineError, near
from stopline.errors.render import warn
from stopline.models.providers import EFFORTS
from stopline.runs import checks
from stopline.runs.evidence.unknown_agent import file_unknown_agent
from stopline.runs.home import folders_up

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)(.*)", re.S)
_LARGEST = 1_000_000


class Profile(msgspec.Struct, rename={"effort": "thinkingLevel"}):
    """Other keys are ignored, since other programs read these files too."""

    name: str
    description: str
    model: str | None = None
    effort: str | None = None
    tools: str | list[str] | None = None
    instructions: str = ""
    path: str = ""


def profiles() -> dict[str, Profile]:
    """Those in the nearest `.agents/agents/`, then the user's. The first of a name wins; invalid files are reported."""
    nearest = [folder / ".agents/agents" for folder in folders_up() if (folder / ".agents/agents").is_dir()][:1]
    found: dict[str, Profile] = {}
    for folder in dict.fromkeys([*nearest, Path.home() / ".agents/agents"]):
        for path in sorted(folder.glob("*.md")):
            try:
                profile = _read(path)
                found.setdefault(profile.name, profile)
            except StoplineError as error:
                warn(error)
    return found


def load_profile(name: str, *, tools: Iterable[Callable[..., Any]] = (), **options: Any) -> Agent[Any]:
    """A profile as an ordinary agent. Its `tools` narrow those given here; `options` are those of `Agent`."""
    known = profiles()
    if name not in known:
        message = f"There is no profile {name!r}.{near(name, known)} The catalog has: {', '.join(known) or 'none'}"
        error = StoplineError(
            "unknown_agent", message, details={"names": list(known)}, location=Site.of_caller().locate()
        )
        error.trail = file_unknown_agent(error.failure, name, "load_profile")
        raise error
    profile, given = known[name], spec.check_tools(tools)
    allowed = profile.tools.replace(",", " ").split() if isinstance(profile.tools, str) else profile.tools
    own = {
        "model": profile.model,
        "effort": profile.effort,
        "instructions": profile.instructions or profile.description,
    }
    agent = Agent[Any](
        name,
        tools=[tool for tool in given.values() if allowed is None or tool.name in allowed],
        **cast("Any", own | options),
    )
    agent.birthplace.profile, agent.birthplace.is_as_filed = name, not given and not options
    return agent


def _read(path: Path) -> Profile:
    from ruamel.yaml import YAML, YAMLError

    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError(f"it is over {_LARGEST:,} bytes")
        if not (parts := _FRONT_MATTER.match(path.read_text("utf-8-sig"))):
            raise ValueError("it does not start with front matter")
        fields: Any = cast("Any", YAML(typ="safe", pure=True)).load(parts[1])
        profile = msgspec.convert(fields, Profile)
        profile.instructions, profile.path = parts[2].strip(), str(path)
        checks.text(profile.name, "name")
        checks.text(profile.description, "description")
        if profile.model is not None:
            spec.check_model(profile.model)
        if profile.effort is not None:
            checks.one_of(profile.effort, EFFORTS, "thinkingLevel")
    except (OSError, ValueError, RecursionError, YAMLError, StoplineError) as error:
        reason = error.message if isinstance(error, StoplineError) else " ".join(str(error).split())
        raise StoplineError(
            "invalid_profile", f"{path.name} was skipped: {reason}", location=Location(str(path), 1)
        ) from None
    return profile
