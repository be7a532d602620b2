"""The other contenders. Each reads how to serve from `BENCH_SETUP`."""

import gc
import json
import os
from types import SimpleNamespace


def read_setup(*, is_ours=False):
    if not is_ours:
        gc.set_threshold(50_000)  # adcp-http does this for itself.
    return SimpleNamespace(**json.loads(os.environ["BENCH_SETUP"]))


def run_uvicorn(app, setup):
    """With the settings that `adcp-http serve` gives it."""
    import uvicorn

    uvicorn.run(
        app,
        port=setup.port,
        workers=setup.workers,
        ws="none",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=75,
    )
