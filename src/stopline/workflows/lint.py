"""A warning for workflow code that acts outside any step.

It rests on an audit hook, which cannot be removed again, so only the command line and tests turn it on.
"""

import os
import sys
from functools import cache
from typing import Any

from stopline.errors import Site, StoplineError
from stopline.errors.location import caller_frame, is_library
from stopline.errors.render import warn
from stopline.runs.scope import CURRENT

_ACTS = {
    "open": "writes a file",
    "socket.connect": "opens a connection",
    "socket.sendto": "sends a packet",
    "subprocess.Popen": "starts a process",
    "os.system": "starts a process",
    "os.remove": "removes a file",
    "os.rename": "renames a file",
    "shutil.rmtree": "removes a folder",
}

_is_wanted = False
_reported: set[Site] = set()


def warn_of_unjournaled_effects() -> None:
    """From now on, log `unjournaled_effect` when a workflow's own code writes a file, connects or starts a process."""
    global _is_wanted
    _is_wanted = True
    _reported.clear()


def arm() -> None:
    """Called as a workflow starts, so that programs without one never pay for the hook."""
    if _is_wanted:
        _install()


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _ACTS or (scope := CURRENT.get()) is None or scope.effect.start.kind != "workflow":
        return
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    frame = caller_frame()
    while frame and is_library(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith("<frozen importlib") or frame.f_globals.get("__package__") == "logging":
            return
        frame = frame.f_back
    if frame and (site := Site(frame.f_code, frame.f_lasti)) not in _reported:
        _reported.add(site)
        message = f"{scope.effect.start.name} {_ACTS[event]} outside any step, and will do so again on every resume"
        warn(StoplineError("unjournaled_effect", message, location=site.locate()))
