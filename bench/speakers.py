#!/usr/bin/env python3
"""Measures diarization beside senko on the same cores: its error and the parts of that, the count of speakers, and CPU time.

A SET is a folder of recordings, each with its turns beside it as RTTM, or FOLDER/PATTERN for some of them. No count of
speakers is given. Needs nats-server, ffmpeg and bench/requirements.txt.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import peers
import pool
import turns
from intake import cpu_seconds, name_of
from long import transcribe
from turns import Errors, Turn

Found = dict[Path, list[Turn]]


def recordings(name: str) -> list[Path]:
    folder, pattern = (Path(name), "*") if Path(name).is_dir() else (Path(name).parent, Path(name).name)
    files = (path for path in folder.glob(pattern) if path.suffix != ".rttm")
    return sorted(path for path in files if path.with_suffix(".rttm").exists())


def reference(path: Path) -> list[Turn]:
    return turns.read_rttm(path.with_suffix(".rttm"))


def timed(worker: pool.Worker, files: list[Path], flags: list[str]) -> tuple[list[Any], float, float]:
    """The replies, the worker's CPU seconds, and those of its threads that run the speaker models."""

    def spent() -> tuple[float, float]:
        process = Path(f"/proc/{worker.pid}")
        voices = (task for task in (process / "task").iterdir() if name_of(task).startswith("kernels-voices"))
        return cpu_seconds(process / "stat"), sum(cpu_seconds(task / "stat") for task in voices)

    before = spent()
    command = [*worker.command[:3], "transcribe", "--format=json", "--words", *flags, *map(str, files)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    after = spent()
    return list(map(json.loads, lines)), after[0] - before[0], after[1] - before[1]


def wrong_words(right: list[Turn], found: list[Turn], words: list[Any]) -> tuple[int, int]:
    """A word is that of whoever speaks in most of it, or in nearly as much. One in nobody's turn does not count."""
    paired, wrong, counted = turns.pairing(right, found), 0, 0
    for word in words:
        shared = dict.fromkeys(turns.speakers(right), 0.0)
        for start, end, speaker in right:
            shared[speaker] += max(0, min(end, word["end"]) - max(start, word["start"]))
        if most := max(shared.values()):
            wrong += shared.get(paired.get(word["speaker"], ""), 0) < 0.9 * most
            counted += 1
    return wrong, counted


def row(name: str, files: list[Path], found: Found) -> list[str]:
    errors = sum((turns.errors(reference(path), found[path]) for path in files), Errors())
    right = sum(len(turns.speakers(reference(path))) == len(turns.speakers(found[path])) for path in files)
    return [name, *(f"{part:.1f}" for part in errors.percentages()), f"{right} of {len(files)}"]


def senko(python: str, files: list[Path]) -> tuple[list[Found], float]:
    """Its raw and its merged turns, and its CPU seconds."""
    command = [python, str(Path(__file__).with_name("senko_peer.py")), *map(str, files)]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    forms = [{Path(result["file"]): result[form] for result in results} for form in ("raw", "merged")]
    return forms, sum(result["cpu_s"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET", help="join several with commas to score them as one")
    parser.add_argument("--senko", metavar="PYTHON", help="an interpreter that has senko; without it, no peer runs")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    parser.add_argument("--model", default="auto")
    parser.add_argument("--runs", type=int, default=1, help="alternating passes with and without speakers")
    parser.add_argument("--each", action="store_true", help="add a row for each recording")
    options = parser.parse_args()
    sets = {name: [path for part in name.split(",") for path in recordings(part)] for name in options.sets}
    files = list(dict.fromkeys(path for own in sets.values() for path in own))
    sets |= {path.name: [path] for path in files if options.each}
    seconds = sum(len(peers.samples(path)) for path in files) / peers.RATE
    settings = [f"model.name={options.model}", pool.voice_model(), pool.speaker_models()]
    with pool.nats_server() as url, pool.worker(options.binary, url, settings) as worker:
        transcribe(worker, min(files, key=lambda path: path.stat().st_size), "--speakers")
        passes = [[timed(worker, files, flags) for flags in ([], ["--speakers"])] for _ in range(options.runs)]
    replies = dict(zip(files, passes[0][1][0], strict=True))
    own = {path: [(it["start"], it["end"], it["speaker"]) for it in reply["turns"]] for path, reply in replies.items()}
    forms, peer_s = senko(options.senko, files) if options.senko else ([], 0)

    print("| Set | | Error, % | Missed | False alarm | Confusion | Right counts | Wrong words |\n" + "| --- " * 8 + "|")
    for name, members in sets.items():
        counts = [wrong_words(reference(path), own[path], replies[path]["words"]) for path in members]
        words = f"{sum(wrong for wrong, _ in counts)} of {sum(counted for _, counted in counts)}"
        rows = [[*row("whisperq", members, own), words]]
        # senko has whichever of its two forms is better on the set.
        rows += sorted(([*row("senko", members, form), ""] for form in forms), key=lambda cells: float(cells[1]))[:1]
        print(*(f"| {Path(name).name} | {' | '.join(cells)} |" for cells in rows), sep="\n")
    more = statistics.median(100 * (both[1] / plain[1] - 1) for plain, both in passes)
    speed = seconds / statistics.median(both[2] for _, both in passes)
    is_same = all(a["text"] == b["text"] for a, b in zip(passes[0][0][0], passes[0][1][0], strict=True))
    print(f"\nSpeakers take {more:.0f}% more CPU time, and the text is {'the same' if is_same else 'not the same'}.")
    print(
        f"Diarization alone: {speed:.0f} audio seconds a CPU second"
        + (f"; senko {seconds / peer_s:.0f}" if forms else "")
    )


if __name__ == "__main__":
    main()
