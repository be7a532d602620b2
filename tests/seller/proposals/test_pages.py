import pytest

from adcp_http import create_app
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from tests.seller.proposals.negotiator import APRIL, Negotiator
from tests.support.console import MARKUP, add_operators, assert_only_text, desk


@pytest.fixture
async def ann(open_seller):
    return Negotiator(open_seller())


@pytest.fixture
async def ana(ann):
    app = create_app(ann.seller)
    await add_operators(ann.seller.operators)
    async with desk(app) as ana:
        yield ana


async def test_the_console_shows_each_fate_and_buyers_words_as_text(ann, ana, clock):
    await ann.draft("$123", "box")
    declined = await ann.held(f"$100 {MARKUP}", "box")
    await ann.decline(declined, "other", detail=MARKUP[:500])
    await ann.accept(await ann.held("$200", "box"))
    await ann.accept(await ann.held("$2,400", "takeover"))
    held = await ann.held("$2,400", "skin")
    assert "$123" not in (await ana.go("/proposals")).text
    for status, value in ("declined", "$100.00"), ("accepted", "$200.00"), ("submitted", "$2,400"):
        page = await ana.go(f"/proposals?status={status}")
        [link] = [each for each in page.links if "/proposals/prop_" in each]
        page = await ana.follow(link)
        assert value in page.text
        assert_only_text(page)
    assert "No proposals" in (await ana.go("/proposals?buyer=bob")).text
    page = await ana.go("/stock/skin?month=2030-04")
    assert f"/console/proposals/{held['proposal_id']}" in page.links

    first = await publishing.search(ann.seller, limit=3)
    assert (first.total_count, len(await publishing.search(ann.seller, cursor=first.cursor))) == (
        4,
        1,
    )


async def test_one_that_is_approved_in_advance_is_booked_at_once(ann, ana):
    held = await ann.held("$2,400", "takeover")
    await ana.go(f"/proposals/{held['proposal_id']}")
    await ana.press("Approve in advance")
    assert "is approved in advance" in (await ana.press("Yes, approve it")).text
    assert "media_buy_id" in await ann.accept(held) and not await orders.pending(ann.seller)
    with pytest.raises(ValueError, match="no longer held"):
        await publishing.approve(ann.seller, held["proposal_id"])


@pytest.mark.parametrize("asked", [{}, {"filters": APRIL, "brand": {"domain": "sub.example"}}])
async def test_an_approval_does_not_cover_other_dates_or_another_brand(ann, asked):
    [draft] = (await ann.search("Takeover for $2,400", **asked))["proposals"]
    await ann.search_again(draft, action="finalize")
    await publishing.approve(ann.seller, draft["proposal_id"])
    assert (await ann.execute(draft, 2400))["status"] == "submitted"
