import gzip
import json
import re
import socket
import ssl
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import pytest
from conftest import BINARY, FIXTURES, ROOT, WEATHER, eventually, words
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = {"TraceParent": f"00-{TRACE}-{CALLER}-01", "tracestate": "vendor=7"}
AUDIO = (FIXTURES / "weather.opus").read_bytes()


class Receiver(BaseHTTPRequestHandler):
    """OTLP over HTTP, read with OpenTelemetry's own message types."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.raw.append(body + str(self.headers).encode())
        self.server.targets.add(self.path)
        if self.path.endswith("/v1/traces"):
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.services.add(attributes(resource.resource)["service.name"])
                self.server.spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        else:
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.server.metrics.update(
                    (each.name, each) for scope in resource.scope_metrics for each in scope.metrics
                )
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


@pytest.fixture
def otlp():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    server.spans, server.metrics, server.raw, server.services, server.targets = [], {}, [], set(), set()
    server.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
    threading.Thread(target=server.serve_forever).start()
    yield server
    server.shutdown()


def paths(spans):
    """Each span of the caller's trace, as the names from the caller down to it."""
    by_id = {span.span_id.hex(): span for span in spans if span.trace_id.hex() == TRACE}

    def path(span):
        parent = span.parent_span_id.hex()
        return span.name if parent == CALLER else f"{path(by_id[parent])} > {span.name}"

    return {path(span): span for span in by_id.values()}


def test_a_trace_runs_from_the_caller_through_every_stage(pool, otlp):
    more = {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=speech"}
    worker = pool.worker(OTEL_SERVICE_NAME="ears", **otlp.variables, **more)
    pool.request("whisperq.transcribe", msgpack.packb({"id": "a", "audio": AUDIO, "prompt": "Marmalade"}), PARENT)
    pool.request("whisperq.transcribe", b"no")
    pool.request("whisperq.transcribe", AUDIO, {"traceparent": f"00-{'1' * 32}-{CALLER}-00"})
    worker.stop()

    root, found = "process whisperq.transcribe", paths(otlp.spans)
    stages = ["admit", "read", "open", "decode", "queue", "inference", "send"]
    assert set(found) == {root, *(f"{root} > {stage}" for stage in stages)}
    times = [found[f"{root} > {stage}"].start_time_unix_nano for stage in stages]
    assert times == sorted(times) and found[root].trace_state == "vendor=7"
    assert found[root].kind == found[root].SPAN_KIND_CONSUMER
    expected = {"messaging.system": "nats", "messaging.operation.type": "process", "messaging.message.id": "a"}
    assert attributes(found[root]).items() >= (expected | {"server.address": "127.0.0.1"}).items()
    assert [link.span_id.hex() for link in found[root].links] == [CALLER]
    (batch,) = (span for span in otlp.spans if span.name == "batch")
    assert [link.span_id for link in batch.links] == [found[root].span_id]
    (failed,) = (span for span in otlp.spans if span.status.code == span.status.STATUS_CODE_ERROR)
    assert attributes(failed)["error.type"] == "bad_audio"
    assert otlp.services == {"ears"} and not any(span.trace_id.hex() == "1" * 32 for span in otlp.spans)
    assert all(b"speech" in sent and b"windy" not in sent and b"Marmalade" not in sent for sent in otlp.raw)

    outcomes = {
        attributes(point)["outcome"]: point.as_int for point in otlp.metrics["whisperq.requests"].sum.data_points
    }
    assert (outcomes["ok"], outcomes["bad_audio"], outcomes["busy"]) == (2, 1, 0)
    assert otlp.metrics["whisperq.batch.size"].histogram.data_points[0].count == 2


def test_a_trace_runs_through_the_gateway_a_hand_off_and_a_job(pool, otlp):
    settings = ["queue.max_depth=1", "batch.max_wait_ms=600000", "jobs.enabled=false", "shutdown.grace_s=0"]
    full = pool.worker(*settings, **otlp.variables)
    pool.occupy(full, 600_000)
    other, gateway = pool.worker(**otlp.variables), pool.gateway(**otlp.variables)
    # The server picks either worker.
    while not full.metric('handoffs_total{outcome="taken"}'):
        assert (
            words(json.load(urllib.request.urlopen(urllib.request.Request(gateway.url, AUDIO, PARENT)))["text"])
            == WEATHER
        )
    pool.request("whisperq.jobs.one", AUDIO, PARENT)
    eventually(lambda: msgpack.unpackb(pool.request("whisperq.status.one", b""))["state"] == "done")
    for process in (full, other, gateway):
        process.stop()

    process = "process whisperq.transcribe"
    sent, job, found = "POST / > send whisperq.transcribe", "process whisperq.jobs.{id}", paths(otlp.spans)
    assert {f"{sent} > {process} > hand-off > {process} > inference", f"{job} > store"} <= set(found)
    assert attributes(found["POST /"]).items() >= {"http.request.method": "POST", "http.route": "/"}.items()
    assert attributes(found[job])["messaging.consumer.group.name"] == "workers"
    for span in otlp.spans:
        given = attributes(span)
        if any(key.startswith("messaging.") for key in given):
            destination = given.get("messaging.destination.template") or given.get("messaging.destination.name", "")
            assert span.name == f"{given['messaging.operation.name']} {destination}".strip()
            assert given["messaging.system"] == "nats" and "internal" not in destination
            assert (span.kind == span.SPAN_KIND_CONSUMER) == (given["messaging.operation.type"] == "process")
    assert otlp.services == {"whisperq", "whisperq-gateway"}


def export(pool, **variables):
    worker = pool.worker(**variables)
    pool.request("whisperq.transcribe", b"no")
    worker.stop()
    return worker.log.read_text()


def test_the_exporter_takes_the_proxy_for_its_scheme_unless_told_not_to(pool, otlp):
    own, unused = otlp.variables["OTEL_EXPORTER_OTLP_ENDPOINT"], "http://127.0.0.1:1"
    export(pool, OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:2", HTTP_PROXY=own, HTTPS_PROXY=unused)
    assert otlp.targets == {"http://127.0.0.1:2/v1/traces", "http://127.0.0.1:2/v1/metrics"}
    for proxies in ({"HTTPS_PROXY": unused}, {"http_proxy": unused, "NO_PROXY": "other,127.0.0.0/8"}):
        otlp.targets.clear()
        export(pool, **otlp.variables, **proxies)
        assert otlp.targets == {"/v1/traces", "/v1/metrics"}


def test_the_exporter_takes_its_certificates_from_the_variables(pool, otlp, tmp_path):
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for name, extra in (("ca", ""), ("leaf", leaf)):
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {extra}"
        subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    context.verify_mode = ssl.CERT_REQUIRED
    accept = otlp.get_request

    def accept_securely():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    otlp.get_request = accept_securely
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"https://127.0.0.1:{otlp.server_port}",
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(tmp_path / "leaf.pem"),
        "OTEL_EXPORTER_OTLP_CLIENT_KEY": str(tmp_path / "leaf.key"),
    }
    assert "certificate" in export(pool, **variables) and not otlp.targets
    assert "OTLP_CERTIFICATE" in export(pool, **variables, OTEL_EXPORTER_OTLP_CERTIFICATE=str(tmp_path / "none"))
    export(pool, **variables, OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE=str(tmp_path / "ca.pem"))
    assert otlp.targets == {"/v1/traces"}
    export(pool, **variables, OTEL_EXPORTER_OTLP_CERTIFICATE=str(tmp_path / "ca.pem"))
    assert otlp.targets == {"/v1/traces", "/v1/metrics"}


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(pool):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{mute.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_METRIC_EXPORT_INTERVAL": "10",
        }
        worker = pool.worker(**variables)
        with mute.accept()[0]:
            for _ in range(5):
                assert words(msgpack.unpackb(pool.request("whisperq.transcribe", AUDIO))["text"]) == WEATHER
            assert worker.metric('requests_total{outcome="ok"}') == 5
            worker.stop()


def test_the_dashboard_asks_only_for_metrics_that_exist(pool):
    worker = pool.worker()
    pool.request("whisperq.transcribe", AUDIO)
    subprocess.run([BINARY, "listen", "--nats-url", pool.url], input=AUDIO, check=True)
    served = set(re.findall(r"^\w+", urllib.request.urlopen(worker.url + "/metrics").read().decode(), re.MULTILINE))
    asked = set(
        re.findall(r"(?:whisperq|messaging)_\w+", (ROOT / "deploy/grafana/dashboards/whisperq.json").read_text())
    )
    assert len(asked) > 10 and asked <= served
