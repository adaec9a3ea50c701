"""Plays clips in real time as many callers, and reports lags, word errors and the streams held.

    python bench/live.py MANIFEST --streams 1,20,40 [--partials] [--peer 1,2]
    python bench/live.py MANIFEST --accuracy

Each caller is a `whisperq listen`. A level is held if nobody is refused and 95% of the lags are under 2 s, and with
partials also 95% of the waits for new text during speech. It needs nats-server and ffmpeg on the PATH.
"""

import argparse
import asyncio
import json
import subprocess
from pathlib import Path

import live_peer
from calls import Call, Heard, call, listen, pcm, play_all, summary
from clips import Clip, read_manifest, word_error_rate
from peers import samples
from pool import Worker, nats_server, voice_model, worker
from whisper_normalizer.english import EnglishTextNormalizer

LIMIT_S = 2.0


def report(name: str, calls: list[Call], heard: list[Heard], options: argparse.Namespace) -> int:
    """Gives the number of streams if they were held, and otherwise 0."""
    found = summary(calls, heard, options.seconds)
    print(f"{name:9}", "  ".join(f"{key} {round(value, 2)}" for key, value in found.items()), flush=True)
    is_prompt = found["lag_95_s"] < LIMIT_S and (not options.partials or found["text_gap_95_s"] <= LIMIT_S)
    return len(calls) if is_prompt and not found["refused"] else 0


def accuracy(pool: Worker, clips: list[Clip]) -> None:
    """The same audio as files, and as streams that are sent as fast as the window allows."""

    def stream(clip: Clip) -> str:
        command = listen(pool, clip.language, partials=False)
        lines = subprocess.run(command, input=pcm(samples(clip.path)), capture_output=True, check=True).stdout
        return " ".join(event["text"] for event in map(json.loads, lines.splitlines()) if event["type"] == "final")

    normalise = EnglishTextNormalizer()
    for name, texts in ("files", pool.replay(clips, 8, []).texts), ("streams", [stream(clip) for clip in clips]):
        errors = word_error_rate([clip.text for clip in clips], texts, lambda text: normalise(text).split())
        print(f"{name:9} word_errors {errors:.2f}  with_text {sum(map(bool, texts))} of {len(clips)}", flush=True)


def main() -> None:
    def counts(text: str) -> list[int]:
        return [int(count) for count in text.split(",") if count]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--binary", type=Path, default=Path("target/release/whisperq"))
    parser.add_argument("--streams", type=counts, default=[1], help="the numbers of callers to try")
    parser.add_argument("--peer", type=counts, default=[], help="the same for whisper_streaming's method")
    parser.add_argument("--partials", action="store_true")
    parser.add_argument("--seconds", type=float, default=45, help="the least length of a call")
    parser.add_argument("--accuracy", action="store_true", help="only compare word errors with those of files")
    parser.add_argument("--set", action="append", default=[], help="a setting for the worker")
    options = parser.parse_args()
    clips = read_manifest(options.manifest)
    settings = [f"model.name={options.model}", voice_model(), *options.set]
    with nats_server() as url, worker(options.binary, url, settings) as pool:
        if options.accuracy:
            return accuracy(pool, clips)
        calls = [call(clips, options.seconds, seed) for seed in range(max(options.streams + options.peer))]
        print(f"files     audio_s_per_s {pool.replay(clips, 32, []).audio_s_per_s:.1f}", flush=True)
        command, held = listen(pool, clips[0].language, options.partials), {"whisperq": 0, "peer": 0}
        for count in options.streams:
            heard = asyncio.run(play_all(command, calls[:count]))
            held["whisperq"] = max(held["whisperq"], report("whisperq", calls[:count], heard, options))
    for count in options.peer:
        heard = live_peer.play(options.model, calls[:count], clips[0].language)
        held["peer"] = max(held["peer"], report("peer", calls[:count], heard, options))
    print(f"held      whisperq {held['whisperq']}", f" peer {held['peer']}" if options.peer else "")


if __name__ == "__main__":
    main()
