"""The one redactor. It stands ahead of everything that is shown or exported; the journal keeps values exact."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, cast

import msgspec

_SHORTEST_SECRET = 8
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(?:$|_)", re.I)
_NAMES_A_PLACE = re.compile(r"_(?:FILE|PATH|DIR|URL|NAME)$", re.I)
_SECRET_WORD = r"(?:api[_-]?key|private[_-]?key|authorization|bearer|password|passwd|secret|token)"
_SECRET_FIELD = re.compile(rf"(?:^|[_\-. ]|(?-i:(?<=[a-z])(?=[A-Z]))){_SECRET_WORD}$", re.I)
_UNMASKED = r"(?![\"']?\[REDACTED:)"
_NO_TYPE = r"(?! ?(?:str|bytes|SecretStr|None)\b)"  # as in a line of source
_VALUE = rf"""{_UNMASKED}(?:"[^"\n]*"|'[^'\n]*'|[^\s,;&"']+)"""

# Group 1, where there is one, is the lead-in that stays. Each pattern is anchored or bounded, so time is linear.
_PATTERNS = (
    ("private-key", r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z)"),
    ("openai-key", r"(?<![\w-])sk-[A-Za-z0-9_-]{16,}"),
    ("github-token", r"\b(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{20,})"),
    ("aws-key", r"\bAKIA[A-Z0-9]{16}\b"),
    ("jwt", r"(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*"),
    ("connection-string", rf"(://){_UNMASKED}[^\s:/@]{{0,256}}:[^\s/]{{1,256}}(?=@)"),
    ("bearer", r"(?i)(\bbearer )[\w.~+/=-]{6,}"),
    ("password", rf"(?i)((?:password|passwd|pwd|secret) ?[=:] ?){_NO_TYPE}{_VALUE}"),
    ("api-key", rf"(?i)(token=){_VALUE}"),
    ("api-key", r"""(?i)((?:api[ _-]?key|token|secret|auth)[\w-]{0,40}["']? ?[:=] ?["']?)[\w-]{32,}"""),
    ("cli-secret", rf"(?i)(--(?:token|password|secret|api-key)=){_VALUE}"),
    ("field", rf"""(?i)({_SECRET_WORD}["']\s{{0,8}}:\s{{0,8}}["']){_UNMASKED}(?:[^"'\\]|\\.)+"""),
)
# Every pattern has one of these in it, and most text has none.
_SUSPECT = re.compile(
    r"-----begin|sk-|gh[pousr]_|github_pat|akia|eyj|://|bearer|passw|pwd|secret|token|api.?key|private.?key|auth"
)

# One word with nothing that a shell would act on, or a key in base64.
_INERT = (
    r"[^\s$`;|&<>(){}\\]+"
    r"|-----BEGIN [A-Z ]+-----(?:(?:\r?\n|\\n)[A-Za-z0-9+/=]+)+(?:\r?\n|\\n)-----END [A-Z ]+-----"
)

_declared: set[str] = set()
_learnt: deque[str] = deque(maxlen=200)


def secret(value: str) -> str:
    """Return `value`, and from now on mask it in every error, event and terminal line of this process."""
    if value:
        _declared.add(value)
    return value


def redact(text: str) -> str:
    """Replace each secret in `text` with `[REDACTED:<tag>]`."""
    return Redactor().text(text)


def redact_data(value: Any) -> Any:
    """A copy of JSON-like data with secrets masked, both in strings and under keys such as `password`."""
    return Redactor().data(value)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_FIELD.search(name) or _SECRET_VARIABLE.search(name.replace("-", "_")))


def protect_key(key: str) -> None:
    """Mask a provider's key, unless it is a placeholder such as `none` that would blot out ordinary words."""
    if len(key) >= _SHORTEST_SECRET:
        secret(key)


def learn(name: str, json: bytes) -> None:
    """Mask, wherever else they turn up, the values that this one holds under keys such as `password`."""
    if _SUSPECT.search(f"{name} {json.decode()}".lower()):
        found = secrets_in({name: msgspec.json.decode(json)})
        _learnt.extend({value for value in found if len(value) >= _SHORTEST_SECRET and value not in _learnt})


def declared_secrets() -> tuple[str, ...]:
    return tuple(_declared)


def environment_secrets() -> list[str]:
    values = (os.environ.get(name, "").strip() for name in os.environ if _holds_secret(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The text under keys such as `password`, so that it can be masked where it turns up without its key."""
    if isinstance(value, str):
        yield from [value] if is_secret and len(value) >= _SHORTEST_SECRET // 2 else []
    elif isinstance(value, dict):
        for key, item in cast("dict[str, Any]", value).items():
            yield from secrets_in(item, is_secret or bool(_SECRET_FIELD.search(key)))
    elif isinstance(value, list):
        for item in cast("list[Any]", value):
            yield from secrets_in(item, is_secret)


class Redactor:
    """Reads the environment once, for use on many values."""

    def __init__(
        self,
        *,
        for_decision: bool = False,
        keep_types: bool = False,
        also: Iterable[str] = (),
        environment: list[str] | None = None,
    ) -> None:
        """With `for_decision`, text that only poses as a secret is shown: a model must not hide what it asks for."""
        self._for_decision, self._keep_types = for_decision, keep_types
        self._keys: dict[Any, tuple[Any, bool]] = {}  # the same few come again and again
        known = dict.fromkeys((*_declared, *(() if for_decision else _learnt), *also), "secret") | dict.fromkeys(
            environment_secrets() if environment is None else environment, "env"
        )
        known |= {repr(value)[1:-1]: tag for value, tag in known.items()}  # as a KeyError or an f"{x!r}" shows it
        self._known = sorted(known.items(), key=lambda item: -len(item[0]))

    def text(self, text: str) -> str:
        for value, tag in self._known:
            text = text.replace(value, f"[REDACTED:{tag}]")
        if _SUSPECT.search(text.lower()):
            for tag, pattern in _compiled():
                text = pattern.sub(partial(self._mask, tag), text)
        return text

    def data(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            return self._json_text(value) if value.startswith("{") else self.text(value)
        if isinstance(value, list | tuple):
            return [self.data(item) for item in cast("list[Any]", value)]
        if not isinstance(value, Mapping):
            return value
        masked: dict[Any, Any] = {}
        for key, item in cast("Mapping[Any, Any]", value).items():
            if key not in self._keys:
                self._keys[key] = self.data(key), bool(_SECRET_FIELD.search(str(key)))
            shown, is_secret = self._keys[key]
            masked[shown] = self._hide(item) if is_secret and item and item is not True else self.data(item)
        return masked

    def json(self, value: Any) -> bytes:
        """Data as redacted JSON. Most has no secret, which is quicker to see in its text than field by field."""
        json = msgspec.json.encode(value)
        text = json.decode()
        is_plain = "\\\\" not in text and not _SUSPECT.search(
            text.lower().replace('tokens":', "").replace('tokens\\":', "")
        )
        if is_plain and not any(
            msgspec.json.encode(known.encode(errors="replace").decode())[1:-1] in json for known, _ in self._known
        ):
            return json
        return msgspec.json.encode(self.data(value))

    def _hide(self, value: Any) -> Any:
        if not self._keep_types or isinstance(value, str):
            return "[REDACTED:field]"
        if isinstance(value, dict):
            return {key: self._hide(item) for key, item in cast("dict[str, Any]", value).items()}
        if isinstance(value, list):
            return list(map(self._hide, cast("list[Any]", value)))
        return value and type(value)(1)

    def _mask(self, tag: str, match: re.Match[str]) -> str:
        lead = match[1] if match.lastindex else ""
        if self._for_decision and not re.fullmatch(_INERT, match[0][len(lead) :]):
            return match[0]
        return f"{lead}[REDACTED:{tag}]"

    def _json_text(self, text: str) -> str:
        """Such as a model's arguments, which have to stay JSON, and whose escapes could hide a secret."""
        try:
            data = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return self.text(text)
        masked = self.data(data)
        return text if masked == data else msgspec.json.encode(masked).decode()


@cache
def _holds_secret(variable: str) -> bool:
    return bool(_SECRET_VARIABLE.search(variable)) and not _NAMES_A_PLACE.search(variable)


@cache
def _compiled() -> list[tuple[str, re.Pattern[str]]]:
    return [(tag, re.compile(pattern)) for tag, pattern in _PATTERNS]
