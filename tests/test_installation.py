"""The package as users get it: in a new environment, away from the checkout."""

import subprocess
import sys
import zipfile

import pytest

from tests.docs.test_readme import save_the_seller
from tests.support.programs import CACHE, ROOT, program
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Worker

pytestmark = pytest.mark.slow

CONSOLE = {
    "static/console.css": "#menu",
    "static/console.js": "data-print",
    "rate-card": "Pre-roll video",
    "rate-card/sample": "run_of_site",
}


def built_wheel(folder):
    clone = folder / "clone"
    subprocess.run([program("git"), "clone", "--quiet", ROOT, clone], check=True)
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, clone]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    for name in ("py.typed", "types.py", "core/protocol/schemas.zip"):
        assert f"adcp_http/{name}" in names
    for pattern in "*.html", "*.css", "*.js", "*.svg":
        files = {str(path.relative_to(clone)) for path in (clone / "adcp_http").rglob(pattern)}
        assert files and files <= set(names)
    return str(wheel)


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


def newest_python():
    """The newest that conda-forge has."""
    home = CACHE / "python-newest"
    if not (home / "bin/python").exists():
        install = [program("micromamba"), "create", "-qyp", home, "-c", "conda-forge", "python"]
        subprocess.run(install, check=True, capture_output=True)
    return home / "bin/python"


@pytest.mark.parametrize(
    ("source", "base"),
    [(built_wheel, lambda: sys.executable), (git_url, newest_python)],
    ids=["wheel", "git-url-on-the-newest-python"],
)
async def test_a_new_environment_runs_the_seller_its_console_and_the_readmes_agent(
    tmp_path, source, base
):
    python = tmp_path / "venv/bin/python"
    subprocess.run([base(), "-m", "venv", tmp_path / "venv"], check=True)
    no_compiler = ["--no-compile", "--only-binary", "pydantic-core,msgspec,jsonschema-rs"]
    install = [python, "-m", "pip", "install", "--quiet", *no_compiler, source(tmp_path)]
    subprocess.run(install, check=True, capture_output=True)
    assert subprocess.run([python, "-c", "import adcp"], capture_output=True).returncode == 1
    subprocess.run([python, "-c", "from adcp_http.types import Product"], check=True)

    worker = Worker(tmp_path, MCP_STATELESS="true", PYTHONPATH="")
    worker.command[0] = python
    with worker:
        token = (tmp_path / ".adcp/token").read_text().strip()
        async with Rpc(worker.url, token=token) as rpc:
            found = await rpc.call("get_products", {"buying_mode": "brief", "brief": "video"})
            product = found["products"][0]
            package = {
                "product_id": product["product_id"],
                "pricing_option_id": product["pricing_options"][0]["pricing_option_id"],
                "budget": 9000,
            }
            account = {"brand": {"domain": "buyer.example"}, "operator": "buyer.example"}
            request = buy_request(account=account, packages=[package])
            first = await rpc.call("create_media_buy", request)
            assert await rpc.call("create_media_buy", request) == first | {"replayed": True}
            adding = [python, "-m", "adcp_http", "operators", "add", "ana"]
            password = subprocess.check_output(adding, stdin=subprocess.DEVNULL, text=True)
            form = {"name": "ana", "password": password.strip()}
            url = f"{worker.url}/console/sign-in"
            home = await rpc.http.post(url, data=form, follow_redirects=True)
            assert "Needs a person now" in home.text
            for path, text in CONSOLE.items():
                assert text in (await rpc.http.get(f"{worker.url}/console/{path}")).text

    save_the_seller(tmp_path / "own")
    worker = Worker(tmp_path / "own", MCP_SERVER="seller:server", MCP_AUTH="none", PYTHONPATH="")
    worker.command[0] = python
    with worker:
        async with Rpc(worker.url) as rpc:
            assert (await rpc.call("create_media_buy", buy_request()))["media_buy_id"]
