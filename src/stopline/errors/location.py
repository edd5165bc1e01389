"""Places in the user's source."""

import sys
import sysconfig
from functools import cache
from itertools import islice
from pathlib import Path
from traceback import TracebackException, walk_tb
from types import CodeType, FrameType
from typing import NamedTuple

import msgspec

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_THREAD = "concurrent/futures/thread.py"


class Location(msgspec.Struct, frozen=True, omit_defaults=True):
    """A span that starts on one line. Lines and columns count from 1, and columns count UTF-8 bytes."""

    file: str
    line: int
    column: int = 1
    end_column: int | None = None


class Site(NamedTuple):
    """An instruction in running code: cheap to take on every call, and located only when something goes wrong."""

    code: CodeType
    offset: int

    @staticmethod
    def of_caller() -> "Site":
        """The nearest frame that is not Stopline's own."""
        frame = caller_frame()
        return Site(frame.f_code, frame.f_lasti)

    def locate(self) -> Location:
        line, end_line, column, end_column = next(islice(self.code.co_positions(), self.offset // 2, None))
        end = end_column + 1 if end_column and end_line == line else None
        return Location(self.code.co_filename, line or self.code.co_firstlineno, (column or 0) + 1, end)


def caller_frame() -> FrameType:
    frame = sys._getframe(1)  # pyright: ignore[reportPrivateUsage]
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def where_defined(function: object) -> Location | None:
    code = getattr(function, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if isinstance(code, CodeType) else None


def where_raised(error: BaseException) -> Location | None:
    """The deepest line of the traceback that the user wrote; failing that, the deepest in an installed package."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Location(error.filename, error.lineno, error.offset or 1)
    sites: list[Site] = []
    traceback = error.__traceback__
    for frame, _ in walk_tb(traceback):
        assert traceback is not None
        if not frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
            sites.append(Site(frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    own = [site for site in sites if not is_library(site.code.co_filename)]
    found = own or [site for site in sites if site.code.co_filename.startswith(_library_folders()[1:])]
    return found[-1].locate() if found else None


def format_traceback(error: BaseException, with_own_frames: bool) -> str:
    """Python's own text, by default without the frames of Stopline and of the thread that it ran the code in."""
    whole = TracebackException.from_exception(error)
    links = [] if with_own_frames else [whole]
    while links:
        link = links.pop()
        link.stack[:] = [
            frame
            for frame in link.stack
            if not frame.filename.startswith(_PACKAGE) and not frame.filename.endswith(_THREAD)
        ]
        links += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))
    return "".join(whole.format())


def is_library(file: str) -> bool:
    return file.startswith((_PACKAGE, "<frozen", *_library_folders()))


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
