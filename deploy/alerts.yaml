# Prometheus alert rules. docs/operations.md says what to do about each.
#
# They expect a scrape job whose name begins with "adcp", one for each agent. Every worker reports
# the totals of all, so the rules take the max over instances, and never the sum.
groups:
  - name: adcp-http
    rules:
      - alert: AdcpAgentDown
        expr: max by (job) (up{job=~"adcp.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.job }} answers a scrape
          action: Ask a worker for /ready, and read its log. The store may be down.

      - alert: AdcpOutcomeUnknown
        expr: max by (job) (adcp_unknown_outcome_oldest_age_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: A booking may or may not have been made, and its buyer is waiting
          action: Run `adcp-http unsettled list` and `adcp-http tasks list`.

      - alert: AdcpCallsFailing
        expr: |
          max by (job) (sum by (job, instance) (
            rate(adcp_calls_total{outcome=~"SERVICE_UNAVAILABLE|CONFIGURATION_ERROR"}[10m])
          ))
          / max by (job) (sum by (job, instance) (rate(adcp_calls_total[10m])))
          > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of calls fail through no fault of the buyer's
          action: Run `adcp-http calls --failed --since 30m`.

      - alert: AdcpTaskWaiting
        expr: max by (job) (adcp_open_task_oldest_age_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: A buyer has waited over a day for a task
          action: Run `adcp-http tasks list`.

      - alert: AdcpOutboxStuck
        expr: max by (job) (adcp_outbox_oldest_overdue_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Webhooks are due, and are not being sent
          action: Run `adcp-http webhooks drain`. On a serverless host, schedule it.

      - alert: AdcpOutboxDeep
        expr: max by (job) (adcp_outbox_depth) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 1,000 webhooks are waiting
          action: The workers' log names the receivers that fail.

      - alert: AdcpDeadLetters
        expr: max by (job) (adcp_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: Webhooks were given up
          action: Run `adcp-http webhooks list`, and then `adcp-http webhooks retry --all`.

      - alert: AdcpSessionsNearLimit
        expr: max by (job, callers) (adcp_sessions / adcp_sessions_limit) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: MCP sessions of {{ $labels.callers }} callers are near their limit
          action: Raise MCP_MAX_SESSIONS or MCP_MAX_ANONYMOUS_SESSIONS.

      - alert: AdcpJobFailing
        expr: max by (job, job_name) (adcp_job_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The last run of {{ $labels.job_name }} failed
          action: Run `adcp-http jobs list`. The log has the traceback.

      - alert: AdcpJobOverdue
        expr: max by (job, job_name) (adcp_job_overdue_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} is due, and nothing runs it"
          action: Run `adcp-http jobs run`. On a serverless host, schedule it.
