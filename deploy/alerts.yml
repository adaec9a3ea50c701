# Alert rules for Prometheus. They expect the scrape jobs whisperq, for workers, and whisperq-gateway.
groups:
  - name: whisperq
    rules:
      # Every worker reports its own time for all the waiting jobs, so those count once.
      - record: whisperq:backlog_seconds
        expr: sum(whisperq_backlog_seconds) + (avg(whisperq_jobs_backlog_seconds) or vector(0))

      - alert: WhisperqNoWorkers
        expr: absent(up{job="whisperq"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No worker can be reached.}

      - alert: WhisperqBacklog
        expr: whisperq:backlog_seconds / count(whisperq_backlog_seconds) > 900
        for: 15m
        labels: {severity: warning}
        annotations: {summary: The workers have over 15 minutes of work each. Add some.}

      - alert: WhisperqJobsStalled
        expr: max(whisperq_jobs_waiting) > 0 and sum(rate(whisperq_inference_seconds_total[10m]) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Jobs are waiting and no engine is working. See the workers' logs.}

      - alert: WhisperqBusy
        expr: sum(rate(whisperq_requests_total{outcome="busy"}[5m])) / sum(rate(whisperq_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of requests are refused for lack of room.}

      - alert: WhisperqErrors
        expr: sum(rate(whisperq_requests_total{outcome=~"internal|timeout"}[5m])) / sum(rate(whisperq_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail or time out in the workers.}

      - alert: WhisperqGatewayErrors
        expr: >-
          sum(rate(http_server_request_duration_seconds_count{job="whisperq-gateway", http_response_status_code=~"5.."}[5m]))
          / sum(rate(http_server_request_duration_seconds_count{job="whisperq-gateway"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations: {summary: Over 5% of HTTP requests get a 5xx status.}

      - alert: WhisperqLiveLag
        expr: histogram_quantile(0.95, sum by (le) (rate(whisperq_live_lag_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of live finals take more than 2 s.}

      - alert: WhisperqCallbacksGivenUp
        expr: sum(increase(whisperq_callbacks_total{outcome="given_up"}[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: A callback failed for a day and was given up. The gateways' logs name its job.}
