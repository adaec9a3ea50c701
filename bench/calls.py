"""Calls that are made of clips: making them, playing them in real time, and what is measured of that."""

import asyncio
import json
import random
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from typing import Any

import numpy
from clips import Clip, word_error_rate
from peers import RATE, samples
from pool import Worker

GAP_S = 1.0
"""The silence between clips."""
FRAME_S = 0.1


@dataclass(frozen=True)
class Utterance:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Call:
    audio: Any
    utterances: list[Utterance]


@dataclass
class Heard:
    """Times are on the call's clock."""

    finals: list[tuple[float, float, float, str]] = field(default_factory=list)
    """When each came, where its speech starts and ends, and its text."""
    partials: list[float] = field(default_factory=list)
    refused: bool = False


def trimmed(clip: Clip) -> Any:
    """From the first to the last 20 ms within 30 dB of the loudest."""
    audio, hop = samples(clip.path), RATE // 50
    power = (audio[: len(audio) // hop * hop].reshape(-1, hop) ** 2).mean(axis=1)
    loud = numpy.flatnonzero(power > power.max() / 1000)
    return audio[loud[0] * hop : (loud[-1] + 1) * hop]


def call(clips: list[Clip], seconds: float, seed: int) -> Call:
    """Clips in a random order, after a random wait, until there are so many seconds."""
    chance = random.Random(seed)
    parts, utterances = [numpy.zeros(chance.randrange(RATE // 2, 5 * RATE), numpy.float32)], []
    while (start := sum(map(len, parts)) / RATE) < seconds:
        clip = chance.choice(clips)
        parts += [trimmed(clip), numpy.zeros(int(GAP_S * RATE), numpy.float32)]
        utterances.append(Utterance(start, start + len(parts[-2]) / RATE, clip.text))
    return Call(numpy.concatenate(parts), utterances)


def pcm(audio: Any) -> bytes:
    return bytes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())


def listen(pool: Worker, language: str, partials: bool) -> list[str]:
    flags = [*([f"--language={language}"] if language else []), *([] if partials else ["--no-partials"])]
    return [*pool.command, "listen", "--json", "--encoding=s16le", *flags]


async def play(command: list[str], played: Call, began: float) -> Heard:
    pipe = subprocess.PIPE
    caller = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        return await converse(caller, played, began)
    finally:
        # The run may have been cut short.
        if caller.returncode is None:
            caller.kill()
            await caller.communicate()


async def converse(caller: asyncio.subprocess.Process, played: Call, began: float) -> Heard:
    heard = Heard()
    assert caller.stdin and caller.stdout and caller.stderr

    async def speak(microphone: asyncio.StreamWriter) -> None:
        audio, size = pcm(played.audio), int(FRAME_S * RATE) * 2
        for at in range(0, len(audio), size):
            await asyncio.sleep(began + (at + size) / 2 / RATE - time.monotonic())
            microphone.write(audio[at : at + size])
        microphone.close()

    speaking = asyncio.create_task(speak(caller.stdin))
    stopped = 0.0
    async for line in caller.stdout:
        event, now = json.loads(line), time.monotonic() - began
        if event["type"] == "speech_stopped":
            stopped = event["at"]
        elif event["type"] == "final":
            # A final's own end includes some of the pause.
            end = min(stopped, event["end"]) if stopped > event["start"] else event["end"]
            heard.finals.append((now, event["start"], end, event["text"]))
        elif event["type"] == "partial":
            heard.partials.append(now)
    speaking.cancel()
    if await caller.wait():
        failure = (await caller.stderr.read()).decode()
        if "busy" not in failure:
            raise RuntimeError(failure)
        heard.refused = True
    return heard


async def play_all(command: list[str], calls: list[Call]) -> list[Heard]:
    began = time.monotonic() + 1
    return await asyncio.gather(*(play(command, played, began) for played in calls))


def quantile(values: list[float], share: float) -> float:
    return sorted(values)[int(len(values) * share)] if values else float("nan")


def summary(calls: list[Call], heard: list[Heard], seconds: float) -> dict[str, float]:
    """Lags count only while all callers are talking, which is for `seconds`."""
    lags, firsts, gaps, references, texts = [], [], [], [], []
    for played, got in zip(calls, heard, strict=True):
        if got.refused:
            continue
        references.append(" ".join(utterance.text for utterance in played.utterances))
        texts.append(" ".join(text for *_, text in got.finals))
        for utterance in (utterance for utterance in played.utterances if utterance.end <= seconds):
            own = [final for final in got.finals if utterance.start - GAP_S / 2 <= final[1] < utterance.end]
            lags += [came - min(end, utterance.end) for came, _, end, _ in own] or [float("inf")]
            news = sorted(came for came in got.partials + [final[0] for final in own] if utterance.start < came)
            firsts += [came - utterance.start for came in news[:1]]
            shown = [utterance.start, *(came for came in news if came < utterance.end), utterance.end]
            gaps += numpy.diff(shown).tolist()
    return {
        "streams": len(references),
        "refused": len(calls) - len(references),
        "finals": len(lags),
        "lag_median_s": quantile(lags, 0.5),
        "lag_95_s": quantile(lags, 0.95),
        "first_text_median_s": statistics.median(firsts or [float("nan")]),
        "text_gap_95_s": quantile(gaps, 0.95),
        "word_errors": word_error_rate(references, texts),
    }
