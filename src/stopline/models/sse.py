"""Server-sent events, for streams whose every event is JSON."""

from collections.abc import Iterator
from typing import Any

from stopline.models.wire import parse

DONE = object()


class EventStream:
    """Takes bytes in pieces of any size. Some servers leave out the blank line between events, or after the last."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._name = b""
        self._after_return = False

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """Yield the events that are now whole. Raises `ValueError` for one that is not JSON."""
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            self._line.append(piece)
            if piece.endswith((b"\n", b"\r")):
                line, self._line = b"".join(self._line).strip(), []
                if (event := self._read(line)) is not None:
                    yield event

    def _read(self, line: bytes) -> Any:
        if not line:
            data, self._data = self._data, []
            return self._named(parse(b"\n".join(data))) if data else None
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.lstrip()
        if field == b"event":
            self._name = value
        elif field == b"error":  # not in the standard, but llama.cpp sends it
            return {"error": parse(value)}
        elif field == b"data" and value:
            if value == b"[DONE]" and not self._data:
                return DONE
            if not self._data and value.lower() in (b"ping", b"keep-alive", b"keepalive"):
                return None
            if not self._data:
                try:
                    return self._named(parse(value))
                except ValueError:
                    pass  # it may go on over more lines
            self._data.append(value)
        return None

    def _named(self, event: Any) -> Any:
        name, self._name = self._name, b""
        if name == b"error":
            return {"error": event}
        return {"type": name.decode(errors="replace"), **event} if name and "type" not in event else event
