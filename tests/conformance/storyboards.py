"""Grades an agent with the official AdCP storyboards.

    python -m tests.conformance.storyboards [3.0] [3.1] [3.2] [--protocol a2a] [--only ID,ID]

Storyboards name hosts on the internet. The agent is set to drop such URLs, and where the
machine allows it, agent and runner also share a network namespace that has only loopback.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from adcp_http.core.protocol import schemas
from tests.support.programs import ROOT, npm_packages, program
from tests.support.worker import Worker, free_port

SUITES = {"3.0": "3.0.25", "3.1": "3.1.18", "3.2": "3.2.0-beta.5"}
FLOORS = {"3.0": 195, "3.1": 370, "3.2": 375}
NEED_NO_ADDITIONS = {"3.0"}
SPECIALISMS = (
    "sales-guaranteed", "sales-non-guaranteed", "sales-proposal-mode", "governance-aware-seller",
)  # fmt: skip
TOKEN = "demo-acme-outdoor-v1"
DEFAULTS = {"MCP_AUTH_TOKENS": f"acme:{TOKEN}", "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}

# The steps that may fail, by their cause. docs/conformance.md explains each.
EXCUSED = {
    "needs a provenance verifier on an outside host": {
        "media_buy_seller/provenance_audit_observation/query_directed_audit_observation",
        "media_buy_seller/provenance_truth_of_claim/sync_creatives_contradicted",
    },
    "needs the approval of a governance agent on an outside host": {
        "media_buy_seller/create_media_buy",
        "sales_guaranteed/create_media_buy",
        "media_buy_seller/governance_approved/create_media_buy",
        "media_buy_seller/governance_conditions/create_media_buy_conditions",
        "media_buy_seller/governance_denied/create_media_buy_denied",
        "media_buy_seller/governance_denied_recovery/create_media_buy_denied",
    },
    "assigns a creative that an earlier storyboard left in another format": {
        "sales_non_guaranteed/create_media_buy",
    },
    "needs a list on an outside host": {
        "media_buy_seller/inventory_list_targeting/create_buy_with_lists",
    },
}
FAULTS_OF_THE_SUITE = {
    "3.0": {"sales_proposal_mode/get_products_refine"},
    "3.2": {
        "notification_config_event_scope/sync_accounts_rejects_scheduled_account_notification",
        "media_buy_seller/typed_proposal_negotiation/revise_with_tight_budget",
    },
}

_ISOLATED = "STORYBOARDS_ISOLATED"


@dataclass
class Score:
    passed: int
    failed: int
    skipped: int
    complete: bool
    failures: dict[str, str]
    """The reason for each step. It includes optional steps, which `failed` does not count."""


def sdk_folder():
    return npm_packages("adcp-sdk", "@adcp/sdk@14.0.0-beta.7") / "node_modules/@adcp/sdk"


def isolated(command):
    """The command inside a network namespace that has only loopback, if one can be made."""
    unshare = shutil.which("unshare")
    ip = shutil.which("ip", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"]))
    if not (unshare and ip):
        return command
    flags = "-n" if os.geteuid() == 0 else "-rn"
    prefix = [unshare, flags, "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    allowed = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return [*prefix, *command] if allowed else command


def storyboards_in(suite, pattern):
    documents = (
        yaml.load(file.read_text(), yaml.CSafeLoader) for file in sorted(suite.glob(pattern))
    )
    return {each["id"]: each for each in documents if each and each.get("phases")}


def steps_of(storyboard, task):
    steps = (step for phase in storyboard["phases"] for step in phase.get("steps", ()))
    return [step for step in steps if step.get("task") == task]


def makes_the_runner_fetch(storyboard):
    """The runner's own client fetches a `property_list` that it finds in a search."""
    searches = [step.get("sample_request") for step in steps_of(storyboard, "get_products")]
    return "property_list" in json.dumps(searches, default=str)


def for_a_seller(suite, *, universal_only=False):
    """The ids of a seller's storyboards that stay on loopback, in the order to run them.

    The runner adds those that one requires, so that one is no safer than they are. Those that
    name a governance agent come last, since every later buy of the account needs its approval.
    """
    patterns = ["universal/*.yaml", "protocols/media-buy/**/*.yaml"]
    patterns += [f"specialisms/{name}/**/*.yaml" for name in SPECIALISMS]
    found = {}
    for pattern in patterns[:1] if universal_only else patterns:
        found |= storyboards_in(suite, pattern)
    unsafe = {id for id, each in found.items() if makes_the_runner_fetch(each)}
    needs = {id: {id, *(each.get("requires_scenarios") or ())} for id, each in found.items()}
    safe = [id for id in found if needs[id] <= found.keys() - unsafe]
    governed = {id for id in safe if steps_of(found[id], "sync_governance")}
    # The baseline seeds a product that would outrank those of sales_non_guaranteed.
    late = {"media_buy_seller"}
    if suite.name == SUITES["3.2"]:
        # The runner garbles a URL in a product that this seeds, and then fails each reply with it.
        late.add("media_buy_seller/canonical_formats")
    return sorted(safe, key=lambda each: (each in governed, each in late))


def loopback_certificate(folder):
    """Two steps follow `identity.brand_json_url`, which since 3.1 must be https."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=agent"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([program("openssl"), *command.split(), *names], check=True, capture_output=True)
    return key, certificate


def complete_schemas(release, folder):
    """The runner's own schemas, and the controller's reply, which its package leaves out.

    Without that one, a step that checks the controller's reply fails whatever the reply is.
    """
    version, name = SUITES[release], "compliance/comply-test-controller-response.json"
    bundled = sdk_folder() / "dist/lib/schemas-data" / (version if "-" in version else release)
    root = shutil.copytree(bundled, folder / f"schemas-{release}", dirs_exist_ok=True)
    base = json.loads((root / "core/error.json").read_text())["$id"].removesuffix("core/error.json")
    text = json.dumps({"$id": base + name, **schemas.load(release, name)})
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(text.replace('"$ref": "/', f'"$ref": "{base}'))
    return root


def grade(release, folder, *, protocol="mcp", only=None, server=None, bare=False, defaults=False):
    """Runs one release's storyboards against a fresh agent, leaving the reports in `folder`.

    A bare run is the runner as it is shipped, over plain http. Others add TLS and a schema.
    """
    bare = bare or release in NEED_NO_ADDITIONS
    sdk, version = sdk_folder(), SUITES[release]
    suite = sdk / "compliance/cache" / version
    summary = folder / f"summary-{release}.json"
    summary.unlink(missing_ok=True)
    flags = [
        *("--protocol", protocol, "--allow-http", "--auth", TOKEN),
        *("--compliance-version", version, "--test-kit", suite / "test-kits/acme-outdoor.yaml"),
        *("--webhook-receiver", "--webhook-receiver-port", str(free_port())),
        *("--timeout", "1200", "--json", "--summary-output", summary),
    ]
    if not bare:
        flags += ["--schema-root", complete_schemas(release, folder)]
    if release == "3.2":
        safe = for_a_seller(suite, universal_only=os.environ.get(_ISOLATED) != "True")
        if unsafe := set(only or ()) - set(safe):
            raise SystemExit(f"Of 3.2 these are unknown, or could leave loopback: {sorted(unsafe)}")
        only = only or safe
        flags += ["--hosted-stable-line-alias", "3.2"]
    elif not (only or server):
        only = for_a_seller(suite)
    if only:
        flags += ["--storyboards", ",".join(only)]

    settings = DEFAULTS if defaults else {"MCP_CONFIG_FILE": ROOT / "config/sandbox.toml"}
    scheme, env = "http", {"HOME": folder, "ADCP_SKIP_VERSION_CHECK": "1"}
    # The runner reuses connections after compiling schemas, which can outlast uvicorn's 5 s.
    serving = ["--timeout-keep-alive", "600"]
    if not bare:
        key, certificate = loopback_certificate(folder)
        scheme, env["NODE_EXTRA_CA_CERTS"] = "https", certificate
        serving += ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    agent = Worker(folder, flags=serving, MCP_SERVER=server or "", **settings)
    with agent, (folder / f"report-{release}.json").open("w") as out:
        url = f"{scheme}://127.0.0.1:{agent.port}/mcp"  # For A2A too: the card is also there.
        runner = subprocess.run(
            [program("node"), sdk / "bin/adcp.js", "storyboard", "run", url, *flags],
            env=env,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert summary.exists(), runner.stderr
    return read_score(summary)


def read_score(summary):
    found = json.loads(summary.read_text())
    complete = found["completeness"] == "complete"
    failures = {f"{f['storyboard_id']}/{f['step_id']}": f["reason"] for f in found["failures"]}
    return Score(found["passed"], found["failed"], found["skipped"], complete, failures)


def run_isolated(release, folder, *flags):
    """Grades one release through the command line, which sets up the network namespace."""
    command = [sys.executable, "-m", __name__, release, "--folder", folder, *flags]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    summary = folder / f"summary-{release}.json"
    assert summary.exists(), ran.stderr
    return read_score(summary)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--protocol", choices=("mcp", "a2a"), default="mcp")
    parser.add_argument("--only", type=lambda ids: ids.split(","), help="storyboard ids")
    parser.add_argument("--server", help="module:attribute, if not the reference seller")
    parser.add_argument("--folder", type=Path, help="where the agent runs and reports are kept")
    parser.add_argument("--bare", action="store_true", help="plain http, and no added schema")
    parser.add_argument("--defaults", action="store_true", help="no sandbox: a token, and no more")
    given = parser.parse_args()
    if unknown := set(given.releases) - set(SUITES):
        parser.error(f"there are no storyboards for {', '.join(unknown)}")
    if _ISOLATED not in os.environ:
        sdk_folder()  # Installed while there is still a network.
        plain = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        command = isolated(plain)
        env = os.environ | {_ISOLATED: str(command != plain)}
        return subprocess.run(command, env=env).returncode

    all_good = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for release in given.releases or SUITES:
            names = ("protocol", "only", "server", "bare", "defaults")
            how = {name: vars(given)[name] for name in names}
            score = grade(release, folder, **how)
            report(release, score)
            floor = 1 if given.only or given.server else FLOORS[release]
            excused = len(score.failures.keys() & excuses(release).keys())
            all_good &= score.complete and score.failed == excused and score.passed >= floor
    return 0 if all_good else 1


def report(release, score):
    counts = f"{score.passed} passed, {score.failed} failed, {score.skipped} skipped"
    print(f"AdCP {SUITES[release]}: {counts}{'' if score.complete else ', incomplete'}", flush=True)
    for step, reason in score.failures.items() if score.failed else ():
        print(f"  {step}: {excuses(release).get(step, reason)}")


def excuses(release):
    causes = EXCUSED | {"is a fault of the suite": FAULTS_OF_THE_SUITE.get(release, ())}
    return {step: cause for cause, steps in causes.items() for step in steps}


if __name__ == "__main__":
    sys.exit(main())
