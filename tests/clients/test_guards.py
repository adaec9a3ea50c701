"""What the gateway refuses, and what a caller's input may cost it."""

import base64
import http.client
import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import FIXTURES, WEATHER, eventually, needs_nats, words
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

SMALL = (FIXTURES / "weather.opus").read_bytes()


def send(gateway, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    return response.status, response.read().decode()


def session(gateway, **options):
    return connect(gateway.url.replace("http", "ws") + "/v1/realtime", **options)


def answer(call, event):
    call.send(json.dumps(event))
    while (reply := json.loads(call.recv(120)))["type"] == "session.created":
        pass
    return reply


def update(**transcription):
    return {"type": "session.update", "session": {"audio": {"input": {"transcription": transcription}}}}


def append(audio):
    return {"type": "input_audio_buffer.append", "audio": base64.b64encode(audio).decode()}


def peak_megabytes(gateway):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{gateway.child.pid}/status").read_text())[1]) / 1000


def test_without_a_key_other_sites_and_names_are_refused(pool):
    pool.worker()
    gateway = pool.gateway("gateway.allow_hosts=https://STT.example.com/", "gateway.allow_origins=https://app.example")
    own = gateway.url.removeprefix("http://")
    for host in ["localhost:8000", "[::1]:80", "10.0.0.1", "gateway", "a.b.svc", "A.LOCAL.", "stt.example.com:443"]:
        assert send(gateway, "GET", "/v1/models", Host=host)[0] == 200, host
    for path in ["/", "/v1/models", "/workers", "/openapi.json", "/absent"]:
        status, body = send(gateway, "GET", path, Host="127.0.0.1.example.net")
        assert status == 403 and "gateway.allow_hosts" in body, path
    for path in ["/healthz", "/readyz", "/metrics"]:
        assert send(gateway, "GET", path, Host="example.net")[0] == 200

    for origin in ["https://example.net", "null", "http://127.0.0.1:1", f"http://{own}.example.net"]:
        status, body = send(gateway, "POST", "/", SMALL, Origin=origin)
        assert status == 403 and "gateway.allow_origins" in body, origin
        with pytest.raises(InvalidStatus, match="403"):
            session(gateway, origin=origin)
    for headers in [
        {"Origin": gateway.url},
        {"Origin": "https://app.example"},
        {"Origin": "https://proxy.example", "Sec_Fetch_Site": "same-origin"},
    ]:
        assert send(gateway, "POST", "/", SMALL, **headers)[0] == 200, headers

    keyed = pool.gateway("gateway.key=k")
    headers = {"Host": "example.net", "Origin": "https://example.org", "Authorization": "Bearer k"}
    assert send(keyed, "POST", "/", SMALL, **headers)[0] == 200


def test_a_key_file_that_would_lock_everybody_out_or_nobody_stops_the_start(pool, tmp_path):
    file = tmp_path / "key"
    for content, cause in [("first\nsecond\n", "more than one line"), ("\n", "empty"), ("clé", "ASCII")]:
        file.write_text(content)
        gateway = pool.whisperq("gateway", [f"gateway.key_file={file}"], {})
        assert gateway.child.wait(120) == 1 and cause in gateway.log.read_text()
    file.write_text("\ufeff\r\nsesame \r\n\r\n")
    gateway = pool.gateway(f"gateway.key_file={file}")
    assert send(gateway, "GET", "/workers", Authorization="Bearer sesame")[0] == 200


def test_uploads_take_a_fraction_of_their_size(pool):
    pool.worker()
    gateway, size = pool.gateway(), 60_000_000
    audio = (FIXTURES / "weather.wav").read_bytes()
    assert send(gateway, "POST", "/", audio + bytes(500_000))[0] == 200
    before = peak_megabytes(gateway)
    encoded = base64.b64encode(audio + bytes(size // 2)).decode()
    status, body = send(gateway, "POST", "/", json.dumps({"inputs": encoded}))
    assert status == 200 and words(json.loads(body)["text"]) == WEATHER
    for values in (2_000_000, 200_000):
        body = json.dumps({"inputs": "AAAA", "parameters": {"a": [0] * values}}, separators=(",", ":"))
        assert send(gateway, "POST", "/", body)[0] == 413

    def post(body):
        return send(gateway, "POST", "/v1/audio/transcriptions", body, Content_Type="multipart/form-data; boundary=b")

    def part(name, content):
        return f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode() + content + b"\r\n"

    for start in (b"--other\r\n", b"--b\r\nEndless: "):
        status, body = post(start + b"a" * size)
        assert status == 400 and "boundary" in body
    assert post(part("unknown", bytes(size)) + part("file", audio) + b"--b--\r\n")[0] == 200
    assert post(b"".join(part("keywords[]", b"a" * 16_000) for _ in range(200)) + b"--b--\r\n")[0] == 413
    status, body = post(bytes(105_000_000))
    assert status == 413 and "105000000 bytes and gateway.max_upload_bytes is 104857600" in body
    assert peak_megabytes(gateway) - before < 12


def test_a_session_goes_on_after_an_event_that_is_too_large(pool):
    worker, gateway = pool.worker(), pool.gateway()
    with session(gateway) as call:
        assert answer(call, update())["type"] == "session.updated"
        before = peak_megabytes(gateway)
        assert answer(call, {"type": "session.update", "session": [0] * 1_300_000})["error"]["code"] == "too_large"
        assert peak_megabytes(gateway) - before < 16
        for event in [
            update(keywords=[f"word{number}" for number in range(201)]),
            update(prompt="a" * 9000),
            update(prompt="a" * 2_000_000),
            append(bytes(20_000_000)),
        ]:
            assert answer(call, event)["error"]["code"] == "too_large"
        assert answer(call, update(language="en"))["type"] == "session.updated"
        call.send(json.dumps(update(language="de")))
    eventually(lambda: worker.metric('live_ended_total{outcome="ok"}') == 3)
    assert worker.metric('live_ended_total{outcome="cancelled"}') == 0

    with session(gateway) as call, pytest.raises(ConnectionClosed):
        assert "the limit is" in answer(call, append(bytes(26_000_000)))["error"]["message"]
        call.recv(120)
    assert peak_megabytes(gateway) - before < 100


def test_idle_sockets_leave_room_for_uploads_and_have_a_limit_of_their_own(pool):
    pool.worker()
    gateway = pool.gateway("gateway.max_requests=2", "gateway.max_streams=3", "gateway.busy_wait_s=0")
    with ExitStack() as calls:
        for _ in range(3):
            calls.enter_context(session(gateway))
        assert send(gateway, "POST", "/", SMALL)[0] == 200
        with pytest.raises(InvalidStatus, match="429"):
            session(gateway)


@needs_nats
def test_a_session_that_waits_for_a_worker_answers_pings(pool):
    worker, gateway = pool.worker(), pool.gateway()
    with session(gateway) as call:
        answer(call, update(language="en"))
        worker.child.kill()
        # More than the stream holds.
        for _ in range(100):
            call.send(json.dumps(append(bytes(48_000))))
        time.sleep(0.5)
        assert call.ping().wait(30)
