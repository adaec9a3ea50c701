# promtool test rules deploy/alerts.test.yml
# Each alert has a case in which it fires, and one in which it does not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="whisperq"}', values: '0x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqNoWorkers
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No worker can be reached.}
  - interval: 1m
    input_series:
      - {series: 'up{job="whisperq", instance="a"}', values: '0x30'}
      - {series: 'up{job="whisperq", instance="b"}', values: '1x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqNoWorkers}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_backlog_seconds{instance="a"}', values: '100x30'}
      - {series: 'whisperq_backlog_seconds{instance="b"}', values: '100x30'}
      - {series: 'whisperq_jobs_backlog_seconds{instance="a"}', values: '1700x30'}
      - {series: 'whisperq_jobs_backlog_seconds{instance="b"}', values: '1700x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqBacklog
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The workers have over 15 minutes of work each. Add some.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_backlog_seconds{instance="a"}', values: '100x30'}
      - {series: 'whisperq_backlog_seconds{instance="b"}', values: '100x30'}
      - {series: 'whisperq_jobs_backlog_seconds{instance="a"}', values: '1500x30'}
      - {series: 'whisperq_jobs_backlog_seconds{instance="b"}', values: '1500x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqBacklog}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_jobs_waiting', values: '3x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqJobsStalled
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Jobs are waiting and no engine is working. See the workers' logs.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_jobs_waiting', values: '3x30'}
      - {series: 'whisperq_inference_seconds_total', values: '0+50x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqJobsStalled}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_requests_total{outcome="ok"}', values: '0+100x30'}
      - {series: 'whisperq_requests_total{outcome="busy"}', values: '0+10x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqBusy
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 5% of requests are refused for lack of room.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_requests_total{outcome="ok"}', values: '0+100x30'}
      - {series: 'whisperq_requests_total{outcome="busy"}', values: '0+2x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqBusy}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_requests_total{outcome="ok"}', values: '0+100x30'}
      - {series: 'whisperq_requests_total{outcome="internal"}', values: '0+2x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Over 1% of requests fail or time out in the workers.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_requests_total{outcome="ok"}', values: '0+100x30'}
      - {series: 'whisperq_requests_total{outcome="bad_audio"}', values: '0+50x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqErrors}]

  - interval: 1m
    input_series:
      - {series: 'http_server_request_duration_seconds_count{job="whisperq-gateway", http_response_status_code="200"}', values: '0+100x30'}
      - {series: 'http_server_request_duration_seconds_count{job="whisperq-gateway", http_response_status_code="503"}', values: '0+10x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqGatewayErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Over 5% of HTTP requests get a 5xx status.}
  - interval: 1m
    input_series:
      - {series: 'http_server_request_duration_seconds_count{job="whisperq-gateway", http_response_status_code="200"}', values: '0+100x30'}
      - {series: 'http_server_request_duration_seconds_count{job="whisperq-gateway", http_response_status_code="401"}', values: '0+10x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqGatewayErrors}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_live_lag_seconds_bucket{le="2"}', values: '0+90x30'}
      - {series: 'whisperq_live_lag_seconds_bucket{le="3"}', values: '0+100x30'}
      - {series: 'whisperq_live_lag_seconds_bucket{le="+Inf"}', values: '0+100x30'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqLiveLag
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 5% of live finals take more than 2 s.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_live_lag_seconds_bucket{le="2"}', values: '0+99x30'}
      - {series: 'whisperq_live_lag_seconds_bucket{le="3"}', values: '0+100x30'}
      - {series: 'whisperq_live_lag_seconds_bucket{le="+Inf"}', values: '0+100x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqLiveLag}]

  - interval: 1m
    input_series:
      - {series: 'whisperq_callbacks_total{outcome="given_up"}', values: '0x20 1x10'}
    alert_rule_test:
      - eval_time: 30m
        alertname: WhisperqCallbacksGivenUp
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A callback failed for a day and was given up. The gateways' logs name its job.}
  - interval: 1m
    input_series:
      - {series: 'whisperq_callbacks_total{outcome="given_up"}', values: '0x30'}
      - {series: 'whisperq_callbacks_total{outcome="failed"}', values: '0+1x30'}
    alert_rule_test: [{eval_time: 30m, alertname: WhisperqCallbacksGivenUp}]
