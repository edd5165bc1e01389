"""A user's project folder, driven through the installed command."""

import json
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

STOPLINE = str(Path(sys.executable).with_name("stopline"))

PRELUDE = '''\
import asyncio, os, signal, time
from pathlib import Path

import stopline
from stopline.testing import FunctionModel, ScriptedModel, call


def note(line):
    """The ledger of side effects, which the journal knows nothing of."""
    with open("ledger.txt", "a") as ledger:
        ledger.write(f"{line}\\n")


def first_time(name):
    seen = Path(f"{name}.seen").exists()
    Path(f"{name}.seen").touch()
    return not seen


def die_once(name="death"):
    if first_time(name):
        os.kill(os.getpid(), signal.SIGKILL)

'''


class Project:
    def __init__(self, folder):
        self.folder = folder
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.communicate()

    def write(self, source, name="app.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + dedent(source))

    def edit(self, old, new, name="app.py"):
        source = (self.folder / name).read_text()
        assert old in source
        (self.folder / name).write_text(source.replace(old, new))

    def start(self, *words, program=STOPLINE, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._processes.append(subprocess.Popen([program, *words], cwd=self.folder, **(pipes | options)))
        return self._processes[-1]

    def cli(self, *words, code=0, program=STOPLINE, **options):
        done = subprocess.run([program, *words], cwd=self.folder, capture_output=True, text=True, timeout=60, **options)
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *words, code=0, **options):
        return json.loads(self.cli(*words, "--json", code=code, **options).stdout)

    def python(self, *words, code=0):
        return self.cli(*words, code=code, program=sys.executable)

    @property
    def ledger(self):
        path = self.folder / "ledger.txt"
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, line):
        deadline = time.monotonic() + 30
        while line not in self.ledger:
            assert time.monotonic() < deadline, f"{line!r} never came: {self.ledger}"
            time.sleep(0.005)


KILL_SWITCH = """
    from stopline.runs.stores.sqlite import SqliteStore

    # A boundary is the instant before or after a commit. KILL_AT names the one at which to die.
    boundaries, commit = [0], SqliteStore.commit

    def boundary():
        boundaries[0] += 1
        if str(boundaries[0]) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    def commit_between_boundaries(*args, **kwargs):
        boundary()
        receipt = commit(*args, **kwargs)
        boundary()
        return receipt

    SqliteStore.commit = commit_between_boundaries
"""
