#!/usr/bin/env python3
"""Measures whisperq on long recordings: beside its peers, as they grow, and beside short clips.

Needs nats-server, ffmpeg and the peers (bench/requirements.txt).
"""

import argparse
import difflib
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peers
import pool
from clips import Clip, read_manifest, word_error_rate, words

Timed = list[tuple[str, float, float]]


def transcribe(worker: pool.Worker, path: Path, *flags: str) -> Any:
    command = [*worker.command, "transcribe", "--format=json", *flags, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@contextmanager
def worker(options: argparse.Namespace) -> Iterator[pool.Worker]:
    settings = [f"model.name={options.model}", pool.voice_model()]
    with pool.nats_server() as url, pool.worker(options.binary, url, settings) as started:
        yield started


@contextmanager
def looped(clips: list[Clip], minutes: int) -> Iterator[Path]:
    """The clips over and over, as one FLAC file."""
    audio = b"".join(peers.samples(clip.path).tobytes() for clip in clips)
    with tempfile.NamedTemporaryFile() as once, tempfile.NamedTemporaryFile() as file:
        Path(once.name).write_bytes(audio)
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-y",
            "-stream_loop",
            "-1",
            "-f",
            "f32le",
            "-ar",
            str(peers.RATE),
            "-i",
            once.name,
        ]
        subprocess.run([*command, "-t", str(60 * minutes), "-sample_fmt", "s16", "-f", "flac", file.name], check=True)
        yield Path(file.name)


def beside_peers(options: argparse.Namespace, clips: list[Clip]) -> None:
    """Each gets one file at a time, and all the cores."""
    from faster_whisper import BatchedInferencePipeline

    sequential = peers.faster_whisper_model(options.model, 1, peers.CORES, False)
    batched = BatchedInferencePipeline(sequential)
    openvino = peers.openvino_pipeline(options.model, 1, peers.CORES)
    times: list[Timed] = []

    def faster(engine: Any, clip: Clip, **more: Any) -> str:
        segments = list(engine.transcribe(peers.samples(clip.path), language=clip.language, beam_size=1, **more)[0])
        if more.get("word_timestamps"):
            times.append([(word.word, word.start, word.end) for segment in segments for word in segment.words])
        return "".join(segment.text for segment in segments)

    def generate(clip: Clip) -> str:
        settings = {"language": f"<|{clip.language}|>", "task": "transcribe", "return_timestamps": True}
        return str(openvino.generate(peers.samples(clip.path), **settings).texts[0])

    seconds = sum(len(peers.samples(clip.path)) for clip in clips) / peers.RATE
    with worker(options) as own:
        contenders: dict[str, Callable[[Clip], str]] = {
            "whisperq": lambda clip: str(transcribe(own, clip.path, f"--language={clip.language}")["text"]),
            "faster-whisper, batched": lambda clip: faster(batched, clip, batch_size=8),
            "OpenVINO GenAI": generate,
            "faster-whisper, sequential": lambda clip: faster(sequential, clip),
        }
        for name, hear in list(contenders.items()) * options.runs:
            began = time.perf_counter()
            texts = list(map(hear, clips))
            speed = seconds / (time.perf_counter() - began)
            print(
                f"{name}: {speed:.1f} audio s/s, {word_error_rate([clip.text for clip in clips], texts):.2f}% word errors"
            )

        differences = []
        for clip in clips:
            faster(sequential, clip, word_timestamps=True)
            reply = transcribe(own, clip.path, f"--language={clip.language}", "--words")
            ours = [(word["word"], word["start"], word["end"]) for word in reply["words"]]
            moments = [0, *(moment for word in ours for moment in word[1:]), reply["duration"]]
            if moments != sorted(moments):
                raise SystemExit(f"the word times of {clip.path} are out of order or outside the audio")
            differences += time_differences(ours, times[-1])
        p90 = statistics.quantiles(differences, n=10)[-1]
        print(
            f"word times: {len(differences)} differ by {statistics.median(differences):.0f} ms at the median, {p90:.0f} at p90"
        )


def time_differences(first: Timed, second: Timed) -> list[float]:
    """In milliseconds, for the starts and ends of the words that both have."""
    a, b = ([" ".join(words(word)) for word, _, _ in timed] for timed in (first, second))
    blocks = difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    pairs = [(first[block.a + at], second[block.b + at]) for block in blocks for at in range(block.size)]
    return [1000 * abs(gap) for ours, theirs in pairs for gap in (ours[1] - theirs[1], ours[2] - theirs[2])]


def growth(options: argparse.Namespace, clips: list[Clip]) -> None:
    for minutes in (24, 240):
        with looped(clips, minutes) as path, worker(options) as own:
            began = time.perf_counter()
            count = len(words(transcribe(own, path)["text"]))
            print(
                f"{minutes} minutes: {time.perf_counter() - began:.0f} s, {own.peak_megabytes():.0f} MB, {count} words"
            )


def beside_short_clips(options: argparse.Namespace, clips: list[Clip]) -> None:
    short = read_manifest(options.short)[:: options.every]

    def latency(own: pool.Worker, pause: float) -> float:
        """The median in milliseconds, one clip at a time."""
        took = []
        for clip in short:
            time.sleep(random.uniform(0, 2 * pause))
            began = time.perf_counter()
            transcribe(own, clip.path)
            took.append(1000 * (time.perf_counter() - began))
        return statistics.median(took)

    with looped(clips, 60) as path, worker(options) as own, ThreadPoolExecutor() as threads:
        idle = latency(own, 0)
        hour = threads.submit(transcribe, own, path)
        time.sleep(5)
        apart, close = latency(own, 0.5), latency(own, 0)
        if hour.done():
            raise SystemExit("the long file ended too soon; raise --every")
        print(
            f"{len(short)} short clips: {idle:.0f} ms alone; beside an hour {apart:.0f} ms spaced out, {close:.0f} ms back to back"
        )


def against_clips(options: argparse.Namespace, clips: list[Clip]) -> None:
    """The short clips as one recording of an hour, between two passes of them with 32 in flight."""
    short, flags = read_manifest(options.short), ["--timestamps", "--detect"]
    with looped(short, 60) as path, worker(options) as own:
        before, hour, after = (
            own.replay(each, 32, flags).audio_s_per_s for each in (short, [Clip(path, "", "")], short)
        )
    print(
        f"an hour: {hour:.1f} audio s/s; its clips {before:.1f} and {after:.1f}; {200 * hour / (before + after):.0f}%"
    )


def main() -> None:
    parts = {"peers": beside_peers, "growth": growth, "short-clips": beside_short_clips, "hour": against_clips}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("long", type=Path, help="a manifest of long recordings")
    parser.add_argument("short", type=Path, help="a manifest of short clips")
    parser.add_argument("--every", type=int, default=4, help="use one short clip in this many")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=1, help="turns beside the peers")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    options = parser.parse_args()
    for name in options.only:
        parts[name](options, read_manifest(options.long))


if __name__ == "__main__":
    main()
