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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml

from adcp_http.core.protocol import schemas
from tests.support.programs import ROOT, npm_packages, program
from tests.support.worker import Worker, free_port

SUITES = {"3.0": "3.0.25", "3.1": "3.1.18", "3.2": "3.2.0-beta.5"}
FLOORS = {"3.0": 195, "3.1": 370, "3.2": 475}
NEED_NO_ADDITIONS = {"3.0"}
SPECIALISMS = (
    "sales-guaranteed", "sales-non-guaranteed", "sales-proposal-mode", "governance-aware-seller",
)  # fmt: skip
NEED_A_FRESH_AGENT = {
    # The runner garbles a URL in a product that this seeds, and then fails each reply with it.
    "media_buy_seller/canonical_formats",
    # These take it that a search finds no product which another has seeded.
    "media_buy_state_machine",
    "media_buy_seller/product_filter_behavior",
}
TOKEN = "demo-acme-outdoor-v1"
DEFAULTS = {"MCP_AUTH_TOKENS": f"acme:{TOKEN}", "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}

# The steps that may fail, by their cause, each with words of the reason that the runner then
# gives: failing in another way is not excused. docs/conformance.md explains each.
NEED_AN_OUTSIDE_HOST = {
    "needs a provenance verifier on an outside host": {
        "provenance_audit_observation/query_directed_audit_observation": "audit observation",
        "provenance_truth_of_claim/sync_creatives_contradicted": "verifier contradicts",
    },
    "needs the approval of a governance agent on an outside host": {
        "media_buy_seller/create_media_buy": "governance_context",
        "sales_guaranteed/create_media_buy": "governance_context",
        "governance_approved/create_media_buy": "governance_context",
        "governance_conditions/create_media_buy_conditions": "governance_context",
    },
    "needs a governance agent to register, and the runner has none": {
        "governance_denied/create_media_buy_denied": "governance denial",
        "governance_denied_recovery/create_media_buy_denied": "GOVERNANCE_DENIED",
    },
    "needs a list on an outside host": {
        "inventory_list_targeting/create_buy_with_lists": "cannot be reached",
    },
}
FAULTS_OF_THE_SUITE = {
    "3.0": {
        "refines a proposal that it was never given": {
            "sales_proposal_mode/get_products_refine": "PROPOSAL_NOT_FOUND",
        },
        "buys a product that it never seeds": {
            "governance_conditions/create_media_buy_conditions": "PRODUCT_NOT_FOUND",
        },
    },
    "3.2": {
        "assigns a creative that it has not synced": {
            "media_buy_seller/create_media_buy": "CREATIVE_NOT_FOUND",
            "sales_guaranteed/create_media_buy": "CREATIVE_NOT_FOUND",
            "sales_non_guaranteed/create_media_buy": "CREATIVE_NOT_FOUND",
        },
        "polls for a task of another account": {
            "create_media_buy_async_lifecycle/get_submitted_media_buy_task": "no such task",
        },
        "sends a native creative without its required assets": {
            "creative_reception/sync_creatives": "it needs title",
        },
        "compares an array with a string": {
            "typed_proposal_negotiation/revise_with_tight_budget": "/unsatisfied_constraints",
        },
        "compares an instant as text, with milliseconds": {
            "read_filter_behavior/get_filtered_delivery": "/reporting_period/start",
        },
        "looks for format_ids, which the runner has taken out": {
            "inline_creatives_without_sync/get_products_legacy_format": "/format_ids/0/id",
        },
        "is a request that the runner itself finds under-specified": {
            "canonical_formats/create_media_buy_with_direct_canonical_selector": "image dimensions",
        },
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


@dataclass
class Storyboard:
    file: Path
    id: str
    phases: list

    def steps(self, task):
        steps = (step for phase in self.phases for step in phase.get("steps", ()))
        return [step for step in steps if step.get("task") == task]

    def makes_the_runner_fetch(self):
        """The runner's own client fetches a `property_list` that it finds in a search."""
        searches = [step.get("sample_request") for step in self.steps("get_products")]
        return "property_list" in json.dumps(searches, default=str)

    def group(self):
        """Those of a group share an agent. The long flows each use the same creative ids."""
        if self.id in NEED_A_FRESH_AGENT or self.file.name == "index.yaml":
            return self.id.rpartition("/")[2]
        return "universal" if self.file.parent.name == "universal" else "scenarios"


def for_a_seller(suite, *, universal_only=False):
    """A seller's storyboards that stay on loopback, in the order to run them.

    Those that name a governance agent come last, since every later buy needs its approval.
    """
    patterns = ["universal/*.yaml"]
    if not universal_only:
        patterns += ["protocols/media-buy/**/*.yaml"]
        patterns += [f"specialisms/{name}/**/*.yaml" for name in SPECIALISMS]
    found = {}
    for file in (file for pattern in patterns for file in sorted(suite.glob(pattern))):
        document = yaml.load(file.read_text(), yaml.CSafeLoader)
        if document and document.get("phases"):
            found[document["id"]] = Storyboard(file, document["id"], document["phases"])
    safe = [each for each in found.values() if not each.makes_the_runner_fetch()]
    return sorted(safe, key=lambda each: bool(each.steps("sync_governance")))


def excerpt(suite, storyboards, folder):
    """Copies these storyboards to a suite of their own, and returns their names in it.

    Given an id, the runner parses the whole suite again, which takes seconds. Here each is a
    bundle, which it finds at once. Nor does one bring in those that it requires, which have
    their own turn, or would leave loopback.
    """
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "universal").mkdir(parents=True)
    for name in ("test-kits", "test-vectors"):
        (folder / name).symlink_to(suite / name)
    names = [each.id.replace("/", "-") for each in storyboards]
    for name, each in zip(names, storyboards, strict=True):
        text = each.file.read_text().replace("\nrequires_scenarios:", "\nsee_also:")
        (folder / f"universal/{name}.yaml").write_text(text)
    index = json.loads((suite / "index.json").read_text())
    index |= {"universal": names, "protocols": [], "specialisms": []}
    (folder / "index.json").write_text(json.dumps(index))
    return names


def loopback_certificate(folder):
    """Two steps follow `identity.brand_json_url`, which since 3.1 must be https."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=agent"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([program("openssl"), *command.split(), *names], check=True, capture_output=True)
    return key, certificate


def shipped_schemas(release):
    version = SUITES[release]
    return sdk_folder() / "dist/lib/schemas-data" / (version if "-" in version else release)


def complete_schemas(release, folder):
    """The runner's own schemas, and the controller's reply, which its package leaves out.

    Without that one, a step that checks the controller's reply fails whatever the reply is.
    """
    name = "compliance/comply-test-controller-response.json"
    root = shutil.copytree(
        shipped_schemas(release), folder / f"schemas-{release}", dirs_exist_ok=True
    )
    base = json.loads((root / "core/error.json").read_text())["$id"].removesuffix("core/error.json")
    text = json.dumps({"$id": base + name, **schemas.load(release, name)})
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(text.replace('"$ref": "/', f'"$ref": "{base}'))
    return root


def grade(release, folder, *, protocol="mcp", only=None, server=None, bare=False, defaults=False):
    """Runs one release's storyboards, a fresh agent for each group, and leaves the reports.

    A bare run is the runner as it is shipped, over plain http. Others add TLS and a schema.
    """
    bare = bare or release in NEED_NO_ADDITIONS
    suite = sdk_folder() / "compliance/cache" / SUITES[release]
    (folder / f"summary-{release}.json").unlink(missing_ok=True)
    flags = [
        *("--protocol", protocol, "--test-kit", suite / "test-kits/acme-outdoor.yaml"),
        *("--schema-root", shipped_schemas(release) if bare else complete_schemas(release, folder)),
        *(("--hosted-stable-line-alias", "3.2") if release == "3.2" else ()),
    ]
    settings = DEFAULTS if defaults else {"MCP_CONFIG_FILE": ROOT / "config/sandbox.toml"}
    settings = settings | {"MCP_SERVER": server or ""}

    def run_group(name, storyboards):
        own = folder / release / name
        own.mkdir(parents=True, exist_ok=True)
        if storyboards:
            names = excerpt(suite, storyboards, own / "suite")
            chosen = ["--compliance-dir", own / "suite", "--storyboards", ",".join(names)]
        else:
            chosen = [
                "--compliance-dir",
                suite,
                *(("--storyboards", ",".join(only)) if only else ()),
            ]
        return run(own, [*flags, *chosen], settings, home=folder if server else own, tls=not bare)

    # Another server may be no seller: there the runner chooses, which is safe before 3.2.
    groups = {"all": None} if server and release != "3.2" else in_groups(release, suite, only)
    # Three at a time, since one of them spends two minutes waiting for webhooks.
    with ThreadPoolExecutor(3) as pool:
        summaries, reports = zip(*pool.map(run_group, groups, groups.values()), strict=True)
    total = {
        name: sum(each[name] for each in summaries) for name in ("passed", "failed", "skipped")
    }
    total["complete"] = all(each["completeness"] == "complete" for each in summaries)
    total["failures"] = {
        f"{failure['storyboard_id']}/{failure['step_id']}": failure["reason"]
        for each in summaries
        for failure in each["failures"]
    }
    tracks = [track for each in reports for track in each["tracks"]]
    (folder / f"report-{release}.json").write_text(json.dumps({"tracks": tracks}))
    (folder / f"summary-{release}.json").write_text(json.dumps(total))
    return Score(**total)


def in_groups(release, suite, only):
    exposed = release == "3.2" and os.environ.get(_ISOLATED) != "True"
    storyboards = for_a_seller(suite, universal_only=exposed)
    if unknown := set(only or ()) - {each.id for each in storyboards}:
        raise SystemExit(f"Of {release} these are unknown, or could leave loopback: {unknown}")
    groups = {}
    for each in storyboards:
        if not only or each.id in only:
            groups.setdefault(each.group(), []).append(each)
    return groups


def run(folder, flags, settings, *, home, tls):
    """Runs the runner once, against a fresh agent in `home`. Returns its summary and report."""
    summary, report = folder / "summary.json", folder / "report.json"
    summary.unlink(missing_ok=True)
    flags = [
        *flags,
        *("--allow-http", "--auth", TOKEN),
        *("--webhook-receiver", "--webhook-receiver-port", str(free_port())),
        *("--timeout", "1200", "--json", "--summary-output", summary),
    ]
    scheme, env = "http", {"HOME": folder, "ADCP_SKIP_VERSION_CHECK": "1"}
    # The runner reuses connections after compiling schemas, which can outlast uvicorn's 5 s.
    serving = ["--timeout-keep-alive", "600"]
    if tls:
        key, certificate = loopback_certificate(folder)
        scheme, env["NODE_EXTRA_CA_CERTS"] = "https", certificate
        serving += ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    with Worker(home, flags=serving, **settings) as agent, report.open("w") as out:
        url = f"{scheme}://127.0.0.1:{agent.port}/mcp"  # For A2A too: the card is also there.
        runner = subprocess.run(
            [program("node"), sdk_folder() / "bin/adcp.js", "storyboard", "run", url, *flags],
            env=env,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert summary.exists(), runner.stderr
    return json.loads(summary.read_text()), json.loads(report.read_text())


def run_isolated(release, folder, *flags):
    """Grades one release through the command line, which sets up the network namespace."""
    command = [sys.executable, "-m", __name__, release, "--folder", folder, *flags]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    summary = folder / f"summary-{release}.json"
    assert summary.exists(), ran.stderr
    return Score(**json.loads(summary.read_text()))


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
            all_good &= score.complete and score.passed >= floor
            all_good &= score.failed == len(excused(release, score))
    return 0 if all_good else 1


def report(release, score):
    counts = f"{score.passed} passed, {score.failed} failed, {score.skipped} skipped"
    print(f"AdCP {SUITES[release]}: {counts}{'' if score.complete else ', incomplete'}", flush=True)
    for step, reason in score.failures.items() if score.failed else ():
        print(f"  {step}: {excused(release, score).get(step, reason)}")


def excused(release, score):
    """The cause of each failure that is allowed."""
    causes = NEED_AN_OUTSIDE_HOST | FAULTS_OF_THE_SUITE.get(release, {})
    return {
        failed: cause
        for failed, reason in score.failures.items()
        for cause, steps in causes.items()
        for step, words in steps.items()
        if failed in (step, f"media_buy_seller/{step}") and words in reason
    }


if __name__ == "__main__":
    sys.exit(main())
