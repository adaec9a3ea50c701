#!/usr/bin/env python3
"""Runs folders of recordings against a binary, and prints one table of their errors beside a saved baseline.

A SET is a folder with a manifest.tsv or an expected.tsv, or FOLDER/PATTERN for some of its files. Request fields may
follow, as in `digits,language=en,live`: `live` sends streams, and `language=manifest` gives each clip its own. A set
with `model` gets a worker that has only that model. docs/evaluation.md has the formats.
"""

import argparse
import asyncio
import csv
import json
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import caller
import pool
from clips import read_manifest
from expectations import Fields, faults
from scoring import Count, errors_by_word, interval, normalised, percentage

import nats

IN_FLIGHT = 24
# Streams are sent faster than they are spoken, and a worker that falls behind sends some away.
STREAMS = 4
# A long recording is resampled in blocks of so many words.
BLOCK = 25


@dataclass(frozen=True)
class Item:
    path: Path
    fields: Fields
    is_live: bool
    language: str = ""
    text: str = ""
    # From an expected.tsv: the right result, or a word for it.
    expect: Fields | str | None = None


def read_set(name: str) -> list[Item]:
    place, *settings = name.split(",")
    folder, pattern = (Path(place), "*") if Path(place).is_dir() else (Path(place).parent, Path(place).name)
    fields: Fields = dict(setting.split("=", 1) for setting in settings if setting != "live")
    is_live, items = "live" in settings, []
    if (folder / "manifest.tsv").exists():
        for clip in read_manifest(folder / "manifest.tsv"):
            own = {**fields, "language": clip.language} if fields.get("language") == "manifest" else fields
            items.append(Item(clip.path, own, is_live, clip.language, clip.text))
    else:
        with (folder / "expected.tsv").open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                expect = json.loads(row["expect"]) if row["expect"].startswith("{") else row["expect"]
                own = {**json.loads(row.get("options") or "{}"), **fields}
                items.append(Item(folder / row["file"], own, is_live, expect=expect))
    return [item for item in items if item.path.match(pattern)]


async def ask(url: str, worker: pool.Worker, items: list[Item]) -> dict[str, Fields]:
    client = await nats.connect(url)
    permits = asyncio.Semaphore(STREAMS if items[0].is_live else IN_FLIGHT)

    async def one(item: Item) -> Fields:
        async with permits:
            return await (caller.stream if item.is_live else caller.transcribe)(client, worker, item.path, item.fields)

    replies = await asyncio.gather(*map(one, items))
    await client.close()
    return {item.path.name: reply for item, reply in zip(items, replies, strict=True)}


def run(sets: dict[str, list[Item]], options: argparse.Namespace) -> dict[str, dict[str, Fields]]:
    """The replies, by set and file."""
    replies: dict[str, dict[str, Fields]] = {name: {} for name in sets}
    settings = [pool.voice_model(), f"live.max_streams={8 * STREAMS}", *options.set]
    with pool.nats_server() as url:
        for model in {item.fields.get("model") for items in sets.values() for item in items}:
            with pool.worker(options.binary, url, settings + ([f"model.name={model}"] if model else [])) as worker:
                for name, items in sets.items():
                    if own := [item for item in items if item.fields.get("model") == model]:
                        began = time.monotonic()
                        replies[name] |= asyncio.run(ask(url, worker, own))
                        print(f"{time.monotonic() - began:6.1f} s  {name}", file=sys.stderr)
    return replies


def case_faults(items: list[Item], replies: dict[str, Fields]) -> dict[str, list[str]]:
    """Forms of one clip are held to the words that most of them give."""
    texts = [replies[item.path.name].get("text", "") for item in items if item.expect == "same"]
    usual = statistics.mode(texts or [""])
    worded: dict[str, Fields] = {
        "same": {"text": usual},
        "empty": {"text": ""},
        "error": {"error": True},
        "partial": {"starts_as": usual, "warning": True},
    }
    return {
        item.path.name: list(faults(worded[item.expect] if isinstance(item.expect, str) else item.expect, reply))
        for item in items
        if item.expect and (reply := replies[item.path.name])
    }


def clip_counts(item: Item, reply: Fields) -> Iterator[tuple[str, Count]]:
    text = reply.get("text") or ""
    yield "failed", (bool(reply.get("error")), 1)
    if not item.text:
        yield "with text", (bool(text), 1)
        if item.is_live:
            yield "with speech_started", (reply["speech_started"], 1)
        return
    reference = normalised(item.text, item.language).split()
    errors = errors_by_word(reference, normalised(text, item.language).split())
    for at in range(0, len(reference), BLOCK):
        yield f"word errors, {item.language}", (sum(errors[at : at + BLOCK]), len(errors[at : at + BLOCK]))
    if len(reference) == 1:
        yield "wrong", (any(errors), 1)
    yield "empty", (not text, 1)
    yield "empty, with nothing skipped", (not text and not reply.get("skipped"), 1)
    is_other = bool(text) and reply["language"] != item.language
    yield "in another language", (is_other, 1)
    yield "in another language, with no warning", (is_other and not reply["warnings"], 1)


def measures(items: list[Item], replies: dict[str, Fields]) -> dict[str, list[Count]]:
    found: dict[str, list[Count]] = {}
    if cases := case_faults(items, replies):
        found["cases wrong"] = [(bool(each), 1) for each in cases.values()]
    for item in items:
        for measure, count in clip_counts(item, replies[item.path.name]) if item.expect is None else ():
            found.setdefault(measure, []).append(count)
    return found


def cell(measure: str, counts: list[Count]) -> str:
    if measure.startswith("word errors"):
        return f"{percentage(counts):.2f}%"
    return f"{sum(counted for counted, _ in counts)} of {len(counts)}"


def rows(name: str, items: list[Item], replies: dict[str, Fields], baseline: dict[str, Fields] | None) -> Iterator[str]:
    """A measure that is zero in both runs is left out, unless all are."""
    own, other = measures(items, replies), measures(items, baseline) if baseline else {}
    shown = [measure for measure, counts in own.items() if percentage(counts + other.get(measure, []))]
    for measure in shown or list(own)[-1:]:
        compared = "| |"
        if before := other.get(measure):
            low, high = interval(own[measure], before)
            verdict = ", WORSE" if low > 0 else ", better" if high < 0 else ""
            compared = f"{cell(measure, before)} | {low:+.2f} to {high:+.2f}{verdict} |"
        yield f"| {label(name)} | {measure} | {cell(measure, own[measure])} | {compared}"


def label(name: str) -> str:
    """Without the folders above the set's own."""
    place, comma, fields = name.partition(",")
    return "/".join(Path(place).parts[-1 if Path(place).is_dir() else -2 :]) + comma + fields


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, fromfile_prefix_chars="@"
    )
    parser.add_argument("sets", nargs="+", metavar="SET", help="or @FILE, with one argument on each line")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/whisperq")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the worker")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add this run's replies to FILE")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="compare with the replies in FILE")
    options = parser.parse_args()
    sets = {name: read_set(name) for name in options.sets}
    baseline = json.loads(options.baseline.read_text()) if options.baseline else {}
    replies = run(sets, options)
    if options.save:
        saved = json.loads(options.save.read_text()) if options.save.exists() else {}
        saved |= {label(name): each for name, each in replies.items()}
        options.save.write_text(json.dumps(saved, ensure_ascii=False, indent=1))
    print("| Set | Measure | Now | Baseline | 95% interval of the difference, in points |\n" + "| --- " * 5 + "|")
    for name, items in sets.items():
        print(*rows(name, items, replies[name], baseline.get(label(name))), sep="\n")
    for name, items in sets.items():
        for file, found in case_faults(items, replies[name]).items():
            if found:
                print(f"{label(name)}/{file}: {'; '.join(found)}")


if __name__ == "__main__":
    main()
