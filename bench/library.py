"""Measures the Python package beside a worker and faster-whisper, and its memory and threads over many calls.

    python bench/library.py MANIFEST [--only throughput|peer|leaks]

Install the wheel first. It needs nats-server on the PATH.
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import whisperq
from clips import Clip, read_manifest, spread, word_error_rate
from peers import duration, faster_whisper_model
from pool import nats_server, voice_model, worker
from scoring import normalised

SETTINGS = dict([voice_model().split("=", 1)])


def timed(work: Callable[[], list[str]], clips: list[Clip]) -> tuple[float, list[str]]:
    """Gives audio seconds a second, and the texts."""
    began = time.monotonic()
    texts = work()
    took = time.monotonic() - began
    return sum(map(duration, clips)) / took, texts


def throughput(binary: Path, clips: list[Clip], rounds: int) -> None:
    stt = whisperq.Transcriber(settings=SETTINGS)
    paths = [clip.path for clip in clips]
    with nats_server() as url, worker(binary, url, [voice_model()]) as pool, ThreadPoolExecutor(8) as threads:
        ways: dict[str, Callable[[], list[str]]] = {
            "transcribe_many": lambda: [str(result) for result in stt.transcribe_many(paths)],
            "eight threads": lambda: list(threads.map(lambda path: stt.transcribe(path).text, paths)),
        }
        ways["transcribe_many"]()
        undetected = [Clip(clip.path, "", clip.text) for clip in clips]
        rows = []
        for _ in range(rounds):
            rows.append(
                [pool.replay(undetected, 32, []).audio_s_per_s, *(timed(way, clips)[0] for way in ways.values())]
            )
    for name, column in zip(["a worker", *ways], zip(*rows, strict=True), strict=True):
        share = statistics.median(own / row[0] for own, row in zip(column, rows, strict=True))
        print(f"{name}: {statistics.median(column):.1f} audio s/s, {share:.3f} of a worker's")


def peer(clips: list[Clip]) -> None:
    """A loop over the files, with each library's defaults but for faster-whisper's 8-bit weights."""
    stt = whisperq.Transcriber(settings=SETTINGS)
    model = faster_whisper_model("openai/whisper-small", 1, len(os.sched_getaffinity(0)), gpu=False)
    ways: dict[str, Callable[[str], str]] = {
        "whisperq": lambda path: stt.transcribe(path).text,
        "faster-whisper": lambda path: "".join(segment.text for segment in model.transcribe(path)[0]),
    }
    for name, hear in ways.items():
        hear(str(clips[0].path))
        speed, texts = timed(lambda: [hear(str(clip.path)) for clip in clips], clips)  # noqa: B023
        pairs = [
            (normalised(clip.text, clip.language), normalised(text, clip.language))
            for clip, text in zip(clips, texts, strict=True)
        ]
        errors = word_error_rate([pair[0] for pair in pairs], [pair[1] for pair in pairs], str.split)
        print(f"{name}: {speed:.1f} audio s/s, {errors:.2f}% word errors")


def leaks(clips: list[Clip]) -> None:
    def report(name: str) -> None:
        threads, kilobytes = (
            re.findall(it + r":\s*(\d+)", Path("/proc/self/status").read_text())[0] for it in ("Threads", "VmRSS")
        )
        print(f"{name}: {int(kilobytes) // 1000} MB, {threads} threads", flush=True)

    shortest = sorted(clips, key=duration)[:10]
    with whisperq.Transcriber(settings=SETTINGS) as stt:
        for call in range(1, 1001):
            stt.transcribe(shortest[call % 10].path)
            if call in (100, 500, 1000):
                report(f"{call} calls")
    for made in range(1, 101):
        whisperq.Transcriber("openai/whisper-tiny", settings=SETTINGS).transcribe(shortest[0].path)
        if made in (10, 50, 100):
            report(f"{made} made and dropped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("target/release/whisperq"))
    parser.add_argument("--only", choices=["throughput", "peer", "leaks"], action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-clips", type=int, default=30)
    options = parser.parse_args()
    clips = read_manifest(options.manifest)
    parts: dict[str, Callable[[], None]] = {
        "throughput": lambda: throughput(options.binary, clips, options.rounds),
        "peer": lambda: peer(spread(clips, options.peer_clips)),
        "leaks": lambda: leaks(clips),
    }
    for name in options.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
