"""Which changes a buyer may make to a media buy as it stands."""

from functools import lru_cache

from msgspec.json import decode, encode

from adcp_http import AdcpError, Json
from adcp_http.seller.catalogue.file import ACTIONS
from adcp_http.seller.media_buys.buys import Buy, Package

NEW_PROMISES = frozenset({
    "extend_flight", "shorten_flight", "update_flight_dates", "increase_budget", "update_targeting",
})  # fmt: skip
"""What the publisher must agree to again, where it has guaranteed delivery."""
_TASK_FOR_ACTION = dict.fromkeys(
    ("pause", "resume", "cancel", "increase_budget", "decrease_budget", "update_targeting",
     "update_pacing", "remove_packages"),
    "control_media_buy",
) | {"update_creative_assignments": "sync_creatives"}  # fmt: skip


def available(buy: Buy) -> list[Json]:
    actions: list[Json] = offered(buy)["available_actions"]
    return actions


def offered(buy: Buy) -> Json:
    """The two fields in which a reply tells the buyer what can be done next. Do not change them."""
    if buy.has_ended:
        return {"available_actions": [], "valid_actions": []}
    useless = ("pause" if buy.paused else "resume", "resume" if buy.publisher_pause else "")
    return _offered(buy.status, useless, _waits(buy, buy.packages), encode(_allowed(buy.packages)))


@lru_cache(maxsize=16)
def _offered(status: str, useless: tuple[str, ...], waits: bool, allowed: bytes) -> Json:
    """Most buys on a page are alike in all of these."""
    lists = decode(allowed)
    rules = (_rule(status, waits, lists, action) for action in ACTIONS if action not in useless)
    actions = [rule for rule in rules if isinstance(rule, dict)]
    direct = (ACTIONS[each["action"]] for each in actions if each["mode"] != "requires_approval")
    return {"available_actions": actions, "valid_actions": list(dict.fromkeys(direct))}


def require(buy: Buy, packages: list[Package], action: str) -> None:
    """Refuses an action that the product of one of these packages does not allow."""
    rule = _rule(buy.status, _waits(buy, packages), _allowed(packages), action)
    if isinstance(rule, dict) and rule["mode"] != "requires_approval":
        return
    reason = rule if isinstance(rule, str) else "mode_mismatch"
    raise AdcpError(
        "ACTION_NOT_ALLOWED",
        f"This media buy does not allow {action}: {reason.replace('_', ' ')}",
        recovery="terminal" if reason == "not_supported_on_product" else "correctable",
        details={
            "attempted_action": action,
            "reason": reason,
            "currently_available_actions": available(buy),
        },
    )


def is_guaranteed(packages: list[Package]) -> bool:
    return any(each.terms.guaranteed and not each.canceled for each in packages)


def _waits(buy: Buy, packages: list[Package]) -> bool:
    return not buy.sandbox and is_guaranteed(packages)


def _allowed(packages: list[Package]) -> list[list[Json]]:
    """The actions of each open package whose product limits them."""
    lists = (package.terms.allowed_actions for package in packages if not package.canceled)
    return [allowed for allowed in lists if allowed is not None]


def _rule(status: str, waits: bool, lists: list[list[Json]], action: str) -> Json | str:
    """How the action can be taken, or the reason why it cannot."""
    is_conditional = waits and action in NEW_PROMISES
    rule = {"action": action, "mode": "conditional_self_serve" if is_conditional else "self_serve"}
    for allowed in lists:
        entry = next((e for e in allowed if e["action"] in (action, ACTIONS[action])), None)
        if entry is None:
            return "not_supported_on_product"
        if status not in entry.get("allowed_statuses", [status]):
            return "wrong_status"
        rule |= {name: entry[name] for name in ("sla", "terms_ref") if name in entry}
        if "self_serve" not in entry["modes"]:
            rule["mode"] = entry["modes"][0]
    return rule


def with_tasks(buy: Buy) -> list[Json]:
    """As AdCP 3.2's own tools give them: each with the tool that does it."""
    return [
        each | {"task": _TASK_FOR_ACTION[each["action"]]}
        for each in available(buy)
        if each["action"] in _TASK_FOR_ACTION
    ]
