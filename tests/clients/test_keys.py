"""Keys, their limits and usage, and the access log."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BINARY, FIXTURES, eventually, needs_nats
from service import SMALL, Api
from test_guards import answer, append, session, update
from test_live import weather
from websockets.exceptions import ConnectionClosed, InvalidStatus


def socket(gateway, key):
    return session(gateway, additional_headers={"Authorization": "Bearer " + key})


@needs_nats
def test_no_route_serves_a_missing_or_removed_key_or_shows_another_keys_job(pool):
    keys, acme, other, gone = pool.keys(acme="--max-requests 8 --priority low", other="", gone="")
    file = pool.folder / "keys.toml"
    assert acme not in file.read_text()
    file.write_text("# Ours\n" + file.read_text())
    for wrong in (["add", "acme"], ["add", "a b"], ["remove", "nobody"]):
        assert subprocess.run([BINARY, "keys", *wrong, "--set", keys], capture_output=True, check=False).returncode == 1
    assert json.loads(pool.run("keys", "list", "--json"))[0]["max_requests"] == 8
    pool.worker()
    gateway = pool.gateway(keys, "gateway.key=sesame")
    owner, stranger, removed = (Api(gateway, key) for key in (acme, other, gone))
    job = owner.wait(owner.submit(SMALL, "mine").json())
    assert Api(gateway, "sesame")("GET", "/v1/usage").json() == {"key": "default", "days": []}
    assert Api(gateway, "")("GET", "/v1/usage", auth=("anyone", acme)).json()["key"] == "acme"

    for method, rest in [("GET", ""), ("GET", "/result"), ("DELETE", "")]:
        theirs, unknown = (stranger(method, f"/v1/jobs/{id}{rest}") for id in (job["id"], job["id"][:-4] + "0000"))
        assert theirs.status_code == 404 and theirs.text == unknown.text
    assert stranger.listed() == [] and stranger("GET", "/v1/jobs?after=" + job["id"]).status_code == 400
    assert stranger.usage() == (0, 0) and stranger.submit(SMALL, "mine").json()["id"] != job["id"]

    with socket(gateway, gone) as call:
        answer(call, update())
        pool.run("keys", "remove", "gone")
        eventually(lambda: removed("GET", "/v1/usage").status_code == 401)
        assert answer(call, append(bytes(4800)))["error"]["code"] == "invalid_api_key"
    for api in (removed, Api(gateway, "")):
        for path, methods in api.document["paths"].items():
            for method in (method for method, operation in methods.items() if "security" in operation):
                url = api.url + path.replace("{id}", job["id"])
                refusal = api.session.request(method, url)
                assert refusal.status_code == 401 and job["id"] not in refusal.text, path

    good = file.read_text()
    assert good.startswith("# Ours\n")
    file.write_text(good + "[keys.half\n")
    assert "line" in gateway.logs("the last good keys stay") and owner.listed() == [job["id"]]
    file.write_text("")
    eventually(lambda: owner("GET", "/v1/usage").status_code == 401)
    assert acme not in gateway.log.read_text()


@needs_nats
def test_usage_adds_up_over_gateways_and_crashes_and_limits_a_day(pool):
    keys, acme, other = pool.keys(acme="--audio-seconds-per-day 10", other="")
    pool.worker()
    first, second = pool.gateway(keys), pool.gateway(keys)
    api = Api(second, acme)
    seconds = Api(first, acme).transcribe(response_format="verbose_json").json()["duration"]
    first.kill()
    assert api.usage() == (1, seconds) and api.transcribe(b"text").status_code == 400
    assert "transcript.text.done" in api.transcribe(stream="true").text
    job = api.wait(api.submit(SMALL, "once").json())
    assert api.usage() == (3, round(3 * seconds, 3))
    with socket(second, acme) as call, pytest.raises(ConnectionClosed):
        call.send(json.dumps(append(bytes(48_000 * 5))))
        assert answer(call, append(bytes(48_000)))["error"]["code"] == "insufficient_quota"
        call.recv(120)
    total = round(3 * seconds + 5, 3)
    eventually(lambda: json.loads(pool.run("keys", "usage", "--json"))[0]["days"][-1]["audio_seconds"] == total)
    third = Api(pool.gateway(keys), acme)
    for refusal in (third.transcribe(), third.submit()):
        assert refusal.status_code == 429 and 0 < int(refusal.headers["Retry-After"]) <= 86_400
    assert (
        third.usage() == (4, total) and third.submit(SMALL, "once").json() == job and Api(second, other).transcribe().ok
    )


@needs_nats
def test_a_websockets_audio_is_stored_before_its_transcript_is_sent(pool):
    keys, acme = pool.keys(acme="")
    pool.worker()
    gateway, audio = pool.gateway(keys), weather()
    with socket(gateway, acme) as call:
        call.send(json.dumps(append(audio)))
        while "completed" not in json.loads(call.recv(120))["type"]:
            pass
        gateway.kill()
    assert Api(pool.gateway(keys), acme).usage() == (1, pytest.approx(len(audio) / 48_000, abs=0.002))


@needs_nats
def test_queued_jobs_and_the_text_of_a_request_that_was_left_count_towards_the_limit(pool):
    keys, acme = pool.keys(acme="--audio-seconds-per-day 4")
    pool.worker().stop()
    api = Api(pool.gateway(keys), acme)
    answers = [api.submit() for _ in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 429] and api.usage() == (0, 0)
    assert all(api("DELETE", answer.headers["Location"]).ok for answer in answers[:2])
    pool.worker("batch.max_size=1")
    loop = ["ffmpeg", "-v", "error", "-stream_loop", "300", "-i", FIXTURES / "weather.wav", "-f", "flac", "-"]
    request = {"files": {"file": subprocess.check_output(loop)}, "data": {"stream": "true", "language": "en"}}
    with eventually(lambda: api("POST", "/v1/audio/transcriptions", **request, stream=True)) as events:
        next(line for line in events.iter_lines() if b"delta" in line)
    assert 4 < eventually(lambda: api.usage()[1]) < 700


@needs_nats
def test_a_job_that_no_gateway_saw_end_does_not_hold_its_key_at_the_limit(pool):
    keys, acme = pool.keys(acme="--audio-seconds-per-day 1")
    pool.worker().stop()
    gateway = pool.gateway(keys)
    api = Api(gateway, acme)
    job = api.submit().json()
    assert int(api.submit().headers["Retry-After"]) <= 300
    time.sleep(1.5)
    assert api.submit().status_code == 429
    gateway.kill()
    for action in ("cancel", "delete"):
        pool.run("jobs", action, job["id"])
    eventually(Api(pool.gateway(keys), acme).submit)


@needs_nats
def test_without_jetstream_usage_is_counted_in_memory(pool):
    pool.server.kill()
    pool.start_server()
    keys, acme = pool.keys(acme="--audio-seconds-per-day 1")
    pool.worker()
    api = Api(pool.gateway(keys), acme)
    assert [api.transcribe().status_code for _ in range(2)] == [200, 429] and api.usage()[0] == 1
    assert "JetStream" in api.submit().text


def test_a_keys_limits_and_its_flood_leave_the_others_room(pool):
    keys, flood, small, light = pool.keys(flood="", small="--max-requests 1 --max-streams 1", light="")
    worker = pool.worker("batch.max_wait_ms=600000", "batch.max_size=32", "queue.max_depth=8")
    gateway = pool.gateway(keys, "gateway.busy_wait_s=0", "gateway.max_requests=16")
    with socket(gateway, small), socket(gateway, light), pytest.raises(InvalidStatus, match="429"):
        socket(gateway, small)
    with ThreadPoolExecutor(32) as threads:
        try:
            sent = [threads.submit(Api(gateway, flood).transcribe) for _ in range(20)]
            eventually(lambda: sum(request.done() for request in sent) + worker.metric("queue_depth") == 20)
            depth = worker.metric("queue_depth")
            assert {request.result().status_code for request in sent if request.done()} == {429} and depth <= 8
            threads.submit(Api(gateway, small).transcribe)
            eventually(lambda: worker.metric("queue_depth") == depth + 1)
            assert "its max_requests is 1" in Api(gateway, small).transcribe().text
        finally:
            gateway.kill()


def test_a_priority_above_the_keys_is_lowered(pool):
    keys, small = pool.keys(small="--priority normal")
    pool.worker()
    assert "lowered" in Api(pool.gateway(keys), small).transcribe(priority="high").headers["Whisperq-Warning"]


@needs_nats
def test_a_job_does_not_wait_for_another_keys_backlog(pool):
    keys, flood, light = pool.keys(flood="", light="")
    worker = pool.worker("queue.max_depth=8", "batch.max_wait_ms=1000")
    gateway = pool.gateway(keys)
    flood, light = Api(gateway, flood), Api(gateway, light)
    for _ in range(120):
        flood.submit()
    jobs = [light.submit().json() for _ in range(3)]
    assert [light.wait(job)["state"] for job in jobs] == ["done"] * 3 and len(
        flood.listed("state=queued&limit=99")
    ) > 50
    assert not {job["id"] for job in jobs} & set(pool.run("jobs", "list", "--state=queued,running").split())
    assert all(worker.log.read_text().count(f'transcribed id="{job["id"]}"') == 1 for job in jobs)


def test_each_request_has_an_id_and_one_line_in_the_log(pool):
    keys, acme = pool.keys(acme="")
    worker, gateway = pool.worker(), pool.gateway(keys)
    api, own = Api(gateway, acme), 'mine" status=1'
    api.session.headers["X-Request-Id"] = own
    assert (
        api.transcribe((FIXTURES / "weather.wav").read_bytes(), prompt="Classified", stream="true").headers[
            "X-Request-Id"
        ]
        == own
    )
    line = gateway.logs(f"request id={json.dumps(own)} ")
    assert (
        line.startswith('key="acme" method="POST" route="/v1/audio/transcriptions" status=200 audio_s=2.')
        and "queue_ms" in line
    )
    assert json.dumps(own) in worker.log.read_text()
    api.session.headers = {"X-Request-Id": "a" * 300}
    for path, status in [("/", 200), ("/absent?token=Classified", 401), ("/v1/jobs", 401)]:
        id = api.session.get(api.url + path).headers["X-Request-Id"]
        assert f"status={status}" in gateway.logs(f'request id="{id}"') and gateway.log.read_text().count(id) == 1
    assert api.session.get(api.url + "/healthz").headers["X-Request-Id"] not in gateway.log.read_text()
    assert "Classified" not in gateway.log.read_text()
