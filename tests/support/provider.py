"""A real HTTP server on loopback that answers as it is scripted to."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.official import check_request
from support.wires import WRITERS, Say, sse

KEY = "marker-4f9a1c7e-provider"


@dataclass
class Raw:
    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    piece: int = 0
    """Send it so many bytes at a time."""
    cut: bool = False
    """Drop the connection instead of ending the body."""
    delay: float = 0


@dataclass
class Request:
    target: str
    headers: dict
    body: dict
    time: float
    port: int

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)


class FakeProvider(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self._script, self.is_strict = [], [], True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, error, *_):
        self.shutdown()
        self.server_close()
        for request in self.requests if self.is_strict and not error else ():
            check_request(request.path, request.body)

    def point_at(self, monkeypatch):
        for name, url in {"OPENAI": f"{self.url}/v1", "ANTHROPIC": self.url}.items():
            monkeypatch.setenv(f"{name}_BASE_URL", url)
            monkeypatch.setenv(f"{name}_API_KEY", KEY)

    def script(self, *replies):
        """Each is text, a Say, a Raw, or a function from the request to one. The last is repeated."""
        self._script = list(replies)

    def answer(self, request):
        self.requests.append(request)
        reply = self._script.pop(0) if len(self._script) > 1 else self._script[0]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Raw):
            return reply
        body, events = WRITERS[request.path](Say(reply) if isinstance(reply, str) else reply, len(self.requests))
        return Raw(sse(*events) if request.body.get("stream") else body)

    def handle_error(self, request, client_address):
        """A client that hangs up is part of many tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw = self.server.answer(Request(self.path, headers, body, time.monotonic(), self.client_address[1]))
        data = raw.body if isinstance(raw.body, bytes | str) else json.dumps(raw.body)
        data = data if isinstance(data, bytes) else data.encode()
        time.sleep(raw.delay)
        self.send_response(raw.status)
        for name, value in {"transfer-encoding": "chunked", **raw.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        size = raw.piece or len(data) or 1
        for start in range(0, len(data), size):
            piece = data[start : start + size]
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            time.sleep(0.0002 if raw.piece else 0)
        self.close_connection = raw.cut
        if not raw.cut:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
