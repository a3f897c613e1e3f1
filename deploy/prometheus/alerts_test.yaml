rule_files: [alerts.yaml]

tests:
  - name: a healthy mirror fires no alert
    interval: 1m
    input_series:
      - {series: 'up{job="offing"}', values: 1x90}
      - {series: 'offing_store_up{job="offing"}', values: 1x30 0 1x58}
      - {series: 'offing_advisories_synced_timestamp_seconds{job="offing",ecosystem="npm"}', values: 0x3 240+60x86}
      - {series: 'offing_upstream_requests_total{job="offing",ecosystem="npm",result="ok"}', values: 0+100x90}
      - {series: 'offing_upstream_requests_total{job="offing",ecosystem="npm",result="error"}', values: 0+5x90}
      - {series: 'offing_http_requests_total{job="offing",status="403"}', values: 0+100x90}
      - {series: 'offing_http_requests_total{job="offing",status="502"}', values: 0+1x90}
      - {series: 'offing_alerts_total{job="offing",kind="exposure"}', values: 0x90}
      - {series: 'offing_alerts_total{job="offing",kind="request"}', values: 0+1x90}
      - {series: 'offing_audit_dropped_total{job="offing"}', values: 0x90}
      - {series: 'offing_webhook_failures_total{job="offing"}', values: 0x10 1x79}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}

  - name: each failure fires its alert
    interval: 1m
    input_series:
      - {series: 'up{job="offing"}', values: 0x70}
      - {series: 'offing_store_up{job="offing"}', values: 0x70}
      - {series: 'offing_advisories_synced_timestamp_seconds{job="offing",ecosystem="npm"}', values: 60x70}
      - {series: 'offing_advisories_synced_timestamp_seconds{job="offing",ecosystem="pypi"}', values: 0x70}
      - {series: 'offing_upstream_requests_total{job="offing",ecosystem="crates",result="ok"}', values: 0+1x70}
      - {series: 'offing_upstream_requests_total{job="offing",ecosystem="crates",result="error"}', values: 0+1x70}
      - {series: 'offing_http_requests_total{job="offing",status="200"}', values: 0+10x70}
      - {series: 'offing_http_requests_total{job="offing",status="503"}', values: 0+1x70}
      - {series: 'offing_alerts_total{job="offing",kind="exposure"}', values: 0x65 1x4}
      - {series: 'offing_audit_dropped_total{job="offing"}', values: 0x60 9x9}
      - {series: 'offing_webhook_failures_total{job="offing"}', values: 0+1x70}
    promql_expr_test:
      - expr: count by (alertname, ecosystem) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="OffingDown"}', value: 1}
          - {labels: '{alertname="OffingAdvisoriesMissing",ecosystem="pypi"}', value: 1}
          - {labels: '{alertname="OffingAdvisoriesStale",ecosystem="npm"}', value: 1}
          - {labels: '{alertname="OffingUpstreamErrors",ecosystem="crates"}', value: 1}
          - {labels: '{alertname="OffingStoreDown"}', value: 1}
          - {labels: '{alertname="OffingAuditLinesLost"}', value: 1}
          - {labels: '{alertname="OffingExposure"}', value: 1}
          - {labels: '{alertname="OffingServerErrors"}', value: 1}
          - {labels: '{alertname="OffingWebhookFailing"}', value: 1}

  - name: each kind of failure fires its own alert while it is active
    interval: 1m
    input_series:
      - {series: 'offing_failures{job="offing",kind="audit_damaged"}', values: 2x20}
      - {series: 'offing_failures{job="offing",kind="clock_step"}', values: 1 1 stale}
    promql_expr_test:
      - expr: count by (kind) (ALERTS{alertname="OffingFailure",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{kind="audit_damaged"}', value: 1}, {labels: '{kind="clock_step"}', value: 1}]
      - expr: count by (kind) (ALERTS{alertname="OffingFailure",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{kind="audit_damaged"}', value: 1}]

  - name: an exposure from before the first scrape fires for an hour
    interval: 1m
    input_series:
      - {series: 'offing_alerts_total{job="offing",kind="exposure"}', values: 1x90}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="OffingExposure"})', eval_time: 5m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: 'count(ALERTS{alertname="OffingExposure"})', eval_time: 70m, exp_samples: []}

  - name: a suspicious release alert fires for an hour
    interval: 1m
    input_series:
      - {series: 'offing_alerts_total{job="offing",kind="suspicious"}', values: _x9 1x90}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="OffingSuspiciousRelease"})', eval_time: 15m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: 'count(ALERTS{alertname="OffingSuspiciousRelease"})', eval_time: 80m, exp_samples: []}

  - name: a dependency confusion alert fires for an hour
    interval: 1m
    input_series:
      - {series: 'offing_alerts_total{job="offing",kind="dependency_confusion"}', values: _x9 1x90}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="OffingDependencyConfusion"})', eval_time: 15m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: 'count(ALERTS{alertname="OffingDependencyConfusion"})', eval_time: 80m, exp_samples: []}
