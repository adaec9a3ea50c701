"""The requests that Bazarr's Whisper provider makes."""

from conftest import FIXTURES, WEATHER, words
from service import SMALL, Api
from test_live import weather


def test_bare_samples_give_subtitles_and_a_language_and_an_error_has_no_body(pool):
    pool.worker("model.name=openai/whisper-base")
    api = Api(pool.gateway("gateway.key=sesame", "gateway.max_upload_bytes=10KB"), "sesame")

    def post(path, audio, **query):
        return api("POST", path, params=query, files={"audio_file": audio})

    raw, german = weather(16000), (FIXTURES / "german.opus").read_bytes()
    srt = post("/asr", raw, task="transcribe", language="en", output="srt", encode="false", video_file="/a.mkv").text
    assert srt.startswith("1\n00:00:00,") and words(srt).endswith(WEATHER)
    assert "good morning" in words(post("/asr", german, task="translate", language="de").text)
    assert post("/asr", SMALL, output="tsv").text.startswith("start\tend\ttext\n")
    assert post("/asr", SMALL, output="json", word_timestamps="true").json()["words"]
    for audio, query, code in [
        (raw, {"encode": "false"}, "en"),
        (german, {}, "de"),
        (bytes(64_000), {"encode": "false"}, "und"),
    ]:
        assert post("/detect-language", audio, **query).json()["language_code"] == code
    assert "whisperq" in api("GET", "/status").json()["version"]

    assert words(post("//asr/", SMALL).text) == WEATHER

    refusals = [
        post("/v1/asr", SMALL),
        post("/asr", b"text", output="srt"),
        post("/asr", raw, output="doc"),
        api("POST", "/asr"),
    ]
    api.session.headers.clear()
    for refusal in [*refusals, post("/asr", raw)]:
        assert not refusal.ok and refusal.content == b"" and refusal.headers["Whisperq-Error"]
