"""The README's chart. It has no background, and colours that read on light and dark."""

from html import escape

from benchmarks.contenders import OURS, PEERS

PANELS = {
    "stateless": "3 products",
    "products-100": "100 products",
    "booking-postgresql": "A new booking on PostgreSQL",
}
WIDTH, NAMES, LONGEST, LINE = 560, 90, 410, 18
OUR_COLOUR, GREY = "#2f81f7", "#768390"


def draw(results):
    shapes, y = [], 0
    for name, title in PANELS.items():
        rates = {who: results[name][who]["rate"] for who in (OURS, *PEERS) if who in results[name]}
        y += LINE
        shapes.append(f'<text y="{y}" font-weight="600">{title}, calls a second</text>')
        for who, rate in sorted(rates.items(), key=lambda entry: -entry[1]):
            y += LINE
            shapes.append(_bar(who, rate, max(1, LONGEST * rate / max(rates.values())), y))
        y += LINE // 2
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        f'viewBox="0 0 {WIDTH} {y}" role="img" font-family="sans-serif" font-size="13" '
        f'fill="{GREY}">',
        f"<title>Calls a second on one worker: {OURS} and its peers</title>",
        *shapes,
        "</svg>\n",
    ])  # fmt: skip


def _bar(who, rate, length, y):
    colour = f' fill="{OUR_COLOUR}" font-weight="600"' if who == OURS else ""
    return (
        f'<g{colour}><text x="{NAMES - 8}" y="{y}" text-anchor="end">{escape(who)}</text>'
        f'<rect x="{NAMES}" y="{y - 11}" width="{length:.0f}" height="13" rx="2"/>'
        f'<text x="{NAMES + length + 6:.0f}" y="{y}">{rate:,.0f}</text></g>'
    )
