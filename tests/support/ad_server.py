"""The ad server that the `@adcp/sdk` package ships, and a proxy that sees what it is sent."""

import httpx2

from tests.conformance.storyboards import sdk_folder
from tests.support.programs import program
from tests.support.receiver import Receiver
from tests.support.worker import Program, environment

KEY = "not-a-secret"


class AdServer(Program):
    def __init__(self, folder):
        super().__init__(None)
        self.log_file = folder / "ad-server.log"
        headers = {"authorization": f"Bearer {KEY}", "x-network-code": "net_premium_us"}
        self._http = httpx2.Client(headers=headers, trust_env=False, verify=False, timeout=60)

    def start(self):
        command = [program("node"), sdk_folder() / "bin/adcp.js", "mock-server", "sales-guaranteed"]
        flags = ["--port", str(self.port), "--api-key", KEY]
        return self.launch([*command, *flags], env=environment(ADCP_SKIP_VERSION_CHECK=1))

    def get(self, path):
        return self._http.get(f"{self.url}/v1{path}").raise_for_status().json()

    def __exit__(self, *_):
        self._http.close()
        self.kill()


class Proxy(Receiver):
    """`meddle(received, forward)` gives each answer, and `forward()` gets the ad server's."""

    def __init__(self, ad_server):
        super().__init__(answer=lambda seen: self.meddle(seen, lambda: self._forward(seen)))
        self.meddle = lambda received, forward: forward()
        self.settings = {"AD_SERVER_URL": self.origin, "AD_SERVER_KEY": KEY}
        self._target = ad_server.url

    @property
    def orders_sent(self):
        return [received.json for received in self.requests if is_an_order(received)]

    def _forward(self, received):
        reply = httpx2.request(
            received.method,
            received.url.replace(self.origin, self._target),
            headers=received.headers,
            content=received.body,
            trust_env=False,
            verify=False,  # plain HTTP on loopback; loading certificates is slow
            timeout=60,
        )
        return reply.status_code, {"Content-Type": "application/json"}, reply.content


def is_an_order(received):
    return received.method == "POST" and received.url.endswith("/v1/orders")
