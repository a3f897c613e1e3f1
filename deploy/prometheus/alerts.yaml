# docs/operations.md describes the response to each alert. To test: promtool test rules alerts_test.yaml
groups:
  - name: offing
    rules:
      - alert: OffingDown
        expr: up{job="offing"} == 0 or absent(up{job="offing"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot be scraped. It is down, or it rejects Prometheus's token.

      - alert: OffingAdvisoriesMissing
        expr: offing_advisories_synced_timestamp_seconds == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.ecosystem }} advisories are loaded, so requests for that ecosystem return 503."

      # An hour is four times the default osv.refresh.
      - alert: OffingAdvisoriesStale
        expr: time() - (offing_advisories_synced_timestamp_seconds > 0) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.ecosystem }} advisories are over an hour old. New advisories are not applied, and no version leaves quarantine."

      - alert: OffingUpstreamErrors
        expr: |
          sum by (job, ecosystem) (rate(offing_upstream_requests_total{result="error"}[10m]))
            / sum by (job, ecosystem) (rate(offing_upstream_requests_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 20% of requests to the {{ $labels.ecosystem }} upstream fail. Uncached packages cannot be installed."

      - alert: OffingStoreDown
        expr: offing_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store is unavailable or full. Rules cannot be changed, and audit events are queued on local disk.

      - alert: OffingFailure
        expr: offing_failures > 0
        labels: {severity: critical}
        annotations:
          summary: "A replica reports the failure {{ $labels.kind }}. For the cause and the next step: offing log --kind alert"

      - alert: OffingAuditLinesLost
        expr: increase(offing_audit_dropped_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: Audit events were dropped, so `offing exposure` omits those downloads.

      # The second operand detects an alert that a replica raised before its first scrape.
      - alert: OffingExposure
        expr: |
          sum by (job) (
            increase(offing_alerts_total{kind="exposure"}[1h]) > 0
            or (offing_alerts_total{kind="exposure"} > 0 unless last_over_time(offing_alerts_total{kind="exposure"}[1h] offset 1h))
          )
        labels: {severity: critical}
        annotations:
          summary: A downloaded version has been flagged or removed. See `offing log --kind alert`.

      - alert: OffingSuspiciousRelease
        expr: |
          sum by (job) (
            increase(offing_alerts_total{kind="suspicious"}[1h]) > 0
            or (offing_alerts_total{kind="suspicious"} > 0 unless last_over_time(offing_alerts_total{kind="suspicious"}[1h] offset 1h))
          )
        labels: {severity: warning}
        annotations:
          summary: A release of a package in use is suspicious. See `offing log --kind alert`.

      - alert: OffingDependencyConfusion
        expr: |
          sum by (job) (
            increase(offing_alerts_total{kind="dependency_confusion"}[1h]) > 0
            or (offing_alerts_total{kind="dependency_confusion"} > 0 unless last_over_time(offing_alerts_total{kind="dependency_confusion"}[1h] offset 1h))
          )
        labels: {severity: warning}
        annotations:
          summary: A public package with the name of a private one is malware. See `offing log --kind alert`.

      - alert: OffingServerErrors
        expr: |
          sum by (job) (rate(offing_http_requests_total{status=~"5.."}[5m]))
            / sum by (job) (rate(offing_http_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests return a 5xx status. The log's `failed` lines give the cause.

      - alert: OffingWebhookFailing
        expr: increase(offing_webhook_failures_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Webhook deliveries fail. Alerts are queued in the store.
