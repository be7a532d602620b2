"""JSON-RPC over HTTP to one origin, with the user's credentials."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import count
from typing import NamedTuple
from urllib.parse import urljoin

import httpx2

from adcp_http import json
from adcp_http.cli.client.output import Exit, Failure
from adcp_http.json import Json, as_object, object_in
from adcp_http.outbound.guard import is_loopback
from adcp_http.outbound.urls import BadUrl, Url, parse_url

MAX_REDIRECTS = 3
_POST_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}


Signer = Callable[[str, str, dict[str, str], bytes], dict[str, str]]


class Token(NamedTuple):
    value: str
    origin: str


class Connection:
    def __init__(self, url: Url, token: Token | None, sign: Signer | None, timeout: float) -> None:
        self.url = url
        self.reply_headers: Mapping[str, str] = {}
        self.timeout = timeout
        self._token = token
        self._sign = sign
        self._ids = count(1)
        self._client = _client_for(url, timeout)

    def close(self) -> None:
        self._client.close()

    def resolve(self, reference: str, source: str) -> Url:
        """An address that the agent gave. Credentials go only where the user sent them."""
        try:
            url = parse_url(urljoin(self.url.canonical, reference))
        except (BadUrl, ValueError):
            raise Failure(Exit.NO_ANSWER, f"{source} gives an address that is no URL") from None
        if url.origin != self.url.origin:
            problem = f"{source} points to {url.canonical}: call that URL, if you trust it"
            raise Failure(Exit.NO_ANSWER, problem)
        return url

    def get(self, url: Url) -> Json | None:
        """A JSON document, or None if there is none."""
        with self.send("GET", url, {"Accept": "application/json"}) as response:
            if response.status_code in (401, 403, 429) or response.status_code >= 500:
                raise self._refusal(response)
            return object_in(response.read()) or None if response.is_success else None

    def notify(self, message: Json, headers: Mapping[str, str]) -> None:
        """Sends a notification, or a response."""
        with self._post(message, headers):
            pass

    def ask(
        self, method: str, params: Json, headers: Mapping[str, str]
    ) -> Generator[Json, None, None]:
        """Yields each message of the reply, and raises for an error."""
        request = {"id": next(self._ids), "method": method, "params": params}
        with self._post(request, headers) as response:
            self.reply_headers = response.headers
            for message in _messages_in(response):
                if message.get("error") is not None:
                    raise self._failure(response, as_object(message["error"]))
                yield message

    @contextmanager
    def send(
        self, method: str, url: Url, headers: Mapping[str, str], body: bytes = b""
    ) -> Iterator[httpx2.Response]:
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with closing(self._open(method, url, headers, body)) as response:
                    repeats = response.status_code in (307, 308) or method == "GET"
                    if not (response.has_redirect_location and repeats):
                        yield response
                        return
                    url = self.resolve(response.headers["location"], "A redirect")
            raise Failure(Exit.NO_ANSWER, "The agent keeps redirecting")
        except httpx2.TimeoutException:
            problem = f"{url.origin} was silent for {self.timeout:g} s (--timeout)"
            raise Failure(Exit.NO_ANSWER, problem) from None
        except httpx2.HTTPError as error:
            problem = f"No answer from {url.origin}: {error}"
            if "CERTIFICATE_VERIFY_FAILED" in problem:
                problem += "\nTo trust a certificate of your own, name its file in SSL_CERT_FILE"
            raise Failure(Exit.NO_ANSWER, problem) from None

    @contextmanager
    def _post(self, message: Json, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        body = json.encode({"jsonrpc": "2.0", **message})
        with self.send("POST", self.url, {**_POST_HEADERS, **headers}, body) as response:
            if not response.is_success:
                raise self._refusal(response)
            yield response

    def _open(
        self, method: str, url: Url, headers: Mapping[str, str], body: bytes
    ) -> httpx2.Response:
        fields = dict(headers)
        if self._token is not None:
            fields["Authorization"] = f"Bearer {self._token.value}"
        if self._sign is not None and method != "GET":
            fields = self._sign(method, url.canonical, fields, body)
        request = self._client.build_request(method, url.canonical, headers=fields, content=body)
        return self._client.send(request, stream=True)

    def _refusal(self, response: httpx2.Response) -> Failure:
        return self._failure(response, as_object(object_in(response.read()).get("error")))

    def _failure(self, response: httpx2.Response, error: Json) -> Failure:
        status = response.status_code
        message = str(error.get("message") or f"HTTP {status} {response.reason_phrase}")
        is_verdict = error and status < 500 and status not in (404, 405, 429)
        code = Exit.FAILED if is_verdict else Exit.NO_ANSWER
        if status in (401, 403):
            code = Exit.REFUSED
            if self._token is not None:
                message += f"\nThe token came from {self._token.origin}"
            elif self._sign is None:
                message += "\nGive credentials with --token, --token-file or --key"
        elif location := response.headers.get("location"):
            message += f": it points to {location}"
        if wait := response.headers.get("retry-after"):
            message += f"\nRetry after: {wait}"
        return Failure(code, message, status=status, error=error)


def _client_for(url: Url, timeout: float) -> httpx2.Client:
    try:
        return httpx2.Client(
            timeout=timeout,
            # A proxy named in the environment must not be handed a local agent's token.
            trust_env=not is_loopback(url),
            verify=httpx2.create_ssl_context() if url.scheme == "https" else True,
        )
    except (OSError, ValueError, ImportError) as error:
        problem = f"SSL_CERT_FILE or a proxy variable cannot be used: {error}"
        raise Failure(Exit.BAD_INPUT, problem) from None


def _messages_in(response: httpx2.Response) -> Iterator[Json]:
    if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        events = httpx2.EventSource(response, max_event_size=None)
        texts: Iterator[str | bytes] = (event.data for event in events if event.data.strip())
    else:
        texts = iter([response.read()])
    for text in texts:
        message = object_in(text)
        if not message.keys() & {"result", "error", "method"}:
            raise Failure(Exit.NO_ANSWER, "The reply is not JSON-RPC: is this the agent's URL?")
        yield message
