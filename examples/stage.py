"""What the demos share: a model, a folder of their own, and commands that are shown as they are run."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from local_model.local_model import local_model


def with_a_model(story: Callable[[], None], *files: Path) -> None:
    """Tell a story in a new folder that has these files."""
    folder = tempfile.mkdtemp(prefix="stopline-demo-")
    for file in files:
        shutil.copy(file, folder)
    os.chdir(folder)
    for name in ("STOPLINE_STORE", "STOPLINE_HOME"):  # keep out of the user's own store
        os.environ.pop(name, None)
    if os.environ.get("STOPLINE_MODEL"):
        return story()
    print("STOPLINE_MODEL is not set, so the demo uses a small model on this machine.", flush=True)
    with local_model() as url:
        os.environ.update(STOPLINE_MODEL="llamacpp:smollm2", LLAMACPP_BASE_URL=f"{url}/v1")
        return story()


def command(expected: int, *words: str) -> None:
    print(f"$ {shlex.join(words)}", flush=True)
    program = [sys.executable, "-m", "stopline"] if words[0] == "stopline" else [sys.executable]
    code = subprocess.run([*program, *words[1:]], stdin=subprocess.DEVNULL).returncode
    if code < 0:
        print(f"Killed by {signal.Signals(-code).name}.", flush=True)
    if code != expected:
        sys.exit(f"The demo expected exit code {expected} and got {code}. A model may decline; try again.")


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)
