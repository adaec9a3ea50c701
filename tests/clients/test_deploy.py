"""The alert rules and the Kubernetes manifests, without a cluster."""

import json
import re
import subprocess
import urllib.request

import kubernetes_validate
import yaml
from conftest import ROOT, eventually, free_port
from service import SECRET, Api
from test_guards import answer, append, session, update

MANIFESTS = ROOT / "deploy/kubernetes"


def resources(kind=None):
    files = yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())["resources"]
    found = [resource for file in files for resource in yaml.safe_load_all((MANIFESTS / file).read_text())]
    return [resource for resource in found if kind in (None, resource["kind"])]


def test_the_alerts_pass_their_tests_and_use_metrics_that_exist(pool):
    subprocess.run(["promtool", "test", "rules", ROOT / "deploy/alerts.test.yml"], check=True)
    worker, gateway = pool.worker(), pool.gateway(f"gateway.callback_secret={SECRET}")
    Api(gateway).transcribe()
    with session(gateway) as call:
        answer(call, update(language="en"))
        audio = subprocess.check_output(
            ["ffmpeg", "-v", "error", "-i", ROOT / "tests/fixtures/weather.wav", "-ar", "24000", "-f", "s16le", "-"]
        )
        call.send(json.dumps(append(audio[:48_000])))
        eventually(lambda: worker.metric("live_lag_seconds_count"))
    offered = "".join(urllib.request.urlopen(own.url + "/metrics").read().decode() for own in (worker, gateway))
    for name in re.findall(r"\b(?:whisperq|http)_\w+", (ROOT / "deploy/alerts.yml").read_text()):
        assert re.search(rf"\b{name}\b", offered), name


def test_the_manifests_fit_their_schemas_and_the_product(pool):
    for resource in resources():
        if resource["kind"] != "ScaledObject":
            kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    keys, _ = pool.keys(acme="")
    for deployment in resources("Deployment"):
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        start, settings = (pool.gateway, [keys]) if container["args"] == ["gateway"] else (pool.worker, [])
        process = start(*settings, "log.format=text", **variables)
        for probe in ("livenessProbe", "readinessProbe"):
            assert urllib.request.urlopen(process.url + container[probe]["httpGet"]["path"]).status == 200


def test_the_server_reports_the_unfinished_jobs_where_keda_is_told_to_look(pool):
    (scaling,) = resources("ScaledObject")
    trigger, port = scaling["spec"]["triggers"][0]["metadata"], free_port()
    pool.server.kill()
    pool.start_server("-js", "-m", str(port))
    pool.worker().stop()
    assert Api(pool.gateway()).submit().ok
    report = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/jsz?acc={trigger['account']}&consumers=true"))
    for level, name in [("account_details", "account"), ("stream_detail", "stream"), ("consumer_detail", "consumer")]:
        (report,) = (part for part in report[level] if part["name"] == trigger[name])
    assert report["num_pending"] + report["num_ack_pending"] == 1
    assert scaling["spec"]["scaleTargetRef"]["name"] in [own["metadata"]["name"] for own in resources("Deployment")]
