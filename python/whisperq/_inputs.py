"""Audio, options and settings, from the forms that callers give to those that the extension takes."""

from __future__ import annotations

import json
import os
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from . import _native
from ._errors import Error


class Readable(Protocol):
    def read(self) -> bytes: ...


class Samples(Protocol):
    def __array__(self) -> Any: ...


Path = str | os.PathLike[str]
Audio = Path | bytes | bytearray | memoryview | Readable | Samples
Fields = tuple[str, list[tuple[str, bytes | str]]]
MAX_CHANNELS = 32
# What other libraries call the options.
OTHER_NAMES = {"initial_prompt": "prompt", "hotwords": "keywords", "vad_filter": "detect_voice", "diarize": "speakers"}
OTHER_NAMES |= {"chunk_length": "chunk_length_s", "num_speakers": "speakers", "log_progress": "progress"}


class Options(TypedDict, total=False):
    """The keyword arguments of `transcribe` and its kin. One that is left out, or None, takes its default.

    language: a code or an English name. "auto" detects one, and "mixed" one for each stretch of speech.
    languages: detect only among these.
    task: "transcribe", or "translate" into English.
    speakers: True finds who spoke when. A number says how many speak, and a pair bounds that.
    speaker_names: names in place of the labels, in order of first speech.
    known_speakers: by name, 2 to 30 s of each voice.
    paragraphs, word_timestamps, statistics: True adds paragraphs, words, or each chunk's statistics.
    return_timestamps: False gives no times within a window.
    keywords: names and terms to favour.
    prompt: text with names to expect.
    verbatim: True keeps hesitation sounds, and numbers as the model writes them.
    channels: "mix", or "split" to transcribe each apart.
    track: which of a file's audio tracks.
    detect_voice: False sends silence and noise to the model too.
    subtitles: "srt" or "vtt" fills `Transcript.subtitles`. "off" saves Whisper the word times that `srt()` needs.
    subtitle_options: max_columns, max_lines and max_seconds of a cue.
    model: one of the models that are loaded.
    temperature: where Whisper's fallback starts.
    chunk_length_s: the longest window.
    priority: "high", "normal" or "low".
    timeout_ms: a deadline for the work.
    id: names the request, or the job.
    """

    language: str | None
    languages: Sequence[str] | None
    task: Literal["transcribe", "translate"] | None
    speakers: bool | int | tuple[int, int] | Mapping[str, int] | None
    speaker_names: Sequence[str] | None
    known_speakers: Mapping[str, Audio] | Sequence[Mapping[str, Any]] | None
    paragraphs: bool | None
    word_timestamps: bool | None
    return_timestamps: bool | None
    keywords: Sequence[str] | None
    prompt: str | None
    verbatim: bool | None
    channels: Literal["mix", "split"] | None
    track: int | None
    detect_voice: bool | None
    subtitles: Literal["srt", "vtt", "off"] | None
    subtitle_options: Mapping[str, float] | None
    model: str | None
    temperature: float | None
    chunk_length_s: float | None
    statistics: bool | None
    priority: Literal["high", "normal", "low"] | None
    timeout_ms: int | None
    id: str | None


def audio(given: Audio, sampling_rate: int | None) -> bytes | str:
    """A path, or a file's bytes."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if hasattr(given, "read"):
        return _read(given)
    if not hasattr(given, "__array__"):
        kind = f"{type(given).__module__}.{type(given).__name__}".removeprefix("builtins.")
        raise Error(f"audio must be a path, bytes, a file object or a NumPy array, not {kind}")
    if sampling_rate is None or not 1000 <= sampling_rate <= 384_000:
        raise Error("samples need `sampling_rate`, from 1000 to 384000, such as sampling_rate=16000")
    frames = as_frames(given)
    return _native.wav_header(int(sampling_rate), frames.shape[1]) + bytes(frames.tobytes())


def _read(file: Any) -> bytes:
    try:
        content = file.read()
    except UnicodeDecodeError:
        content = ""
    except (OSError, ValueError) as error:
        raise Error(f"the file cannot be read: {error}") from error
    if isinstance(content, Coroutine):
        content.close()
        raise Error("this file is read with `await`; give the bytes of `await file.read()`")
    if isinstance(content, str):
        raise Error('the file must be opened in binary mode, as with open(path, "rb")')
    if not isinstance(content, bytes | bytearray):
        raise Error(f"its `read` gives {type(content).__name__} and not a file's bytes; give the samples or the path")
    if not content and getattr(file, "seekable", bool)() and file.tell() > 0:
        raise Error("the file object is at its end; call seek(0) first")
    return bytes(content)


def as_frames(samples: Samples, channels: int | None = None) -> Any:
    """32-bit floats, by time and channel. Libraries differ in which comes first, and there are fewer channels."""
    import numpy

    array = numpy.asarray(samples)
    if array.size == 0 or (array.ndim == 1 and (channels is None or array.size % channels == 0)):
        array = array.reshape(array.size // (channels or 1), channels or 1)
    elif array.ndim == 2 and array.shape[1] != (channels or min(array.shape)):
        array = array.T
    if array.ndim != 2 or not 1 <= array.shape[1] <= MAX_CHANNELS or channels not in (None, array.shape[1]):
        expected = f"fit the stream's channel_count of {channels}" if channels else "look like a few channels of audio"
        raise Error(f"samples of the shape {numpy.shape(samples)} do not {expected}")
    if array.dtype.name in ("int16", "int32", "uint8"):
        half = 2 ** (8 * array.dtype.itemsize - 1)
        return (array.astype("<f4") / half - (array.dtype.kind == "u")).astype("<f4", copy=False)
    if array.dtype.kind != "f":
        raise Error(f"samples must be floats from -1 to 1, int16, int32 or uint8, not {array.dtype}")
    return array.astype("<f4", copy=False)


def fields(options: Mapping[str, Any], sampling_rate: int | None) -> Fields:
    for name in options.keys() - Options.__annotations__.keys():
        advice = f"use `{OTHER_NAMES[name]}`" if name in OTHER_NAMES else "help(whisperq.Options) lists them"
        raise TypeError(f"there is no option `{name}`; {advice}")
    plain = dict(options)
    known = plain.pop("known_speakers", None) or {}
    pairs = known.items() if isinstance(known, Mapping) else [(entry["name"], entry["audio"]) for entry in known]
    if isinstance(bounds := plain.get("speakers"), tuple | list) and len(bounds) == 2:
        plain["speakers"] = {"min": bounds[0], "max": bounds[1]}
    return json.dumps(plain, default=_plain), [(name, audio(voice, sampling_rate)) for name, voice in pairs]


def _plain(value: object) -> object:
    """For NumPy's numbers, and for sets and other collections."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"an option cannot be a {type(value).__name__}")


def settings(given: Mapping[str, object], prefix: str = "") -> list[tuple[str, str]]:
    """A section may be a mapping of its own."""
    values = []
    for key, value in given.items():
        if isinstance(value, Mapping):
            values += settings(value, f"{prefix}{key}.")
        elif value is not None:
            values.append((prefix + key, ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)))
    return values
