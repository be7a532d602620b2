"""The official signing vectors and grader, from the TypeScript SDK's package."""

import json
import subprocess

import pytest

from adcp_http.caller import AuthInfo
from adcp_http.core.limits import RequestLimits
from adcp_http.outbound.urls import BadUrl, parse_url
from adcp_http.signing import sign_request
from adcp_http.signing.message import WEBHOOK_TAG, SignatureError
from adcp_http.signing.options import SigningOptions
from adcp_http.signing.verifier import Verifier
from adcp_http.store import open_store
from adcp_http.transports.signed import Policy
from tests.support import rpc
from tests.support.clock import Clock
from tests.support.programs import ROOT, npm_packages, program
from tests.support.receiver import Receiver
from tests.support.signing import message_of
from tests.support.worker import Worker, environment

pytestmark = pytest.mark.slow

VECTORS = {"3.0.25": 39, "3.1.18": 40, "3.2.0-beta.5": 43}


@pytest.fixture(scope="module")
def sdk():
    return npm_packages("adcp-sdk", "@adcp/sdk@14.0.0-beta.7") / "node_modules/@adcp/sdk"


def read(path):
    return json.loads(path.read_text())


def private_keys(folder):
    keys = read(folder / "keys.json")["keys"]
    return {key["kid"]: key | {"d": key["_private_d_for_test_only"]} for key in keys}


def why_it_needs_a_signature(request, options):
    """The vectors name the operation in the URL. Here it is a JSON-RPC call."""
    body = json.loads(request["body"])
    if "jsonrpc" not in body:
        body = rpc.tool_call(request["url"].rpartition("/")[2], body)
    caller = AuthInfo("buyer") if "Authorization" in request["headers"] else None
    return Policy(options, None, RequestLimits()).demand(json.dumps(body).encode(), caller)


async def result_of(vector, folder, jwks_uri):
    """The error code, or None if the request is accepted."""
    request, declared = vector["request"], vector["verifier_capability"]
    state = vector.get("test_harness_state", {})
    options = SigningOptions(
        outbound_loopback_only=True,
        signing_buyers=[{"name": "buyer", "jwks_uri": jwks_uri}],
        signing_content_digest=declared["covers_content_digest"],
        signing_required_for=declared["required_for"],
        signing_methods_required_for=declared.get("protocol_methods_required_for", []),
        signing_revoked_keys=state.get("revocation_list", {}).get("revoked_kids", []),
        signing_max_nonces=1 if "replay_cache_per_keyid_cap_hit" in state else 100,
    )
    if not {"Signature", "Signature-Input"} & request["headers"].keys():
        return why_it_needs_a_signature(request, options) and "request_signature_required"

    store = open_store("memory://")
    verifier = Verifier(options, store, vector.get("signing_profile_version", "3.1"))
    cap_hit = state.get("replay_cache_per_keyid_cap_hit")
    for entry in [cap_hit] if cap_hit else state.get("replay_cache_entries", []):
        key, url = private_keys(folder)[entry["keyid"]], request["url"]
        headers = sign_request("GET", url, {}, b"", key, nonce=entry.get("nonce"))
        await verifier.verify(message_of("GET", url, headers, b""))
    try:
        await verifier.verify(message_of(**request | {"body": request["body"].encode()}))
    except SignatureError as error:
        return error.code
    finally:
        await store.close()


@pytest.mark.parametrize("version", VECTORS)
async def test_every_request_vector_gives_its_expected_result(sdk, version, monkeypatch):
    folder = sdk / "compliance/cache" / version / "test-vectors/request-signing"
    keys = {key["kid"]: key for key in read(folder / "keys.json")["keys"]}
    found, expected = {}, {}
    for path in sorted(folder.glob("**/[0-9]*.json")):
        vector, name = read(path), str(path.relative_to(folder))
        jwks = vector.get("jwks_override") or {"keys": [keys[kid] for kid in vector["jwks_ref"]]}
        Clock(monkeypatch, stopped_at=vector["reference_now"])
        with Receiver((200, {}, json.dumps(jwks).encode())) as site:
            found[name] = await result_of(vector, folder, site.url)
        expected[name] = vector["expected_outcome"].get("error_code")
    assert found == expected
    assert len(found) == VECTORS[version]


@pytest.mark.parametrize("version", VECTORS)
def test_every_url_is_canonicalised_as_expected(sdk, version):
    path = sdk / "compliance/cache" / version / "test-vectors/request-signing/canonicalization.json"
    cases = read(path)["cases"]
    assert len(cases) > 30
    for case in cases:
        if case.get("reject"):
            with pytest.raises(BadUrl):
                parse_url(case["input_url"])
        else:
            url = parse_url(case["input_url"])
            assert url.canonical == case["expected_target_uri"]
            assert url.authority == case["expected_authority"]


@pytest.mark.parametrize("version", VECTORS)
def test_webhooks_are_signed_to_the_very_bytes_of_the_vectors(sdk, version):
    folder = sdk / "compliance/cache" / version / "test-vectors/webhook-signing"
    compared = 0
    for vector in map(read, folder.glob("positive/*.json")):
        request, key = vector["request"], private_keys(folder)[vector["jwks_ref"][0]]
        theirs = request["headers"]
        # ECDSA signatures are random, and we never add a second label.
        if key["crv"] == "Ed25519" and "," not in theirs["Signature-Input"]:
            nonce = theirs["Signature-Input"].split('nonce="')[1].split('"')[0]
            how = {"tag": WEBHOOK_TAG, "created": vector["reference_now"], "nonce": nonce}
            ours = sign_request("POST", request["url"], {}, request["body"].encode(), key, **how)
            assert ours == theirs, vector["name"]
            compared += 1
    assert compared >= 5


NEED_A_DIGEST = (
    "002-post-with-content-digest,007-missing-content-digest,"
    "010-content-digest-mismatch,023-multi-valued-content-digest"
)


# No one digest policy suits every vector, so the two others get a run each.
@pytest.mark.parametrize(
    ("policy", "flags", "floor"),
    [
        ("", ["--covers-content-digest", "either"], 27),
        ("required", ["--only", NEED_A_DIGEST], 4),
        ("forbidden", ["--only", "018-digest-covered-when-forbidden"], 1),
    ],
    ids=["as configured", "digest required", "digest forbidden"],
)
def test_the_official_grader_finds_no_fault(sdk, tmp_path, policy, flags, floor):
    config = ROOT / "config/sandbox-signing.toml"
    with Worker(
        tmp_path,
        flags=["--timeout-keep-alive", "600"],
        MCP_CONFIG_FILE=config,
        MCP_SIGNING_CONTENT_DIGEST=policy,
    ) as seller:
        command = [program("node"), sdk / "bin/adcp.js", "grade", "request-signing"]
        graded = subprocess.run(
            [*command, f"{seller.url}/mcp", "--allow-http", "--json", *flags],
            env=environment(ADCP_SKIP_VERSION_CHECK=1),
            capture_output=True,
            text=True,
        )
    assert graded.stdout, graded.stderr
    report = json.loads(graded.stdout)
    assert [each for each in report["positive"] + report["negative"] if not each["passed"]] == []
    assert report["failed_count"] == 0
    assert report["passed_count"] >= floor
