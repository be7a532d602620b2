import asyncio
import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from adcp_http import AuthInfo, acting_as
from adcp_http.cli.times import read_time
from tests.operations.agent import build
from tests.support.operating import run_here
from tests.support.samples import buy_request

MONDAY = datetime(2030, 1, 7, 14, 0, tzinfo=ZoneInfo("Europe/Paris"))


@pytest.fixture
def past():
    async def make():
        server = build()
        await server.invoke("create_media_buy", buy_request(), AuthInfo("acme"))
        await server.invoke("create_media_buy", buy_request(budget="lots"), AuthInfo("acme"))
        request = buy_request(media_buy_id="\x1b[2J", ext={"error": "\x1b[2J"})
        await server.invoke("create_media_buy", request, AuthInfo("bolt"))
        with acting_as("ann"):
            await server.actions.record("orders.pause", "mb_1", reason="\x1b[2J")
        await server.close()

    asyncio.run(make())


def test_a_name_and_a_rough_time_show_the_field_that_was_wrong(past, capsys):
    status, out, _ = run_here(capsys, "calls", "--caller", "acme", "--at", "20", "minutes", "ago")
    failure, booking = out.split("\n\n")
    assert status == 0 and "acme  create_media_buy  VALIDATION_ERROR" in failure
    assert "field         packages[0].budget\n" in failure and "media_buy_id  mb_" in booking

    _, out, err = run_here(capsys, "calls", "--failed", "--json", "--limit", "1")
    [shown] = json.loads(out)
    assert (shown["caller"], shown["failed"]) == ("bolt", True) and "--limit" in err
    assert "\x1b" not in run_here(capsys, "calls")[1]


def test_finding_nothing_says_where_it_looked_and_what_is_near(past, capsys):
    out = run_here(capsys, "calls", "--caller", "acme", "--at", "2001-02-03", "--timezone", "UTC")[
        1
    ]
    assert "from 2001-02-03 00:00:00+00:00 until 2001-02-03 23:59:59+00:00" in out
    assert "The latest record of acme" in out
    assert "did you mean acme?" in run_here(capsys, "calls", "--caller", "Acme")[1]
    assert run_here(capsys, "calls", "--tool", "none", "--json")[1] == "[]\n"


def test_actions_are_shown_with_who_did_them(past, capsys):
    out = run_here(capsys, "actions", "--operator", "ann", "--since", "yesterday")[1]
    assert out.endswith('  ann  orders.pause  mb_1  {"reason": "\\u001b[2J"}\n')
    assert json.loads(run_here(capsys, "actions", "--target", "mb_2", "--json")[1]) == []


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--at", "teatime"], "write it like"),
        (["--at", ""], "write it like"),
        (["--at", "03/04/2030"], "day or its month first"),
        (["--at", "10am CST"], "give CST as an offset"),
        (["--at", "10", "--since", "9"], "either"),
        (["--since", "1h", "--until", "2h"], "There is no time"),
        (["--timezone", "Mars"], "not a time zone"),
    ],
)
def test_a_time_that_cannot_be_read_is_refused(past, capsys, flags, said):
    status, _, err = run_here(capsys, "calls", *flags)
    assert status == 1 and said in err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10", "2030-01-07 10:00+01:00"),
        ("around 10 o'clock", "2030-01-07 10:00+01:00"),
        ("10.30", "2030-01-07 10:30+01:00"),
        ("10.30 pm", "2030-01-06 22:30+01:00"),
        ("noon", "2030-01-07 12:00+01:00"),
        ("14:30", "2030-01-07 14:30+01:00"),
        ("5pm", "2030-01-06 17:00+01:00"),
        ("Yesterday at 10", "2030-01-06 10:00+01:00"),
        ("yesterday 10", "2030-01-06 10:00+01:00"),
        ("10am yesterday", "2030-01-06 10:00+01:00"),
        ("last friday 10", "2030-01-04 10:00+01:00"),
        ("monday 6pm", "2029-12-31 18:00+01:00"),
        ("3 July 10am", "2029-07-03 10:00+02:00"),
        ("25/12/2029 10:00", "2029-12-25 10:00+01:00"),
        ("10:00 utc", "2030-01-07 10:00+00:00"),
        ("10:00 UTC+2", "2030-01-07 10:00+02:00"),
        ("2030-01-02T03:04:05.678Z", "2030-01-02 03:04:05.678+00:00"),
        ("2030-01-02 03:04 -05:00", "2030-01-02 03:04-05:00"),
        ("2h ago", "2030-01-07 12:00+01:00"),
        ("an hour ago", "2030-01-07 13:00+01:00"),
        ("90m", "2030-01-07 12:30+01:00"),
        ("yesterday", "2030-01-06"),
        ("friday", "2030-01-04"),
        ("2030-01-02", "2030-01-02"),
    ],
)
def test_times_are_read_as_people_mean_them(typed, meant):
    moment, is_day = read_time(typed, MONDAY), len(meant) == 10
    assert moment == (datetime.fromisoformat(meant + " 00:00+01:00" * is_day), is_day)
