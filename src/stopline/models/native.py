"""A model behind one of the three wire formats, over HTTP."""

import asyncio
import io
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from stopline.errors import StoplineError
from stopline.errors.error import summarize
from stopline.errors.redaction import is_secret_name, protect_key
from stopline.models import http
from stopline.models.anthropic import AnthropicWire
from stopline.models.chat import ChatWire
from stopline.models.faults import Endpoint
from stopline.models.messages import Reply
from stopline.models.model import Model, OnDelta, Prompt, Settings
from stopline.models.providers import PROVIDERS, Selector
from stopline.models.responses import ResponsesWire
from stopline.models.sse import DONE, EventStream
from stopline.models.wire import Reader, Reported, Unusable, Wire, parse
from stopline.runs.clock import seconds
from stopline.runs.usage import Charge
from stopline.runs.values import encode

_WIRES: dict[str, type[Wire]] = {"chat": ChatWire, "responses": ResponsesWire, "anthropic": AnthropicWire}
_OFFICIAL_HOSTS = (".openai.com", ".openai.azure.com", ".anthropic.com")
_COMMON_SETTINGS = frozenset(("timeout", "extra_headers", "extra_body"))
_LONGEST_REPLY = 128 * 2**20
_LARGE_REQUEST = 2**20  # aiohttp wants more than this as a stream


@dataclass(slots=True)
class _Encoded:
    """A turn's request so far. Each message is encoded once, and a request is a join."""

    headers: dict[str, str]
    proxy: str | None
    timeout: aiohttp.ClientTimeout
    form: object = None
    parts: list[bytes] = field(default_factory=lambda: [b""])
    messages: int = 0


class NativeModel(Model):
    def __init__(self, selector: Selector, base_url: str, key: str) -> None:
        provider, wire = PROVIDERS[selector.provider], _WIRES[PROVIDERS[selector.provider].format]
        self.name = f"{selector.provider}:{selector.name}"
        self.tariff = provider.price_list and f"{provider.price_list}:{selector.name}"
        self._url = _endpoint(base_url or provider.base_url, wire.path, provider.variables)
        self._wire = wire(
            selector.provider, selector.name, selector.effort, (self._url.host or "").endswith(_OFFICIAL_HOSTS)
        )
        self._endpoint = Endpoint(self.name, str(self._url.with_query(None)), provider.variables)
        self._key, self._needs_key = key, provider.needs_key
        for value in (key, *(value for name, value in self._url.query.items() if is_secret_name(name))):
            protect_key(value)

    def cautions(self, settings: Settings) -> list[StoplineError]:
        supported = _COMMON_SETTINGS | self._wire.other_settings | self._wire.setting_names.keys()
        left_out = (name for name in settings if name not in supported)
        return [
            StoplineError("setting_unsupported", f"{self.name} has no setting {name}, so it is left out")
            for name in left_out
        ]

    def preview(self, prompt: Prompt) -> dict[str, Any]:
        return {
            "url": self._endpoint.url,
            "body": parse(self._body(self._begin(prompt.settings), prompt, stream=False)),
        }

    def check_ready(self) -> None:
        variable = f"{self._endpoint.variables}_API_KEY"
        if self._needs_key and not self._key:
            fix = f"Set {variable} (to anything, for a server that wants no key), then: stopline resume {{run}}"
            raise StoplineError(
                "missing_provider_credentials", f"{self.name} needs a key, and {variable} is not set", fix=fix
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise StoplineError(
                "missing_provider_credentials", f"{variable} holds a line break or another character that no key has"
            )

    async def reply(self, prompt: Prompt, on_delta: OnDelta | None) -> tuple[Reply, Charge]:
        if prompt.memo is None:
            self.check_ready()
            prompt.memo = self._begin(prompt.settings)
        encoded: _Encoded = prompt.memo
        body = self._body(encoded, prompt, stream=on_delta is not None)
        reader, client = self._wire.reader(on_delta), await http.session()
        try:
            async with client.post(
                self._url,
                data=body if len(body) < _LARGE_REQUEST else io.BytesIO(body),
                headers=encoded.headers,
                proxy=encoded.proxy,
                timeout=encoded.timeout,
                allow_redirects=False,  # the key would follow
            ) as response:
                if not 200 <= response.status < 300:
                    raise self._endpoint.refused(response.status, await _error_body(response), response.headers, prompt)
                await _read(response.content, reader)
            reply = Reply(reader.parts(), self._wire.provider)
            if not all(type(call.name) is str and call.name for call in reply.calls):
                raise Unusable("malformed", "a tool call in it has no name")
            return reply, reader.charge(self.tariff)
        except Reported as error:
            raise self._endpoint.refused(None, error.body, {}, prompt) from None
        except Unusable as problem:
            raise self._endpoint.unusable(problem, reader.charge(self.tariff), prompt) from None
        except TimeoutError as error:
            is_connecting = isinstance(error, aiohttp.ConnectionTimeoutError)
            reason = (
                "connecting timed out" if is_connecting else f"no whole reply came within {encoded.timeout.total:g} s"
            )
            raise self._endpoint.unreachable(reason) from None
        except aiohttp.ClientResponseError as error:  # its text would show the request's headers
            raise self._endpoint.unreachable(f"{error.status} {error.message}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise self._endpoint.unreachable(
                summarize(error), retry=not isinstance(error, aiohttp.InvalidURL)
            ) from None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            problem = Unusable("malformed", f"it is not shaped as this API's replies are ({summarize(error)})")
            raise self._endpoint.unusable(problem, reader.charge(self.tariff), prompt) from None

    def _body(self, encoded: _Encoded, prompt: Prompt, *, stream: bool) -> bytes:
        wire, settings = self._wire, prompt.settings
        form = (stream, prompt.is_repair, prompt.is_first and "tool_choice" in settings)
        if form != encoded.form:
            head, first = wire.head(prompt, stream=stream)
            head |= settings.get("extra_body", {})
            encoded.form, encoded.parts[0] = (
                form,
                encode({**head, wire.list_name: first})[:-2] + (b"," if first else b""),
            )
        for message in prompt.messages[encoded.messages :]:
            if items := wire.items(message):
                encoded.parts.append((b"," if len(encoded.parts) > 1 else b"") + encode(items)[1:-1])
        encoded.messages = len(prompt.messages)
        return b"".join([*encoded.parts, b"]}"])

    def _begin(self, settings: Settings) -> _Encoded:
        extra = {name.lower(): value for name, value in settings.get("extra_headers", {}).items()}
        headers = {
            "content-type": "application/json",
            "user-agent": "stopline",
            **self._wire.headers(self._key),
            **extra,
        }
        timeout = aiohttp.ClientTimeout(total=seconds(settings.get("timeout", 600), "timeout"), sock_connect=30)
        return _Encoded(headers, http.proxy_for(self._url, is_local=not self._needs_key), timeout)


def _endpoint(base_url: str, path: str, variables: str) -> URL:
    try:
        base = URL(base_url)
        is_valid = base.scheme in ("http", "https") and bool(base.host) and base.port is not None and base.user is None
    except ValueError:
        base, is_valid = URL(), False
    if not is_valid:
        message = f"{variables}_BASE_URL must be an http or https URL with no password in it, not {base_url!r}"
        raise StoplineError("invalid_spec", message, fix="Correct the variable, then: stopline resume {run}")
    prefix = base.path.rstrip("/").removesuffix(path)
    return base.with_path((prefix.removesuffix("/v1") if path.startswith("/v1/") else prefix) + path, keep_query=True)


async def _read(content: aiohttp.StreamReader, reader: Reader) -> None:
    """Read a body or a stream, going by what comes: servers ignore `stream`, and mislabel what they send."""
    chunks: list[bytes] = []
    stream: EventStream | None = None
    size, is_body = 0, False
    while chunk := await _next_chunk(content, may_break=stream is not None):
        if (size := size + len(chunk)) > _LONGEST_REPLY:
            raise Unusable("malformed", f"it is longer than {_LONGEST_REPLY >> 20} MiB")
        if stream is None and not is_body and (start := chunk.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]):
            is_body = start not in b"deir:"  # data, event, id, retry or a comment
            stream, chunk = None if is_body else EventStream(), chunk.lstrip(b"\xef\xbb\xbf")
        if stream is None:
            chunks += [chunk] if is_body else []
        elif _feed(stream, chunk, reader):
            return await _drain(content)
    if stream is not None:
        _feed(stream, b"\n", reader)  # an event that is left unfinished is dropped, and the reader finds no end
        return None
    body = b"".join(chunks)
    try:
        parsed = parse(body)
    except ValueError:
        raise Unusable("malformed", f"it is not JSON: {body[:2000].decode(errors='replace') or '(empty)'}") from None
    return reader.read_body(parsed)


async def _next_chunk(content: aiohttp.StreamReader, *, may_break: bool) -> bytes:
    try:
        return await content.readany()
    except aiohttp.ClientPayloadError:
        if may_break:  # a stream's own events say whether the reply was whole by then
            return b""
        raise


def _feed(stream: EventStream, chunk: bytes, reader: Reader) -> bool:
    for event in stream.feed(chunk):
        if event is DONE:
            reader.read_done()
        if event is DONE or reader.read_event(event):
            return True
    return False


async def _drain(content: aiohttp.StreamReader) -> None:
    """Read on to the end, so that the connection can be used again; but not for long, since the reply is whole."""
    try:
        async with asyncio.timeout(0.1):
            while await content.readany():
                pass
    except (TimeoutError, aiohttp.ClientError):
        return


async def _error_body(response: aiohttp.ClientResponse) -> Any:
    try:
        body = await response.content.readexactly(2**16)
    except asyncio.IncompleteReadError as whole:
        body = whole.partial
    try:
        return parse(body)
    except ValueError:
        return body.decode(errors="replace")
