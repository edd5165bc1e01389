import json
from contextlib import contextmanager
from pathlib import Path

import pytest

import stopline
from stopline.models import ToolResults


@contextmanager
def fails(code, *phrases):
    """Expect a StoplineError with this code, whose message or fix has these phrases."""
    with pytest.raises(stopline.StoplineError) as caught:
        yield caught
    assert caught.value.code == code, str(caught.value)
    for phrase in phrases:
        assert phrase in f"{caught.value.message}\n{caught.value.fix}"


async def turn(agent, text="Go", *, streamed=False, **options):
    """Run an agent. When streamed, also check that the last model call's deltas add up to its text."""
    if not streamed:
        return await agent.run(text, **options)
    stream = agent.stream(text, **options)
    events = [event async for event in stream]
    run = await stream.result()
    if run.status == "completed":
        last = [event for event in events if event.name == "model.message"][-1]
        deltas = [event.data for event in events if event.name == "model.delta" and event.effect_id == last.effect_id]
        assert "".join(delta["text"] for delta in deltas if delta["kind"] == "content") == last.data["text"]
    return run


def told(model):
    """The tool results in a fake model's latest prompt."""
    batches = [message for message in model.prompts[-1].messages if isinstance(message, ToolResults)]
    return [result.content for batch in batches for result in batch.content]


def names(events):
    return [event.name for event in events]


def flow(body):
    @stopline.workflow
    async def main():
        return await body()

    return main


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
