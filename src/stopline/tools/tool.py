"""The one kind of tool: what a model calls, and what a workflow's step is."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, cast, get_args, overload

from stopline.errors import Location, Site, StoplineError
from stopline.errors.location import caller_frame
from stopline.runs import checks
from stopline.runs.clock import Duration, seconds
from stopline.runs.entries import UNREPEATABLE, Idempotency, Risk
from stopline.runs.guards import Retry
from stopline.runs.scope import current_scope
from stopline.runs.values import canonical
from stopline.tools.signature import Signature, describe

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Arguments = Mapping[str, Any]
RISKS: tuple[Risk, ...] = get_args(Risk)


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A tool's own demand for a person's approval, with more to it than `approval=True`."""

    when: Callable[[Arguments], bool] | None = None
    """Ask only about calls for whose arguments this is true."""
    reason: str = "approval_required"
    message: str | None = None
    ttl: Duration | None = None
    """How long a request stays open."""

    def __post_init__(self) -> None:
        if self.ttl is not None:
            seconds(self.ttl, "Approval.ttl")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    risk: Risk
    """`mutating` unless said otherwise."""
    risk_rule: Callable[[Arguments], Risk | None]
    """Raises the risk of a call, going by its arguments. It cannot lower it."""
    idempotency: Idempotency
    """`reconcile` unless said otherwise, or `idempotent` for a call that is `read_only`."""
    approval: bool | Approval | Callable[[Arguments], bool]
    retries: int | Retry
    timeout: Duration
    key: object
    """Tells apart steps that differ in something other than their arguments, such as a method's object."""
    kind: str
    metadata: Mapping[str, Any]


class Tool(Generic[P, R_co]):
    """A function, with what may be assumed about calling it. Outside a run, calling it just calls the function."""

    def __init__(self, function: Callable[P, R_co], **options: Unpack[ToolOptions]) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            message = f"A tool is a function that returns its result; got {function!r}"
            raise StoplineError("invalid_operation_handler", message, location=Site.of_caller().locate())
        function, options = _beneath_any_tool(function, options)
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.site = function, options, Site.of_caller()
        try:
            self._configure(options)
        except StoplineError as error:
            error.at(self.site.locate())
            raise
        self._namespace: Mapping[str, Any] = {}
        self._signature: Signature | None = None
        try:
            self._signature = Signature(function, self.name, caller_frame().f_locals)
        except NameError:  # a type that is defined further down; it has to exist by the first use
            self._namespace = caller_frame().f_locals

    def _configure(self, options: ToolOptions) -> None:
        checks.known(options, ToolOptions.__optional_keys__, "A tool")
        inner: Any = getattr(self.function, "func", self.function)
        self.name = checks.text(options.get("name", getattr(inner, "__name__", type(inner).__name__)), "A tool's name")
        within = getattr(inner, "__qualname__", "").rpartition("<locals>.")[2].rpartition(".")[0]
        self.step_name = f"{within}.{self.name}" if within and "name" not in options else self.name
        """With its class, if it has one, so that `Mail.send` is never taken for `Sms.send`."""
        self.risk: Risk = checks.one_of(options.get("risk", "mutating"), RISKS, f"The risk of {self.name}")
        self.risk_rule = options.get("risk_rule")
        self._idempotency: Idempotency | None = options.get("idempotency")
        if self._idempotency is not None:
            checks.one_of(self._idempotency, get_args(Idempotency), f"The idempotency of {self.name}")
        if self.risk == "read_only" and self._idempotency in UNREPEATABLE and not self.risk_rule:
            raise StoplineError("invalid_spec", f"{self.name} is read_only, so it cannot also be {self._idempotency}")
        self.approval = _approval(options.get("approval", False), self.name)
        self.retry = _retry(options.get("retries", 0), self.name)
        if self.retry and self.idempotency_at("sensitive" if self.risk_rule else self.risk) in UNREPEATABLE:
            fix = 'If a second call with the same idempotency key does no harm, declare idempotency="idempotent".'
            raise StoplineError("invalid_spec", f"{self.name} has retries, but is not safe to repeat", fix=fix)
        timeout = options.get("timeout")
        self.timeout = None if timeout is None else seconds(timeout, f"The timeout of {self.name}")
        self.key = options.get("key")
        canonical(self.key, f"The key of {self.name}")
        self.kind = checks.text(options.get("kind", "operation"), f"The kind of {self.name}")
        self.metadata = MappingProxyType(dict(options.get("metadata", {})))
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            self._signature = Signature.read(self.function, self.name, self._namespace)
        return self._signature

    @property
    def location(self) -> Location:
        return (self._signature and self._signature.location) or self.site.locate()

    @functools.cached_property
    def description(self) -> str:
        return self.options.get("description") or describe(self.function)[0]

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        return self.signature.schema(describe(self.function)[1])

    @property
    def is_declared(self) -> bool:
        """Its author has said whether it can be repeated."""
        return self._idempotency is not None or self.risk == "read_only"

    @property
    def idempotency(self) -> Idempotency:
        return self.idempotency_at(self.risk)

    def idempotency_at(self, risk: Risk) -> Idempotency:
        if risk == "read_only" and self._idempotency not in ("pure", "dedupe"):
            return "idempotent"
        return self._idempotency or "reconcile"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        scope = current_scope()
        if scope is None:
            return self.function(*args, **kwargs)
        from stopline.tools.steps import call_directly  # which is built on this module

        return cast("R_co", call_directly(scope, self, args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> "Self | Tool[..., R_co]":
        """A decorated method becomes a tool of each instance."""
        if instance is None:
            return self
        bound = Tool[..., R_co](cast("Any", self.function).__get__(instance, owner), **self.options)
        if hasattr(instance, "__dict__") and not isinstance(instance, type):
            instance.__dict__[self.function.__name__] = bound
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name} {self.risk} {self.idempotency}>"


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Declare a function as a tool. Undeclared means unsafe: it has side effects, and is never repeated unasked."""
    if function is None:
        return functools.partial(tool, **options)
    return Tool(function, **options)


def read_only_copy(arguments: Arguments) -> Arguments:
    return MappingProxyType(copy.deepcopy(dict(arguments)))


def _beneath_any_tool(function: Any, options: ToolOptions) -> tuple[Any, ToolOptions]:
    """A tool, or a partial of one, keeps what it declared. Under a decorator, that would be lost in silence."""
    inner: Any = getattr(function, "func", function)
    if isinstance(inner, Tool):
        plain = cast("Tool[..., Any]", inner).function
        return (
            plain if inner is function else functools.partial(plain, *function.args, **function.keywords)
        ), inner.options | options
    if isinstance(inspect.unwrap(inner, stop=lambda wrapped: isinstance(wrapped, Tool)), Tool):
        message = f"{getattr(inner, '__name__', 'The function')} is a decorator around a tool"
        fix = "Put @stopline.tool outermost, above the other decorators."
        raise StoplineError("invalid_operation_handler", message, fix=fix, location=Site.of_caller().locate())
    return function, options


def _approval(setting: object, name: str) -> Approval | None:
    if isinstance(setting, bool):
        return Approval() if setting else None
    if isinstance(setting, Approval):
        return setting
    if callable(setting):
        return Approval(when=cast("Callable[[Arguments], bool]", setting))
    message = f"The approval of {name} must be True, False, a predicate or a stopline.Approval, not {setting!r}"
    raise StoplineError("invalid_spec", message)


def _retry(setting: object, name: str) -> Retry | None:
    if isinstance(setting, Retry):
        return setting
    retries = checks.whole(setting, f"The retries of {name}", least=0)
    return Retry(attempts=retries + 1) if retries else None
