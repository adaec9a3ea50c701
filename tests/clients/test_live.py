"""Streaming with OpenAI's client, and the live example."""

import base64
import json
import os
import pty
import subprocess
import sys
import time

import openai
import pytest
from conftest import BINARY, FIXTURES, ROOT, WEATHER, eventually, needs_nats, words
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

TRANSCRIPTION = "conversation.item.input_audio_transcription."
BASE = "model.name=openai/whisper-base"


def weather(rate=24000, encoding="s16le", pause=1):
    command = ["ffmpeg", "-v", "error", "-i", FIXTURES / "weather.wav", "-af", f"apad=pad_dur={pause + 0.001}"]
    return subprocess.check_output([*command, "-ar", str(rate), "-f", encoding, "-"])


def client(gateway):
    sockets = gateway.url.replace("http", "ws") + "/v1"
    return openai.OpenAI(base_url=gateway.url + "/v1", websocket_base_url=sockets, api_key="any", max_retries=0)


def append(connection, audio):
    for at in range(0, len(audio), 4801):
        connection.input_audio_buffer.append(audio=base64.b64encode(audio[at : at + 4801]).decode())


def until(connection, ending, count=1):
    events = []
    while sum(event.type.endswith(ending) for event in events) < count:
        events.append(connection.recv())
        assert events[-1].type != "error" or ending == "error", events[-1]
    return events


def transcripts(events):
    return [words(event.transcript) for event in events if event.type == TRANSCRIPTION + "completed"]


def update(connection, **settings):
    connection.session.update(session={"type": "transcription", "audio": {"input": settings}})


def test_a_file_streams_as_its_chunks_finish_and_a_refusal_keeps_its_status(pool, tmp_path):
    pool.worker(BASE)
    create = client(pool.gateway()).audio.transcriptions.create
    loop = ["ffmpeg", "-v", "error", "-i", FIXTURES / "weather.wav", "-af", "apad=pad_dur=3,aloop=2:1e6"]
    subprocess.run([*loop, tmp_path / "three.wav"], check=True)
    *deltas, done = create(
        model="whisper-1", file=tmp_path / "three.wav", stream=True, extra_body={"chunk_length_s": 5}
    )
    assert [event.type for event in deltas] == ["transcript.text.delta"] * 3 and done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text and words(done.text) == " ".join([WEATHER] * 3)
    with pytest.raises(openai.BadRequestError, match="not audio"):
        create(model="whisper-1", file=("a.wav", b"plain text"), stream=True)
    with pytest.raises(openai.BadRequestError, match="response_format"):
        create(model="whisper-1", file=FIXTURES / "weather.wav", stream=True, response_format="srt")


@needs_nats
def test_realtime_finds_turns_and_outlives_its_worker(pool):
    first, gateway = pool.worker(BASE), pool.gateway()
    with client(gateway).realtime.connect(model="gpt-4o-transcribe", extra_query={"intent": "transcription"}) as call:
        assert call.recv().session.audio.input.turn_detection.silence_duration_ms == 500
        update(call, transcription={"language": "en"})
        assert call.recv().session.audio.input.transcription.language == "en"
        audio = weather()
        append(call, audio + audio[:50_001])
        events = until(call, "completed")
        first.child.kill()
        pool.worker(BASE)
        append(call, audio[50_001:] + audio)
        events += until(call, "completed", 2)
        assert transcripts(events) == [WEATHER] * 3
        for event in events:
            TypeAdapter(RealtimeServerEvent).validate_python(event.to_dict())
        committed = [event for event in events if event.type.endswith("committed")]
        assert [event.previous_item_id for event in committed] == [None, *(event.item_id for event in committed[:2])]
        for turn, item in enumerate(event.item_id for event in committed):
            own = [event for event in events if item in (getattr(event, "item_id", None) or event.item.id)]
            deltas = "".join(event.delta for event in own if event.type.endswith("delta"))
            assert own[0].type.endswith("started") and deltas == own[-1].transcript
            own = [event for event in own if not event.type.endswith("delta")]
            kinds = [event.type.rsplit(".", 1)[1] for event in own]
            assert kinds == ["speech_started", "speech_stopped", "committed", "added", "completed"]
            length_ms = len(audio) / 48
            assert abs(own[0].audio_start_ms - turn * length_ms) < 400
            assert abs(own[1].audio_end_ms - (turn + 1) * length_ms + 1000) < 400
        append(call, weather(pause=0))
        until(call, "speech_started")
        gateway.child.terminate()
        assert transcripts(call) == [WEATHER]


def test_realtime_takes_commits_clears_and_new_settings_and_survives_wrong_events(pool):
    worker = pool.worker(BASE, "live.idle_s=1")
    with client(pool.gateway()).realtime.connect(model="whisper-1") as call:
        for wrong, field in [
            ({"transcription": {"language": "klingon"}}, "klingon"),
            ({"format": {"type": "x"}}, "PCM"),
        ]:
            update(call, **wrong)
            assert field in until(call, "error")[-1].error.message
        call.send({"type": "response.create", "event_id": "mine"})
        assert until(call, "error")[-1].error.event_id == "mine"
        update(call, turn_detection=None)
        call.input_audio_buffer.commit()
        assert until(call, "error")[-1].error.code == "input_audio_buffer_commit_empty"
        for audio, finish in [(weather(), "clear"), (weather() * 2, "commit"), (bytes(9600), "commit")]:
            append(call, audio)
            getattr(call.input_audio_buffer, finish)()
        events = until(call, "completed", 2)
        assert transcripts(events) == [f"{WEATHER} {WEATHER}", ""]
        assert events[0].type.endswith("cleared") and not any("speech" in event.type for event in events)
        eventually(lambda: worker.metric("live_streams") == 0)
        append(call, weather(pause=0))
        call.input_audio_buffer.commit()
        update(call, format={"type": "audio/pcmu"})
        append(call, weather(8000, "mulaw", 0))
        call.input_audio_buffer.commit()
        assert transcripts(until(call, "completed", 2)) == [WEATHER] * 2


def test_deltas_come_before_the_commit_and_the_live_models_detect_no_turns(pool):
    pool.worker(BASE)
    with client(pool.gateway()).realtime.connect(model="whisper-1") as call:
        update(call, transcription={"language": "de"})
        update(call, transcription={"model": "gpt-live-transcribe", "languages": ["en", "fr"]})
        settings = until(call, "updated", 2)[-1].session.audio.input
        assert settings.turn_detection is None and settings.transcription.language is None
        audio = weather(pause=0)
        for at in range(0, len(audio), 4800):
            append(call, audio[at : at + 4800])
            time.sleep(0.2)
        events = until(call, "delta")
        assert "morning" not in events[-1].delta
        call.input_audio_buffer.commit()
        events += until(call, "completed")
        done = events[-1]
        assert "".join(event.delta for event in events if event.type.endswith("delta")) == done.transcript
        assert (
            words(done.transcript) == WEATHER and done.item_id == events[0].item_id and done.languages[0].code == "en"
        )


def test_the_beta_protocol_a_key_as_a_subprotocol_and_a_full_pool(pool):
    worker = pool.worker(BASE, "live.max_streams=1")
    gateway = pool.gateway("gateway.key=any")
    url = gateway.url.replace("http", "ws") + "/v1/realtime?intent=transcription"
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, subprotocols=["realtime", "openai-insecure-api-key.wrong"])
    with client(gateway).beta.realtime.connect(model="whisper-1") as call:
        assert call.recv().type == "transcription_session.created"
        call.transcription_session.update(session={"input_audio_format": "g711_alaw"})
        assert call.recv().session.input_audio_format == "g711_alaw"
        append(call, weather(8000, "alaw"))
        events = until(call, "completed")
        assert transcripts(events) == [WEATHER] and "conversation.item.created" in [event.type for event in events]
        with connect(url, subprotocols=["realtime", "openai-insecure-api-key.any"]) as second:
            assert second.subprotocol == "realtime" and json.loads(second.recv())["type"] == "session.created"
            second.send(json.dumps({"type": "input_audio_buffer.append", "audio": "AAAA"}))
            assert json.loads(second.recv())["error"]["code"] == "busy"
            with pytest.raises(ConnectionClosed, match="1013"):
                second.recv()
    eventually(lambda: worker.metric('live_ended_total{outcome="ok"}') == 1)


@needs_nats
def test_the_example_resumes(pool):
    worker, pipe, audio = pool.worker(BASE), subprocess.PIPE, weather(16000)
    command, environment = [sys.executable, ROOT / "examples/python/listen.py"], os.environ | {"NATS_URL": pool.url}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=environment) as example:
        example.stdin.write(audio + audio[:40_000])
        assert words(example.stdout.readline().decode()) == WEATHER
        worker.child.kill()
        pool.worker(BASE)
        text, errors = example.communicate(audio[40_000:] + audio, timeout=120)
    assert [words(line) for line in text.decode().splitlines()] == [WEATHER] * 2 and b"resuming" in errors


@needs_nats
def test_listen_rewrites_partials_in_a_terminal_and_writes_only_finals_to_a_pipe(pool):
    pool.worker(BASE)
    command, audio = [BINARY, "listen", "--nats-url", pool.url], weather(16000)

    def piped(data, *flags):
        return subprocess.run([*command, *flags], input=data, capture_output=True, timeout=120, check=False)

    files = [(FIXTURES / f"weather.{kind}").read_bytes() for kind in ("wav", "mp3", "opus")]
    for done in [
        *map(piped, [audio, *files, files[1][200:]]),
        piped(weather(8000, "mulaw"), "--encoding=mulaw", "--sampling-rate=8000"),
    ]:
        assert done.returncode == 0 and [words(line) for line in done.stdout.decode().splitlines()] == [WEATHER], done
    for data, cause in [(b"", b"no audio"), (b"#EXTM3U\nhttp://localhost/a\n", b"cannot read")]:
        assert piped(data).returncode == 1 and cause in piped(data).stderr

    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal, bufsize=0) as listening:
        listening.stdin.write(audio[:48_000])
        shown = b""
        while b"weather" not in shown:
            shown += os.read(screen, 4096)
        assert b"\n" not in shown
        listening.stdin.write(audio[48_000:])
        while b"\n" not in shown:
            shown += os.read(screen, 4096)
        listening.terminate()
        assert listening.wait(120) == 0
    assert words(shown.decode().split("\r\n")[0].rsplit("\x1b[2K", 1)[1]) == WEATHER
