"""Turning OpenTelemetry on. It is an extra, and is loaded only here."""

from typing import Any

from stopline.errors import StoplineError
from stopline.runs.sinks import Subscription, subscribe


def instrument(
    tracer_provider: Any = None,
    *,
    content: bool = False,
    paths: bool = False,
    exceptions: bool = False,
    sample: float = 1.0,
) -> Subscription:
    """Send a span for each run, model call, tool call and wait to this provider, or to the global one.

    Spans hold no arguments, results or replies without `content`, no file names without `paths`, and no error text
    without `exceptions`. What they do hold is redacted.
    """
    try:
        from stopline.diagnose.tracing import Spans
    except ImportError:
        fix = "Install the extra otel. In a clone of Stopline: pip install '.[otel]'"
        raise StoplineError(
            "missing_dependency", "Tracing needs OpenTelemetry, which is not installed", fix=fix
        ) from None
    return subscribe(Spans(tracer_provider, content=content, paths=paths, exceptions=exceptions), sample=sample)
