"""Judges a reply by the `expect` column of an expected.tsv. docs/evaluation.md lists the keys."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from clips import UNSPACED, words
from scoring import edit_costs, normalised

Fields = dict[str, Any]
CODECS = {"Hans": "gb2312", "Hant": "big5"}


def encodes(character: str, codec: str) -> bool:
    return bool(character.encode(codec, errors="ignore"))


def error_percentage(reference: str, text: str, language: str, anywhere: bool = False) -> float:
    """Chinese is scored by the characters that both of its scripts share."""

    def scored(text: str) -> list[str]:
        split = normalised(text, language).split()
        return [word for word in split if language != "zh" or all(encodes(word, codec) for codec in CODECS.values())]

    expected = scored(reference)
    costs = edit_costs(expected, scored(text), anywhere)[-1]
    return 100 * float(costs.min() if anywhere else costs[-1]) / max(len(expected), 1)


def pairs(text: str) -> list[str]:
    split = words(text)
    return [word for word, following in pairwise(split) if word == following]


def text_faults(expect: Fields, text: str, language: str) -> Iterator[str]:
    said = words(text)
    for key in {"text", "contains"} & expect.keys():
        if (wrong := error_percentage(expect[key], text, language, key == "contains")) > expect.get("max_errors", 0):
            yield f"{wrong:.0f}% of the words are wrong"
    if "repeats" in expect:
        word, times = expect["repeats"]
        if not times / 2 <= said.count(word) <= 3 * times:
            yield f"{word!r} is there {said.count(word)} times"
    if "script" in expect:
        characters = UNSPACED.findall(text)
        if sum(encodes(each, CODECS[expect["script"]]) for each in characters) < 0.95 * max(len(characters), 1):
            yield f"it is not in {expect['script']}"
    if "has_one_of" in expect and not set(expect["has_one_of"]) & set(said):
        yield "it has none of the words"
    if "doubled" in expect:
        doubled = [word for word in pairs(text) if pairs(text).count(word) > pairs(expect["text"]).count(word)]
        if len(doubled) > expect["doubled"]:
            yield f"doubled: {' '.join(doubled)}"
    if (last := expect.get("nothing_after", "").lower()) in said[-5:-1] and said[-1] != last:
        yield f"{said[-1]!r} is added"


def time_faults(expect: Fields, reply: Fields) -> Iterator[str]:
    tolerance = expect.get("tolerance", 0)
    if "duration" in expect and abs(reply["duration"] - expect["duration"]) > tolerance:
        yield f"it lasts {reply['duration']} s"
    if spans := expect.get("speech"):
        starts = [word["start"] for word in reply.get("words") or []]
        starts = starts or [chunk["timestamp"][0] for chunk in reply["chunks"]]
        if not all(any(abs(start - first) <= tolerance for start in starts) for first, _ in spans):
            yield "nothing begins where speech does"
        if not all(any(first - tolerance <= start <= last + tolerance for first, last in spans) for start in starts):
            yield "text begins outside the speech"
    for stretch in expect.get("stretches", []):
        own = [chunk for chunk in reply["chunks"] if stretch["start"] <= sum(chunk["timestamp"]) / 2 <= stretch["end"]]
        if {chunk.get("language") for chunk in own} != {stretch["language"]}:
            yield f"the stretch in {stretch['language']} is in another language"
        part = {"text": stretch["text"], "max_errors": expect["max_errors"]}
        yield from text_faults(part, " ".join(chunk["text"] for chunk in own), stretch["language"])


def faults(expect: Fields, reply: Fields) -> Iterator[str]:
    error = reply.get("error")
    if "error" in expect:
        if (
            not error
            or expect["error"] not in (True, error["code"])
            or expect.get("message", "") not in error["message"]
        ):
            yield f"it is not refused as it should be: {error}"
        return
    if error:
        yield error["message"]
        return
    for name, text in expect.get("transcripts", {}).items():
        yield from text_faults({**expect, "text": text}, reply["transcripts"].get(name, ""), "en")
    if "transcripts" in expect:
        return
    yield from text_faults(expect, reply["text"], expect.get("language") or reply.get("language") or "en")
    yield from time_faults(expect, reply)
    if "language" in expect and reply["language"] != expect["language"]:
        yield f"the language is {reply['language']}"
    if "warning" in expect and bool(reply["warnings"]) != expect["warning"]:
        yield f"the warnings are {reply['warnings']}"
    if "starts_as" in expect:
        said = normalised(reply["text"], "en").split()[:-1]
        if not said or said != normalised(expect["starts_as"], "en").split()[: len(said)]:
            yield "it does not begin as the whole clip does"
    pattern, cues = expect.get("unbroken"), (reply.get("subtitles") or "").split("\n\n")
    if pattern and re.search(pattern, reply["text"]) and not any(re.search(pattern, cue) for cue in cues):
        yield "a cue ends inside it"
