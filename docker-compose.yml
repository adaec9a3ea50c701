# docker compose up                        NATS, a worker and the gateway
# docker compose up --scale worker=3       more workers
# docker compose --profile observe up      with traces (port 16686) and a dashboard (port 3000)
#
# docs/deployment.md lists the variables.

x-whisperq: &whisperq
  image: whisperq:0.1.0
  restart: unless-stopped
  # shutdown.grace_s, and time for the last replies.
  stop_grace_period: 75s
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    nats:
      condition: service_healthy

x-build: &build
  context: .
  args:
    RUST_IMAGE: ${RUST_IMAGE:-rust:1.95.0-slim-bookworm}
    BUILD_IMAGE: ${BASE_IMAGE:-debian:12.11-slim}
    RUNTIME_IMAGE: ${BASE_IMAGE:-debian:12.11-slim}

x-environment: &environment
  WHISPERQ_NATS__URL: nats://nats:4222
  # Without the profile there is no collector, which costs one line in the log.
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://collector:4318/v1/traces

services:
  nats:
    image: ${NATS_IMAGE:-nats:2.15.1-alpine}
    command: [nats-server, --jetstream, --store_dir=/data, --http_port=8222]
    restart: unless-stopped
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]
    volumes: [jobs:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      retries: 30

  worker:
    <<: *whisperq
    build: *build
    environment:
      <<: *environment
      WHISPERQ_MODEL__NAME: ${MODEL:-auto}
      WHISPERQ_MODEL__ALSO: ${ALSO:-}
      WHISPERQ_HTTP__LISTEN: 0.0.0.0:9090
      # These are passed on if they are set.
      WHISPERQ_ENGINE__THREADS:
      HF_TOKEN:
      HF_ENDPOINT:
    volumes: [models:/models]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9090/readyz"]
      interval: 3s
      # The first start downloads the models.
      start_period: 30m

  gateway:
    <<: *whisperq
    # Its own name, because two builds of one image at once can clash. The layers are shared.
    image: whisperq-gateway:0.1.0
    build: *build
    command: [gateway, --listen, "0.0.0.0:8000"]
    environment:
      <<: *environment
      WHISPERQ_GATEWAY__KEY:
      WHISPERQ_GATEWAY__ALLOW_URLS:
      WHISPERQ_GATEWAY__CALLBACK_SECRET:
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8000/readyz"]
      interval: 3s

  collector:
    profiles: [observe]
    image: otel/opentelemetry-collector:0.128.0
    volumes: ["./deploy/collector.yml:/etc/otelcol/config.yaml:ro"]

  jaeger:
    profiles: [observe]
    image: jaegertracing/all-in-one:1.70.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    profiles: [observe]
    image: prom/prometheus:v2.53.4
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [observe]
    image: grafana/grafana:12.0.2
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/whisperq.json
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]
    ports: ["127.0.0.1:3000:3000"]

volumes:
  jobs:
  models:
