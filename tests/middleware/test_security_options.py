import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adcp_http import HttpTransportOptions
from adcp_http.middleware.auth.tokens import parse_tokens
from adcp_http.middleware.hosts import check_secure_url, parse_host_pattern, parse_origin
from adcp_http.middleware.options import SecurityOptions
from adcp_http.middleware.proxy import parse_trust
from adcp_http.middleware.security_headers import merge_policy
from adcp_http.settings import ConfigError, spelling_of

ISSUER = "https://login.example.com/"
# Each option in the environment and in TOML, and what both mean.
WRITTEN = {
    "allowed_hosts": (
        "A.example, b.example:1",
        '["a.example", "B.example:1"]',
        ("a.example", "b.example:1"),
    ),
    "trust_proxy": ("2", "2", "2"),
    "body_size_limit": ("1.5 KB", "1536", 1536),
    "anonymous_share": ("0.3", "0.3", 0.3),
    "large_request_share": ("0.3", "0.3", 0.3),
    "body_memory_limit": ("1kb", "1024", 1024),
    "anonymous_body_size_limit": ("1kb", "1024", 1024),
    "body_timeout_seconds": ("0.5", "0.5", 0.5),
    "rate_limit_max": ("0", "0", 0),
    "rate_limit_window_ms": ("500", "500", 500),
    "rate_limit_ipv6_prefix": ("64", "64", 64),
    "rate_limit_max_clients": ("10", "10", 10),
    "cors_origin": ("http://localhost:1/,", '["http://localhost:1"]', ("http://localhost:1",)),
    "cors_credentials": ("TRUE", "true", True),
    "helmet_csp": ("False", "false", "false"),
    "helmet_frame_options": ("false", "false", "false"),
    "helmet_hsts": ("1", "true", True),
    "helmet_hsts_max_age": ("60", "60", 60),
    "auth": ("Required", '"required"', "required"),
    "auth_tokens": (
        "A:x:1, A:y ,b:z,",
        '{A = ["x:1", "y"], b = "z"}',
        {"A": ("x:1", "y"), "b": ("z",)},
    ),
    "auth_token_scopes": ("b:read write", '{b = ["read", "write"]}', {"b": ("read", "write")}),
    "jwt_issuer": (ISSUER, f'"{ISSUER}"', ISSUER),
    "jwt_audience": ("a,b", '["a", "b"]', ("a", "b")),
    "jwt_client_ids": ("a", '["a"]', ("a",)),
    "jwt_scope_claims": ("scp,roles", '["scp", "roles"]', ("scp", "roles")),
    "advertised_scopes": ("api://a/b", '["api://a/b"]', ("api://a/b",)),
    "auth_challenge_handshake": ("false", "false", False),
    "base_path": ("sales/", '"/sales"', "/sales"),
    "jwt_jwks_url": (ISSUER, f'"{ISSUER}"', ISSUER),
    "jwt_algorithms": ("es256,EDDSA", '["ES256", "EdDSA"]', ("ES256", "EdDSA")),
    "jwt_leeway_seconds": ("0", "0", 0),
    "jwt_principals": ('{"id|1": "acme"}', '{"id|1" = "acme"}', {"id|1": "acme"}),
    "required_scopes": ("read write", '["read", "write"]', ("read", "write")),
    "resource_metadata_url": (ISSUER, f'"{ISSUER}"', ISSUER),
}


@pytest.mark.parametrize("source", ["argument", "environment", "file"])
def test_every_option_can_be_set_every_way(source, monkeypatch):
    assert set(WRITTEN) == set(SecurityOptions.model_fields) - {"config_file"}
    meant, lines = {name: value for name, (*_, value) in WRITTEN.items()}, []
    for name, (text, toml, _) in WRITTEN.items():
        spelling = spelling_of(SecurityOptions.model_fields[name])
        if source == "environment":
            monkeypatch.setenv(spelling.env, text)
        elif source == "file":
            lines.append(f"{spelling.toml} = {toml}")
    Path("config.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    options = SecurityOptions(**meant if source == "argument" else {})
    assert options.model_dump(exclude={"config_file"}) == meant


def test_a_comma_list_equals_a_json_list_and_blanks_take_the_default(monkeypatch):
    Path(".env").write_text("OTHER_APP=1\n")
    monkeypatch.setenv("MCP_RATE_LIMIT_MAX", "")
    for text in (
        "http://localhost:1, http://localhost:2,",
        '["http://localhost:1","http://localhost:2"]',
    ):
        monkeypatch.setenv("MCP_CORS_ORIGIN", text)
        assert SecurityOptions().cors_origin == ("http://localhost:1", "http://localhost:2")
    assert SecurityOptions().rate_limit_max == 6000


@pytest.mark.parametrize(
    ("given_options", "message"),
    [
        ({"cors_origin": "*", "cors_credentials": True}, "MCP_CORS_CREDENTIALS.*list the origins"),
        ({"cors_origin": "app.example.com"}, "cors_origin.*write https://"),
        ({"cors_origin": "https://app.example.com/page"}, "no path"),
        ({"cors_origin": "null"}, "not an origin"),
        ({"allowed_hosts": "a b"}, "allowed_hosts.*name:port"),
        ({"base_path": "https://ads.example.com/sales"}, "MCP_BASE_PATH|with no host"),
        ({"base_path": "/a/../b"}, "such as /sales"),
        ({"trust_proxy": True}, "choose its address"),
        ({"trust_proxy": "0.0.0.0/0"}, "choose its address"),
        ({"trust_proxy": "::ffff:0:0/96"}, "choose its address"),
        ({"trust_proxy": "0"}, "hop count"),
        ({"trust_proxy": "1, loopback"}, "hop count"),
        ({"trust_proxy": "10.0.0.256"}, "no address"),
        ({"body_size_limit": "big"}, "16mb"),
        ({"body_size_limit": True}, "16mb"),
        ({"body_size_limit": "0kb"}, "greater than 0"),
        ({"rate_limit_max": -1}, "rate_limit_max"),
        ({"helmet_csp": "default-src self"}, "needs quotes"),
        ({"helmet_csp": "scrpt-src 'self'"}, "did you mean script-src"),
        ({"helmet_csp": "img-src a; img-src b"}, "twice"),
        ({"helmet_csp": "img-src a, b"}, "no comma"),
        ({"helmet_frame_options": "ALLOW"}, "SAMEORIGIN"),
        ({"auth": "off"}, "'none'"),
        ({"auth": "none", "auth_tokens": "a:b"}, "MCP_AUTH_TOKENS.*remove one"),
        ({"jwt_issuer": ISSUER}, "needs jwt_audience"),
        ({"jwt_audience": "a"}, "needs jwt_issuer"),
        ({"jwt_issuer": "http://login.example.com"}, "must be https"),
        ({"jwt_issuer": "login.example.com"}, "full URL"),
        ({"jwt_algorithms": "HS256"}, "RS256"),
        ({"jwt_algorithms": "none"}, "RS256"),
        ({"required_scopes": 'a"b'}, "quotes"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(given_options, message):
    with pytest.raises(ConfigError, match=message):
        SecurityOptions(**given_options)


@pytest.mark.parametrize(
    "tokens",
    [
        "marker-42",
        "a:marker-42,b:marker-42",
        "a:marker-42 b:other",
        "marker-42/=:a",
        ":marker-42",
        "anonymous:marker-42",
        "local:marker-42",
        '{"jwt:x": "marker-42"}',
        '{"a": "marker-42"',
    ],
)
def test_a_bad_token_list_is_refused_without_showing_it(tokens, monkeypatch):
    monkeypatch.setenv("MCP_AUTH_TOKENS", tokens)
    with pytest.raises(ConfigError, match="MCP_AUTH_TOKENS") as caught:
        SecurityOptions()
    assert "marker-42" not in "".join(traceback.format_exception(caught.value))


def test_a_token_stays_out_of_other_errors_and_of_the_repr(monkeypatch):
    token = "marker-42"
    monkeypatch.setenv("MCP_AUTH_TOKENS", f"acme:{token}")
    assert token not in repr(SecurityOptions()) + str(SecurityOptions())
    monkeypatch.setenv("MCP_RATE_LIMIT_MAX", "abc")
    with pytest.raises(ConfigError, match="MCP_RATE_LIMIT_MAX") as caught:
        SecurityOptions()
    assert token not in "".join(traceback.format_exception(caught.value))


PIECES = [*"[]{}:/,;.*%\"' \n1aé", "::", "://", "https", "loopback", "10.0.0.1", "img-src", "kb"]
typed = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)


@pytest.mark.parametrize("parse", [parse_trust, merge_policy, parse_tokens, check_secure_url])
@given(typed)
def test_a_parser_answers_or_explains(parse, text):
    try:
        result = parse(text)
    except ValueError as error:
        assert str(error)
    else:
        assert not isinstance(result, str) or (result.isascii() and result.isprintable())


@pytest.mark.parametrize("parse", [parse_origin, parse_host_pattern])
@given(st.sampled_from(["", "http://"]), typed)
def test_a_name_has_one_spelling(parse, scheme, text):
    once = parse(scheme + text)
    assert once is None or (parse(once) == once and once.isascii())


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(WRITTEN)),
    typed
    | st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.lists(typed | st.integers()),
)
def test_any_value_of_any_option_is_taken_or_refused_in_one_line(name, value):
    try:
        SecurityOptions(**{name: value})
    except ConfigError as error:
        assert name in str(error)
        assert "\n" not in str(error)


@pytest.mark.parametrize("options", [SecurityOptions, HttpTransportOptions])
def test_the_rate_limit_in_slowapis_notation(options, monkeypatch):
    given = options(rate_limit_max="500 per 10 Seconds")
    assert (given.rate_limit_max, given.rate_limit_window_ms) == (500, 10_000)
    for text in ("20/fortnight", "0/minute", "1/second;20/minute"):
        with pytest.raises(ConfigError, match="such as 20/minute"):
            options(rate_limit_max=text)
    monkeypatch.setenv("MCP_RATE_LIMIT_MAX", "20/hour")
    assert options().rate_limit_window_ms == 3_600_000
    assert options().origin_of("rate_limit_window_ms") == "MCP_RATE_LIMIT_MAX"
    with pytest.raises(ConfigError, match="MCP_RATE_LIMIT_WINDOW_MS"):
        options(rate_limit_window_ms=5)
