"""Random months of figures, corrections and invoices, against a model in whole numbers."""

import random
from collections import Counter
from datetime import date, timedelta
from functools import partial

import pytest

from adcp_http.seller.invoices import issuing
from tests.seller.billing.publisher import check_against_every_buy, package


def cents_by_month(impressions, final_through, budget):
    """At 4.50 a thousand, an impression is 45 hundredths of a cent."""
    months, cents = Counter(), {}
    for day, count in sorted(impressions.items()):
        months[day[:2]] += count * (day <= final_through)
    for month, count in months.items():
        cents[month] = min((count * 45 + 50) // 100, budget * 100 - sum(cents.values()))
    return cents


@pytest.mark.parametrize(
    "seed", [45, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12))]
)
async def test_what_is_billed_is_what_is_final_to_the_cent(publisher, seed):
    dice, first = random.Random(seed), date(2027, 3, 28)
    publisher.go_to("03-28")
    budgets = [dice.choice([10, 40, 1000]) for _ in range(2)]
    buy, _ = await publisher.sell(*(package(budget=each) for each in budgets), end="04-05")
    budget = dict(zip((each["package_id"] for each in buy["packages"]), budgets, strict=True))
    impressions, closed = {id: {} for id in budget}, dict.fromkeys(budget, "")
    publisher.go_to("04-09")
    issued, check = [], partial(check_against_every_buy, publisher.seller, "2027-03", "2027-04")
    for _ in range(40):
        id, count = dice.choice(list(budget)), dice.randrange(4000)
        day, final = f"{first + timedelta(dice.randrange(8)):%m-%d}", dice.random() < 0.3
        correction = "Recounted" if day <= closed[id] else None
        spend = count * 45 / 10_000
        await publisher.record(id, day, count, spend=spend, final=final, correction=correction)
        impressions[id][day] = count
        closed[id] = max(closed[id], day * final)
        if dice.random() < 0.4:
            issued += await publisher.issue(dice.choice(["03", "04"]))
            await check()
        if issued and dice.random() < 0.1 and (last := issued[-1]).kind == "invoice":
            again = issuing.credit_invoice(publisher.seller, last.number, "Redo", bill_again=True)
            issued.append(await again)
            await check()
        for id, most in budget.items():
            lines = (line for each in issued for line in each.lines if line.package_id == id)
            assert 0 <= sum(line.amount for line in lines) <= most
    issued += await publisher.issue("04") + await publisher.issue("04")
    assert bool(await check()) == all(day == "04-04" for day in closed.values())

    billed, due = Counter(), Counter()
    for line in (line for each in issued for line in each.lines):
        billed[line.package_id, line.month[5:]] += int(line.amount * 100)
    for id, most in budget.items():
        for month, cents in cents_by_month(impressions[id], closed[id], most).items():
            due[id, month] = cents
    assert billed == due
    numbers = [each.number for each in issued if each.kind == "invoice"]
    assert numbers == [f"INV-{n + 1:06}" for n in range(len(numbers))]
