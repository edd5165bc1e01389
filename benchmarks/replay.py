"""How long a resume takes to replay 10,000 and 100,000 recorded steps, beside their first run."""

import asyncio
import subprocess
import sys
import tempfile
import time
from statistics import median

import stopline

REPEATS = 3


@stopline.tool
async def increment(number: int) -> int:
    return number + 1


@stopline.workflow
async def count(steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await stopline.step(increment, number)
    await stopline.ask("Done?")
    return number


async def timed(steps: int) -> float:
    """The first call starts the run, and each later one replays it up to its question."""
    await count.run(1)  # so that loading libraries is not timed
    began = time.perf_counter()
    run = await count.run(steps, run_id="r")
    assert run.status == "waiting"
    return time.perf_counter() - began


def main() -> None:
    print("| Steps | First run, s | Resume, s |\n|---|---|---|")
    for steps in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, str(steps)]
            first, *resumes = (float(subprocess.check_output(command, cwd=folder)) for _ in range(1 + REPEATS))
        print(f"| {steps:,} | {first:.2f} | {median(resumes):.3f} |")


if __name__ == "__main__":
    print(asyncio.run(timed(int(sys.argv[1])))) if sys.argv[1:] else main()
