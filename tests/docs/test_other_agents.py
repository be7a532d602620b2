import runpy
from pathlib import Path

import pytest

from tests.conformance.storyboards import run_isolated
from tests.seller.buyer import Buyer, banner
from tests.support.docs import examples

SIGNALS, CREATIVE = examples("docs/other-agents.md", "python")


def save(example):
    Path("agent.py").write_text(example)
    return runpy.run_path("agent.py")["server"]


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_the_signals_agent_finds_and_activates(release):
    buyer = Buyer(save(SIGNALS), release=release)
    best = (await buyer.call("get_signals", signal_spec="hikers"))["signals"][0]
    to = [{"type": "platform", "platform": "dsp"}]
    activated = await buyer.call(
        "activate_signal", signal_agent_segment_id="hikers", destinations=to
    )
    await buyer.seller.close()
    assert best["name"] == "Weekend hikers"
    assert activated["deployments"][0]["activation_key"]["segment_id"] == "hikers"


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_the_creative_agent_stores_and_previews(release):
    buyer = Buyer(save(CREATIVE), release=release)
    await buyer.call("sync_creatives", creatives=[banner()])
    [listed] = (await buyer.call("list_creatives"))["creatives"]
    manifest = {name: listed[name] for name in ("format_id", "assets")}
    shown = await buyer.call("preview_creative", request_type="single", creative_manifest=manifest)
    await buyer.seller.close()
    assert (
        '<img src="https://a.example/a.png"' in shown["previews"][0]["renders"][0]["preview_html"]
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("example", "baseline", "steps"),
    [(SIGNALS, "signals_baseline", 2), (CREATIVE, "creative_lifecycle", 6)],
    ids=["signals", "creative"],
)
def test_each_passes_its_baseline_storyboard(tmp_path, example, baseline, steps):
    save(example)
    score = run_isolated("3.1", tmp_path, "--server", "agent:server", "--only", baseline)
    assert (score.failures, score.passed, score.complete) == ({}, steps, True)
