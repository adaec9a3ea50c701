"""The methods that the models in this process and a pool both have."""

from __future__ import annotations

import functools
import os
import pathlib
import stat
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Literal

from . import _command, _inputs, _native
from ._closing import Closing
from ._errors import Error
from ._inputs import Audio, Fields, Options, Path
from ._live import Stream
from ._many import Many
from ._progress import Progress
from ._results import Transcript, transcript
from ._tasks import check_process, finalize, start, wait, wait_async

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Encoding = Literal["s16le", "f32le", "mulaw", "alaw"]
# A generator's file is read at once up to this size. A larger one is held open, and its time shows whether it was written to.
SMALL_FILE_BYTES = 2 << 20
# Writes that are closer together than this may leave a file's time as it was.
CLOCK_TICK_S = 0.01


def file_fields(options: Options, sampling_rate: int | None) -> Fields:
    """Any transcript can then give subtitles."""
    is_timed = options.get("return_timestamps") is not False
    implied = {"subtitles": "vtt"} if is_timed and not options.get("subtitles") else {}
    return _inputs.fields({**options, **implied}, sampling_rate)


def checked_audio(audio: Audio, sampling_rate: int | None) -> tuple[bytes | str, os.stat_result | None]:
    """A path comes with its status. The error for one names it, so that it can be told among many."""
    own = _inputs.audio(audio, sampling_rate)
    if isinstance(own, bytes):
        return own, None
    try:
        status = os.stat(own)
    except (OSError, ValueError):
        raise Error(f"there is no file {own!r}") from None
    if stat.S_ISDIR(status.st_mode):
        raise Error(f"{own!r} is a folder; give its files to transcribe_many")
    return own, status


class BaseTranscriber(Closing):
    """What `Transcriber` and `Pool` both have. Calls from several threads or tasks share batches."""

    def __init__(self, backend: _native.Backend) -> None:
        self._backend = backend
        self._close = finalize(self, backend.close)

    def transcribe(
        self, audio: Audio, *, sampling_rate: int | None = None, progress: bool = True, **options: Unpack[Options]
    ) -> Transcript:
        """Transcribes a path, a file's bytes, a file object, or an array of samples with its `sampling_rate`.

        `options` are those of `whisperq.Options`, such as `speakers=True`. Long work shows a bar in a terminal, unless
        `progress` is False. It raises `whisperq.Error`, and Ctrl-C cancels it.
        """
        with Progress("s of audio", progress) as bar:
            return wait(self._one(audio, sampling_rate, options, bar))

    async def transcribe_async(
        self, audio: Audio, *, sampling_rate: int | None = None, progress: bool = False, **options: Unpack[Options]
    ) -> Transcript:
        """As `transcribe`. Cancelling the task cancels the work."""
        with Progress("s of audio", progress) as bar:
            return await wait_async(self._one(audio, sampling_rate, options, bar))

    def transcribe_many(
        self,
        audios: Iterable[Audio],
        *,
        sampling_rate: int | None = None,
        concurrency: int | None = None,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> Iterator[Transcript | Error]:
        """Transcribes several recordings in shared batches, and yields their results in order. A failure is yielded too.

        It reads `audios` ahead of the results. `concurrency` is how many run at once: by default enough to fill this machine, or 64 in a pool.
        """
        many = self._many(audios, sampling_rate, concurrency, options, progress)
        with closing(many.steps()) as steps:
            for result in steps:
                if result is None:
                    many.wait()
                else:
                    yield result

    async def transcribe_many_async(
        self,
        audios: Iterable[Audio],
        *,
        sampling_rate: int | None = None,
        concurrency: int | None = None,
        progress: bool = False,
        **options: Unpack[Options],
    ) -> AsyncIterator[Transcript | Error]:
        """As `transcribe_many`, for an `async for`."""
        import asyncio

        many = self._many(audios, sampling_rate, concurrency, options, progress)
        with closing(many.steps()) as steps:
            for result in steps:
                if result is None:
                    # The time limit frees the thread after a cancellation.
                    await asyncio.to_thread(many.wait, 1)
                else:
                    yield result

    def live(
        self,
        *,
        sampling_rate: int = 16_000,
        encoding: Encoding = "s16le",
        channel_count: int = 1,
        partials: bool = True,
        silence_ms: int = 500,
        **options: Unpack[Options],
    ) -> Stream:
        """Opens a live stream. Each of its channels is transcribed apart.

        `silence_ms` is the pause that ends an utterance, and with 0 only a commit does. Without `partials` it costs far less.
        """
        return wait(self._open((encoding, sampling_rate, channel_count), partials, silence_ms, options))

    async def live_async(
        self,
        *,
        sampling_rate: int = 16_000,
        encoding: Encoding = "s16le",
        channel_count: int = 1,
        partials: bool = True,
        silence_ms: int = 500,
        **options: Unpack[Options],
    ) -> Stream:
        """As `live`."""
        return await wait_async(self._open((encoding, sampling_rate, channel_count), partials, silence_ms, options))

    def close(self) -> None:
        """Frees the models or the connection, once the work that has begun is done. Dropping the object does so too."""
        self._close()

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    def _start(
        self,
        audio: bytes | str,
        fields: Fields,
        options: Options,
        bar: Progress | None = None,
        holds: bool = False,
    ) -> Future[Transcript]:
        return start(
            self._backend.transcribe,
            audio,
            fields,
            holds,
            convert=functools.partial(transcript, shows_subtitles=bool(options.get("subtitles"))),
            on_update=lambda times: bar.show(*times) if bar else None,
        )

    def _one(self, audio: Audio, sampling_rate: int | None, options: Options, bar: Progress) -> Future[Transcript]:
        fields = file_fields(options, sampling_rate)
        return self._start(checked_audio(audio, sampling_rate)[0], fields, options, bar)

    def _yielded(self, path: str, status: os.stat_result, fields: Fields, options: Options) -> Future[Transcript]:
        """For a file of a generator or a lazy dataset, which may delete it or use it again as soon as it goes on."""
        try:
            if status.st_size <= SMALL_FILE_BYTES:
                return self._start(pathlib.Path(path).read_bytes(), fields, options)
        except OSError as error:
            raise Error(str(error)) from None
        time.sleep(CLOCK_TICK_S if time.time() - status.st_mtime < 1 else 0)
        return self._start(path, fields, options, holds=True)

    def _many(
        self,
        audios: Iterable[Audio],
        sampling_rate: int | None,
        concurrency: int | None,
        options: Options,
        progress: bool,
    ) -> Many:
        check_process()
        fields = file_fields(options, sampling_rate)
        is_lazy = type(audios) not in (list, tuple)

        def begin(item: Audio) -> Future[Transcript]:
            audio, status = checked_audio(item, sampling_rate)
            if is_lazy and isinstance(audio, str) and status and stat.S_ISREG(status.st_mode):
                return self._yielded(audio, status, fields, options)
            return self._start(audio, fields, options)

        return Many(audios, begin, concurrency or self._backend.concurrency, Progress("files", progress))

    def _open(self, form: tuple[str, int, int], partials: bool, silence_ms: int, options: Options) -> Future[Stream]:
        encoding, sampling_rate, channels = form
        if not isinstance(options.get("channels") or "", str):
            raise TypeError("a stream's number of channels is `channel_count`")
        fields = _inputs.fields(options, sampling_rate)
        return start(
            self._backend.live,
            form,
            partials,
            silence_ms,
            fields,
            convert=lambda native: Stream(native, encoding, channels),
        )


class Transcriber(BaseTranscriber):
    """Speech models that run in this process. The first use downloads them.

    `model` is a Hugging Face id or a folder; by default Parakeet, with Whisper for other languages. `settings` has keys
    such as "engine.threads". They go over the WHISPERQ_* variables, and those over the TOML file `config`.
    """

    def __init__(
        self, model: Path | None = None, *, settings: Mapping[str, object] | None = None, config: Path | None = None
    ) -> None:
        super().__init__(wait(_load(model, settings, config)))

    @classmethod
    async def load_async(
        cls, model: Path | None = None, *, settings: Mapping[str, object] | None = None, config: Path | None = None
    ) -> Self:
        """As `Transcriber(...)`."""
        backend = await wait_async(_load(model, settings, config))
        loaded = cls.__new__(cls)
        BaseTranscriber.__init__(loaded, backend)
        return loaded


def _load(model: Path | None, settings: Mapping[str, object] | None, config: Path | None) -> Future[_native.Backend]:
    values = _inputs.settings(settings or {}) + _inputs.settings({"model.name": model})
    return start(_native.load, config, values, _command.script(), convert=lambda backend: backend)
