"""The recipes for voice agents, with the real packages. `scripts/check-agents` installs those and runs this."""

import os
import socket
import subprocess

from conftest import ROOT, WEATHER, words
from test_live import BASE, weather
from test_recipes import recipe

PIPECAT = """
import asyncio, sys
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import InputAudioRawFrame, InterimTranscriptionFrame, TranscriptionFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.tests.utils import SleepFrame, run_test

async def main(audio):
    frames = [SleepFrame(1)]
    for at in range(0, len(audio), 3200):
        frames += [InputAudioRawFrame(audio[at : at + 3200], 16000, 1), SleepFrame(0.15)]
    pipeline = Pipeline([VADProcessor(vad_analyzer=SileroVADAnalyzer()), stt])
    heard, _ = await run_test(pipeline, frames_to_send=[*frames, SleepFrame(3)])
    assert any(isinstance(frame, InterimTranscriptionFrame) for frame in heard)
    print(*(frame.text for frame in heard if isinstance(frame, TranscriptionFrame)))

asyncio.run(main(sys.stdin.buffer.read()))
"""
LIVEKIT = """
import asyncio, sys
from livekit import rtc
from livekit.agents.stt import SpeechEventType
from livekit.agents.utils import http_context

async def main(audio):
    async with http_context.open():
        stream, kinds = stt.stream(), set()
        for at in range(0, len(audio) - 3200, 3200):
            stream.push_frame(rtc.AudioFrame(audio[at : at + 3200], 16000, 1, 1600))
            await asyncio.sleep(0.15)
        async for event in stream:
            kinds.add(event.type)
            if event.type == SpeechEventType.FINAL_TRANSCRIPT:
                assert SpeechEventType.INTERIM_TRANSCRIPT in kinds
                print(event.alternatives[0].text)
                return await stream.aclose()

asyncio.run(main(sys.stdin.buffer.read()))
"""
WYOMING = """
import asyncio, sys
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info

async def main(audio):
    async with AsyncTcpClient("127.0.0.1", int(sys.argv[1])) as client:
        await client.write_event(Describe().event())
        assert "en" in Info.from_event(await client.read_event()).asr[0].models[0].languages
        for event in (Transcribe(language="en"), AudioStart(16000, 2, 1), AudioChunk(16000, 2, 1, audio), AudioStop()):
            await client.write_event(event.event())
        while not Transcript.is_type((event := await client.read_event()).type):
            pass
        print(Transcript.from_event(event).text)

asyncio.run(main(sys.stdin.buffer.read()))
"""


def heard(environment, *arguments):
    python = ROOT / "target/agents" / environment / "bin/python"
    return words(
        subprocess.check_output([python, "-c", *arguments], input=weather(16000, pause=2), timeout=120).decode()
    )


def test_the_recipes(pool):
    pool.worker(BASE)
    address = pool.gateway().url.removeprefix("http://")
    pipecat, livekit, bridge = (
        code.replace("127.0.0.1:8000", address) for _, code in recipe("Voice agents and Home Assistant")
    )
    assert heard("pipecat", pipecat + PIPECAT) == WEATHER
    assert heard("livekit", livekit + LIVEKIT) == WEATHER
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    path = {"PATH": f"{ROOT}/target/agents/wyoming/bin:{os.environ['PATH']}"}
    pool.spawn(["bash", "-c", "exec " + bridge.replace("0.0.0.0:10300", "127.0.0.1:" + port)], path).logs(
        "Starting server"
    )
    assert heard("wyoming", WYOMING, port) == WEATHER
