"""A function's parameters and return type, as the things that validate a call to it."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, NotRequired, Union, cast, get_args, get_origin, get_type_hints

from stopline.errors import StoplineError
from stopline.errors.location import where_defined
from stopline.errors.redaction import redact_data
from stopline.runs.values import JSON_CONFIG, Codec, canonical, check_finite, decode, portable
from stopline.tools.context import ToolContext

_MAYBE_NOT_FINITE = re.compile(rb"nan|inf|e\+?\d{3}", re.I)
_ARGS_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\n(?:(?: .*)?(?:\n|\Z))*", re.M)
_ANYTHING = inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)])


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, namespace: Mapping[str, Any] | None = None) -> None:
        """Raises `NameError` if an annotation names something that is not defined yet."""
        self._name = name
        source = _source(function)
        self.location = where_defined(source)
        try:
            whole = inspect.signature(function)
        except ValueError:  # some built-in functions do not say
            whole = _ANYTHING
        annotated = source.__init__ if inspect.isclass(source) else source
        hints = (
            get_type_hints(annotated, localns=dict(namespace or {}), include_extras=True)
            if inspect.isroutine(annotated)
            else {}
        )
        hints |= {"return": source} if inspect.isclass(source) else {}
        # What a partial has bound is the author's choice, and no caller's to see or change.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        whole = whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in bound])
        self.context_name = next((name for name in whole.parameters if _is_context(hints.get(name))), None)
        self._whole = whole
        self.parameters = {name: parameter for name, parameter in whole.parameters.items() if name != self.context_name}
        self.hints = {name: hints.get(name, Any) for name in self.parameters}
        self._visible = whole.replace(parameters=list(self.parameters.values()))
        self._names = tuple(self.parameters)
        self._by_keyword = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in whole.parameters.values())
        self._by_position = all(p.kind == p.POSITIONAL_OR_KEYWORD for p in whole.parameters.values())
        try:
            self.arguments: Codec[dict[str, Any]] = Codec(self._arguments_type(), f"The parameters of {name}")
            self.result: Codec[Any] = Codec(hints.get("return", Any), f"The return type of {name}")
        except StoplineError as error:
            error.at(self.location)
            raise

    @staticmethod
    def read(function: Callable[..., Any], name: str, namespace: Mapping[str, Any]) -> "Signature":
        """The signature, when every type in it has to exist by now."""
        try:
            return Signature(function, name, namespace)
        except NameError as error:
            message, location = f"An annotation of {name} cannot be read: {error}", where_defined(_source(function))
            raise StoplineError(
                "invalid_schema", message, fix="Import or define that type.", location=location
            ) from None

    @property
    def takes_any_number(self) -> bool:
        return any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.parameters.values())

    def load(self, json: bytes) -> dict[str, Any]:
        """Validate a model's arguments. What runs has to be what a rule or a person judged, so nothing is dropped."""
        arguments = self.arguments.load(json, forbid_extra=self._is_closed)
        if _MAYBE_NOT_FINITE.search(json):  # NaN would pass any comparison that guards a call
            check_finite(arguments)
        return arguments

    @functools.cached_property
    def _is_closed(self) -> bool:
        """Whether none of its types asks to be given unknown fields."""
        records = self.arguments.schema().get("$defs", {}).values()
        return not any(record.get("additionalProperties") for record in records)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The given arguments by name. Raises `TypeError` as the call would."""
        if self._by_position and not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))
        return self._visible.bind(*args, **kwargs).arguments

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        if self._by_keyword:
            return function(**arguments)
        bound = self._whole.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    def schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        """The JSON Schema of the arguments, without the titles that would only cost tokens."""
        schema = self.arguments.schema()
        schema.pop("title", None)
        for name, field in schema.setdefault("properties", {}).items():
            field.pop("title", None)
            if name in descriptions:
                field.setdefault("description", descriptions[name])
            default = self.parameters[name].default if name in self.parameters else None
            if isinstance(default, str | int | float | Enum):
                shown = {name: decode(canonical(default, f"The default of {name}"))}
                if redact_data(shown) == shown:
                    field.setdefault("default", shown[name])
        return schema

    def _arguments_type(self) -> Any:
        from pydantic.fields import FieldInfo
        from typing_extensions import TypedDict

        fields: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            hint = portable(self.hints[name])
            if parameter.kind == Parameter.VAR_POSITIONAL:
                fields[name] = NotRequired[tuple[hint, ...]]
            elif parameter.kind == Parameter.VAR_KEYWORD:
                fields[name] = NotRequired[dict[str, hint]]
            elif isinstance(parameter.default, FieldInfo):
                fields[name] = Annotated[hint, parameter.default]
            else:
                fields[name] = hint if parameter.default is Parameter.empty else NotRequired[hint]
        arguments = cast("Any", TypedDict)(self._name, fields)
        arguments.__pydantic_config__ = {**JSON_CONFIG, "extra": "forbid"}
        return arguments


def describe(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """What the docstring says about the function, and about each parameter."""
    text = inspect.getdoc(_source(function)) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    parameters = {parameter.arg_name: parameter.description for parameter in parsed.params if parameter.description}
    return _ARGS_SECTION.sub("", text).strip() if parameters else text, parameters


def _source(function: Any) -> Any:
    """The function that has the annotations and the docstring."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else function.__call__


def _is_context(hint: object) -> bool:
    if get_origin(hint) in (
        Union,
        UnionType,
        Annotated,
    ):  # optional, so that the function can also be called outside a run
        return any(map(_is_context, get_args(hint)))
    return hint is ToolContext or get_origin(hint) is ToolContext
