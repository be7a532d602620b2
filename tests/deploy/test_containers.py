"""The Dockerfile and the compose file, as far as they can be checked with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from adcp_http import HttpTransportOptions
from tests.support.docs import examples
from tests.support.programs import CACHE, ROOT, program
from tests.support.rpc import Rpc
from tests.support.samples import buy_request, products_request
from tests.support.worker import Worker, environment, free_port, wait_for

COMPOSE = ROOT / "deploy/compose.yaml"
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]
SECRETS = {"MCP_AUTH_TOKENS": "acme:token", "POSTGRES_PASSWORD": "password"}


def address(name):
    return SERVICES[name]["networks"]["default"]["ipv4_address"]


def test_compose_points_the_shipped_nginx_at_the_replicas():
    rewrite = SERVICES["nginx"]["command"][-1].partition(" > ")[0]
    rewrite = rewrite.replace("/etc/adcp/nginx.conf", "nginx.conf")
    text = subprocess.check_output(rewrite, shell=True, cwd=ROOT / "deploy", text=True)
    upstreams = re.findall(r"^\s+server (\S+) ", text, re.MULTILINE)
    assert upstreams == [f"{address(name)}:8000" for name in ("agent-1", "agent-2")]


def test_the_replicas_settings_are_valid_and_trust_only_nginx(monkeypatch):
    replica = SERVICES["agent-1"]
    for name, value in replica["environment"].items():
        monkeypatch.setenv(name, re.sub(r"\${(\w+).*}", lambda m: SECRETS.get(m[1], ""), value))
    options = HttpTransportOptions()
    assert options.auth_tokens == {"acme": ("token",)}
    assert os.environ["MCP_TRUST_PROXY"] == address("nginx")
    assert options.store_url.startswith("postgresql://")
    assert int(replica["stop_grace_period"].removesuffix("s")) > options.shutdown_grace_seconds + 2


@pytest.mark.slow
def test_docker_compose_accepts_the_file_only_with_its_secrets():
    home = CACHE / "compose"
    if not shutil.which("docker-compose") and not (home / "bin/docker-compose").exists():
        install = [program("micromamba"), "create", "-qyp", home, "-c", "conda-forge"]
        subprocess.run([*install, "docker-compose"], check=True, capture_output=True)
    command = [program("docker-compose", home / "bin"), "--env-file", os.devnull, "-f", COMPOSE]

    def config(**variables):
        env = environment(**{"POSTGRES_PASSWORD": ""} | variables)
        return subprocess.run([*command, "config"], env=env, capture_output=True, text=True)

    assert set(yaml.safe_load(config(**SECRETS).stdout)["services"]) == set(SERVICES)
    assert "MCP_AUTH_TOKENS" in config(POSTGRES_PASSWORD="password").stderr


class Image:
    """Follows a Dockerfile with a folder as the root, and this Python as the base image's."""

    def __init__(self, folder):
        self.folder, self.root, self.declared = folder, folder / "root", {}
        self.variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
        for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
            self.declared[word] = rest
            if word not in ("USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "CMD"):
                getattr(self, f"_{word.lower()}")(self.rooted(rest))

    def rooted(self, text):
        text = text.replace("-o 10001", f"-o {os.getuid()}")
        return re.sub(r"(?<![\w/])(?=/(source|opt|data|app)\b)", str(self.root), text)

    def shell(self, command, **variables):
        env = environment(PYTHONPATH="") | self.variables | variables
        return subprocess.run(command, shell=True, cwd=self.cwd, env=env, capture_output=True)

    def _from(self, rest):
        if self.root.exists():
            self.root.rename(self.folder / "build")
        self.root.mkdir()
        self.cwd = self.root

    def _workdir(self, rest):
        self.cwd = Path(rest)
        self.cwd.mkdir(exist_ok=True)

    def _env(self, rest):
        pairs = rest.replace("$PATH", os.defpath).split()
        self.variables |= dict(pair.split("=", 1) for pair in pairs)

    def _run(self, rest):
        ran = self.shell(rest)
        assert ran.returncode == 0, ran.stderr.decode()

    def _copy(self, rest):
        *sources, target = rest.split()
        if sources[0] == "--from=build":
            built = self.folder / "build" / Path(sources[1]).relative_to(self.root)
            Path(target).parent.mkdir(exist_ok=True)
            built.rename(target)
            return
        admitted = (ROOT / ".dockerignore").read_text().splitlines()
        for source in sources:
            assert f"!{source}" in admitted
            if (ROOT / source).is_dir():
                ignore = shutil.ignore_patterns("__pycache__", "schemas.zip")
                shutil.copytree(ROOT / source, self.cwd / target, ignore=ignore)
            else:
                shutil.copy(ROOT / source, self.cwd / target)


@pytest.mark.slow
async def test_the_dockerfiles_steps_give_a_healthy_agent(tmp_path):
    image, port = Image(tmp_path), str(free_port())
    assert image.declared["USER"] == "10001:10001"
    assert image.variables["MCP_BIND_HOST"] == "0.0.0.0"
    assert image.shell("python -c 'import asyncpg, redis'").returncode == 0
    health_check = image.declared["HEALTHCHECK"].partition(" CMD ")[2]
    assert image.shell(health_check, PORT=port).returncode == 1

    worker = Worker(image.cwd, port=int(port), PORT=port, **image.variables)
    worker.environment["MCP_BIND_HOST"] = "127.0.0.1"
    worker.command = json.loads(image.declared["CMD"])
    with worker:
        wait_for(lambda: image.shell(health_check, PORT=port).returncode == 0, "health")
        kept = Path(image.rooted(image.declared["VOLUME"])) / ".adcp"
        async with Rpc(worker.url, token=(kept / "token").read_text().strip()) as rpc:
            assert (await rpc.call("get_products", products_request()))["products"]
        assert httpx2.get(f"{worker.url}/health").status_code == 200
    assert (kept / "store.db").exists()
    assert str(image.root) in worker.log.partition("Try it:")[2].split()[0]

    app = Path(image.variables["PYTHONPATH"])
    app.mkdir(exist_ok=True)
    (app / "seller.py").write_text(examples("README.md", "python")[0])
    (app / "config.toml").write_text('[auth.tokens]\nacme = "a-token-from-the-file"')
    shutil.copy(ROOT / "examples/products.json", app)
    shutil.rmtree(kept)
    worker.environment["MCP_SERVER"] = "seller:server"
    with worker:
        assert f"set MCP_CONFIG_FILE={app / 'config.toml'}" in worker.log
    worker.environment["MCP_CONFIG_FILE"] = str(app / "config.toml")
    with worker:
        linked = {"PORT": port, "MCP_PORT": "tcp://10.0.0.5:8000"}
        wait_for(lambda: image.shell(health_check, **linked).returncode == 0, "health")
        async with Rpc(worker.url, token="a-token-from-the-file") as rpc:
            assert (await rpc.call("get_products", products_request()))["products"]
            assert (await rpc.call("create_media_buy", buy_request()))["media_buy_id"]
