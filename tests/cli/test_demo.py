import re
import sys
from datetime import datetime
from pathlib import Path

import httpx2
import pytest

from adcp_http.cli import main
from adcp_http.seller import Seller, SellerOptions, demo
from adcp_http.seller.invoices import drafts, ledger
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from tests.support.clock import Clock
from tests.support.console import Desk
from tests.support.worker import Worker


@pytest.mark.slow
async def test_it_serves_every_page_and_leaves_the_users_own_alone(tmp_path):
    (tmp_path / "config.toml").write_text(f'[store]\nurl = "sqlite:///{tmp_path}/other.db"\n')
    worker = Worker(tmp_path, MCP_STORE_URL=f"sqlite:///{tmp_path}/own.db", MCP_SERVER="mine:agent")
    worker.command = [sys.executable, "-m", "adcp_http", "serve", "--demo", f"--port={worker.port}"]
    with worker:
        async with httpx2.AsyncClient(
            base_url=worker.url, follow_redirects=True, timeout=60
        ) as http:
            at = Desk(http, "")
            await at.go("/sign-in")  # It answers only after it has printed how to sign in.
            home = await at.sign_in(
                *re.findall(r"as (\w+), with the password (\S+)", worker.log)[0]
            )
            for need in "To approve", "To review", "Under-delivering", "Overdue invoice":
                assert need in home.text
            for link in {link for link in home.links if link.startswith("/console")}:
                assert (await at.follow(link)).status == 200, link
            assert "has not called yet" not in (await at.go("/buyers/northstar")).text
        folder = Path(re.findall(r"sqlite:///(\S+)/\.adcp", worker.log)[0])
        worker.process.terminate()
        worker.process.wait(60)
    assert not folder.exists()
    assert not [*tmp_path.glob("*.db"), *tmp_path.glob(".adcp")]


@pytest.mark.slow
@pytest.mark.parametrize("now", ["2028-03-01T05:30:00Z", "2027-12-31T23:00:00Z"])
async def test_its_story_holds_at_either_end_of_a_month(monkeypatch, now):
    Clock(monkeypatch).advance(
        (datetime.fromisoformat(now) - datetime.now().astimezone()).total_seconds()
    )
    looked_up = []
    seller = Seller(SellerOptions(catalogue=demo.SETTINGS["MCP_CATALOGUE"]), store="memory://")
    monkeypatch.setattr("socket.getaddrinfo", lambda *asked, **_: looked_up.append(asked))
    await demo.fill(seller)
    assert looked_up == []
    assert {each["status"] for each in await orders.search(seller)} == {
        "pending_creatives", "pending_start", "active", "paused", "completed", "canceled",
    }  # fmt: skip
    assert {each["kind"] for each in await orders.pending(seller)} == {"order", "change"}
    assert {each.status for each in await ledger.balances(seller.shared)} == {"paid", "unpaid"}
    assert any(each.invoice.lines for each in await drafts.drafts(seller, now[:7]))
    assert {each.status for each in await publishing.search(seller)} == {"committed", "declined"}
    assert await seller.calls.search(failed=True)
    await seller.close()


def test_it_is_not_for_an_agent_of_ones_own(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "mine:agent", "--demo"])
    assert "--demo takes only" in capsys.readouterr().err
