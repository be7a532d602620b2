import random
from decimal import Decimal

import pytest

from tests.seller.proposals.negotiator import APRIL_TIMES, Negotiator, budgets, usd

VIDEO, DISPLAY, AUDIO, TAKEOVER = (
    "video_preroll",
    "display_run_of_site",
    "audio_podcast",
    "homepage_takeover",
)


@pytest.fixture
def ann(seller, clock):
    return Negotiator(seller)


async def test_a_brief_and_a_budget_give_a_wide_plan_and_a_narrow_one(ann):
    reply = await ann.ask("Podcast audio and video, for $9,000")
    wide, narrow = reply["proposals"]
    assert budgets(wide) == {AUDIO: 4500, VIDEO: 4500}
    assert budgets(narrow) == {AUDIO: 9000}
    assert APRIL_TIMES.items() <= wide["commercial_terms"].items()
    assert {each["product_id"] for each in reply["products"]} == {AUDIO, VIDEO}


async def test_a_small_budget_is_not_split(ann):
    assert budgets(await ann.draft("$100", VIDEO, DISPLAY)) == {VIDEO: 100}


async def test_what_the_buyer_left_open_is_filled_in_and_said(ann):
    plan = await ann.draft("Video", VIDEO, dates=None)
    terms = plan["commercial_terms"]
    assert terms["total_budget"] == usd(1800)
    assert (terms["start_time"], terms["end_time"]) == (
        "2030-03-04T00:00:00Z",
        "2030-04-03T00:00:00Z",
    )
    assert "No budget was named" in plan["description"] and "our suggestion" in plan["description"]


@pytest.mark.parametrize(
    ("brief", "more", "reason"),
    [
        ("$100", {}, "least budget for these products is 5,000 USD"),
        ("€9,000", {}, "currency"),
        ("$9,000", {"dates": {"start_date": "2020-01-01", "end_date": "2020-02-01"}}, "passed"),
        ("$9,000", {"targeting_overlay": {"geo_countries": ["UK"]}}, "write GB"),
    ],
)
async def test_a_brief_that_cannot_be_planned_is_told_why(ann, brief, more, reason):
    reply = await ann.ask(brief, TAKEOVER, **more)
    assert reply["outcome"] == "rejected" and reason in reply["reason"]


async def test_shares_add_up_and_respect_each_least_spend(ann):
    chance = random.Random(1)
    plan = await ann.draft("$20,000", VIDEO, DISPLAY, TAKEOVER)
    for _ in range(20):
        total = Decimal(chance.randrange(522_500, 3_000_000)) / 100
        ask = f"A budget of ${total:.2f}. {chance.randrange(1, 100)}% to video"
        shares = budgets(await ann.revised(plan, ask=ask))
        assert sum(Decimal(str(each)) for each in shares.values()) == total
        assert shares[TAKEOVER] >= 5000 and shares[VIDEO] >= 180 and shares[DISPLAY] >= 45


async def test_a_plan_takes_only_the_stock_that_is_left(open_seller):
    ann = Negotiator(open_seller())
    await ann.buy({"product_id": "box", "pricing_option_id": "cpm", "budget": 600}, **APRIL_TIMES)
    await ann.buy(
        {"product_id": "skin", "pricing_option_id": "flat", "budget": 2400}, **APRIL_TIMES
    )
    plan = await ann.draft("$50,000", "takeover", "skin", "box")
    assert budgets(plan) == {"takeover": 2400, "box": 400}
    assert "can take no more" in plan["description"]
    await ann.finalized(plan)


@pytest.mark.parametrize(
    ("asked", "shares"),
    [
        ({"ask": "Shift 60% of budget to video"}, {VIDEO: 5400, DISPLAY: 3600}),
        ({"ask": "More video, and a budget of $3k"}, {VIDEO: 2000, DISPLAY: 1000}),
        ({"ask": "Drop the display product"}, {VIDEO: 9000}),
        ({"ask": "No more video"}, {DISPLAY: 9000}),
        ({"ask": "Add podcasts"}, {VIDEO: 3000, DISPLAY: 3000, AUDIO: 3000}),
        ({"ask": "Optimise for reach"}, {VIDEO: 1800, DISPLAY: 7200}),
        ({"product_changes": {AUDIO: "include", VIDEO: "omit"}}, {DISPLAY: 4500, AUDIO: 4500}),
        (
            {"constraints": {"total_budget": {"max": 300, "currency": "USD"}}},
            {VIDEO: 180, DISPLAY: 120},
        ),
        ({"constraints": {"cpm": {"max": 10, "currency": "USD"}}}, {DISPLAY: 9000}),
        ({"criteria": {"offer_filters": {"channels": ["olv"]}}}, {VIDEO: 9000}),
        ({"criteria": {"product_ids": [AUDIO]}}, {AUDIO: 9000}),
    ],
)
async def test_a_revision_is_a_new_draft_as_asked(ann, asked, shares):
    plan = await ann.draft("$9,000", VIDEO, DISPLAY)
    revised = await ann.revised(plan, **asked)
    assert budgets(revised) == shares
    assert revised["parent_proposal_id"] == plan["proposal_id"] != revised["proposal_id"]
    assert (await ann.finalized(plan))["terms_digest"] == plan["terms_digest"]


@pytest.mark.parametrize(
    "ask", ["Move $500 to video", "Don't drop video", "Make it pop", "A €5k budget"]
)
async def test_words_that_are_not_understood_change_nothing_and_are_quoted(ann, ask):
    plan = await ann.draft("$9,000", VIDEO, DISPLAY)
    result = await ann.refine(plan, ask=ask)
    assert (result["outcome"], result["reason_code"]) == ("partial", "uninterpreted")
    assert ask in result["reason"] and budgets(result["proposals"][0]) == budgets(plan)


async def test_dates_and_targeting_reach_the_terms(ann):
    flight = {
        "start_no_later_than": "2030-03-20T01:00:00+01:00",
        "end_no_earlier_than": "2030-05-01T00:00:00Z",
    }
    targeting = {"targeting_overlay": {"geo_countries": ["CA"]}}
    plan = await ann.revised(
        await ann.draft("$900", VIDEO), constraints={"flight": flight}, criteria=targeting
    )
    [package] = (await ann.read(await ann.accept(await ann.finalized(plan))))["packages"]
    assert (package["start_time"], package["end_time"]) == (
        "2030-03-20T00:00:00Z",
        "2030-05-01T00:00:00Z",
    )
    assert package["targeting_overlay"] == {"geo_countries": ["CA"]}


@pytest.mark.parametrize(
    "constraints",
    [
        {"total_budget": {"max": 100, "currency": "USD"}},
        {"total_budget": {"max": 9000, "currency": "EUR"}},
        {"cpm": {"max": 1, "currency": "USD"}},
        {"cpm": {"max": 100, "currency": "EUR"}},
        {"flight": {"start_no_later_than": "2020-01-01T00:00:00Z"}},
    ],
)
async def test_a_constraint_that_cannot_be_met_is_named(ann, constraints):
    result = await ann.refine(await ann.draft("$9,000", VIDEO, TAKEOVER), constraints=constraints)
    assert (result["outcome"], result["unsatisfied_constraints"]) == ("unable", [*constraints])


async def test_alternatives_differ_or_fall_short(ann):
    two, one = await ann.draft("$8,000", VIDEO, AUDIO), await ann.draft("$8,000", VIDEO)
    result = await ann.refine(two, alternatives={"count": 3})
    assert [budgets(each)[VIDEO] for each in result["proposals"]] == [4000, 6000, 2000]
    result = await ann.refine(one, alternatives={"count": 2})
    assert result["reason_code"] == "alternatives_unavailable"
    assert (await ann.refine(two, alternatives={"count": 5}))["code"] == "VALIDATION_ERROR"
    result = await ann.refine(one, product_changes={"none": "include"})
    assert result["unsatisfied_product_changes"] == {"none": "include"}


def counts(proposal):
    return [each["impressions"] for each in proposal["commercial_terms"]["purchases"]]


@pytest.mark.parametrize(
    ("least", "shares"),
    [
        (1000, {VIDEO: 4500, DISPLAY: 4500}),
        (1_500_000, {VIDEO: 2999, DISPLAY: 6001}),
        (3_000_000, {VIDEO: 180, DISPLAY: 13_455}),
    ],
)
async def test_impressions_move_money_before_they_add_any(ann, least, shares):
    draft = await ann.draft("$9,000", VIDEO, DISPLAY)
    plan = await ann.revised(draft, constraints={"impressions": {"min": least}})
    assert budgets(plan) == shares
    assert sum(counts(plan)) >= least
    assert budgets(await ann.revised(plan, ask="extend by 2 days")) == shares
    assert sum(budgets(await ann.revised(plan, ask="a budget of $2,000")).values()) == 2000


@pytest.mark.parametrize("least", [10**6, 1e300])
async def test_impressions_that_the_budget_cannot_buy_are_refused(ann, least):
    asked = {"impressions": {"min": least}, "total_budget": {"max": 9000, "currency": "USD"}}
    draft = await ann.draft("$9,000", VIDEO)
    assert (await ann.refine(draft, constraints=asked))["outcome"] == "unable"
    accepted = (await ann.accept(await ann.finalized(draft)))["accepted_proposal"]
    assert (await ann.refine(accepted, constraints=asked))["outcome"] == "unable"


async def test_agreed_impressions_reach_the_buy_and_follow_its_amendments(ann):
    async def goals(buy):
        return [each["impressions"] for each in (await ann.read(buy))["packages"]]

    async def amended(buy, **asked):
        plan = await ann.finalized(await ann.revised(buy["accepted_proposal"], **asked))
        return await ann.accept(plan, opportunity={"opportunity_id": "spring"})

    draft = await ann.draft("$9,000", VIDEO, DISPLAY)
    plan = await ann.revised(draft, constraints={"impressions": {"min": 1000}})
    buy = await ann.accept(await ann.finalized(plan))
    assert await goals(buy) == counts(plan) == [250_000, 1_000_000]
    buy = await amended(buy, ask="a budget of $18,000")
    assert await goals(buy) == [500_000, 2_000_000]
    assert buy["accepted_proposal"]["opportunity_id"] == "spring"
    buy = await amended(buy, constraints={"impressions": {"min": 3_000_000}})
    assert 3_000_000 <= sum(await goals(buy)) < 3_000_500


async def test_any_minimum_of_impressions_is_met_and_can_be_held(ann):
    chance = random.Random(3)
    for _ in range(8):
        draft = await ann.draft(f"${chance.randint(2000, 30_000)}.37", VIDEO, DISPLAY, AUDIO)
        least = {"impressions": {"min": chance.uniform(1, 5e6)}}
        plan = await ann.finalized(await ann.revised(draft, constraints=least))
        assert sum(counts(plan)) >= least["impressions"]["min"]
        total = plan["commercial_terms"]["total_budget"]["amount"]
        assert sum(Decimal(str(each)) for each in budgets(plan).values()) == Decimal(str(total))


async def test_any_release_can_ask_for_impressions_in_words(seller, clock):
    ann = Negotiator(seller, release="3.0")
    [_, plan] = (await ann.search("Video and podcasts for $900"))["proposals"]
    ask = "at least 2 million impressions"
    capped = await ann.search_again(plan, ask=f"a budget of $1,000 and {ask}")
    assert "above your budget" in capped["refinement_applied"][0]["notes"]
    [larger] = (await ann.search_again(plan, ask=ask))["proposals"]
    assert larger["total_budget_guidance"]["recommended"] == 36_000


async def test_a_fee_promises_no_impressions_but_can_be_added_later(open_seller):
    ann, least = Negotiator(open_seller()), {"impressions": {"min": 1000}}
    refused = await ann.refine(await ann.draft("$2,400", "skin"), constraints=least)
    assert "no fixed CPM" in refused["reason"]
    plan = await ann.revised(await ann.draft("$3,000", "skin", "box"), constraints=least)
    assert [*budgets(plan)] == ["box"]
    plan = await ann.revised(plan, product_changes={"skin": "include"})
    assert budgets(plan) == {"box": 600, "skin": 2400}
