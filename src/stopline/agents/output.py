"""An agent's output type: the schema that the model is given, and reading its answer."""

import re
from typing import Any, Generic, TypeVar, cast

from stopline.errors import StoplineError
from stopline.runs.values import Codec, Mismatch, decode, encode, split_object

T = TypeVar("T")

_WRAPPER = "result"
_FENCED = re.compile(r"```[A-Za-z]*[ \t]*\r?\n(.*)\r?\n[ \t]*```", re.S)


class Output(Generic[T]):
    def __init__(self, annotation: Any) -> None:
        self.schema: dict[str, Any] | None = None
        self._codec: Codec[T] | None = None
        self._is_wrapped = False
        self._fields: set[str] = set()
        self._choices: list[object] = []
        if annotation is not str:
            self._codec = Codec(annotation, "The output type")
            schema = self._codec.schema()
            if "$ref" in schema:  # a recursive type, whose top has to be spelled out
                schema = {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
            self._is_wrapped = "properties" not in schema  # providers take only an object at the top
            self._choices = schema.get("enum", [])
            self._fields = set() if schema.get("additionalProperties") else set(schema.get("properties", ()))
            self.schema = _wrap(schema) if self._is_wrapped else schema

    def read(self, text: str) -> bytes:
        """The answer, validated, as the JSON to store. Raises `Mismatch`."""
        if self._codec is None:
            return encode(text)
        first: Mismatch | None = None
        for json in self._readings(text):
            try:
                value = self._codec.load(json)
            except Mismatch as error:
                first = first or error
                continue
            try:
                return self._codec.store(value, "The output")
            except StoplineError:  # validators change it each time, so only what the model wrote leads back to it
                return encode(decode(json))
        assert first is not None
        raise first

    def load(self, json: bytes) -> T:
        return cast("T", decode(json)) if self._codec is None else self._codec.load(json)

    def _readings(self, text: str) -> list[bytes]:
        """What the answer may be meant as, the likeliest first."""
        text = text.strip()
        if text.startswith("<think>"):  # some servers leave a model's thinking in its answer
            text = text.partition("</think>")[2].strip()
        if not text.startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
            text = fenced[1]
        json = text.encode()
        try:
            members = split_object(json)
        except ValueError:
            members = {}
        inner = [members[_WRAPPER]] if list(members) == [_WRAPPER] else []
        if self._is_wrapped:
            return [*inner, json, *([encode(text)] if text in self._choices else [])]
        if members and self._fields and not self._fields & members.keys():  # every default would pass for an answer
            if inner and inner[0].startswith(b"{"):
                return self._readings(inner[0].decode())
            raise Mismatch(f"The object has none of the fields {', '.join(sorted(self._fields))}")
        return [json]


def _wrap(schema: dict[str, Any]) -> dict[str, Any]:
    inner = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    wrapper = {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER], "additionalProperties": False}
    return wrapper | {"$defs": schema["$defs"]} if "$defs" in schema else wrapper
