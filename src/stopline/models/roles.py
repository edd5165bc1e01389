"""Roles: bare words that stand for models, so that a workflow can say `reviewer` and its user can say which."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from stopline.errors import StoplineError
from stopline.models import providers
from stopline.models.model import Model
from stopline.runs import checks
from stopline.runs.home import user_folder

# No digits, so that a model's name without its provider is an error instead of an unassigned role.
_ROLE = re.compile(r"[A-Za-z][A-Za-z_-]*")
_DEFAULT_ROLE = "agent"


class Choice(NamedTuple):
    model: str | Model | None
    role: str | None = None
    is_fallback: bool = False
    """The role is unassigned, so this is the run's model."""


def choose(wanted: str | Model | None, run_model: str | None, *, is_required: bool) -> Choice:
    if isinstance(wanted, Model) or (wanted and not is_role(wanted)):
        return Choice(wanted)
    table, role = _table(), wanted or _DEFAULT_ROLE
    if role in table:
        return Choice(table[role], role)
    fallback = table.get(run_model) if run_model and is_role(run_model) else run_model
    if wanted and (is_required or fallback is None):
        raise StoplineError(
            "invalid_role", f"{role!r} is not provider:name, and {_path()} assigns no model to that role"
        )
    return Choice(fallback, wanted, is_fallback=wanted is not None)


def is_role(selector: str) -> bool:
    return _ROLE.fullmatch(selector) is not None


def check_name(role: object) -> str:
    if not is_role(name := checks.text(role, "role")):
        raise StoplineError("invalid_spec", f"A role is a word of letters, - and _, not {role!r}")
    return name


def check_selector(selector: object) -> str:
    if not is_role(text := checks.text(selector, "model")):
        providers.parse(text)
    return text


def _path() -> str:
    return os.environ.get("STOPLINE_ROLES") or f"{user_folder()}/roles.toml"


def _table() -> dict[str, str]:
    try:
        status = os.stat(path := _path())  # noqa: PTH116
    except OSError as error:
        if os.environ.get("STOPLINE_ROLES"):
            raise StoplineError("invalid_role", f"STOPLINE_ROLES cannot be read: {error}") from None
        return {}
    return _read(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=8)
def _read(path: str, *_: int) -> dict[str, str]:
    import tomllib

    role = None
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            table = tomllib.loads(file.read())
        for role, selector in table.items():
            check_name(role)
            providers.parse(checks.text(selector, "A model"))
    except (OSError, ValueError) as error:
        raise StoplineError("invalid_role", f"{path} cannot be read: {error}") from None
    except StoplineError as error:
        raise StoplineError("invalid_role", f"{path}, role {role}: {error.message}") from None
    return table
