"""Speakers through OpenAI's client."""

import base64
import json
import subprocess

import openai
import pytest
from conftest import BINARY, FIXTURES, needs_nats, words

DIALOGUE = ("dialogue.opus", (FIXTURES / "speakers/dialogue.opus").read_bytes())
MODEL = "gpt-4o-transcribe-diarize"


def data_url(person):
    return "data:audio/ogg;base64," + base64.b64encode((FIXTURES / f"speakers/{person}.opus").read_bytes()).decode()


def runs(speakers):
    return [speaker for at, speaker in enumerate(speakers) if at == 0 or speaker != speakers[at - 1]]


def test_diarized_json_its_events_and_known_speakers(pool):
    pool.worker()
    client = openai.OpenAI(base_url=pool.gateway().url + "/v1", api_key="any", max_retries=0)
    asked = {"model": MODEL, "file": DIALOGUE, "response_format": "diarized_json", "chunking_strategy": "auto"}
    raw = client.audio.transcriptions.with_raw_response.create(**asked)
    reply = openai.types.audio.TranscriptionDiarized.model_validate_json(raw.text)
    assert "whisperq-warning" not in raw.headers and client.models.retrieve(MODEL).id == MODEL
    assert runs([segment.speaker for segment in reply.segments]) == ["A", "B", "A", "B"]
    assert " ".join(segment.text for segment in reply.segments) == reply.text

    known = {"known_speaker_names": ["john", "cori"], "known_speaker_references": [data_url("john"), data_url("cori")]}
    events = list(client.audio.transcriptions.create(**asked, **known, stream=True))
    segments = [event for event in events if event.type == "transcript.text.segment"]
    assert runs([segment.speaker for segment in segments]) == ["A", "john", "A", "john"]
    deltas = "".join(event.delta for event in events if event.type == "transcript.text.delta")
    assert deltas == events[-1].text and words(deltas) == words(reply.text)

    # Samples that do not fit a message.
    decode = ["ffmpeg", "-v", "error", "-i", FIXTURES / "speakers/john.opus", "-ar", "48000", "-f", "f32le", "-"]
    samples = {"pcm": base64.b64encode(subprocess.check_output(decode)).decode(), "encoding": "f32le"}
    listed = json.dumps([{"name": "john", "audio": samples | {"sampling_rate": 48000}}])
    named = client.audio.transcriptions.create(**asked, extra_body={"known_speakers": listed})
    assert len(listed) > 400_000 and runs([segment.speaker for segment in named.segments]) == ["A", "john"] * 2

    text = client.audio.transcriptions.create(model=MODEL, file=DIALOGUE, response_format="text")
    assert [paragraph[:3] for paragraph in text.split("\n\n")] == ["A: ", "B: "] * 2
    for wrong, cause in [
        ({"known_speaker_names": ["john"]}, "one name for each"),
        ({"known_speaker_names": ["a"] * 17, "known_speaker_references": ["AAAA"] * 17}, "the limit is 16"),
        ({"extra_body": {"speakers": 33}}, "from 1 to 32"),
        ({"extra_body": {"known_speakers": '[{"name": "a", "audio": {"object": "b"}}]'}}, "cannot be an object"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            client.audio.transcriptions.create(**asked, **wrong)


@needs_nats
def test_listen_prints_speakers_and_no_voice_prints(pool):
    pool.worker()
    command = [BINARY, "listen", "--nats-url", pool.url, "--speakers", "--json"]
    events = [json.loads(line) for line in subprocess.check_output(command, input=DIALOGUE[1]).splitlines()]
    assert {event["speaker"] for event in events if event["type"] == "final"} == {"A", "B"}
    assert not any("speaker_state" in event for event in events)
