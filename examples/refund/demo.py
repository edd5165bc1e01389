"""A real model handles a refund. The run waits, is approved, is killed and is resumed, each in a process of its own."""

import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import stopline

HERE = Path(__file__).absolute().parent
RUN = "ticket-7"


def main() -> None:
    if os.environ.get("STOPLINE_MODEL"):
        return tell_the_story()
    sys.path.append(str(HERE.parent / "local_model"))
    from local_model import local_model

    print("STOPLINE_MODEL is not set, so the demo uses a small model on this machine.", flush=True)
    with local_model() as url:
        os.environ.update(STOPLINE_MODEL="llamacpp:smollm2", LLAMACPP_BASE_URL=f"{url}/v1", no_proxy="127.0.0.1")
        return tell_the_story()


def tell_the_story() -> None:
    folder = tempfile.mkdtemp(prefix="stopline-demo-")
    for name in ("shop.py", "crash.py"):
        shutil.copy(HERE / name, folder)
    os.chdir(folder)
    for name in ("STOPLINE_STORE", "STOPLINE_HOME"):  # keep out of the user's own store
        os.environ.pop(name, None)

    heading("1. The model asks for a refund. The run waits, and its process ends.")
    command(3, "stopline", "run", "shop.py:support", "Refund order A1001", "--id", RUN)
    heading("2. Someone approves it from another process.")
    command(3, "stopline", "approve", RUN, "--no-resume")
    heading("3. A third process makes the refund, and is killed with SIGKILL before the model can answer.")
    command(-signal.SIGKILL, "python", "crash.py", RUN)
    command(0, "stopline", "runs")
    before = model_calls("effect.completed")
    heading("4. A fourth goes on from there.")
    command(0, "stopline", "resume", RUN)
    heading("5. What happened, from the journal and from the shop's database.")
    command(0, "stopline", "show", RUN)

    with closing(sqlite3.connect("shop.db")) as db:
        refunds = db.execute("SELECT * FROM refunds").fetchall()
    started = model_calls("effect.started")
    repeated = [call for call in before if started[call] > before[call] + model_calls("effect.failed")[call]]
    print(f"\nRefunds in shop.db: {len(refunds)} {refunds}")
    print(f"Model calls finished before the kill: {len(before)}. Made again after it: {len(repeated)}.")
    print(f"The shop and the journal are in {folder}")
    if len(refunds) != 1 or repeated or not before:
        sys.exit("That is not what Stopline promises.")


def model_calls(name: str) -> Counter[str]:
    """How often the journal has this event for each model call. A further try of c5 is c5.2."""
    events = (event for event in stopline.get_run(RUN).events if event.name == name and event.effect_kind == "model")
    return Counter(str(event.effect_id).partition(".")[0] for event in events)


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


if __name__ == "__main__":
    main()
