"""Finds the outside programs that some tests need."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"


def missing(reason):
    """Skips on a developer's machine. CI installs everything, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, *extra_folders):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, extra_folders)])
    return shutil.which(name, path=path) or missing(f"{name} is not installed")


def npm_packages(name, *packages):
    """Installs npm packages once, under .cache/NAME, and returns that folder."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    stamp, wanted = folder / "installed", " ".join(packages)
    with FileLock(folder / "lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            command = [program("npm"), "install", "--prefix", folder, "--no-audit", "--no-fund"]
            subprocess.run([*command, *packages], check=True, capture_output=True)
            stamp.write_text(wanted)
    return folder


def require_official_sdk():
    """The pydantic that it pins does not install on the newest Python."""
    if sys.version_info >= (3, 15) and find_spec("adcp") is None:
        pytest.skip("the adcp package is not installed")
