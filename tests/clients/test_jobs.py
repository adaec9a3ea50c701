"""Jobs over HTTP, their URLs and their callbacks."""

import asyncio
import io
import json
import os
import random
import socket
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from conftest import FIXTURES, LARGE, ROOT, WEATHER, cluster_server, eventually, free_port, words
from service import SECRET, SMALL, Api, Site
from standardwebhooks import Webhook

import nats

SIGNING = f"gateway.callback_secret={SECRET}"


@pytest.fixture
def site():
    site = Site()
    yield site
    site.shutdown()


def silence(ms):
    """Its length tells it from any other."""
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, 16_000, 0, "NONE", ""))
        out.writeframes(bytes(32 * ms))
    return file.getvalue()


def stored(pool, stream):
    async def read():
        async with await nats.connect(pool.url) as nc:
            return (await nc.jetstream().stream_info(stream)).state

    return asyncio.run(read())


def test_a_job_is_queued_waited_for_read_listed_and_deleted_at_any_gateway(pool):
    api, other = Api(pool.gateway("gateway.max_upload_bytes=100KB")), Api(pool.gateway())
    assert api.submit().json()["error"]["code"] == "no_jobs"
    pool.worker().stop()
    answer = api.submit(LARGE, metadata='{"call": [7, "é"]}', speakers="true", model="gpt-transcribe")
    job, path = answer.json(), answer.headers["Location"]
    assert (answer.status_code, job["state"], job["metadata"]) == (202, "queued", {"call": [7, "é"]})
    assert other("GET", path + "?wait=0.1").json() == job and other("GET", path + "/result").status_code == 409
    failing, dropped = api.submit(b"text" * 100_000).json(), api.submit(LARGE).json()
    assert job["id"] in pool.run("jobs", "list", "--state=queued")
    assert other("DELETE", "/v1/jobs/" + dropped["id"]).json() == {"id": dropped["id"], "deleted": True}

    pool.worker()
    done = other.wait(job)
    assert done["state"] == "done" and done["done_s"] == done["duration"] > 2
    verbose = other("GET", path + "/result?subtitles[]=srt").json()
    assert words(" ".join(word["word"] for word in verbose["words"])) == WEATHER and verbose["segments"][0]["tokens"]
    for name, start in [
        ("text", "A: "),
        ("srt", verbose["srt"]),
        ("vtt", "WEBVTT"),
        ("json", '{"text'),
        ("diarized_json", '{"task'),
    ]:
        assert other("GET", f"{path}/result?response_format={name}").text.startswith(start)
    assert verbose["languages"] == [{"code": "en"}]
    for answer in (api("GET", path + "/result?format=srt"), api("GET", "/v1/jobs?status=failed")):
        assert "was ignored" in answer.headers["Whisperq-Warning"]
    assert api.wait(failing)["error"]["code"] == "bad_audio"
    assert api("GET", f"/v1/jobs/{failing['id']}/result").json()["error"]["code"] == "bad_audio"

    later = [api.submit(silence(100)).json()["id"] for _ in range(70)]
    assert api.listed("limit=1000") == [*later[::-1], failing["id"], job["id"]]
    assert api("GET", "/v1/jobs").json()["has_more"] and api.listed("state=failed") == [failing["id"]]
    assert api.listed(f"limit=2&after={later[1]}") == [later[0], failing["id"]]
    eventually(lambda: api.usage() == (73, round(done["duration"] + 7, 3)))
    pool.run("jobs", "delete", later[0])
    for gone in (later[0], dropped["id"], "job_" + "é" * 20, "a.%3E"):
        assert [api(method, "/v1/jobs/" + gone).status_code for method in ("GET", "DELETE")] == [404, 404]
    for id in api.listed("limit=1000"):
        assert api("DELETE", "/v1/jobs/" + id).ok
    assert pool.run("jobs", "list", "--json") == "[]\n" and stored(pool, "OBJ_whisperq-audio").bytes < 5000
    eventually(lambda: stored(pool, "KV_whisperq-gateway").messages == 0)
    assert other.usage()[0] == 73


def test_a_running_job_shows_its_progress_and_the_backlog_and_can_be_deleted(pool):
    worker = pool.worker("batch.max_wait_ms=600000", "queue.max_depth=2")
    api = Api(pool.gateway())
    first, second = api.submit().json(), api.submit().json()
    running = eventually(lambda: (job := api("GET", "/v1/jobs/" + first["id"]).json())["duration"] and job)
    assert running["state"] == "running" and api.listed("state=queued") == [second["id"]]
    eventually(lambda: worker.metric("jobs_waiting") == 1)
    assert worker.metric("backlog_seconds") > 0 and worker.metric("jobs_backlog_seconds") > 0
    assert api("DELETE", "/v1/jobs/" + second["id"]).ok and api("DELETE", "/v1/jobs/" + first["id"]).ok
    eventually(lambda: worker.metric("backlog_seconds") == 0)
    assert api.listed() == [] and api.usage() == (2, 0)


def test_a_repeated_post_gives_the_same_job_and_wrong_ones_give_none(pool):
    worker = pool.worker()
    limits = ["limits.max_object_bytes=400KB", "gateway.upload_timeout_s=1"]
    apis = [Api(pool.gateway(*limits)) for _ in range(2)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(
            threads.map(lambda at: apis[at % 2].submit(LARGE, "once", language="en", verbatim="1"), range(8))
        )
    api, job = apis[0], answers[0].json()
    assert {answer.json()["id"] for answer in answers} == {job["id"]} and api.wait(job)["state"] == "done"
    assert api.submit(LARGE, "once", verbatim="1", language="en").json()["state"] == "done"
    assert (
        api.submit(SMALL, "once", verbatim="1", language="en").status_code
        == api.submit(LARGE, "once").status_code
        == 409
    )
    assert worker.metric('requests_total{outcome="ok"}') == 1
    eventually(lambda: stored(pool, "OBJ_whisperq-audio").bytes < 5000)

    for answer, status, cause in [
        (api.submit(language="klingon"), 400, "klingon"),
        (api.submit(metadata="[1]"), 400, "JSON object"),
        (api.submit(metadata=json.dumps({"a": "a" * 4096})), 413, "4096"),
        (api.submit(bytes(400_001)), 413, "limits.max_object_bytes"),
        (api.submit(callback_url="https://example.com/"), 400, "gateway.callback_secret"),
        (api("POST", "/v1/jobs", json={"url": "https://example.com/a.wav"}), 400, "gateway.allow_urls"),
        (api("POST", "/v1/jobs", json={"language": "en"}), 400, "`url`"),
        (api("POST", "/v1/jobs", json={"url": ["https://a.example", "https://b.example"]}), 400, "one `url`"),
        (api("POST", "/v1/jobs", data=SMALL), 400, "multipart"),
        (api("GET", "/v1/jobs?state=lost"), 400, "queued"),
        (api("GET", f"/v1/jobs/{job['id']}?wait=nan"), 400, "wait"),
    ]:
        assert answer.status_code == status and cause in answer.text, answer.text
    assert api.listed() == [job["id"]]

    def trickle(pauses):
        body = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + SMALL + b"\r\n--b--\r\n"
        with socket.create_connection(("127.0.0.1", int(api.url.rsplit(":", 1)[1]))) as raw:
            kind = "Content-Type: multipart/form-data; boundary=b"
            raw.sendall(f"POST /v1/jobs HTTP/1.1\r\nHost: a\r\n{kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
            for at, pause in enumerate(pauses):
                raw.sendall(body[at : at + 1])
                time.sleep(pause)
            raw.sendall(body[len(pauses) :])
            return raw.recv(12)[-3:]

    assert (trickle([0.2] * 8), trickle([2])) == (b"202", b"408")
    assert api("DELETE", "/v1/jobs/" + job["id"]).ok and api.wait(api.submit(SMALL, "once").json())["duration"] < 3


def test_urls_are_fetched_only_where_they_are_allowed_and_within_bounds(pool, site):
    pool.worker()
    allowed = f"gateway.allow_urls={site.url}/calls/,{site.url}/stall,http://*:{site.server_port}"
    gateway = pool.gateway(allowed, "limits.max_object_bytes=400KB", "gateway.upload_timeout_s=1", "log.level=debug")
    api = Api(gateway)
    site.routes = {
        "/calls/a": (200, {}, LARGE),
        "/calls/moved": (302, {"Location": "a?token=sesame"}, b""),
        "/calls/out": (302, {"Location": "/private?token=sesame"}, b""),
        "/calls/absent": (404, {}, b""),
        "/calls/endless": (200, {}, bytes(400_001)),
        "/calls/cut": (200, {"Content-Length": "99999"}, SMALL),
    }

    def submit(url, **fields):
        return api("POST", "/v1/jobs", json={"url": url + "?token=sesame", **fields}, headers={"Idempotency-Key": url})

    fields = {"keywords": ["cold, windy"], "speakers": {"min": 1, "max": 2}, "temperature": 0, "prompt": None}
    job = api.wait(submit(site.url + "/calls/moved", **fields).json())
    assert words(api("GET", f"/v1/jobs/{job['id']}/result").json()["text"]) == WEATHER
    assert submit(site.url + "/calls/moved", **fields).json() == job and len(site.at("/calls/a")) == 1
    for url, status, cause in [
        (site.url + "/private", 400, "not public"),
        (site.url + "/calls/../private", 400, "not public"),
        (f"http://localhost:{site.server_port}/private", 400, "not public"),
        (site.url + "/calls/out", 400, "redirects"),
        (site.url + "/calls/absent", 400, "404"),
        (site.url + "/calls/cut", 400, "cannot be fetched"),
        (site.url + "/calls/endless", 413, "limits.max_object_bytes"),
        (site.url + "/stall", 504, "too slow"),
    ]:
        answer = submit(url)
        assert answer.status_code == status and cause in answer.text and "sesame" not in answer.text, answer.text
    assert not site.at("/private") and "sesame" not in gateway.log.read_text() and api.listed() == [job["id"]]


def test_callbacks_are_signed_outlast_restarts_and_pass_a_dead_receiver(pool, site):
    pool.worker()
    settings = [SIGNING, f"gateway.allow_urls={site.url}"]
    gateway = pool.gateway(*settings)
    api, site.routes["/flaky"] = Api(gateway), (500, {}, b"")
    job = api.submit(callback_url=site.url + "/flaky?token=sesame", metadata='{"a": 1}').json()
    gateway.logs('outcome="failed"')
    for _ in range(40):
        api.submit(silence(100), callback_url=site.url + "/hang")
    eventually(lambda: len(site.at("/hang")) >= 32)
    api.submit(b"text", callback_url=site.url + "/fine")
    ((headers, body),) = eventually(lambda: site.at("/fine"))
    assert Webhook(SECRET).verify(body, headers)["type"] == "job.failed" and "no answer" not in gateway.log.read_text()

    gateway.kill()
    tries = len(site.at("/flaky"))
    del site.routes["/flaky"]
    later = pool.gateway(*settings)
    eventually(lambda: len(site.at("/flaky")) > tries)
    for headers, body in site.at("/flaky"):
        assert Webhook(SECRET).verify(body, headers) == {"type": "job.done", "data": Api(later).wait(job)}
    assert (
        len({headers["webhook-id"] for headers, _ in site.at("/flaky")}) == 1
        and "sesame" not in gateway.log.read_text()
    )


def test_deleting_a_job_ends_the_wait_for_it_and_stops_its_callback(pool, site):
    pool.worker().stop()
    gateway = pool.gateway(SIGNING, f"gateway.allow_urls={site.url}")
    api = Api(gateway)
    deleted, cancelled = (api.submit(callback_url=site.url + "/done").json()["id"] for _ in range(2))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(Api(gateway), "GET", f"/v1/jobs/{deleted}?wait=300")
        time.sleep(1)
        assert api("DELETE", "/v1/jobs/" + deleted).ok
        # It may see the job between its cancellation and its deletion.
        assert waiting.result(120).json()["error"]["code"] in ("job_not_found", "cancelled")
    pool.run("jobs", "cancel", cancelled)
    ((_, body),) = eventually(lambda: site.at("/done"))
    assert json.loads(body)["data"]["id"] == cancelled


def test_every_accepted_job_gets_its_result_a_callback_and_one_count_while_everything_is_killed(pool, site):
    count, seeded = 1000 if os.environ.get("WHISPERQ_LONG") else 150, random.Random(1)
    settings = [SIGNING, f"gateway.allow_urls={site.url}", "jobs.ack_wait_s=2"]
    keys, key, _ = pool.keys(acme="", other="")
    workers = [pool.worker(settings[2]) for _ in range(2)]
    gateways = [pool.gateway(keys, *settings[:2]) for _ in range(2)]
    apis = [Api(gateway, key) for gateway in gateways]
    # One in ten needs the Object Store.
    lengths = [100 + number + (7000 if number % 10 == 0 else 0) for number in range(count)]

    def submit(ms):
        """Some are sent twice, as after an answer that was lost."""
        ids = []
        while len(ids) < 1 + (ms % 3 == 0):
            time.sleep(0.2)
            try:
                answer = seeded.choice(apis).submit(silence(ms), str(ms), callback_url=site.url + "/done")
            except requests.RequestException:
                continue
            assert answer.status_code == 202 or answer.status_code >= 500, answer.text
            ids += [answer.json()["id"]] if answer.ok else []
        assert len(set(ids)) == 1
        return ids[0]

    with ThreadPoolExecutor(8) as threads:
        # The last ones are held back until the server's turn to be killed.
        sent, kills = [threads.submit(submit, ms) for ms in lengths[:-60]], 0
        while kills < 6 or not all(job.done() for job in sent):
            if kills == 5:
                sent += [threads.submit(submit, ms) for ms in lengths[-60:]]
            time.sleep(seeded.uniform(0.2, 1))
            kind, at = "gwgwgs"[kills % 6], seeded.randrange(2)
            {"g": gateways[at], "w": workers[at], "s": pool.server}[kind].kill()
            if kind == "g":
                gateways[at] = pool.gateway(keys, *settings[:2])
                apis[at] = Api(gateways[at], key)
            elif kind == "w":
                workers[at] = pool.worker(settings[2])
            else:
                pool.start_server("-js")
            kills += 1
    expected = {job.result(): ms / 1000 for job, ms in zip(sent, lengths, strict=True)}
    print(f"{count} jobs, {kills} kills")

    def announced():
        jobs = [Webhook(SECRET).verify(body, headers)["data"] for headers, body in site.at("/done")]
        return {job["id"]: job["duration"] for job in jobs}

    eventually(lambda: time.sleep(0.5) or len(announced()) == count)
    assert announced() == expected and sorted(apis[0].listed("limit=1000")) == sorted(expected)
    assert {id: apis[1]("GET", f"/v1/jobs/{id}/result").json()["duration"] for id in expected} == expected
    assert apis[0].usage() == (count, sum(lengths) / 1000)


def test_the_permissions_of_a_gateway_are_enough_and_those_of_a_caller_still_transcribe(pool, site):
    pool.server.kill()
    pool.start_server(config=ROOT / "config/nats-server.conf", WORKER_PASSWORD="sesame", CALLER_PASSWORD="sesame")
    login = ["nats.password=sesame", SIGNING, f"gateway.allow_urls={site.url}"]
    pool.worker("nats.user=worker", login[0]).stop()
    api = Api(pool.gateway("nats.user=gateway", *login))
    assert api("DELETE", api.submit(LARGE * 5).headers["Location"]).ok
    pool.worker("nats.user=worker", login[0])
    for audio in (LARGE * 5, b"text" * 400_000):
        job = api.wait(api.submit(audio, callback_url=site.url + "/done").json())
        eventually(lambda job=job: job["id"].encode() in b"".join(body for _, body in site.at("/done")))
        assert api.listed() == [job["id"]] and api("DELETE", "/v1/jobs/" + job["id"]).ok
    assert api.transcribe().ok and api.usage()[0] == 4
    assert "default" in pool.run("keys", "usage", "--set=nats.user=admin", "--set=nats.password=sesame")
    assert "Violation" not in pool.server.log.read_text()

    caller = Api(pool.gateway("nats.user=caller", *login))
    assert words(caller.transcribe().json()["text"]) == WEATHER and caller.usage()[0] == 1
    assert "nats-server.conf" in caller.submit().json()["error"]["message"]


def test_what_a_gateway_stored_in_version_1_opens(pool):
    fixture = json.loads((FIXTURES / "gateway-v1.json").read_text())
    pool.worker()
    api = Api(pool.gateway())
    assert api.listed() == []

    async def restore():
        async with await nats.connect(pool.url) as nc:
            for subject, value in fixture["stored"].items():
                await nc.jetstream().publish(subject, bytes.fromhex(value))

    asyncio.run(restore())
    assert (
        api("GET", "/v1/jobs").json()["data"] == [fixture["job"]] and api("GET", "/v1/usage").json() == fixture["usage"]
    )
    assert api.submit(SMALL, "first", metadata='{"a": 1}').json() == fixture["job"]


def start_node(pool, name, config):
    """It becomes the pool's server."""
    file = pool.folder / f"{name}.conf"
    file.write_text(f"server_name: {name}\nmax_payload: 200000\n{config}")
    pool.url = "nats://127.0.0.1:-1"
    pool.start_server(config=file, store=pool.folder / name)
    return pool.server


@pytest.mark.parametrize("topology", ["leaf", "cluster"])
def test_jobs_callbacks_and_usage_work_behind_a_leaf_and_in_a_cluster_that_loses_a_node(
    pool, site, topology, monkeypatch
):
    pool.server.kill()
    if topology == "leaf":
        address = f"127.0.0.1:{free_port()}"
        start_node(pool, "hub", f'jetstream {{ domain: hub }}\nleafnodes {{ listen: "{address}" }}')
        start_node(pool, "leaf", f'leafnodes {{ remotes: [{{ url: "nats://{address}" }}] }}')
        setting, lost = "nats.jetstream_domain=hub", []
    else:
        monkeypatch.setenv("NATS_SERVER", cluster_server())
        routes = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        cluster = "jetstream {}\ncluster { name: own, listen: %s, routes: %s }"
        peers = json.dumps(["nats://" + route for route in routes])
        nodes = [start_node(pool, f"n{at}", cluster % (json.dumps(route), peers)) for at, route in enumerate(routes)]
        setting, lost = "jobs.replicas=3", [nodes[0]]
    pool.worker(setting)
    apis = [Api(pool.gateway(setting, SIGNING, f"gateway.allow_urls={site.url}")) for _ in range(2)]

    def submit(ms):
        api, callback_url = apis[ms % 2], site.url + "/done"
        return eventually(lambda: api.submit(silence(ms), str(ms), callback_url=callback_url)).json()["id"]

    lengths = [100, 101, 7000, 102, 7001]
    ids = [submit(ms) for ms in lengths[:3]]
    for node in lost:
        node.kill()
    ids += [submit(ms) for ms in lengths[3:]]
    eventually(lambda: {json.loads(body)["data"]["id"] for _, body in site.at("/done")} == set(ids))
    for id, ms in zip(ids, lengths, strict=True):
        assert eventually(lambda id=id: apis[0]("GET", f"/v1/jobs/{id}/result")).json()["duration"] == ms / 1000
    assert apis[1].listed() == ids[::-1] and apis[1].usage() == (5, sum(lengths) / 1000)
    assert all(apis[0]("DELETE", "/v1/jobs/" + id).ok for id in ids) and apis[1].listed() == []
