"""How much longer the commands that read take with 100,000 stored runs than with ten."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import stopline
from stopline.testing import ScriptedModel, call

COMMANDS = [
    "why",
    "why run-9-",
    "show last",
    "show run-0-x",
    "runs",
    "runs --status interrupted",
    "errors",
    "errors --owner setup",
]
REPEATS = 9


@stopline.tool(risk="read_only")
async def look(item: str) -> int:
    return {"kettle": 1}[item]


def agent(item):
    return stopline.Agent("shop", model=ScriptedModel(call(look, item=item), "Done"), tools=[look])


async def fill(folder, count):
    """Real runs, of which one in ten fails."""
    os.chdir(folder)
    sound, broken = agent("kettle"), agent("toaster")

    async def one(number):
        with suppress(stopline.StoplineError):
            await (broken if number % 10 == 9 else sound).run("Go", run_id=f"run-{number}-x")

    for start in range(0, count, 200):
        await asyncio.gather(*map(one, range(start, min(count, start + 200))))


def seconds(folder, command):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "stopline", *command.split()], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folders = {count: Path(temporary, str(count)) for count in (10, 100_000)}
        for count, folder in folders.items():
            folder.mkdir()
            asyncio.run(fill(folder, count))
        print("| Command | 10 runs, ms | 100,000 runs, ms | Ratio |\n|---|---|---|---|")
        for command in COMMANDS:
            samples = [[seconds(folder, command) for folder in folders.values()] for _ in range(REPEATS)]
            few, many = map(median, zip(*samples, strict=True))
            print(f"| `{command}` | {few * 1000:.0f} | {many * 1000:.0f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()
