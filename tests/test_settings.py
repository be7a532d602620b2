import re
import traceback
from pathlib import Path

import pytest

from adcp_http import AdcpServer, ConfigError, HttpTransportOptions


def write_config(text, name="config.toml", encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))


def refusal(**arguments):
    with pytest.raises(ConfigError) as caught:
        HttpTransportOptions(**arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_arguments_win_over_the_environment_which_wins_over_the_file(monkeypatch):
    assert HttpTransportOptions().port == 8000
    write_config("[transport]\nport = 1001")
    assert HttpTransportOptions().port == 1001
    monkeypatch.setenv("MCP_PORT", "1002")
    assert HttpTransportOptions().port == 1002
    assert HttpTransportOptions(port=1003).port == 1003


def test_each_value_knows_its_origin(monkeypatch):
    write_config("[transport]\nport = 1001")
    monkeypatch.setenv("MCP_STATELESS", "1")
    options = HttpTransportOptions(host="::1")
    origins = [options.origin_of(name) for name in ("port", "stateless", "host", "sandbox")]
    assert origins == ["transport.port in config.toml", "MCP_STATELESS", "an argument", "default"]


def test_only_the_documented_variables_count(monkeypatch):
    for name in ("HOST", "PORT", "MCP_HOST", "OTHER_APP", "STATELESS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("MCP_PORT", " ")
    assert HttpTransportOptions().model_dump() == HttpTransportOptions(port=8000).model_dump()
    assert HttpTransportOptions().host == "127.0.0.1"


def test_a_list_is_written_with_commas_or_as_json(monkeypatch):
    monkeypatch.setenv("MCP_CORS_ORIGIN", "http://localhost:1, http://localhost:2,")
    commas = HttpTransportOptions().cors_origin
    monkeypatch.setenv("MCP_CORS_ORIGIN", '["http://localhost:1", "http://localhost:2"]')
    assert list(commas) == ["http://localhost:1", "http://localhost:2"]
    assert HttpTransportOptions().cors_origin == commas


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[transport]\r\nport = 1001\r\njson_response = false\r\n",
        '[Transport]\nPORT = " 1001 "\nJson-Response = "False"',
        "transport.port = 1001\ntransport.json_response = false\n[other_app]\nport = 1",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    write_config(text)
    options = HttpTransportOptions()
    assert (options.port, options.enable_json_response) == (1001, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[transport]\nport = 0", "Bad port 0, from transport.port in config.toml: .* equal to 1"),
        ("[transport]\nprot = 1", "transport.prot in config.toml: did you mean transport.port"),
        ("[transport]\ncors_origin = []", "did you mean security.cors_origin"),
        ("[transport]\nzzz = 1", "the settings are .*transport.host"),
        ("[securty]\ncors_origin = []", r"\[securty\] in config.toml: did you mean \[security\]"),
        ("port = 1", "port in config.toml needs its section: transport.port"),
        ("[transport]\nport = 1\nPort = 2", "transport.port is set twice"),
        ("[transport\n", "config.toml is not valid TOML: .*line 1"),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(text, message):
    write_config(text)
    assert re.search(message, refusal())


def test_a_script_with_no_app_reads_the_apps_file():
    Path("config.toml").write_text("[transport]\nport = 9000\nmax_nesting = 20\n")
    assert AdcpServer("acme", "1").options.max_nesting == 20


def test_a_file_in_another_encoding_is_refused():
    write_config("[transport]\nport = 1", encoding="utf-16")
    assert refusal() == "config.toml is not UTF-8: save it with that encoding"


def test_a_named_file_must_exist(monkeypatch):
    monkeypatch.setenv("MCP_CONFIG_FILE", "absent.toml")
    assert refusal() == "Cannot read absent.toml: No such file or directory"


def test_a_misspelt_argument_is_refused():
    assert "did you mean stateless?" in refusal(statless=True)


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv("MCP_TIMEOUT", "another program's")
    HttpTransportOptions()
    monkeypatch.setenv("MCP_RATE_LIMT_MAX", "5")
    assert "MCP_RATE_LIMT_MAX in the environment: did you mean MCP_RATE_LIMIT_MAX?" in refusal()


def test_paths_in_the_file_are_relative_to_it(tmp_path):
    write_config('[store]\nurl = "sqlite:///data/store.db"', "etc/agent.toml")
    options = HttpTransportOptions(config_file="etc/agent.toml")
    assert options.store_url == f"sqlite:///{tmp_path}/etc/data/store.db"


def test_a_store_under_a_tilde_is_not_guessed_at(tmp_path):
    write_config('[store]\nurl = "sqlite:///~/store.db"', "etc/agent.toml")
    with pytest.raises(ConfigError, match=r"write out the home folder, or write sqlite:///\./~/st"):
        HttpTransportOptions(config_file="etc/agent.toml")
    write_config('[store]\nurl = "sqlite:///./~/store.db"', "etc/agent.toml")
    options = HttpTransportOptions(config_file="etc/agent.toml")
    assert options.store_url == f"sqlite:///{tmp_path}/etc/~/store.db"


def test_secrets_stay_out_of_errors_and_reprs(monkeypatch):
    monkeypatch.setenv("MCP_AUTH_TOKENS", "buyer:marker-42")
    monkeypatch.setenv("MCP_STORE_URL", "postgresql://seller:marker-42@127.0.0.1/db")
    assert "marker-42" not in repr(HttpTransportOptions())
    monkeypatch.setenv("MCP_PORT", "abc")
    with pytest.raises(ConfigError, match="Bad port 'abc', from MCP_PORT") as caught:
        HttpTransportOptions()
    assert "marker-42" not in "".join(traceback.format_exception(caught.value))


def test_the_variables_that_kubernetes_sets_for_a_service_are_not_settings(monkeypatch):
    links = {
        "MCP_PORT": "tcp://10.0.0.5:8000",
        "MCP_PORT_8000_TCP_PORT": "8000",
        "MCP_SERVICE_HOST": "10.0.0.5",
        "MCP_SERVICE_PORT": "80",
        "MCP_AUTH_JWT_LEEWAY_SECONDS_PORT": "udp://10.0.0.6:53",
    }
    for name, value in links.items():
        monkeypatch.setenv(name, value)
    assert HttpTransportOptions().port == 8000
    write_config("[transport]\nport = 1001")
    assert HttpTransportOptions().port == 1001


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("port\u00a0= 1", "Line 2, column 5 has a no-break space (U+00A0)"),
        ("\u200bport = 1", "Line 2, column 1 has a zero width space (U+200B)"),
        ("host = \u201c::1\u201d", "column 8 has a left double quotation mark (U+201C)"),
    ],
)
def test_a_character_that_looks_right_in_an_editor_is_named(line, named):
    write_config(f"[transport]\r\n{line}\r\n")
    assert named in refusal()
