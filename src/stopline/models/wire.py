"""What the three wire formats have in common."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec

from stopline.models.messages import Message, Part
from stopline.models.model import OnDelta, Prompt
from stopline.runs.usage import Charge
from stopline.runs.values import decode, encode

Json = dict[str, Any]
Why = Literal["truncated", "filtered", "overflow", "dropped", "malformed"]


class Unusable(Exception):
    """The reply is not an answer."""

    def __init__(self, why: Why, detail: str = "") -> None:
        self.why: Why = why
        self.detail = detail


class Reported(Exception):
    """The provider sent an error in place of a reply, or in the middle of one."""

    def __init__(self, body: object) -> None:
        self.body = body


class Reader(ABC):
    """Builds one reply, from a whole body or from a stream's events. It takes all that it can make sense of."""

    def __init__(self, on_delta: OnDelta | None) -> None:
        self._on_delta = on_delta
        self._half = ""
        self.usage: Json = {}

    @abstractmethod
    def read_body(self, body: Json) -> None: ...

    @abstractmethod
    def read_event(self, event: Json) -> bool:
        """Returns whether the reply is whole."""

    def read_done(self) -> None:
        """The stream said `[DONE]`."""
        return

    @abstractmethod
    def parts(self) -> list[Part]:
        """Raises `Unusable` unless the provider has said that the model finished."""

    @abstractmethod
    def charge(self, tariff: str) -> Charge: ...

    def show(self, kind: Literal["content", "thinking"], text: str) -> None:
        if self._on_delta and text:
            if self._half or not text.isascii():
                text = self._half + text
                self._half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
                text = mend(text.removesuffix(self._half))
            self._on_delta(kind, text)


@dataclass(frozen=True, slots=True)
class Wire(ABC):
    """Writes requests. It sends only what the official API defines, and what the same provider sent us."""

    provider: str
    model: str
    effort: str | None
    is_official: bool
    """The endpoint is that of the format's own maker."""

    path: ClassVar[str]
    list_name: ClassVar[str]
    """The member of the request that holds the conversation."""
    setting_names: ClassVar[Mapping[str, str]]
    """Settings that are sent as they are, each with its name on the wire."""
    other_settings: ClassVar[frozenset[str]]

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def head(self, prompt: Prompt, *, stream: bool) -> tuple[Json, list[Json]]:
        """The request without the conversation, and any items that come before the conversation."""

    @abstractmethod
    def items(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def reader(self, on_delta: OnDelta | None) -> Reader: ...

    def plain_settings(self, prompt: Prompt) -> Json:
        return {
            self.setting_names[name]: value for name, value in prompt.settings.items() if name in self.setting_names
        }


def tool_choice(prompt: Prompt) -> str | None:
    """Forcing a call on every request would leave the model no way to answer."""
    choice = prompt.settings.get("tool_choice")
    return choice if prompt.is_first or choice == "none" else None


def parse(data: bytes) -> Any:
    """Raises `ValueError` if it is not JSON."""
    try:
        return decode(data)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.loads(data)  # which also takes half a surrogate pair, as servers written in JavaScript send
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def mend(text: str) -> str:
    """Join the halves of surrogate pairs that came in different pieces."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text, whether they came as text, as an object, encoded twice, or not at all."""
    if not isinstance(arguments, str):
        return "{}" if arguments is None else encode(arguments).decode()
    text = mend(arguments).strip()
    if text.startswith('"') and is_json(text) and is_object(inner := decode(text)):
        return inner
    return "{}" if text in ("", "null") else text


def sendable(arguments: str) -> str:
    """Servers refuse a conversation that holds broken arguments. The call's result quotes what they were."""
    return arguments if is_object(arguments) else "{}"


def sendable_name(name: str) -> str:
    """The same goes for a name that the model made up."""
    return (
        name
        if name.isascii() and name.isidentifier() and len(name) <= 64
        else re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
    )


def is_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_json(text)


def is_json(text: str) -> bool:
    try:
        decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return True


def count(usage: object, *path: str) -> int:
    """A token count from anywhere in a usage object, or 0."""
    value: Any = usage
    for name in path:
        value = value.get(name) if hasattr(value, "get") else None
    try:
        return max(0, int(value))
    except (TypeError, ValueError, OverflowError):
        return 0
