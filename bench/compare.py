#!/usr/bin/env python3
"""Benchmarks whisperq beside its peers on the same cores, taking turns, and prints the medians.

Needs nats-server and ffmpeg. Peers that are not installed (bench/requirements.txt) are left out.
"""

import argparse
import importlib.util
import re
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import parakeet_peers
import peers
import pool
from clips import Clip, Run, read_manifest, spread, word_error_rate
from peers import Replay

# Settings and `whisperq bench` flags for each contender that is this project's own binary.
OWN: dict[str, tuple[list[str], list[str]]] = {
    "whisperq": ([], []),
    "default-request": ([], ["--timestamps", "--detect"]),
    "released": ([], ["--timestamps", "--detect"]),
    "unfolded": (["engine.fold_padding=false"], []),
    "one-at-a-time": (["batch.max_size=1"], []),
    "avx512": (["engine.kernels=avx512"], []),
    "avx-vnni": (["engine.kernels=avx-vnni"], []),
    "i8mm": (["engine.kernels=i8mm"], []),
    "dotprod": (["engine.kernels=dotprod"], []),
    "avx2": (["engine.kernels=avx2"], []),
    "ggml": (["engine.kernels=ggml"], []),
    "whisper.cpp": (["engine.kind=whispercpp"], []),
}
MODULES = {
    "faster-whisper": "faster_whisper",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino_genai",
    "sherpa-onnx": "sherpa_onnx",
    "transformers": "transformers",
}


@dataclass
class Contender:
    name: str
    loaded: Replay
    alone: Replay
    note: Callable[[], str]
    runs: list[Run] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)


def own(name: str, model: str, options: argparse.Namespace, url: str, stack: ExitStack) -> Contender:
    settings, flags = OWN[name]
    common = [f"model.name={model}", "engine.kind=batched", f"engine.device={'gpu' if options.gpu else 'cpu'}"]
    binary = (options.released or pool.released_binary()) if name == "released" else options.binary
    worker = stack.enter_context(pool.worker(binary, url, [pool.voice_model(), *common, *settings]))
    return Contender(
        name,
        partial(worker.replay, concurrency=options.concurrency, flags=flags),
        partial(worker.replay, concurrency=1, flags=flags),
        lambda: f"peak memory {worker.peak_megabytes():.0f} MB",
    )


def is_parakeet(model: str) -> bool:
    return "parakeet" in model.lower()


def peer(name: str, model: str, options: argparse.Namespace, clips: list[Clip], tune: bool) -> Contender:
    """With `tune`, tries each set-up on a few of the clips and keeps the fastest. Otherwise takes the last."""
    trial = sorted(spread(clips, options.trial_clips), key=peers.duration)
    if is_parakeet(model):
        setups = parakeet_peers.setups(name, model, options.gpu, options.concurrency, trial)
    else:
        setups = peers.setups(name, model, options.gpu, options.concurrency)
    labels = [label for label in setups if re.search(options.setups, f"{model} {name} {label}")]
    if not labels:
        raise SystemExit(f"--setups matches no set-up of {model} {name}: {'; '.join(setups)}")

    def warmed(label: str) -> Replay:
        replay = setups[label]()
        replay(trial[: peers.CORES])
        return replay

    def tried(label: str) -> tuple[float, str, Replay]:
        replay = warmed(label)
        speed = replay(trial).audio_s_per_s
        print(f"{model} {name} {label}: {speed:.1f} on trial", file=sys.stderr)
        return speed, label, replay

    # Only the best so far stays in memory.
    best, loaded = max(map(tried, labels))[1:] if tune and len(labels) > 1 else (labels[-1], warmed(labels[-1]))
    # A request that comes alone gets the same kind of arithmetic, with all the cores.
    single = next(label for label in setups if label.rpartition(",")[0] == best.rpartition(",")[0])
    alone = cache(lambda: loaded if single == best else warmed(single))
    return Contender(name, loaded, lambda clips: alone()(clips), lambda: best)


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    parser.add_argument(
        "--released", type=Path, help="that contender's binary; default: the latest release, built here"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--clips", type=int, default=sys.maxsize, help="use only this many, evenly spread")
    parser.add_argument("--trial-clips", type=int, default=3 * peers.CORES, help="how many to try a peer's set-ups on")
    parser.add_argument("--setups", default="", metavar="REGEX", help="try only those whose 'model peer label' matches")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = common_arguments(__doc__)
    parser.add_argument("manifest", type=Path, help="tab-separated, with the columns file, language and text")
    parser.add_argument("--model", default="openai/whisper-base", help="Whisper, or Parakeet TDT if its name says so")
    parser.add_argument("--gpu", action="store_true", help="needs a binary built with a GPU feature")
    parser.add_argument("--only", nargs="+", choices=[*OWN, *MODULES], help="the contenders; ratios are to the first")
    parser.add_argument("--once", nargs="+", default=[], metavar="NAME", help="slow contenders to run only once")
    parser.add_argument("--latency-clips", type=int, default=15, help="how many to send one at a time")
    return parser.parse_args()


def usual_contenders(model: str, gpu: bool) -> list[str]:
    if is_parakeet(model):
        others = ["transformers"] if gpu else ["onnxruntime", "sherpa-onnx", "openvino", "transformers"]
    else:
        others = ["whisper.cpp", "faster-whisper", "transformers" if gpu else "openvino"]
    return ["whisperq", *(name for name in others if name in OWN or importlib.util.find_spec(MODULES[name]))]


def main() -> None:
    options = parse_arguments()
    clips = spread(read_manifest(options.manifest), options.clips)
    names = options.only or usual_contenders(options.model, options.gpu)
    with ExitStack() as stack:
        url = stack.enter_context(pool.nats_server())
        contenders = [
            own(name, options.model, options, url, stack)
            if name in OWN
            else peer(name, options.model, options, clips, tune=True)
            for name in names
        ]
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
