"""What a price is for, in the words that the console and invoices put after it."""

_UNITS = {
    "cpm": "per 1,000",
    "cpc": "per click",
    "cpcv": "per completed view",
    "flat_rate": "for the whole flight",
}


def price_unit(pricing_model: str, time_unit: str | None) -> str:
    return _UNITS.get(pricing_model) or f"per {time_unit}"
