"""A transcript and its parts. Times are seconds from the start of the audio."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from . import _native
from ._errors import Error
from ._tasks import report

T = TypeVar("T")


@dataclass(slots=True)
class Word:
    """A word with its punctuation."""

    word: str
    start: float
    end: float
    probability: float
    speaker: str | None = None
    channel: int | None = None


@dataclass(slots=True)
class Statistics:
    """The decoder's figures for a chunk."""

    tokens: list[int]
    avg_logprob: float
    compression_ratio: float | None = None
    no_speech_prob: float | None = None
    temperature: float | None = None


@dataclass(slots=True)
class Chunk:
    """A phrase or a sentence."""

    text: str
    start: float
    end: float
    timestamp: list[float] = field(repr=False)
    speaker: str | None = None
    channel: int | None = None
    confidence: float | None = None
    language: str | None = None
    statistics: Statistics | None = field(default=None, repr=False)


@dataclass(slots=True)
class Paragraph:
    """Sentences of one speaker that belong together."""

    text: str
    start: float
    end: float
    speaker: str | None = None


@dataclass(slots=True)
class Turn:
    """A stretch in which one person speaks. Turns overlap where people do."""

    speaker: str
    start: float
    end: float


@dataclass(slots=True)
class Speaker:
    """One of those who spoke, and for how long."""

    speaker: str
    seconds: float


@dataclass(slots=True)
class Skipped:
    """Sound that has no words in the transcript."""

    start: float
    end: float
    reason: str
    text: str | None = None
    channel: int | None = None


@dataclass(slots=True)
class Timings:
    """Where the request's time went."""

    queue_ms: int
    inference_ms: int
    total_ms: int


@dataclass(slots=True, repr=False)
class Transcript:
    """A reply's fields. `print` shows the text, with a paragraph for each turn if there are speakers."""

    id: str
    text: str
    language: str | None
    duration: float
    chunks: list[Chunk]
    skipped: list[Skipped]
    warnings: list[str]
    model: str
    worker: str
    batch_size: int
    timings: Timings
    language_probability: float | None = None
    words: list[Word] | None = None
    """With `word_timestamps`."""
    turns: list[Turn] | None = None
    """With `speakers`, as is `speakers`."""
    speakers: list[Speaker] | None = None
    paragraphs: list[Paragraph] | None = None
    """With `paragraphs`."""
    subtitles: str | None = None
    """With `subtitles`, and for a job. `srt()` and `vtt()` work without."""
    _cues: str | None = None

    def srt(self) -> str:
        """Subtitles in SRT."""
        return self._subtitles(is_srt=True)

    def vtt(self) -> str:
        """Subtitles in WebVTT."""
        return self._subtitles(is_srt=False)

    def to_dict(self) -> dict[str, Any]:
        """The reply as the protocol has it, ready for JSON."""
        reply = asdict(self, dict_factory=lambda pairs: {name: value for name, value in pairs if value is not None})
        reply.pop("_cues", None)
        return reply | {"language": self.language}

    def _subtitles(self, is_srt: bool) -> str:
        if self._cues is None:
            raise Error('this transcript has no subtitles; ask for them with subtitles="vtt"')
        return _native.subtitles_as(self._cues, is_srt)

    def __str__(self) -> str:
        return _native.readable(json.dumps(self.to_dict()))

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        return f"Transcript(text={text!r}, language={self.language!r}, duration={self.duration})"

    def _repr_html_(self) -> str:
        from html import escape

        def row(chunk: Chunk) -> str:
            minutes, seconds = divmod(int(chunk.start), 60)
            label = chunk.speaker or ("" if chunk.channel is None else f"Channel {chunk.channel}")
            cells = f"{minutes}:{seconds:02}", label, chunk.text
            return "<tr>" + "".join(f'<td style="text-align: left">{escape(cell)}</td>' for cell in cells) + "</tr>"

        table = f"<table>{''.join(map(row, self.chunks))}</table>" if self.chunks else f"<p>{escape(self.text)}</p>"
        # The classes keep a notebook from taking dollar signs for mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-height: 30em; overflow: auto">{table}</div>'


PARTS = {"words": Word, "chunks": Chunk, "paragraphs": Paragraph, "turns": Turn, "speakers": Speaker}
PARTS |= {"skipped": Skipped, "statistics": Statistics, "timings": Timings}


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Fields that this release does not know are left out."""

    def part(name: str, value: Any) -> Any:
        if name not in PARTS or value is None:
            return value
        return [build(PARTS[name], entry) for entry in value] if isinstance(value, list) else build(PARTS[name], value)

    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: part(name, value) for name, value in fields.items() if name in known})


def transcript(reply: Mapping[str, Any], shows_subtitles: bool = True) -> Transcript:
    for warning in reply["warnings"]:
        report(logging.WARNING, warning)
    cues = reply.get("subtitles")
    return build(Transcript, {**reply, "_cues": cues, "subtitles": cues if shows_subtitles else None})
