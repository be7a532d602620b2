"""deploy/alerts.yaml, as Prometheus reads it."""

import json
import re
import subprocess

import pytest

from adcp_http.operations.gauges import Gauges
from adcp_http.operations.metrics import as_prometheus_text
from tests.support.programs import ROOT, program

RULES = ROOT / "deploy/alerts.yaml"
CALLS = 'adcp_calls_total{outcome="%s"}'
# For each alert: its series, with their values in trouble and in health.
CASES = {
    "AdcpAgentDown": {"up{}": ("0+0", "1+0")},
    "AdcpOutcomeUnknown": {"adcp_unknown_outcome_oldest_age_seconds{}": ("0+60", "60+0")},
    "AdcpCallsFailing": {
        CALLS % "SERVICE_UNAVAILABLE": ("0+10", "0+1"),
        CALLS % "VALIDATION_ERROR": ("0+100", "0+100"),
    },
    "AdcpTaskWaiting": {"adcp_open_task_oldest_age_seconds{}": ("86000+60", "0+60")},
    "AdcpOutboxStuck": {"adcp_outbox_oldest_overdue_seconds{}": ("0+60", "5+0")},
    "AdcpOutboxDeep": {"adcp_outbox_depth{}": ("1500+0", "600+0")},
    "AdcpDeadLetters": {"adcp_dead_letters{}": ("1+0", "0+0")},
    "AdcpSessionsNearLimit": {
        'adcp_sessions{callers="known"}': ("95+0", "60+0"),
        'adcp_sessions_limit{callers="known"}': ("100+0", "100+0"),
    },
    "AdcpJobFailing": {'adcp_job_failing{job_name="report"}': ("1+0", "0+0")},
    "AdcpJobOverdue": {'adcp_job_overdue_seconds{job_name="report"}': ("0+60", "5+0")},
}


def promtool(*arguments, input=None):
    ran = subprocess.run([program("promtool"), *arguments], input=input, capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()


def test_the_rules_use_only_metrics_that_are_served_and_each_has_a_case():
    served = set(re.findall(r"# TYPE (\w+)", as_prometheus_text({}, Gauges()).decode()))
    assert set(re.findall(r"\badcp_\w+", RULES.read_text())) <= served
    assert re.findall(r"alert: (\w+)", RULES.read_text()) == list(CASES)


@pytest.mark.slow
def test_each_rule_fires_once_in_trouble_and_never_in_health(tmp_path):
    promtool("check", "rules", RULES)
    promtool("check", "metrics", input=as_prometheus_text({}, Gauges(sessions={"known": (1, 2)})))
    firing, tests = 'count by (alertname) (ALERTS{alertstate="firing"})', []
    for alert, series in CASES.items():
        for which, expected in enumerate(
            [[{"labels": f'{{alertname="{alert}"}}', "value": 1}], []]
        ):
            inputs = [
                {
                    "series": name.replace("{", f'{{job="adcp",instance="{worker}",'),
                    "values": f"{values[which]}x45",
                }
                for name, values in series.items()
                for worker in (1, 2)
            ]
            check = {"expr": firing, "eval_time": "40m", "exp_samples": expected}
            tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yaml")
