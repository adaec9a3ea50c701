"""A live stream."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._closing import Closing
from ._errors import Error
from ._inputs import Samples, as_frames
from ._results import Word, build
from ._tasks import check_process, finalize, start, wait, wait_async

if TYPE_CHECKING:
    from typing_extensions import Self

# Filters overshoot 1, but not by this much.
MAX_SAMPLE = 16


@dataclass(slots=True, repr=False)
class Event:
    """News of a stream. A `final` never changes, and replaces the `partial`s before it. Times are seconds."""

    type: Literal["speech_started", "speech_stopped", "partial", "final", "skipped", "done"]
    text: str = ""
    start: float | None = None
    end: float | None = None
    at: float | None = None
    """Of `speech_started` and `speech_stopped`."""
    channel: int | None = None
    speaker: str | None = None
    language: str | None = None
    confidence: float | None = None
    words: list[Word] | None = None
    reason: str | None = None
    """Of `skipped`."""
    duration: float | None = None
    """Of `done`, as is `warnings`."""
    warnings: list[str] | None = None

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Event({', '.join(f'{name}={value!r}' for name, value in values if value not in (None, ''))})"


class _Chain:
    """Each future gives an event and the next future, or None at the end. So a wait that is given up loses nothing."""

    def __init__(self) -> None:
        self.last = self._link()
        # A stream may be closed in another thread than the one that adds to it.
        self._lock = threading.RLock()

    @staticmethod
    def _link() -> Future[Any]:
        link: Future[Any] = Future()
        # It can then not be cancelled.
        link.set_running_or_notify_cancel()
        return link

    def add(self, event: dict[str, Any]) -> None:
        with self._lock:
            if event["type"] != "alive" and not self.last.done():
                link, self.last = self.last, self._link()
                link.set_result((build(Event, event), self.last))

    def end(self, following: Future[None]) -> None:
        with self._lock:
            if not following.cancelled() and (error := following.exception()):
                self.last.set_exception(error)
            else:
                self.last.set_result(None)


class Stream(Closing):
    """Takes audio, and gives events to a `for` or `async for`, also in another thread or task.

    `end()` ends the audio, and the last events follow. Leaving a `with` block drops whatever is left.
    """

    def __init__(self, native: _native.Stream, encoding: str, channels: int) -> None:
        self._native = native
        self._encoding = encoding
        self._channels = channels
        chain = _Chain()
        self._next = chain.last
        following = start(native.follow, convert=lambda _: None, on_update=chain.add)
        following.add_done_callback(chain.end)
        self._close = finalize(self, following.cancel)

    def send(self, samples: bytes | bytearray | memoryview | Samples) -> None:
        """Adds bytes in the stream's encoding, or an array. It waits while a minute of audio is not yet final."""
        wait(self._send(self._encoded(samples)))

    async def send_async(self, samples: bytes | bytearray | memoryview | Samples) -> None:
        """As `send`."""
        await wait_async(self._send(self._encoded(samples)))

    def commit(self) -> None:
        """Ends the utterance after the audio so far."""
        wait(self._send(None))

    async def commit_async(self) -> None:
        """As `commit`."""
        await wait_async(self._send(None))

    def end(self) -> None:
        """Says that no more audio comes. It does not wait."""
        start(self._native.end, convert=lambda _: None)

    def close(self) -> None:
        """Cancels the stream."""
        self._close()

    def _send(self, samples: bytes | None) -> Future[None]:
        return start(self._native.send, samples, convert=lambda _: None)

    def _encoded(self, samples: bytes | bytearray | memoryview | Samples) -> bytes:
        if isinstance(samples, bytes | bytearray | memoryview):
            return bytes(samples)
        import numpy

        array = numpy.asarray(samples)
        frames = as_frames(array, self._channels)
        if self._encoding not in ("s16le", "f32le"):
            raise Error(f"a stream in {self._encoding} takes bytes")
        # A file's level is known from all of it. A piece of a stream may be silence, or 16 bits in a wider type.
        if array.dtype.name == "int32" or not (abs(frames) <= MAX_SAMPLE).all():
            raise Error("a stream takes floats from -1 to 1, or int16; divide other samples by their full scale")
        return bytes(
            (frames if self._encoding == "f32le" else (frames * 32768).clip(-32768, 32767).astype("<i2")).tobytes()
        )

    def _advance(self, link: tuple[Event, Future[Any]] | None, stop: type[Exception]) -> Event:
        if link is None:
            raise stop
        event, self._next = link
        return event

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        check_process()
        return self._advance(self._next.result(), StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        check_process()
        return self._advance(await wait_async(self._next), StopAsyncIteration)
