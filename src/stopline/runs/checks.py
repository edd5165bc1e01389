"""Checks for the options that users give. Each raises `invalid_spec` at once, naming the option."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from stopline.errors import StoplineError, near

T = TypeVar("T")


def whole(value: object, what: str, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise StoplineError("invalid_spec", f"{what} must be a whole number, {least} or more, not {value!r}")
    return value


def text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or not _is_unicode(value):
        raise StoplineError("invalid_spec", f"{what} must be text that is not blank, not {value!r}")
    return value


def instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise StoplineError("invalid_spec", f"{what} must be a stopline.{kind.__name__}, not {value!r}")
    return value


def one_of(value: T, allowed: Collection[str], what: str) -> T:
    if not isinstance(value, str) or value not in allowed:
        message = f"{what} must be one of {', '.join(allowed)}, not {value!r}.{near(str(value), allowed)}"
        raise StoplineError("invalid_spec", message)
    return value


def known(names: Iterable[str], allowed: Collection[str], what: str) -> None:
    for name in names:
        if name not in allowed:
            hint = near(str(name), allowed) or f" It takes {', '.join(sorted(allowed))}."
            raise StoplineError("invalid_spec", f"{what} has no option {name!r}.{hint}")


def _is_unicode(value: str) -> bool:
    return value.isascii() or value.encode(errors="replace").decode() == value
