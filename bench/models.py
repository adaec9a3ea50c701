#!/usr/bin/env python3
"""Measures throughput and word errors of several models, in whisperq and in its peers, taking turns on the same cores.

Prints a Markdown table and plots it. Needs nats-server, ffmpeg and bench/requirements.txt.
"""

import argparse
import gc
import json
import re
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import compare
import peers
import pool
import scatter
from clips import Clip, Run, read_manifest, spread, word_error_rate
from scoring import normalised

MODELS = {
    "auto": "auto",
    "base": "openai/whisper-base",
    "small": "openai/whisper-small",
    "turbo": "openai/whisper-large-v3-turbo",
    "parakeet": "nvidia/parakeet-tdt-0.6b-v3",
}
ONCE = ["whisperq:turbo", "transformers:parakeet"]
SLOW = ["faster-whisper:turbo"]
USUAL = [*(f"whisperq:{model}" for model in MODELS), "onnxruntime:parakeet", "sherpa-onnx:parakeet"]
USUAL += ["openvino:parakeet", "transformers:parakeet", "faster-whisper:turbo"]


@dataclass(frozen=True)
class Result:
    clips: list[Clip]
    runs: list[Run]
    note: str


def errors(results: list[tuple[Clip, str]]) -> float:
    references = [normalised(clip.text, clip.language) for clip, _ in results]
    return word_error_rate(references, [normalised(text, clip.language) for clip, text in results], str.split)


def typical(clips: list[Clip], count: int) -> list[Clip]:
    """The clips nearest the mean length. Whisper's peers pad to 30 s, so their throughput depends on the length."""
    mean = statistics.mean(map(peers.duration, clips))
    return sorted(clips, key=lambda clip: abs(peers.duration(clip) - mean))[:count]


def measure(options: argparse.Namespace, clips: list[Clip]) -> dict[str, Result]:
    """A contender that runs once is in memory only for that run. Such runs are spread over the rounds."""
    share = {name: typical(clips, options.slow_clips) if name in options.slow else clips for name in options.only}
    once = [name for name in options.only if name in options.once + options.slow]
    results: dict[str, Result] = {}

    def load(name: str, stack: ExitStack) -> compare.Contender:
        engine, model = name.split(":")
        if engine in compare.OWN:
            return compare.own(engine, MODELS[model], options, url, stack)
        return compare.peer(engine, MODELS[model], options, share[name], tune=name not in options.slow)

    def run(name: str, contender: compare.Contender) -> None:
        contender.runs.append(contender.loaded(share[name]))
        results[name] = Result(share[name], contender.runs, contender.note())
        rate = errors(list(zip(share[name], contender.runs[-1].texts, strict=True)))
        print(f"{name}: {contender.runs[-1].audio_s_per_s:.2f} audio s/s, {rate:.2f}% word errors", file=sys.stderr)

    with ExitStack() as stack:
        url = stack.enter_context(pool.nats_server())
        resident = {name: load(name, stack) for name in options.only if name not in once}
        for turn in range(options.runs):
            for name, contender in resident.items():
                run(name, contender)
            for name in once[turn :: options.runs]:
                with ExitStack() as briefly:
                    run(name, load(name, briefly))
                gc.collect()
    return {name: results[name] for name in options.only}


def extent(clips: list[Clip]) -> str:
    return f"{len(clips)} clip{'s' * (len(clips) != 1)}, {sum(map(peers.duration, clips)):.0f} s"


def table(clips: list[Clip], results: dict[str, Result]) -> str:
    """Clips from several folders get a column of word errors for each folder too. A contender that had only some
    of the clips gets no word errors, since they could not be compared."""
    folders = list(dict.fromkeys(clip.path.parent for clip in clips))
    folders = folders if len(folders) > 1 else []
    header = [extent(clips), "Audio seconds a second", "Word errors, %", *(f.name for f in folders), "Runs", ""]
    rows = [header, ["---"] * len(header)]
    for name, result in results.items():
        texts = list(zip(result.clips, result.runs[0].texts, strict=True))
        groups = [texts, *([pair for pair in texts if pair[0].path.parent == folder] for folder in folders)]
        complete = len(result.clips) == len(clips)
        rates = [f"{errors(group):.2f}" if complete else "" for group in groups]
        speed = statistics.median(run.audio_s_per_s for run in result.runs)
        label = name.replace(":", ", ") + ("" if complete else f" (timed on {extent(result.clips)})")
        rows.append([label, f"{speed:.{1 if speed >= 1 else 2}f}", *rates, str(len(result.runs)), result.note])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def contender_name(name: str) -> str:
    engine, _, model = name.partition(":")
    if engine not in (engines := [*compare.OWN, *compare.MODULES]) or model not in MODELS:
        raise argparse.ArgumentTypeError(f"{name} is not {{{','.join(engines)}}}:{{{','.join(MODELS)}}}")
    return name


def main() -> None:
    parser = compare.common_arguments(__doc__)
    parser.add_argument("manifests", type=Path, nargs="+", help="tab-separated: file, language and text")
    parser.add_argument("--match", default="", metavar="REGEX", help="use only the clips whose path matches")
    parser.add_argument("--plot", type=Path, default=Path("models.svg"), help="default: %(default)s")
    parser.add_argument("--texts", type=Path, metavar="FILE", help="write each contender's transcripts there, as JSON")
    parser.add_argument("--slow-clips", type=int, default=2 * peers.CORES, help="default: %(default)s")
    for flag, default, purpose in (
        ("--only", USUAL, "the contenders"),
        ("--once", ONCE, "those to run only once"),
        ("--slow", SLOW, "those to run once, on --slow-clips clips and with no trial of set-ups"),
    ):
        text = f"{purpose}; default: {' '.join(default)}"
        parser.add_argument(flag, nargs="*", type=contender_name, default=default, metavar="ENGINE:MODEL", help=text)
    parser.set_defaults(gpu=False)
    options = parser.parse_args()
    listed = [clip for manifest in options.manifests for clip in read_manifest(manifest)]
    clips = spread([clip for clip in listed if clip.text and re.search(options.match, str(clip.path))], options.clips)
    if not clips or not options.only or min(options.runs, options.slow_clips, options.trial_clips) < 1:
        parser.error("it needs a contender, a clip with a reference text, and counts above zero")
    results = measure(options, clips)
    markdown = table(clips, results)
    print(markdown)
    if options.texts:
        texts = {
            name: {clip.path.name: text for clip, text in zip(result.clips, result.runs[0].texts, strict=True)}
            for name, result in results.items()
        }
        options.texts.write_text(json.dumps(texts, ensure_ascii=False, indent=1), encoding="utf-8")
    options.plot.write_text(scatter.draw(markdown), encoding="utf-8")


if __name__ == "__main__":
    main()
