"""Keeps enough files running to fill the batches, and gives their results in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent import futures
from concurrent.futures import Future

from ._errors import Error
from ._inputs import Audio
from ._progress import Progress
from ._results import Transcript

# How many results may wait for a slow file before them, as a multiple of the files that run at once.
AHEAD = 16


class Many:
    def __init__(
        self, audios: Iterable[Audio], start: Callable[[Audio], Future[Transcript]], limit: int, bar: Progress
    ):
        is_array = hasattr(audios, "__array__") and _is_number(next(iter(audios), None))
        if isinstance(audios, str | bytes | os.PathLike) or hasattr(audios, "read") or is_array:
            raise TypeError("transcribe_many takes several recordings, as in a list; for one, use transcribe")
        if not isinstance(audios, Iterable) and hasattr(audios, "__aiter__"):
            raise TypeError("transcribe_many_async takes no async iterator; give each item a task of transcribe_async")
        self._total = len(audios) if isinstance(audios, Sized) else None
        self._audios: Iterator[Audio] | None = iter(audios)
        # What the iterator has raised. The results before it come first.
        self._fault: Exception | None = None
        self._start = start
        self._limit = max(limit, 1)
        self._bar = bar
        self._begun = 0
        self._in_order: deque[Future[Transcript]] = deque()
        self._running: list[Future[Transcript]] = []

    def steps(self) -> Generator[Transcript | Error | None, None, None]:
        """The results. After None, the caller must `wait`. Closing this cancels what is left."""
        with self._bar:
            try:
                while self._audios is not None or self._in_order:
                    # One at a time, since the next may be long in coming.
                    has_begun = self._begin_next()
                    self._bar.show(self._begun - len(self._running), self._total or self._begun)
                    if self._in_order and self._in_order[0].done():
                        yield self._take()
                    elif self._in_order and not has_begun:
                        yield None
            finally:
                for future in self._in_order:
                    future.cancel()
        if self._fault:
            raise self._fault

    def wait(self, timeout: float | None = None) -> None:
        futures.wait(self._running, timeout, futures.FIRST_COMPLETED)

    def _begin_next(self) -> bool:
        """False if there is none, or no room for it."""
        self._running = [future for future in self._running if not future.done()]
        if self._audios is None or len(self._running) >= self._limit or len(self._in_order) >= AHEAD * self._limit:
            return False
        try:
            audio = next(self._audios)
        except Exception as fault:  # noqa: BLE001
            self._audios = None
            self._fault = None if isinstance(fault, StopIteration) else fault
            return False
        future: Future[Transcript] = Future()
        try:
            future = self._start(audio)
        except Error as error:
            # A traceback, also that of its cause, would hold the models for as long as the caller keeps the error.
            error.__cause__ = error.__context__ = None
            future.set_exception(error.with_traceback(None))
        self._in_order.append(future)
        self._running.append(future)
        self._begun += 1
        return True

    def _take(self) -> Transcript | Error:
        future = self._in_order.popleft()
        # It is not raised, since its traceback would hold the models for as long as the caller keeps it.
        error = future.exception()
        return error if isinstance(error, Error) else future.result()


def _is_number(item: object) -> bool:
    return getattr(item, "shape", None) == () and not isinstance(item, str)
