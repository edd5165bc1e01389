"""What the agent loop needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from stopline.errors import StoplineError
from stopline.models.messages import Message, Reply
from stopline.runs.clock import Duration
from stopline.runs.usage import Charge

OnDelta = Callable[[Literal["content", "thinking"], str], None]


class Settings(TypedDict, total=False):
    """Generation parameters. None is sent unless it is set."""

    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[str, int]
    stop_sequences: Sequence[str]
    parallel_tool_calls: bool
    tool_choice: str
    """`auto`, `none`, `required` or a tool's name. The last two hold for the first request of a turn."""
    service_tier: str
    thinking: Mapping[str, Any]
    """Anthropic's `thinking` object, as it is."""
    cache: bool
    """Anthropic's prompt caching, which is on unless this is false."""
    timeout: Duration
    """For one request. Ten minutes unless set."""
    extra_headers: Mapping[str, str]
    extra_body: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(slots=True)
class Prompt:
    """All that a model is asked in one turn. From one request to the next, `messages` only grows."""

    instructions: str
    messages: list[Message]
    tools: Sequence[ToolSpec] = ()
    output_schema: Mapping[str, Any] | None = None
    settings: Settings = field(default_factory=Settings)
    is_first: bool = True
    """This is the turn's first request."""
    is_repair: bool = False
    """The last reply was an answer that did not fit the schema."""
    memo: Any = field(default=None, repr=False)
    """The model's own, for the length of the turn: a place for what it has already encoded."""


class Model(ABC):
    name: str
    tariff: str = ""
    """`provider:name` as the price list knows it, if it may."""

    @abstractmethod
    async def reply(self, prompt: Prompt, on_delta: OnDelta | None) -> tuple[Reply, Charge]:
        """Make one request. Raises `Fault` for a failure, and for any reply that was cut, filtered or malformed."""

    def cautions(self, settings: Settings) -> list[StoplineError]:
        """A warning for each setting that this model will leave out."""
        return []

    def preview(self, prompt: Prompt) -> dict[str, Any] | None:
        """The request that `reply` would send, if it sends one."""
        return None

    def check_ready(self) -> None:
        """Raises if a request could not even be sent."""
        return
