"""Why a request failed, as a coded error and whether to try again."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, cast

from stopline.errors import StoplineError
from stopline.errors.redaction import redact
from stopline.errors.render import clip
from stopline.models.messages import ToolResults, UserMessage
from stopline.models.model import Prompt
from stopline.models.wire import Unusable
from stopline.runs.scope import Fault
from stopline.runs.usage import Charge
from stopline.runs.values import encode

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|prompt is too long|maximum context"
    r"|too many (input )?tokens|input is too long|request_too_large",
    re.I,
)
_NO_QUOTA = re.compile(
    r"insufficient[ _](quota|credits|balance)|current quota|credit balance|billing_(error|hard)", re.I
)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|model\b.{0,120}(not found|does not exist)", re.I
)
# The status that an error would have had, had it not come in the middle of a reply.
_STATUSES = {"rate_limit": 429, "authentication": 401, "invalid_api_key": 401, "permission": 403, "invalid_": 400}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Who was asked, as an error may show it."""

    model: str
    url: str
    variables: str

    def unreachable(self, reason: str, *, retry: bool = True) -> Fault:
        return self._fault("provider_unreachable", f"{self.url} could not be reached: {reason}", 0 if retry else None)

    def refused(self, status: int | None, body: object, headers: Mapping[str, str], prompt: Prompt) -> Fault:
        """The fault for an error status, or for an error in a reply whose status was fine."""
        message, labels = _read_error(body)
        said = f"{labels} {message}"
        shown = (
            f"{self.url} answered"
            + (f" {status}" if status else " with an error")
            + (f": {message}" if message else "")
        )
        if status is None:
            number = re.search(r"\b[45]\d\d\b", labels)
            status = (
                int(number[0]) if number else next((code for word, code in _STATUSES.items() if word in labels), 500)
            )
        wait = _retry_after(headers)
        if status == 402 or (_NO_QUOTA.search(said) and not wait and "RESOURCE_EXHAUSTED" not in labels):
            return self._fault("rate_limited", shown, None, status=status)
        if "content_filter" in labels or "content_policy" in labels:
            return self._fault("content_filtered", shown, None, status=status)
        if status == 429 or "rate_limit" in labels:
            asked = f" (it asks for a wait of {wait:.3g} s)" if wait else ""
            return self._fault("rate_limited", shown + asked, wait, status=status, retry_after=wait)
        if status in (401, 403):
            return self._fault(
                "provider_auth_failed", f"{shown} (the key is from {self.variables}_API_KEY)", None, status=status
            )
        if status == 413 or _TOO_LONG.search(said):
            return self._fault("context_window_exceeded", f"{shown}\n{_largest_parts(prompt)}", None, status=status)
        if status < 500 and (_NO_MODEL.search(said) or (status == 404 and "model" in said.lower())):
            return self._fault("model_not_found", f"There is no model {self.model}. {shown}", None, status=status)
        if status in (404, 405) or 300 <= status < 400:
            shown += f" (is {self.variables}_BASE_URL right, and does the server speak this API?)"
        return self._fault(
            "provider_error", shown, wait if status in (408, 409) or status >= 500 else None, status=status
        )

    def unusable(self, problem: Unusable, charge: Charge, prompt: Prompt) -> Fault:
        match problem.why:
            case "truncated":
                fault = self._fault(
                    "output_truncated", f"The reply of {self.model} was cut off at its token limit", None
                )
            case "filtered":
                fault = self._fault("content_filtered", f"{self.model} gave no answer: {_brief(problem.detail)}", None)
            case "overflow":
                message = f"The reply of {self.model} filled its context window. {_largest_parts(prompt)}"
                fault = self._fault("context_window_exceeded", message, None)
            case "dropped":
                fault = self._fault("provider_unreachable", f"The reply from {self.url} broke off before its end", 0)
            case "malformed":
                fault = self._fault(
                    "provider_error", f"The reply from {self.url} cannot be used: {_brief(problem.detail)}", 0
                )
        fault.charge = charge if charge.input or charge.output or fault.retry_after is None else None
        return fault

    def _fault(self, code: str, message: str, wait: float | None, /, **details: object) -> Fault:
        error = StoplineError(code, message, details={"model": self.model, "endpoint": self.url, **details})
        return Fault(error, harmless=True, retry_after=wait)


def _read_error(body: Any) -> tuple[str, str]:
    """The message in an error body, and its codes and types. No two servers nest them alike."""
    labels: list[str] = []
    extras: list[str] = []
    for _ in range(6):
        if isinstance(body, list) and body:
            body = cast("Any", body[0])
        elif isinstance(body, dict):
            fields = cast("dict[str, Any]", body)
            labels += [str(fields[name]) for name in ("type", "code", "status") if fields.get(name)]
            extras += [f"({name}: {fields[name]})" for name in ("param", "loc", "metadata") if fields.get(name)]
            body = next((fields[name] for name in ("error", "message", "detail", "msg") if fields.get(name)), "")
    return _brief(" ".join([str(cast("object", body)), *extras])), " ".join(labels)


def _brief(text: str) -> str:
    return clip(" ".join(redact(text[:20_000]).split()), 1000)  # masked before it is cut, which could halve a key


def _retry_after(headers: Mapping[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0


def _largest_parts(prompt: Prompt) -> str:
    sizes = {
        "the instructions": len(prompt.instructions),
        "the tool definitions": len(encode(prompt.tools)) if prompt.tools else 0,
    }
    for message in prompt.messages:
        if isinstance(message, ToolResults):
            parts = [(f"results of {result.name}", len(result.content)) for result in message.content]
        elif isinstance(message, UserMessage):
            parts = [("the user's messages", len(message.content))]
        else:
            parts = [("the model's replies", len(encode(message)))]
        for name, size in parts:
            sizes[name] = sizes.get(name, 0) + size
    largest = sorted(sizes.items(), key=lambda item: -item[1])[:3]
    return "The room is taken by " + ", ".join(f"{name} ({size:,} characters)" for name, size in largest if size)
