import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http import jsontext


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
