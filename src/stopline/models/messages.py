"""A conversation, in a form that no provider owns. Replies are journaled in this form."""

from typing import Any

import msgspec


class _Part(msgspec.Struct, tag_field="type", omit_defaults=True, kw_only=True):
    native: dict[str, Any] | None = None
    """What the provider needs to see again, unaltered, and what means nothing to any other."""


class Text(_Part, tag="text"):
    text: str


class Reasoning(_Part, tag="reasoning"):
    """A block that only its provider can read: signed thinking, encrypted reasoning, or a type we do not know."""


class ToolCall(_Part, tag="tool_call"):
    name: str
    arguments: str = "{}"
    """JSON as the model wrote it, which may be broken."""
    id: str = ""


Part = Text | Reasoning | ToolCall


class UserMessage(msgspec.Struct, tag_field="role", tag="user"):
    content: str


class Reply(msgspec.Struct, tag_field="role", tag="assistant", omit_defaults=True):
    content: list[Part]
    provider: str = ""
    """Whose `native` fields these are."""

    @property
    def text(self) -> str:
        """What the model said, without remarks that its provider marks as made along the way."""
        texts = (part for part in self.content if isinstance(part, Text))
        return "".join(part.text for part in texts if not part.native or part.native.get("phase") != "commentary")

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.content if isinstance(part, ToolCall)]


class ToolResult(msgspec.Struct, omit_defaults=True):
    id: str
    name: str
    content: str
    is_error: bool = False


class ToolResults(msgspec.Struct, tag_field="role", tag="tool"):
    """One result for each call of the reply before it, in the same order."""

    content: list[ToolResult]


Message = UserMessage | Reply | ToolResults
