"""What the store's tests have in common."""

import asyncio
import subprocess
import sys

from adcp_http.store import StoreUnavailable
from tests.support.programs import ROOT


async def until(condition):
    """Waits until `condition`, plain or async, is true and the store answers."""
    async with asyncio.timeout(60):
        while True:
            try:
                result = condition()
                if await result if asyncio.iscoroutine(result) else result:
                    return
            except StoreUnavailable:
                pass
            await asyncio.sleep(0.01)


def python(script, *arguments):
    """Starts a script in which the store's names and `store`, at the first argument, are ready."""
    preamble = (
        f"import asyncio, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from adcp_http.store import *\n"
        "store = open_store(sys.argv[1])\n"
    )
    command = [sys.executable, "-uW", "default", "-c", preamble + script, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
