import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import msgpack
import pytest
from conftest import FIXTURES, LARGE, ROOT, WEATHER, eventually, words
from nats.micro.service import ServiceInfo, ServicePing, ServiceStats


@pytest.fixture(params=["python", "go"])
def example(request, tmp_path):
    if request.param == "python":
        return [sys.executable, ROOT / "examples/python/transcribe.py"]
    # The libraries are Debian's.
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "GOCACHE": str(ROOT / "target/go")}
    subprocess.run(["go", "build", "-o", tmp_path / "example"], cwd=ROOT / "examples/go", env=environment, check=True)
    return [tmp_path / "example"]


def test_an_example_sends_requests_large_files_and_jobs_and_retries(pool, example, tmp_path):
    def run(*arguments):
        environment = os.environ | {"NATS_URL": pool.url}
        return subprocess.run(
            [*example, *arguments], env=environment, capture_output=True, text=True, timeout=120, check=False
        )

    worker = pool.worker()
    (tmp_path / "large.wav").write_bytes(LARGE)
    for flags in ([], ["--job"]):
        for path in (FIXTURES / "weather.opus", tmp_path / "large.wav"):
            done = run(*flags, path)
            assert words(done.stdout) == WEATHER, done.stderr
        failed = run(*flags, __file__)
        assert failed.returncode == 1 and "not audio" in failed.stderr
    worker.stop()

    full = pool.worker("queue.max_depth=1", "batch.max_wait_ms=600000")
    pool.occupy(full, 600_000)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, FIXTURES / "weather.opus")
        eventually(lambda: full.metric('requests_total{outcome="busy"}'))
        pool.worker()
        done = running.result()
    assert words(done.stdout) == WEATHER and "busy" in done.stderr, done.stderr


def test_real_messages_fit_the_schemas(pool):
    def schema(name):
        return jsonschema.Draft202012Validator(json.loads((ROOT / f"docs/schema/{name}.json").read_text()))

    pool.worker()
    audio = (FIXTURES / "weather.opus").read_bytes()
    for request in [
        {"audio": audio, "word_timestamps": True, "subtitles": "srt", "channels": "split"},
        {"items": [audio, b"no"]},
        {"audio": b""},
    ]:
        schema("reply").validate(msgpack.unpackb(pool.request("whisperq.transcribe", msgpack.packb(request))))
    assert not schema("reply").is_valid({"id": "a", "text": 3})
    assert schema("request").is_valid({"audio": {"object": "a"}, "task": "translate"})
    assert not any(map(schema("request").is_valid, [{"language": "en"}, {"audio": "AA", "subtitles": "doc"}]))


def test_the_nats_library_reads_discovery_and_counts_errors(pool):
    pool.worker()
    for body in (b"no", (FIXTURES / "weather.opus").read_bytes()):
        pool.request("whisperq.transcribe", body)
    ping = ServicePing.from_dict(json.loads(pool.request("$SRV.PING", b"")))
    info = ServiceInfo.from_dict(json.loads(pool.request("$SRV.INFO.whisperq", b"")))
    stats = ServiceStats.from_dict(json.loads(pool.request(f"$SRV.STATS.whisperq.{ping.id}", b"")))
    assert (ping.name, info.endpoints[0].subject) == ("whisperq", "whisperq.transcribe")
    assert (stats.endpoints[0].num_requests, stats.endpoints[0].num_errors) == (2, 1)
