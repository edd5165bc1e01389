"""The one value codec. Values are stored as JSON, never pickled, and one that would come back changed is refused."""

import dataclasses
import math
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Set
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Generic, NewType, TypeVar, cast

import msgspec

from stopline.errors import StoplineError

if TYPE_CHECKING:
    from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

JSON_CONFIG: "ConfigDict" = {"ser_json_inf_nan": "strings", "ser_json_bytes": "base64", "val_json_bytes": "base64"}

_SCALARS = (str, int, bool, type(None))
_UNWRITABLE = (TypeError, ValueError, RecursionError, OverflowError, msgspec.MsgspecError)
_DEEPEST = 200


class Mismatch(ValueError):
    """A value does not fit its type. Each problem is `field.path: what is wrong`, without the value itself."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(problems)
        super().__init__("; ".join(problems))


class Codec(Generic[T]):
    """Validates, writes and reads the values of one type. With the type `Any`, they are plain JSON."""

    def __init__(self, annotation: Any, what: str) -> None:
        self.annotation = annotation
        self._adapter = cast("TypeAdapter[T]", _adapt(annotation, what))

    def check(self, value: object) -> T:
        """Validate a Python value. Raises `Mismatch`."""
        try:
            return self._adapter.validator.validate_python(value)
        except ValueError as error:
            raise _mismatch(error) from None

    def load(self, json: bytes | str, *, forbid_extra: bool = False) -> T:
        """Validate JSON. Raises `Mismatch`."""
        try:
            return self._adapter.validator.validate_json(json, extra="forbid" if forbid_extra else None)
        except ValueError as error:
            raise _mismatch(error) from None

    def dump(self, value: T, what: str) -> bytes:
        """The value's JSON form, which may not lead back to it. That is enough for a value that only a model reads."""
        if isinstance(value, bytes):  # such as a program's output, which in base64 would tell a model nothing
            return encode(value.decode(errors="backslashreplace"))
        try:
            return self._adapter.serializer.to_json(value, by_alias=True, warnings=False, fallback=_for_reading)
        except _UNWRITABLE:
            raise unrecordable(value, what) from None

    def store(self, value: T, what: str, *, ordered: bool = False) -> bytes:
        """JSON from which `load` gives the same value again; with `ordered`, the same JSON in every process."""
        serializer = self._adapter.serializer
        try:
            json = serializer.to_json(value, by_alias=True, round_trip=True, warnings=False)
            if ordered:
                json = encode(
                    _sort_sets(
                        decode(json), serializer.to_python(value, by_alias=True, round_trip=True, warnings=False)
                    )
                )
            back = self.load(json)
            if type(value) in _SCALARS and type(back) is type(value):
                if back == value:
                    return json
            elif (change := _first_change(value, back, "$")) is None:
                return json
            else:
                raise _refusal(what, *change, "would not come back unchanged from JSON")
        except _UNWRITABLE:
            pass
        raise unrecordable(value, what)

    def schema(self) -> dict[str, Any]:
        from pydantic import PydanticUserError

        try:
            return self._adapter.json_schema()
        except PydanticUserError as error:
            raise StoplineError("invalid_schema", f"{type_name(self.annotation)} has no JSON Schema") from error


def canonical(value: object, what: str) -> bytes:
    """JSON that is the same for equal values in every process: keys and sets are sorted."""
    try:
        return encode(value if type(value) in _SCALARS else _ordered(value))
    except _UNWRITABLE:
        raise unrecordable(value, what) from None


def split_object(json: bytes) -> dict[str, bytes]:
    """The members of a JSON object, each still as JSON."""
    return {name: bytes(member) for name, member in _decode_members(json).items()}


def join_object(members: Mapping[str, bytes]) -> bytes:
    return encode({name: msgspec.Raw(member) for name, member in members.items()})


def normal(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """The same values, written so that the order of an object's keys no longer shows."""
    return {name: _encode_sorted(decode(json)) if b"{" in json else json for name, json in members.items()}


def identity_of(given: Mapping[str, bytes], key: object = None) -> str:
    """What tells a call from others of the same name."""
    parts = [canonical(key, "The key")] if key is not None else []
    for name in sorted(given):
        parts += (name.encode(), given[name])
    return digest(b"\0".join(parts))


def check_finite(value: object, path: str = "") -> None:
    """Raises `Mismatch` for an infinity or a NaN."""
    if isinstance(value, float) and not math.isfinite(value):
        raise Mismatch(f"{path.lstrip('.')}: Input should be a finite number")
    for step, part in _parts(value):
        check_finite(part, path + step)


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


def type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def unrecordable(value: object, what: str) -> StoplineError:
    """An error that names the innermost part of `value` that has no JSON form."""
    path = "$"
    for _ in range(_DEEPEST):
        culprit = next(((step, part) for step, part in _parts(value) if not _writable(part)), None)
        if culprit is None:
            return _refusal(what, path, value, "cannot be recorded as JSON")
        path, value = path + culprit[0], culprit[1]
    return _refusal(what, "$", value, "is circular or nested too deeply to record")


def _refusal(what: str, path: str, value: object, reason: str) -> StoplineError:
    kind = type(value).__name__
    message = f"{what} {reason}: {path} is of type {kind}"
    return StoplineError("non_serializable_snapshot_value", message, details={"path": path, "type": kind})


def _adapt(annotation: Any, what: str) -> "TypeAdapter[Any]":
    from pydantic import PydanticUserError, TypeAdapter
    from pydantic_core import SchemaError

    try:
        # Wrapped, because Pydantic takes no config for a bare dataclass or TypedDict.
        adapter = TypeAdapter[Any](cast("Any", NewType)("Value", portable(annotation)), config=JSON_CONFIG)
        adapter.rebuild(raise_errors=True)
    except (PydanticUserError, SchemaError, NameError, TypeError, RecursionError) as error:
        reason = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
        raise StoplineError("invalid_schema", f"{what} cannot be validated: {reason}") from None
    return adapter


def portable(annotation: Any) -> Any:
    """Before Python 3.12, Pydantic takes only the `TypedDict` of `typing_extensions`."""
    if sys.version_info >= (3, 12):
        return annotation
    if typing.is_typeddict(annotation):
        from typing_extensions import TypedDict

        hints = typing.get_type_hints(annotation, include_extras=True)
        fields = {name: portable(hint) for name, hint in hints.items()}
        optional = {name: typing.NotRequired[fields[name]] for name in annotation.__optional_keys__}
        return cast("Any", TypedDict)(annotation.__name__, fields | optional)
    inner = getattr(annotation, "__args__", ())
    changed = tuple(map(portable, inner))
    if changed == inner:
        return annotation
    if isinstance(annotation, types.UnionType):
        return cast("Any", typing.Union)[changed]
    return annotation.copy_with(changed) if hasattr(annotation, "copy_with") else annotation.__origin__[changed]


def _mismatch(error: ValueError) -> Mismatch:
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False, include_input=False)[:20]
        return Mismatch(*(": ".join(filter(None, (".".join(map(str, p["loc"])), p["msg"]))) for p in problems))
    raise error


def _for_reading(value: object) -> object:
    return msgspec.to_builtins(value)


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """The members of a container or record, each with the step that leads to it."""
    if isinstance(value, Mapping):
        yield from ((f".{key}", item) for key, item in cast("Mapping[object, object]", value).items())
    elif isinstance(value, list | tuple | Set):
        yield from ((f"[{index}]", item) for index, item in enumerate(cast("list[object]", value)))
    elif isinstance(value, type):
        return
    elif dataclasses.is_dataclass(value):
        yield from ((f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value))
    elif _is_model(value):
        yield from ((f".{name}", item) for name, item in cast("list[tuple[str, object]]", value))


def _is_model(value: object) -> bool:
    return hasattr(type(value), "model_fields")


def _writable(value: object) -> bool:
    try:
        encode(_ordered(value))
    except _UNWRITABLE:
        return False
    return True


def _ordered(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [_ordered(item) for item in cast("list[Any]", value)]
    if isinstance(value, Set):
        return sorted((_ordered(item) for item in cast("Set[Any]", value)), key=encode)
    if isinstance(value, Mapping):
        items = cast("Mapping[Any, Any]", value).items()
        pairs = [(key if isinstance(key, str) else encode(_ordered(key)).decode(), item) for key, item in items]
    elif not isinstance(value, type) and (_is_model(value) or dataclasses.is_dataclass(value)):
        pairs = [(step[1:], item) for step, item in _parts(value)]
    elif isinstance(value, Iterator):
        raise TypeError("reading an iterator would use it up")
    else:
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value, bytes_mode="base64", fallback=_for_reading)
    return {key: _ordered(item) for key, item in sorted(pairs, key=lambda pair: pair[0])}


def _sort_sets(json: Any, value: Any) -> Any:
    """JSON data with each list sorted that stands for a set in `value`."""
    if isinstance(value, Set) and isinstance(json, list):
        return sorted(cast("list[Any]", json), key=encode)
    if isinstance(value, dict) and isinstance(json, dict):
        pairs = zip(cast("dict[str, Any]", json).items(), cast("dict[Any, Any]", value).values(), strict=True)
        return {name: _sort_sets(member, original) for (name, member), original in pairs}
    if isinstance(value, list | tuple) and isinstance(json, list):
        return [_sort_sets(*pair) for pair in zip(cast("list[Any]", json), cast("list[Any]", value), strict=True)]
    return json


def _first_change(value: Any, back: Any, path: str) -> tuple[str, object] | None:
    """Where the value that came back differs from the one that was written, if anywhere."""
    if value == back or (value != value and back != back):  # NaN equals nothing, not even itself
        return None
    ours, theirs = list(_parts(value)), list(_parts(back))
    if ours and type(value) is type(back) and len(ours) == len(theirs):
        if isinstance(value, Mapping) and list(cast("Any", value)) != list(back):
            return path, cast("object", value)
        changes = (_first_change(a, b, path + step) for (step, a), (_, b) in zip(ours, theirs, strict=True))
        return next(filter(None, changes), None)
    return path, cast("object", value)
