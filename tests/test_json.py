import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http import json as jsontext


def nested(depth):
    return b'{"a":' * (depth - 1) + b"[]" + b"}" * (depth - 1)


def test_nesting_is_refused_just_past_the_limit():
    assert jsontext.parse(nested(8), 8)
    for depth in (9, 100_000):
        with pytest.raises(jsontext.InvalidJson, match="more than 8 levels"):
            jsontext.parse(nested(depth), 8)


def test_brackets_in_text_and_wide_documents_are_not_nesting():
    assert jsontext.parse(b'["[[[[[[", [], [], [], []]', 2)[0] == "[[[[[["


def test_large_integers_survive():
    text = b'{"n":1180591620717411303425}'
    assert jsontext.encode(jsontext.parse(text, 8)) == text


@given(st.binary(max_size=40) | st.text('[]{}":,1e-\\ud8', max_size=20).map(str.encode))
def test_any_bytes_parse_or_are_refused(text):
    try:
        value = jsontext.parse(text, 8)
    except jsontext.InvalidJson:
        return
    assert jsontext.decode(jsontext.encode(value)) == value


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    members = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, members), default=0)


TRICKY_TEXT = st.text('[]{}"\\', max_size=4)
DOCUMENTS = st.recursive(
    TRICKY_TEXT, lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner), max_leaves=12
)


@given(DOCUMENTS.map(lambda document: [[document]]))
def test_nesting_is_measured_exactly(document):
    text, depth = jsontext.encode(document), depth_of(document)
    assert jsontext.parse(text, depth) == document
    with pytest.raises(jsontext.InvalidJson):
        jsontext.parse(text, depth - 1)


@pytest.mark.parametrize("beside", [None, 2**70])
@pytest.mark.parametrize("number", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_number_that_json_lacks_is_named(number, beside):
    with pytest.raises(ValueError, match=r"^a\[1\]\.b is -?(nan|inf)"):
        jsontext.encode_exactly({"a": [beside, {"b": number}]})


def test_null_and_huge_numbers_are_kept():
    assert jsontext.decode(jsontext.encode_exactly([None, 1e308])) == [None, 1e308]
