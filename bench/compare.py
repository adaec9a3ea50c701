#!/usr/bin/env python3
"""Benchmarks whisperq beside its peers on the same cores, taking turns, and prints the medians.

Needs nats-server and ffmpeg. Peers that are not installed (bench/requirements.txt) are left out.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import peers
import pool
from clips import Clip, Run, read_manifest, spread, word_error_rate

Replay = Callable[[list[Clip]], Run]

# Settings and `whisperq bench` flags for each contender that is this project's own binary.
OWN: dict[str, tuple[list[str], list[str]]] = {
    "whisperq": ([], []),
    "default-request": ([], ["--timestamps", "--detect"]),
    "unfolded": (["engine.fold_padding=false"], []),
    "one-at-a-time": (["batch.max_size=1"], []),
    "avx2": (["engine.kernels=avx2"], []),
    "ggml": (["engine.kernels=ggml"], []),
    "whisper.cpp": (["engine.kind=whispercpp"], []),
}
MODULES = {"faster-whisper": "faster_whisper", "openvino": "openvino_genai", "transformers": "transformers"}


@dataclass
class Contender:
    name: str
    loaded: Replay
    alone: Replay
    note: Callable[[], str]
    runs: list[Run] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)


def own(name: str, options: argparse.Namespace, url: str, stack: ExitStack) -> Contender:
    settings, flags = OWN[name]
    common = [f"model.name={options.model}", "engine.kind=batched", f"engine.device={'gpu' if options.gpu else 'cpu'}"]
    worker = stack.enter_context(pool.worker(options.binary, url, [pool.voice_model(), *common, *settings]))
    return Contender(
        name,
        partial(worker.replay, concurrency=options.concurrency, flags=flags),
        partial(worker.replay, concurrency=1, flags=flags),
        lambda: f"peak memory {worker.peak_megabytes():.0f} MB",
    )


def peer(name: str, options: argparse.Namespace, trial: list[Clip]) -> Contender:
    """Tries each way of sharing out the cores on `trial`, and keeps the fastest."""
    setups: dict[str, Replay]
    if name == "transformers":
        setups = {
            f"batches of {n}": peers.transformers(options.model, n, options.gpu) for n in (1, options.concurrency)
        }
    else:
        cores = peers.CORES
        load = peers.faster_whisper if name == "faster-whisper" else peers.openvino
        setups = {
            f"{n} x {cores // n} threads": partial(peers.replay, load(options.model, n, cores // n, options.gpu))
            for n in range(1, cores + 1)
            if cores % n == 0
        }
    speeds = {}
    for label, replay in setups.items():
        replay(trial[:2])
        speeds[label] = replay(trial).audio_s_per_s
    print(f"{name}: {speeds}", file=sys.stderr)
    best = max(speeds, key=lambda label: speeds[label])
    return Contender(name, setups[best], next(iter(setups.values())), lambda: best)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="tab-separated, with the columns file, language and text")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    parser.add_argument("--gpu", action="store_true", help="needs a binary built with a GPU feature")
    parser.add_argument("--only", nargs="+", choices=[*OWN, *MODULES], help="the contenders; ratios are to the first")
    parser.add_argument("--once", nargs="+", default=[], metavar="NAME", help="slow contenders to run only once")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--clips", type=int, default=sys.maxsize, help="use only this many, evenly spread")
    parser.add_argument("--latency-clips", type=int, default=15, help="how many to send one at a time")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    clips = spread(read_manifest(options.manifest), options.clips)
    usual = ["faster-whisper", "transformers" if options.gpu else "openvino"]
    names = options.only or ["whisperq", "whisper.cpp", *(n for n in usual if importlib.util.find_spec(MODULES[n]))]
    with ExitStack() as stack:
        url = stack.enter_context(pool.nats_server())
        trial = spread(clips, max(4, 2 * peers.CORES))
        contenders = [own(name, options, url, stack) if name in OWN else peer(name, options, trial) for name in names]
        for turn in range(options.runs):
            for contender in contenders:
                if turn == 0 or contender.name not in options.once:
                    contender.runs.append(contender.loaded(clips))
                    contender.latencies.append(contender.alone(spread(clips, options.latency_clips)).median_latency_ms)
                    print(f"{contender.name}: {contender.runs[-1].audio_s_per_s:.1f}", file=sys.stderr)

        print(f"| {options.model}, {len(clips)} clips | Audio s/s | {names[0]} is | Latency alone | WER | Runs | |")
        print("| --- " * 7 + "|")
        speeds = [statistics.median(run.audio_s_per_s for run in contender.runs) for contender in contenders]
        for contender, speed in zip(contenders, speeds, strict=True):
            errors = word_error_rate([clip.text for clip in clips], contender.runs[0].texts)
            print(
                f"| {contender.name} | {speed:.1f} | {speeds[0] / speed:.2f}x "
                f"| {statistics.median(contender.latencies):.0f} ms | {errors:.2f}% "
                f"| {len(contender.runs)} | {contender.note()} |"
            )


if __name__ == "__main__":
    main()
