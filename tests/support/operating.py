"""Runs `adcp-http`, and reads what an agent tells its operator."""

import json
import signal
import ssl
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from adcp_http.cli import main
from tests.support.certificates import self_signed
from tests.support.nginx import Nginx
from tests.support.programs import ROOT
from tests.support.worker import Worker, environment, free_port, wait_for

COMMAND = [sys.executable, "-m", "adcp_http"]


def adcp_http(*arguments, cwd=None, input=None, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        input=input,
        capture_output=True,
        text=True,
        timeout=100,
    )


class Served(Worker):
    """A `Worker` under `adcp-http serve`."""

    def __init__(self, folder, *flags, port=None, **variables):
        super().__init__(folder, port=port, **variables)
        self.command = [*COMMAND, "serve", "--port", str(self.port), *flags]


def stop(worker):
    worker.process.send_signal(signal.SIGTERM)
    wait_for(lambda: worker.process.poll() is not None, "the worker to exit")


def logged_calls(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"time"')]


async def scrape(http, url, token):
    """Each sample's value, by its name followed by its labels' values."""
    response = await http.get(f"{url}/metrics", headers={"authorization": f"Bearer {token}"})
    assert response.status_code == 200, response.text
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def run_here(capsys, *arguments):
    """Runs a command in this process, and gives its status, stdout and stderr."""
    capsys.readouterr()
    path = list(sys.path)
    try:
        return main(list(map(str, arguments))), *capsys.readouterr()
    finally:
        sys.path[:] = path


class ShippedNginx(Nginx):
    """deploy/nginx.conf, with nothing changed but its ports and the certificate's paths."""

    def __init__(self, folder, first_port, second_port):
        port, certificate = free_port(), self_signed("localhost", folder / "localhost.pem")
        text = (ROOT / "deploy/nginx.conf").read_text()
        for shipped, ours in {
            "listen 443": f"listen 127.0.0.1:{port}",
            "server 127.0.0.1:8001 ": f"server 127.0.0.1:{first_port} ",
            "server 127.0.0.1:8002 ": f"server 127.0.0.1:{second_port} ",
            "/etc/adcp/tls/fullchain.pem": str(certificate),
            "/etc/adcp/tls/privkey.pem": str(certificate),
        }.items():
            assert shipped in text
            text = text.replace(shipped, ours)
        super().__init__(folder, http=text, port=port)
        self.url = f"https://localhost:{port}"
        self.tls = ssl.create_default_context(cafile=certificate)
