#!/usr/bin/env python3
"""Measures what is built on diarization: known speakers' names, live labels, and a recording of four hours.

SETs are as in speakers.py. Needs nats-server, ffmpeg and bench/requirements.txt.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
import wave
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import peers
import pool
import turns
from calls import pcm
from long import transcribe
from speakers import recordings, reference, wrong_words

BYTES_PER_S = 2 * peers.RATE
REFERENCE_S = 5


@contextmanager
def worker(binary: Path, url: str, *more: str) -> Iterator[pool.Worker]:
    with pool.worker(binary, url, [pool.voice_model(), pool.speaker_models(), *more]) as started:
        yield started


def byte_at(seconds: float) -> int:
    return 2 * round(seconds * peers.RATE)


def write(path: Path, audio: bytes, times: int = 1) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, peers.RATE, 0, "NONE", ""))
        for _ in range(times):
            file.writeframes(audio)
    return path


def known(binary: Path, url: str, files: list[Path], folder: Path) -> None:
    """Each person's longest turn is silenced and gives the reference. Absent people fill the request up to 16."""
    cases = []
    for number, path in enumerate(files):
        audio, right, clips = bytearray(pcm(peers.samples(path))), reference(path), {}
        for person in turns.speakers(right):
            *others, longest = sorted((it for it in right if it[2] == person), key=lambda it: it[1] - it[0])
            if others and longest[1] - longest[0] >= REFERENCE_S:
                start, end = byte_at(longest[0]), byte_at(longest[1])
                clips[person] = write(folder / f"{number}-{person}.wav", bytes(audio[start:][: byte_at(REFERENCE_S)]))
                audio[start:end] = bytes(end - start)
                right.remove(longest)
        cases.append((write(folder / f"{number}.wav", bytes(audio)), right, clips))
    everyone = {person: clip for _, _, clips in cases for person, clip in clips.items()}
    named, misnamed, strangers = [], [], random.Random(0)
    with worker(binary, url) as own:
        for path, right, clips in cases:
            absent = sorted(everyone.keys() - turns.speakers(right))
            absent = strangers.sample(absent, min(len(absent), 16 - len(clips)))
            given = clips | {person: everyone[person] for person in absent}
            reply = transcribe(own, path, *(f"--known-speaker={person}={clip}" for person, clip in given.items()))
            found = [(it["start"], it["end"], it["speaker"]) for it in reply["turns"]]
            named += [turns.pairing(right, found).get(person) == person for person in clips]
            misnamed += [person in turns.speakers(found) for person in absent]
    print(f"Present and named: {sum(named)} of {len(named)}. Absent and named: {sum(misnamed)} of {len(misnamed)}")


def listen(own: pool.Worker, audio: bytes, pace: float, *flags: str) -> list[tuple[float, Any]]:
    """The finals, each with the seconds from the start at which it came."""
    command = [*own.command[:3], "listen", "--json", "--no-partials", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        began, step = time.monotonic(), byte_at(0.05)

        def play() -> None:
            assert child.stdin
            with child.stdin as pipe:
                for at in range(0, len(audio), step):
                    time.sleep(max(0, began + (at + step) / BYTES_PER_S / pace - time.monotonic()))
                    pipe.write(audio[at : at + step])
                    pipe.flush()

        with ThreadPoolExecutor() as threads:
            threads.submit(play)
            events = [(time.monotonic() - began, json.loads(line)) for line in child.stdout or []]
    if child.returncode:
        raise RuntimeError("a stream failed")
    return [(came, event) for came, event in events if event["type"] == "final"]


def small_groups(files: list[Path]) -> dict[Path, bytes]:
    return {path: pcm(peers.samples(path)) for path in files if 2 <= len(turns.speakers(reference(path))) <= 4}


def live(binary: Path, url: str, files: list[Path], _: Path) -> None:
    """All streams play at once at twice their speed, and their worker is killed after 30 s of audio."""
    audios, room = small_groups(files), ["live.max_streams=64", "defaults.word_timestamps=true"]
    with worker(binary, url, *room) as first, ThreadPoolExecutor(len(audios)) as threads:
        streams = {path: threads.submit(listen, first, audio, 2, "--speakers") for path, audio in audios.items()}
        time.sleep(15)
        with worker(binary, url, *room, f"nats.prefix={first.prefix}"):
            first.child.kill()
            counts = []
            for path, stream in streams.items():
                words = [word | {"speaker": it["speaker"]} for _, it in stream.result() for word in it["words"]]
                found = [(word["start"], word["end"], word["speaker"]) for word in words]
                counts.append(wrong_words(reference(path), found, words))
                print(f"{path}: {counts[-1][0]} of {counts[-1][1]}")
    print(f"Words with the wrong speaker: {sum(it[0] for it in counts)} of {sum(it[1] for it in counts)}")


def lag(binary: Path, url: str, files: list[Path], _: Path) -> None:
    """The first 40 s of three streams, at once and in real time. Of an utterance's finals, the last counts."""
    audios = [audio[: byte_at(40)] for audio in small_groups(files).values() if len(audio) > byte_at(40)][:3]
    with worker(binary, url) as own, ThreadPoolExecutor() as threads:
        listen(own, audios[0][: byte_at(5)], 10, "--speakers")
        for flags in [], ["--speakers"]:
            lags = []
            for stream in [threads.submit(listen, own, audio, 1, *flags) for audio in audios]:
                pairs = pairwise(stream.result())
                lags += [came - final["end"] for (came, final), (later, _) in pairs if later - came > 0.05]
            print(f"Median lag {'with' if flags else 'without'} speakers: {statistics.median(lags):.2f} s")


def hours(binary: Path, url: str, files: list[Path], folder: Path) -> None:
    """The set's first 24 minutes, once and ten times over, each on a new worker."""
    audio = b"".join(pcm(peers.samples(path)) for path in files)[: byte_at(24 * 60 - 0.1)]
    for times in 1, 10:
        path = write(folder / "long.wav", audio, times)
        with worker(binary, url) as own:
            began = time.monotonic()
            count = len(transcribe(own, path, "--speakers")["speakers"])
            minutes, took = times * len(audio) / BYTES_PER_S / 60, time.monotonic() - began
            print(f"{minutes:.0f} minutes: {took:.1f} s, {own.peak_megabytes():.0f} MB, {count} speakers")


def main() -> None:
    cases = {case.__name__: case for case in (known, live, lag, hours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    options = parser.parse_args()
    files = [path for name in options.sets for path in recordings(name)]
    with pool.nats_server() as url, tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            cases[name](options.binary, url, files, Path(folder))


if __name__ == "__main__":
    main()
