"""The base of the seller's stored records."""

from functools import cache
from typing import Self

import msgspec

from adcp_http import Json


class Record(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Stored as one flat JSON object. A field that is at its default is left out."""

    given: Json = {}
    """Every field that has no attribute: AdCP's, kept as the buyer sent them."""

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        return msgspec.convert(cls.nested(fields), cls)

    @classmethod
    def nested(cls, fields: Json) -> Json:
        """The flat object, with what has no attribute also under `given`."""
        if (own := _attributes(cls)).issuperset(fields):
            return fields
        return {**fields, "given": {name: fields[name] for name in fields if name not in own}}

    def to_json(self) -> Json:
        return flattened(msgspec.to_builtins(self))


@cache
def _attributes(record: type[Record]) -> frozenset[str]:
    return frozenset(record.__struct_fields__) - {"given"}


def flattened(fields: Json) -> Json:
    fields |= fields.pop("given", {})
    return fields
