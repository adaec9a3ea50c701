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


class Options(TypedDict, total=False):
    """A request's fields. What is left out, or None, takes the default in the settings, but for `subtitles`."""

    language: str | None
    """A code or an English name. "auto" detects one, and "mixed" one for each stretch of speech."""
    languages: Sequence[str] | None
    """Detect only among these."""
    task: Literal["transcribe", "translate"] | None
    speakers: bool | int | tuple[int, int] | Mapping[str, int] | None
    """True finds who spoke when. A number says how many speak, and a pair bounds that."""
    speaker_names: Sequence[str] | None
    """Names in place of the labels, in order of first speech."""
    known_speakers: Mapping[str, Audio] | Sequence[Mapping[str, Any]] | None
    """By name, 2 to 30 s of each voice."""
    paragraphs: bool | None
    word_timestamps: bool | None
    return_timestamps: bool | None
    keywords: Sequence[str] | None
    """Names and terms to favour."""
    prompt: str | None
    verbatim: bool | None
    """True keeps hesitation sounds, and numbers as the model writes them."""
    channels: Literal["mix", "split"] | None
    track: int | None
    detect_voice: bool | None
    subtitles: Literal["srt", "vtt", "off"] | None
    """Fills `Transcript.subtitles`. "off" saves Whisper the word times that `srt()` and `vtt()` need."""
    subtitle_options: Mapping[str, float] | None
    model: str | None
    """One of the models that are loaded."""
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
        try:
            content = given.read()
        except UnicodeDecodeError:
            content = None
        if isinstance(content, Coroutine):
            content.close()
            raise Error("this file is read with `await`; give the bytes of `await file.read()`")
        if not isinstance(content, bytes | bytearray):
            raise Error('the file must be opened in binary mode, as with open(path, "rb")')
        return bytes(content)
    if not hasattr(given, "__array__"):
        raise Error(f"audio must be a path, bytes, a file object or a NumPy array, not {type(given).__name__}")
    if sampling_rate is None or not 1000 <= sampling_rate <= 384_000:
        raise Error("samples need `sampling_rate`, from 1000 to 384000, such as sampling_rate=16000")
    frames = as_frames(given)
    return _native.wav_header(int(sampling_rate), frames.shape[1]) + bytes(frames.tobytes())


def as_frames(samples: Samples, channels: int | None = None) -> Any:
    """32-bit floats, by time and channel. Libraries differ in which comes first, and there are fewer channels."""
    import numpy

    array = numpy.asarray(samples)
    if array.ndim == 1 and (channels is None or array.size % channels == 0):
        array = array.reshape(-1, channels or 1)
    elif array.ndim == 2 and array.shape[1] != (channels or min(array.shape)):
        array = array.T
    if array.ndim != 2 or not 1 <= array.shape[1] <= MAX_CHANNELS or channels not in (None, array.shape[1]):
        raise Error(f"samples of the shape {numpy.shape(samples)} are not {channels or 'a few'} channels of audio")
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
