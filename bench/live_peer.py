"""whisper_streaming's method on faster-whisper: decode the growing buffer each second, and keep the words that two
passes agree on.

It is spared some work. Callers share one model, which decodes greedily. It is told where utterances are, and so
runs no voice detector and no pass over silence.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from calls import Call, Heard, Utterance
from peers import CORES, RATE, faster_whisper_model

PAUSE_S = 0.5
CHUNK_S = 1.0
LONGEST_BUFFER_S = 15.0


def hear_utterance(engine: Any, call: Call, utterance: Utterance, language: str, began: float, heard: Heard) -> None:
    start, fed, kept_until, closed = utterance.start, utterance.start, utterance.start, utterance.end + PAUSE_S
    kept: list[str] = []
    unsure: list[str] = []
    while fed < closed:
        time.sleep(max(0.0, began + min(fed + CHUNK_S, closed) - time.monotonic()))
        fed = min(time.monotonic() - began, closed)
        audio = call.audio[int(start * RATE) : int(fed * RATE)]
        segments, _ = engine.transcribe(audio, language=language, beam_size=1, temperature=0, word_timestamps=True)
        timed = [(start + word.start, start + word.end, word.word) for each in segments for word in each.words]
        new = [word for word in timed if (word[0] + word[1]) / 2 > kept_until]
        agreed = len(new) if fed == closed else len(os.path.commonprefix([unsure, [word[2] for word in new]]))
        kept += [word[2] for word in new[:agreed]]
        kept_until, unsure = new[agreed - 1][1] if agreed else kept_until, [word[2] for word in new[agreed:]]
        start = kept_until if fed - start > LONGEST_BUFFER_S else start
        heard.partials.append(time.monotonic() - began)
    heard.finals.append((heard.partials.pop(), utterance.start, utterance.end, "".join(kept)))


def play(model: str, calls: list[Call], language: str) -> list[Heard]:
    workers = min(len(calls), CORES)
    engine = faster_whisper_model(model, workers, CORES // workers, gpu=False)
    list(engine.transcribe(calls[0].audio[: 10 * RATE], language=language)[0])
    began = time.monotonic()

    def hear(call: Call) -> Heard:
        heard = Heard()
        for utterance in call.utterances:
            hear_utterance(engine, call, utterance, language, began, heard)
        return heard

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(hear, calls))
