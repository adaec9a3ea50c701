"""OpenAI's form as its clients send it, refusals, CORS and the gateway's description of itself."""

import asyncio
import json
import math
import re
import typing
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import openapi_spec_validator
import pytest
from conftest import FIXTURES, WEATHER, eventually, words
from test_gateway import SMALL, client, transcribe


def fetch(url, method="GET", headers=None, body=None):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, headers or {}, method=method))
    except urllib.error.HTTPError as refusal:
        return refusal


def test_lists_logprobs_and_ignored_fields(pool):
    pool.worker()
    api = client(pool.gateway())
    for languages in (["de", "fr"], ["fr", "de"]):
        reply = transcribe(
            api, FIXTURES / "german.opus", response_format="verbose_json", extra_body={"languages": languages}
        )
        assert reply.language == "german"
    with pytest.raises(openai.APIStatusError, match="201 entries and the limit is 200"):
        transcribe(api, extra_body={"keywords": [f"name{number}" for number in range(201)]})

    *_, done = transcribe(api, include=["logprobs"], stream=True)
    for reply in (transcribe(api, include=["logprobs"]), done):
        assert "".join(entry.token for entry in reply.logprobs) == reply.text and words(reply.text) == WEATHER
        assert all(
            0 < math.exp(entry.logprob) <= 1 and bytes(map(int, entry.bytes)).decode() == entry.token
            for entry in reply.logprobs
        )

    def warnings(**options):
        raw = api.audio.transcriptions.with_raw_response.create(model="whisper-1", file=SMALL, **options)
        raw.http_response.read()
        return raw.headers.get_list("whisperq-warning")

    assert warnings(extra_body={"keywords": ["windy", "cold"]}, temperature=0, stream=False) == []
    for named, options in [
        ("unheard_of", {"extra_body": {"unheard_of": "A" * 50_000}}),
        ("chunking_strategy", {"chunking_strategy": {"type": "server_vad"}, "stream": True}),
        ("languages", {"language": "en", "extra_body": {"languages": ["de"]}}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        ("include", {"include": ["logprobs"], "response_format": "srt"}),
    ]:
        (warning,) = warnings(**options)
        assert named in warning and "ignored" in warning


def test_every_model_that_openai_names_is_taken_and_the_current_ones_list_languages(pool):
    pool.worker()
    api = client(pool.gateway())
    realtime = openai.types.realtime.AudioTranscription.__annotations__["model"]
    names = {*typing.get_args(openai.types.AudioModel), *typing.get_args(typing.get_args(realtime)[1])}
    assert {"gpt-transcribe", "gpt-realtime-whisper"} < names
    for name in names:
        raw = api.audio.transcriptions.with_raw_response.create(model=name, file=SMALL)
        assert "whisperq-warning" not in raw.headers and api.models.retrieve(name).id == name
        assert json.loads(raw.text).get("languages") == (None if re.match("whisper|gpt-4o", name) else [{"code": "en"}])
    *_, done = api.audio.transcriptions.create(model="gpt-transcribe", file=FIXTURES / "german.opus", stream=True)
    assert [language.code for language in done.languages] == ["de"]


def test_a_refusal_reaches_a_caller_who_is_still_sending(pool):
    gateway = pool.gateway("gateway.key=sesame")

    async def refusal(key, **options):
        async with openai.AsyncOpenAI(base_url=gateway.url + "/v1", api_key=key, max_retries=0) as api:
            with pytest.raises(openai.APIStatusError) as caught:
                await transcribe(api, bytes(20_000_000), **options)
        return caught.value.param or caught.value.code

    for _ in range(20):
        assert asyncio.run(refusal("sesame", response_format="doc")) == "response_format"
    assert asyncio.run(refusal("wrong")) == "invalid_api_key"


@pytest.mark.parametrize("limit", ["gateway.max_requests=1", "queue.max_depth=1"])
def test_a_burst_waits_for_room(pool, limit):
    worker, gateway = pool.worker("batch.max_wait_ms=500", limit), pool.gateway("gateway.busy_wait_s=120", limit)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(transcribe, client(gateway))
        eventually(lambda: worker.metric("queue_depth") == 1)
        assert words(transcribe(client(gateway)).text) == words(first.result().text) == WEATHER


def test_cors_lets_in_only_the_origins_that_are_named(pool):
    def allowed(gateway, origin):
        url, asked = gateway.url + "/v1/audio/transcriptions", {"Origin": origin}
        wishes = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight, refusal = fetch(url, "OPTIONS", asked | wishes), fetch(url, "POST", asked)
        granted = refusal.headers["Access-Control-Allow-Origin"]
        assert refusal.status == 401 and preflight.headers["Access-Control-Allow-Origin"] == granted
        if granted:
            assert preflight.status == 200 and preflight.headers["Access-Control-Allow-Headers"] == "authorization"
            assert "whisperq-warning" in refusal.headers["Access-Control-Expose-Headers"]
        return granted

    key, app = "gateway.key=sesame", "https://app.example.com"
    named = pool.gateway(key, "gateway.allow_origins=HTTPS://App.example.com:443/, http://localhost:3000")
    assert [allowed(named, origin) for origin in (app, "http://localhost:3000", app + ".org")] == [
        app,
        "http://localhost:3000",
        None,
    ]
    assert allowed(pool.gateway(key, "gateway.allow_origins=*"), app) == "*"
    assert allowed(pool.gateway(key), app) is None
    wrong = pool.whisperq("gateway", ["gateway.allow_origins=app.example.com"], {})
    assert wrong.child.wait(60) == 1 and "gateway.allow_origins" in wrong.log.read_text()


def test_the_description_is_valid_and_true(pool):
    pool.worker()
    gateway, key = pool.gateway("gateway.key=sesame"), {"Authorization": "Bearer sesame"}
    document = json.load(fetch(gateway.url + "/openapi.json"))
    openapi_spec_validator.validate(document)

    def check(body, path, method, status="200", media_type="application/json"):
        schema = document["paths"][path][method]["responses"][status]["content"][media_type]["schema"]
        jsonschema.validate(body, schema | {"components": document["components"]})

    assert len(document["paths"]) == 20
    for path, methods in document["paths"].items():
        url = gateway.url + path.replace("{name}", "main.js" if "page" in path else "whisper-tiny")
        for method, operation in methods.items():
            keyless = fetch(url, method.upper())
            assert keyless.status == (401 if "security" in operation else 200), path
            # Its errors have no body.
            if "security" in operation and path != "/asr":
                check(json.load(keyless), path, method, "default")
                answer = fetch(url, method.upper(), key, SMALL.read_bytes() if method == "post" else None)
                usual = (404,) if "{id}" in path else (200, 400, 426)
                assert answer.status in ((501,) if "/jobs" in path and not pool.has_jobs else usual), path
                check(json.load(answer), path, method, "200" if answer.status == 200 else "default")

    api, path = client(gateway, "sesame"), "/v1/audio/transcriptions"
    everything = {"response_format": "verbose_json", "timestamp_granularities": ["word"], "include": ["logprobs"]}
    for options in ({}, everything | {"extra_body": {"subtitles": ["srt", "vtt"]}}):
        raw = api.audio.transcriptions.with_raw_response
        check(json.loads(raw.create(model="whisper-1", file=SMALL, **options).text), path, "post")
        for event in transcribe(api, stream=True, **options):
            check(event.to_dict(), path, "post", media_type="text/event-stream")
