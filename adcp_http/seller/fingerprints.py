"""A short name for a value, to tell later whether it has changed."""

import hashlib

import msgspec

_encode = msgspec.json.Encoder(order="sorted").encode


def fingerprint(value: object) -> str:
    """Some are stored, so the same value must always give the same one."""
    return hashlib.sha256(_encode(value)).hexdigest()[:24]
