"""A valid request for any tool, from the few fields that a test cares about."""

import uuid
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from adcp_http import json
from adcp_http.core.errors import UnknownTool
from adcp_http.core.protocol.schemas import ENVELOPE_FIELDS, Contract, contracts
from adcp_http.core.protocol.versions import release_of
from adcp_http.core.protocol.violations import find_violations
from adcp_http.json import Json
from adcp_http.settings import nearest
from adcp_http.testing.instances import Instances, load

_BRAND = {"domain": "buyer.example"}
_FLIGHT = timedelta(days=30)

_instances = cache(Instances)


def build_request(tool: str, /, **fields: Any) -> Json:
    """The fields given, and whatever else the schema requires, at any depth.

    It is for the newest release unless `adcp_version` is among them. Raises `ValueError` if no
    valid request has these fields.
    """
    contract = _contract(tool, fields.get("adcp_version"))
    _refuse_unknown(fields, contract)
    given: Json = json.decode(json.encode_exactly(fields))
    envelope = {name: given.pop(name) for name in contract.undeclared_envelope if name in given}
    instances, rules = _instances(contract.release), [load(contract.release, contract.request_path)]
    required = instances.complete(rules, given)
    lifelike = {name: value for name, value in _lifelike(given).items() if name in required}
    if type(config := given.get("push_notification_config")) is dict and contract.release >= "3.2":
        config.setdefault("operation_id", str(uuid.uuid4()))  # Its prose requires one.
    text = json.encode(instances.complete(rules, lifelike | given))
    request: Json = json.decode(text)  # A copy: the values that were made up are shared.
    if not contract.request.is_valid(request):
        problems = "; ".join(map(str, find_violations(contract.request, request, len(text))))
        raise ValueError(f"No valid {tool} request has these fields: {problems}")
    return request | envelope


def _contract(tool: str, version: object) -> Contract:
    if not (by_release := contracts(tool)):
        raise UnknownTool(tool)
    release = max(by_release) if version is None else release_of(str(version))
    if release not in by_release:
        raise ValueError(f"{tool} is in AdCP {', '.join(by_release)}, and not in {version}")
    return by_release[release]


def _refuse_unknown(fields: Json, contract: Contract) -> None:
    """Most schemas allow any field, so a slip would pass and test nothing."""
    known = contract.request_fields | ENVELOPE_FIELDS
    for name in fields.keys() - known:
        hint = f": did you mean {meant}?" if (meant := nearest(name, known)) else ""
        raise ValueError(f"{contract.tool} has no field {name} in AdCP {contract.release}{hint}")


def _lifelike(given: Json) -> Json:
    """Values for the fields where one that merely fits the schema would trip a real handler."""
    try:
        start = datetime.fromisoformat(given["start_time"])
    except (KeyError, TypeError, ValueError):
        start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return {
        "idempotency_key": str(uuid.uuid4()),
        "account": {"brand": _BRAND, "operator": _BRAND["domain"]},
        "brand": _BRAND,
        "buying_mode": next((mode for mode in ("refine", "brief") if mode in given), "wholesale"),
        "start_time": "asap",
        "end_time": (start + _FLIGHT).isoformat(),
    }
