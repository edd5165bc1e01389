"""The HTTP client: one pool of connections for each event loop, and the proxy that the environment names."""

import asyncio
import ipaddress
import os
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import lru_cache

import aiohttp
from yarl import URL

from stopline.errors import StoplineError

_PROXY_VARIABLES = tuple(
    name for scheme in ("http", "https", "all", "no") for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
)

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}


async def session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        for closed in [other for other in list(_sessions) if other.is_closed()]:
            _sessions.pop(closed, None)
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=30)
        client = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        _sessions[loop] = client, (keeper := _keep_open(loop, client))
        await anext(keeper)
    return _sessions[loop][0]


async def _keep_open(loop: asyncio.AbstractEventLoop, client: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """A loop closes its async generators when it shuts down, and that is the only notice of it that asyncio gives."""
    try:
        yield
    finally:
        _sessions.pop(loop, None)
        await client.close()


def proxy_for(url: URL, *, is_local: bool) -> str | None:
    """aiohttp's own `trust_env` would look this up in a thread, and read `.netrc`, on every request."""
    if is_local and url.host in ("127.0.0.1", "localhost", "::1"):
        return None
    return _proxy(url, tuple(map(os.environ.get, _PROXY_VARIABLES)))


@lru_cache(maxsize=64)
def _proxy(url: URL, environment: tuple[str | None, ...]) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    name = url.scheme if url.scheme in proxies else "all"
    if name not in proxies or proxy_bypass(f"{url.host_subcomponent}:{url.port}"):
        return None
    for network in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.host or "") in ipaddress.ip_network(network.strip(), strict=False):
                return None
    proxy = proxies[name] if "://" in proxies[name] else f"http://{proxies[name]}"
    with suppress(ValueError):
        if (parsed := URL(proxy)).scheme in ("http", "https") and parsed.host and parsed.port and not parsed.fragment:
            return proxy
    fix = (
        "Name an HTTP proxy, with any special characters in its password percent-encoded; or list the host in NO_PROXY."
    )
    raise StoplineError("provider_unreachable", f"{name.upper()}_PROXY is not an http or https URL", fix=fix)
