"""Manifests, and the same word error rate that `whisperq bench` reports."""

import csv
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u3400-\u9fff])")


@dataclass(frozen=True)
class Clip:
    path: Path
    language: str
    text: str


@dataclass(frozen=True)
class Run:
    """One pass over some clips."""

    audio_s_per_s: float
    median_latency_ms: float
    texts: list[str]


def read_manifest(path: Path) -> list[Clip]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [
            Clip((path.parent / row["file"]).absolute(), row.get("language") or "", row.get("text") or "")
            for row in rows
        ]


def write_manifest(path: Path, clips: list[Clip]) -> None:
    rows = "".join(f"{clip.path}\t{clip.language}\t{clip.text}\n" for clip in clips)
    path.write_text("file\tlanguage\ttext\n" + rows, encoding="utf-8")


def spread(clips: list[Clip], count: int) -> list[Clip]:
    count = min(count, len(clips))
    return [clips[index * len(clips) // count] for index in range(count)]


def words(text: str) -> list[str]:
    spaced = UNSPACED.sub(r" \1 ", text.lower().replace("\u2019", "'"))
    kept = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in spaced)
    return [word for piece in kept.split() if (word := piece.strip("'"))]


def word_error_rate(references: list[str], heard: list[str], split: Callable[[str], list[str]] = words) -> float:
    """In percent; NaN without reference words."""
    errors = total = 0
    for reference, text in zip(map(split, references), map(split, heard), strict=True):
        costs = list(range(len(text) + 1))
        for row, expected in enumerate(reference, 1):
            above, costs = costs, [row]
            for at, found in enumerate(text):
                costs.append(min(above[at] + (expected != found), above[at + 1] + 1, costs[at] + 1))
        errors += costs[-1]
        total += len(reference)
    return 100 * errors / total if total else float("nan")
