"""The package's shape: imports point down, and importing does nothing."""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

import pytest

import adcp_http
from tests.support.programs import ROOT
from tests.support.worker import environment

PACKAGE = ROOT / "adcp_http"
BASICS = {"json", "caller", "settings", "exchange", "concurrency", "threads", "timestamps"}
LOWEST_FIRST = [
    "types",
    "json", "caller", "settings", "exchange", "concurrency", "threads", "timestamps", "store",
    "actions", "outbound",
    "signing", "webhooks", "core", "history",
    "selling", "sandbox", "runtime", "middleware", "transports", "buyers",
    "server", "routing", "operations", "options", "discovery", "shutdown", "lifecycle",
    "console", "applications",
    "loading", "aws", "testing", "cli", "__main__",
]  # fmt: skip
BLIND_TO = {"core": {"exchange"}, "transports": {"middleware"}}


@cache
def imports_by_layer():
    return list(read_imports())


def read_imports():
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "types.py"}):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    yield path, layer, f"{node.module}.{alias.name}".split(".")
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    yield path, layer, alias.name.split(".")


def own_imports(*layers):
    found = [
        (path, layer, parts[1])
        for path, layer, parts in imports_by_layer()
        if parts[0] == "adcp_http" and parts[1:] and parts[1] != layer and layer in layers
    ]
    assert found
    return found


def test_every_part_has_a_place_in_the_order():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or path.is_dir()}
    assert parts - {"__init__", "__pycache__", "seller"} == set(LOWEST_FIRST)


def test_imports_point_down():
    for path, layer, used in own_imports(*LOWEST_FIRST):
        assert LOWEST_FIRST.index(used) < LOWEST_FIRST.index(layer), f"{path} imports {used}"
        assert used not in BLIND_TO.get(layer, ()), f"{path} imports {used}"


def test_no_modules_import_each_other():
    """Imports inside functions, and those only for type checking, count too."""
    uses = defaultdict(set)
    for path, _, parts in imports_by_layer():
        if parts[0] == "adcp_http" and path != PACKAGE / "__init__.py":
            named = [ROOT.joinpath(*parts), ROOT.joinpath(*parts[:-1])]
            files = (file for at in named for file in (at.with_suffix(".py"), at / "__init__.py"))
            uses[path].add(next(file for file in files if file.is_file()))
    assert uses
    TopologicalSorter(uses).prepare()  # Its CycleError names the circle.


def test_the_middleware_knows_no_adcp():
    assert {used for _, _, used in own_imports("middleware")} <= BASICS | {"store"}


def test_the_core_knows_no_http():
    used = {parts[0] for _, layer, parts in imports_by_layer() if layer == "core"}
    assert not used & {"starlette", "uvicorn", "httpx2", "mcp"}


def test_the_reference_seller_uses_only_public_names():
    from adcp_http import console

    assert {used for _, _, used in own_imports("seller")} <= {*adcp_http.__all__, "console"}
    for _, layer, parts in imports_by_layer():
        if layer == "seller" and parts[:2] == ["adcp_http", "console"]:
            assert parts[2] in console.__all__


@pytest.mark.parametrize("name", adcp_http.__all__)
def test_each_public_name_loads(name):
    assert getattr(adcp_http, name) is not None


def test_importing_has_no_side_effect(tmp_path):
    code = "import adcp_http, sys; print([m for m in sys.modules if m.startswith('adcp_http.')])"
    ran = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True)
    assert ran.stdout.strip() == b"[]"
    assert not list(tmp_path.iterdir())
