import base64
import http.client
import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conftest import FIXTURES, LARGE, WEATHER, eventually, needs_nats, words
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from openai.types.audio import TranscriptionVerbose

SMALL = FIXTURES / "weather.opus"


def client(gateway, key="any"):
    return openai.OpenAI(base_url=gateway.url + "/v1", api_key=key, max_retries=0)


def transcribe(api, file=SMALL, **options):
    return api.audio.transcriptions.create(model="whisper-1", file=file, **options)


def test_openai_formats_translation_and_models(pool):
    pool.worker("model.name=openai/whisper-base")
    api = client(pool.gateway())
    assert words(transcribe(api, LARGE, language="en", temperature=0, prompt="Forecast:").text) == WEATHER
    assert words(transcribe(api, response_format="text")) == WEATHER
    assert transcribe(api, response_format="srt").startswith("1\n00:00:00,")
    assert transcribe(api, response_format="vtt").startswith("WEBVTT\n\n00:00:00.")

    verbose = transcribe(api, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    TranscriptionVerbose.model_validate(verbose.to_dict())
    assert verbose.language == "english" and 2 < verbose.duration < 3
    assert words(" ".join(word.word for word in verbose.words)) == words(verbose.segments[0].text) == WEATHER
    assert transcribe(api, response_format="verbose_json").words is None

    assert "good morning" in words(api.audio.translations.create(model="whisper-1", file=FIXTURES / "german.opus").text)
    assert [model.id for model in api.models.list()] == ["openai/whisper-base", "whisper-1"]
    assert api.models.retrieve("openai/whisper-base").object == "model"
    cut = api.audio.transcriptions.with_raw_response.create(model="a", file=LARGE[:50_000])
    assert "cut off" in cut.headers["whisperq-warning"]


def refusal(kind, attempt):
    with pytest.raises(kind) as caught:
        attempt()
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    return caught.value


@needs_nats
def test_a_pool_without_workers_says_so(pool):
    api = client(pool.gateway())
    for file in (SMALL, LARGE):
        assert "no worker" in refusal(openai.InternalServerError, lambda file=file: transcribe(api, file)).message


def test_openai_errors_and_limits(pool):
    worker = pool.worker("queue.max_depth=1", "batch.max_wait_ms=600000")
    gateway = pool.gateway(
        "gateway.key=sesame", "gateway.max_upload_bytes=300KB", "gateway.upload_timeout_s=1", "gateway.busy_wait_s=0.2"
    )
    api = client(gateway, "sesame")
    refusal(openai.AuthenticationError, lambda: transcribe(client(gateway, "sesam")))
    refusal(openai.AuthenticationError, lambda: client(gateway).models.list())
    refusal(openai.NotFoundError, lambda: api.models.retrieve("gpt"))
    assert refusal(openai.BadRequestError, lambda: transcribe(api, b"text")).code == "bad_audio"
    assert "language" in refusal(openai.BadRequestError, lambda: transcribe(api, language="xx")).message
    assert refusal(openai.BadRequestError, lambda: transcribe(api, response_format="doc")).param == "response_format"
    assert refusal(openai.APIStatusError, lambda: transcribe(api, bytes(20_000_000))).status_code == 413

    address = gateway.url.removeprefix("http://")
    head = "POST / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sesame\r\n"
    for rest, status in [
        ("Content-Length: 9\r\n\r\nslow", b"408"),
        ("Transfer-Encoding: chunked\r\n\r\n493e1\r\n" + "a" * 300_001, b"413"),
    ]:
        with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as raw:
            raw.sendall((head + rest).encode())
            assert raw.recv(12).endswith(status)

    pool.occupy(worker, 600_000)
    assert int(refusal(openai.RateLimitError, lambda: transcribe(api)).response.headers["Retry-After"]) >= 1
    assert "sesame" not in gateway.log.read_text()


def test_a_stopping_gateway_answers_what_it_has_taken(pool):
    worker, gateway = (
        pool.worker("batch.max_wait_ms=1500"),
        pool.gateway("gateway.max_requests=1", "gateway.busy_wait_s=0"),
    )
    with ThreadPoolExecutor() as threads:
        first = threads.submit(transcribe, client(gateway))
        eventually(lambda: worker.metric("queue_depth") == 1)
        with pytest.raises(openai.RateLimitError):
            transcribe(client(gateway))
        gateway.stop()
        assert words(first.result().text) == WEATHER


@needs_nats
def test_a_request_whose_worker_dies_is_answered(pool):
    worker, gateway = (
        pool.worker("batch.max_wait_ms=600000", "limits.request_timeout_s=5"),
        pool.gateway("limits.request_timeout_s=3600"),
    )
    with pytest.raises(openai.APIError, match="may have died"):
        events = transcribe(client(gateway), FIXTURES / "weather.wav", stream=True)
        worker.child.kill()
        list(events)


def test_hugging_face(pool):
    pool.worker()
    gateway = pool.gateway("gateway.key=sesame")
    api = InferenceClient(model=gateway.url, token="sesame")
    assert words(api.automatic_speech_recognition(LARGE).text) == WEATHER
    timed = api.automatic_speech_recognition(SMALL, extra_body={"return_timestamps": True})
    assert words(timed.chunks[0].text) == WEATHER and timed.chunks[0].timestamp[1] > 2
    by_word = api.automatic_speech_recognition(SMALL, extra_body={"return_timestamps": "word"})
    assert [words(chunk.text) for chunk in by_word.chunks] == WEATHER.split()
    with pytest.raises(HfHubHTTPError, match="not audio"):
        api.automatic_speech_recognition(b"text")

    # HTTP callers are not trusted with the pool's objects.
    audio = base64.b64encode(SMALL.read_bytes()).decode()
    for body in [{"inputs": {"object": "a"}}, {"inputs": audio, "parameters": {"audio": {"object": "a"}}}, {}]:
        connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
        connection.request("POST", "/models/openai/whisper-tiny", json.dumps(body), {"Authorization": "bearer sesame"})
        response = connection.getresponse()
        assert response.status == 400 and "`inputs`" in json.load(response)["error"]


def test_a_caller_who_leaves_cancels_its_request_and_shows_in_the_metrics(pool):
    worker, gateway = pool.worker("batch.max_wait_ms=600000"), pool.gateway()
    api = openai.OpenAI(base_url=gateway.url + "/v1", api_key="any", timeout=1)
    with pytest.raises(openai.APITimeoutError):
        transcribe(api, LARGE)
    # Its client has tried three times.
    eventually(lambda: worker.metric('requests_total{outcome="cancelled"}') == 3)
    assert worker.metric("queue_depth") == 0
    lines = urllib.request.urlopen(gateway.url + "/metrics").read().decode().splitlines()
    (count,) = (line for line in lines if line.startswith("http_server_request_duration_seconds_count"))
    assert 'status_code="499"' in count and 'route="/v1/audio/transcriptions"' in count and count.endswith(" 3")


def test_a_connection_without_complete_headers_is_closed(pool):
    port = int(pool.gateway("gateway.header_timeout_s=0.5").url.rsplit(":", 1)[1])
    for sent in (b"", b"POST / HTTP/1.1\r\nHost:"):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as raw:
            raw.sendall(sent)
            assert b" 200 " not in raw.makefile("rb").read()
