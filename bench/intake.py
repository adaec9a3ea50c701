#!/usr/bin/env python3
"""Measures the audio seconds that a CPU second takes from a compressed file to windows, beside the latest release and ffmpeg.

A worker transcribes the file with whisper-tiny, and the time of all its threads but the engine's is counted. So the figure
covers decoding, resampling, mixing, voice detection and cutting. ffmpeg only decodes and resamples. Needs nats-server.
"""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peers
import pool
from clips import Clip

FORMATS = {
    "MP3, 44.1 kHz stereo": ("mp3", "-ar 44100 -ac 2 -b:a 128k"),
    "MP3, 44.1 kHz mono": ("mp3", "-ar 44100 -ac 1 -b:a 64k"),
    "AAC, 44.1 kHz stereo": ("m4a", "-ar 44100 -ac 2 -b:a 128k"),
    "Opus, mono": ("opus", "-ac 1 -b:a 32k"),
}


def cpu_seconds(stat: Path) -> float:
    user, system = stat.read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def outside_the_engine(worker: pool.Worker) -> float:
    process = Path(f"/proc/{worker.pid}")
    engine = [task for task in (process / "task").iterdir() if name_of(task).startswith(("kernels", "inference"))]
    return cpu_seconds(process / "stat") - sum(cpu_seconds(task / "stat") for task in engine)


def name_of(task: Path) -> str:
    try:
        return (task / "comm").read_text()
    except OSError:
        return ""


def in_worker(worker: pool.Worker, path: Path) -> float:
    before = outside_the_engine(worker)
    worker.report([Clip(path, "en", "")], 1, [])
    return outside_the_engine(worker) - before


def in_ffmpeg(path: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(["ffmpeg", "-v", "error", "-i", path, "-ac", "1", "-ar", "16000", "-f", "null", "-"], check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="some minutes of English")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    parser.add_argument("--released", type=Path, help="default: the latest release, built here")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    seconds = len(peers.samples(options.recording)) / peers.RATE
    settings = ["model.name=openai/whisper-tiny", pool.voice_model()]
    with ExitStack() as stack:
        url, folder = stack.enter_context(pool.nats_server()), stack.enter_context(tempfile.TemporaryDirectory())
        contenders: list[Callable[[Path], float]] = [
            partial(in_worker, stack.enter_context(pool.worker(binary, url, settings)))
            for binary in (options.binary, options.released or pool.released_binary())
        ]
        print("| Audio seconds a CPU second | whisperq | The release | ffmpeg |\n" + "| --- " * 4 + "|")
        for name, (suffix, flags) in FORMATS.items():
            path = Path(folder, f"audio.{suffix}")
            subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", options.recording, *flags.split(), path], check=True)
            turns = [[measure(path) for measure in [*contenders, in_ffmpeg]] for _ in range(options.runs)]
            rates = (f"{seconds / statistics.median(times):.0f}" for times in zip(*turns, strict=True))
            print(f"| {name} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
