"""Installs the peers by package name, once, under .cache/."""

import subprocess
import sys
from importlib.metadata import version

from tests.support.programs import CACHE, npm_packages

HOME = CACHE / "bench"
PYTHON_PEERS = {"adcp": "adcp[pg]==9.3.0", "fastmcp": "fastmcp"}


def python_with(peer):
    """The Python of a venv that holds one peer, and the same uvicorn as ours."""
    folder = HOME / peer
    python, stamp = folder / "bin/python", folder / "installed"
    packages = [PYTHON_PEERS[peer], f"uvicorn[standard]=={version('uvicorn')}", "msgspec"]
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        print(f"Installing {packages[0]}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(" ".join(packages))
    return python


def typescript_folder():
    packages = ("@adcp/sdk@14.0.0-beta.7", "@a2a-js/sdk@0.3", "express@5", "pg@8", "redis@5")
    return npm_packages("bench/typescript", *packages)
