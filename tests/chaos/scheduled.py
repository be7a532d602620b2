"""An agent whose job notes each run in a file. The run that finds the file `hang` never ends."""

import asyncio
import os
import time
from pathlib import Path

from adcp_http import AdcpServer

server = AdcpServer("scheduled", "1")


def note(event):
    with Path("runs").open("a") as runs:
        runs.write(f"{event} {os.getpid()} {time.time()}\n")


@server.every(seconds=1)
async def tick(ctx):
    note("began")
    if Path("hang").exists():
        Path("hang").unlink()
        note("hangs")
        await asyncio.Event().wait()
    await asyncio.sleep(0.1)
    note("ended")
