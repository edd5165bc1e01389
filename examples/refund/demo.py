"""A real model handles a refund. The run waits, is approved, is killed and is resumed, each in a process of its own."""

import signal
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import stopline

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent))

from stage import command, heading, with_a_model  # noqa: E402

RUN = "ticket-7"


def tell_the_story() -> None:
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
    print(f"The shop and the journal are in {Path.cwd()}")
    if len(refunds) != 1 or repeated or not before:
        sys.exit("That is not what Stopline promises.")


def model_calls(name: str) -> Counter[str]:
    """How often the journal has this event for each model call. A further try of c5 is c5.2."""
    events = (event for event in stopline.get_run(RUN).events if event.name == name and event.effect_kind == "model")
    return Counter(str(event.effect_id).partition(".")[0] for event in events)


if __name__ == "__main__":
    with_a_model(tell_the_story, HERE / "shop.py", HERE / "crash.py")
