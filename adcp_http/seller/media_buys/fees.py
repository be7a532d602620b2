"""Prices that do not depend on delivery, `flat_rate` and `time`: the fee, and when it is earned."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from math import ceil
from zoneinfo import ZoneInfo

from adcp_http import AdcpError, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.media_buys.buys import Buy, Package

LONGEST_FLIGHT_DAYS = 1_100


def has_fee(package: Package) -> bool:
    price = package.terms.price
    return price["pricing_model"] in ("flat_rate", "time") and "fixed_price" in price


def fee(buy: Buy, package: Package) -> Decimal | None:
    """What the package costs if it runs on every day that is booked."""
    if not has_fee(package):
        return None
    price = package.terms.price
    units = _units(buy, package) if price["pricing_model"] == "time" else 1
    whole = round_money(to_decimal(price["fixed_price"]) * units, buy.currency)
    return max(whole, sum(_kept_shares(package).values(), Decimal(0)))


def earned_by_day(buy: Buy, package: Package) -> dict[date, Decimal]:
    """The fee's share of each day on which the package has run."""
    shares = _shares(buy, package)
    return {day: shares[day] for day in package.days_run(_zone(package)) if day in shares}


def past_shares(buy: Buy, package: Package) -> dict[str, str] | None:
    """What a change of dates must keep, since a day that has passed may have been billed."""
    if not package.days_run(zone := _zone(package)):
        return None  # It owes nothing yet, and takes its whole fee to its new dates.
    today = clock.today(zone)
    return {str(day): str(share) for day, share in _shares(buy, package).items() if day < today}


def check(buy: Buy, package: Package, field: str) -> None:
    """Refuses a flight that the price does not allow, and a budget that does not cover the fee."""
    if not has_fee(package):
        return
    if "daily_budget_cap" in buy.given | package.given:
        message = f"{package.product_id} is sold for a fee, which no daily cap can limit"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="daily_budget_cap")
    price, (start, end) = package.terms.price, buy.flight_of(package)
    if end > clock.later(start, days=LONGEST_FLIGHT_DAYS) or end > "9999":
        message = f"A package with a fee can run for {LONGEST_FLIGHT_DAYS:,} days at most"
        raise AdcpError("INVALID_REQUEST", message, field="end_time")
    what = f"The fee for {package.product_id}"
    if price["pricing_model"] == "time":
        limits, units = price["parameters"], _units(buy, package)
        what += f", {units} x {price['fixed_price']} a {limits['time_unit']},"
        least, most = limits.get("min_duration", 1), limits.get("max_duration")
        if not least <= units <= (most or units):
            allowed = f"{least} to {most}" if most else f"{least} or more"
            message = (
                f"{package.product_id} is sold for {allowed} {limits['time_unit']}s, "
                f"and these dates take {units} in {package.terms.timezone}"
            )
            raise AdcpError("INVALID_REQUEST", message, field="end_time")
    if (due := fee(buy, package)) and to_decimal(package.budget) < due:
        raise AdcpError(
            "BUDGET_TOO_LOW",
            f"{what} is {due:,} {buy.currency}: the budget must cover it",
            field=field,
            details={"minimum_budget": float(due), "currency": buy.currency},
        )


def _zone(package: Package) -> ZoneInfo:
    return ZoneInfo(package.terms.timezone)


def _units(buy: Buy, package: Package) -> int:
    """The hours, days, weeks or months that the flight begins."""
    (start, end), unit = buy.flight_of(package), package.terms.price["parameters"]["time_unit"]
    if unit == "hour":
        span = datetime.fromisoformat(end) - datetime.fromisoformat(start)
        return ceil(span / timedelta(hours=1))
    days = clock.days(start, end, _zone(package))
    if unit == "month":
        first, last = days[0], days[-1]
        return (last.year - first.year) * 12 + last.month - first.month + (last.day >= first.day)
    return ceil(len(days) / 7) if unit == "week" else len(days)


def _kept_shares(package: Package) -> dict[date, Decimal]:
    kept = package.past_fees or {}
    return {date.fromisoformat(day): Decimal(share) for day, share in kept.items()}


def _shares(buy: Buy, package: Package) -> dict[date, Decimal]:
    """The fee, spread evenly over the booked days so that the shares add up to it exactly."""
    if (whole := fee(buy, package)) is None:
        return {}
    shares = _kept_shares(package)
    days = [day for day in clock.days(*buy.flight_of(package), _zone(package)) if day not in shares]
    rest, spread = whole - sum(shares.values()), Decimal(0)
    for number, day in enumerate(days, 1):
        shares[day] = round_money(rest * number / len(days), buy.currency) - spread
        spread += shares[day]
    return shares
