"""Models: what one is asked, what it replies, and the wire formats of the native providers."""

from stopline.models.messages import Message, Reasoning, Reply, Text, ToolCall, ToolResult, ToolResults, UserMessage
from stopline.models.model import Model, Prompt, Settings, ToolSpec

__all__ = [
    "Message",
    "Model",
    "Prompt",
    "Reasoning",
    "Reply",
    "Settings",
    "Text",
    "ToolCall",
    "ToolResult",
    "ToolResults",
    "ToolSpec",
    "UserMessage",
]
