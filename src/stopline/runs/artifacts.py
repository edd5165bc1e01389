"""Artifacts: a run's texts that can be referred to. They are in the journal; the run folder has copies."""

from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from stopline.runs.effects import Effect
from stopline.runs.history import History
from stopline.runs.values import decode

ARTIFACT = "artifact"
"""The name of the marks that hold what a workflow published or imported."""


class ArtifactRef(msgspec.Struct, frozen=True, rename="camel"):
    run_id: str
    artifact_id: str
    name: str
    """Not unique, and never a path."""
    sha256: str

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """So that a reference can be a workflow's input or result."""
        from pydantic_core import core_schema as schema

        fields = schema.dict_schema(schema.str_schema(), schema.str_schema())
        return schema.no_info_before_validator_function(
            lambda value: msgspec.to_builtins(value) if isinstance(value, cls) else value,
            schema.no_info_after_validator_function(lambda value: msgspec.convert(value, cls), fields),
            serialization=schema.plain_serializer_function_ser_schema(msgspec.to_builtins),
        )


class Artifact(NamedTuple):
    reference: ArtifactRef
    kind: str
    """`answer`, `published`, `primary` or `input`."""
    text: str
    effect: Effect
    source: dict[str, str] | None = None
    """The reference that it was imported by."""


def answer_of(history: History, turn: Effect) -> Artifact:
    json = history.result(turn)
    text, suffix = (decode(json), "md") if json.startswith(b'"') else (json.decode(), "json")
    return Artifact(_refer(history, turn, f"{turn.call_id}.{suffix}", text), "answer", text, turn)


def artifact_in(history: History, mark: Effect) -> Artifact:
    facts = decode(history.result(mark))
    return Artifact(
        _refer(history, mark, facts["name"], facts["text"]), facts["kind"], facts["text"], mark, facts.get("source")
    )


def _refer(history: History, effect: Effect, name: str, text: str) -> ArtifactRef:
    return ArtifactRef(history.run_id, f"artifact-{effect.number:04}", name, sha256(text.encode()).hexdigest())
