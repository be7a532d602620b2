import json
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import GUARANTEED, Buyer, banner
from tests.support.docs import examples
from tests.support.mail import Mailbox
from tests.support.worker import environment

REVIEWING, TAKING_OFF, TESTING = examples("docs/creatives.md", "sh")
[POLICY] = examples("docs/creatives.md", "toml")


def printed(script, **variables):
    command = ["sh", "-ec", script.replace("python ", f"'{sys.executable}' ")]
    ran = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


@pytest.fixture
async def seller(clean_surroundings):
    seller = Seller()
    yield seller
    await seller.close()


@pytest.mark.slow
async def test_a_publisher_reviews_with_the_commands(seller):
    buyer = Buyer(seller)
    buy = await buyer.running_buy()
    await buyer.call("sync_creatives", creatives=[banner("casino")])
    ids = {each["creative_id"]: each["review_id"] for each in await verdicts.waiting(seller)}
    assert len(printed("python -m adcp_http.seller pending")) == 2
    *listed, approved, rejected = printed(
        REVIEWING, REVIEW=ids["banner"], OTHER_REVIEW=ids["casino"]
    )
    assert {each["review_id"] for each in listed} == set(ids.values())
    assert (approved["status"], rejected["rejection_reason"]) == ("approved", "No gambling")
    assert (await buyer.read(buy))["status"] == "active"
    printed(TAKING_OFF, BUY=buy["media_buy_id"])
    assert (await buyer.read(buy))["health"] == "impaired"


@pytest.mark.slow
async def test_a_test_notice_is_sent(seller):
    await Buyer(seller).buy()
    mailbox = Mailbox()
    with mailbox.open_with_tls("starttls", Path("mail.pem")):
        script = TESTING.replace("smtp.trail.example", "localhost")
        [sent] = printed(
            script, PASSWORD="secret", MCP_SMTP_PORT=mailbox.port, SSL_CERT_FILE="mail.pem"
        )
    assert sent["emailed_to"] == mailbox.recipients == ["ops@trail.example"]


async def test_the_policy_is_enforced(clean_surroundings):
    Path("own.toml").write_text(EXAMPLE_CATALOGUE.read_text() + POLICY)
    buyer = Buyer(Seller(SellerOptions(catalogue="own.toml"), store="memory://"))
    order = buyer.order(GUARANTEED | {"creatives": [banner()]})
    refusal = await buyer.refusal("create_media_buy", **order)
    await buyer.seller.close()
    assert refusal[0] == "PROVENANCE_REQUIRED"
