"""Resume a run, and die by SIGKILL just after its refund: python crash.py RUN"""

import asyncio
import os
import signal
import sys

from shop import support


async def main(run_id: str) -> None:
    has_refunded = False
    async for event in support.resume_stream(run_id):
        has_refunded |= event.name == "effect.completed" and event.tool == "refund"
        if has_refunded and event.name == "effect.started":
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
