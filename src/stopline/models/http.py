"""The HTTP client: one pool of connections for each event loop, and the proxy that the environment names."""

import asyncio
import os
from collections.abc import AsyncGenerator
from functools import lru_cache

import aiohttp
from yarl import URL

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


def proxy_for(url: URL) -> str | None:
    """aiohttp's own `trust_env` would look this up in a thread, and read `.netrc`, on every request."""
    return _proxy(url, tuple(map(os.environ.get, _PROXY_VARIABLES)))


@lru_cache(maxsize=64)
def _proxy(url: URL, environment: tuple[str | None, ...]) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host_subcomponent}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
