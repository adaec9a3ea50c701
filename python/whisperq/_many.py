"""Keeps enough files running to fill the batches, and gives their results in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from concurrent import futures
from concurrent.futures import Future
from itertools import islice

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
        if isinstance(audios, str | bytes) or hasattr(audios, "read"):
            raise TypeError("transcribe_many takes several files; for one, use transcribe")
        self._total = len(audios) if isinstance(audios, Sized) else None
        self._audios = iter(audios)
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
                while self._fill():
                    yield self._take()
            finally:
                for future in self._in_order:
                    future.cancel()

    def wait(self, timeout: float | None = None) -> None:
        futures.wait(self._running, timeout, futures.FIRST_COMPLETED)

    def _fill(self) -> bool:
        """False once all results have been taken."""
        self._running = [future for future in self._running if not future.done()]
        room = min(self._limit - len(self._running), AHEAD * self._limit - len(self._in_order))
        for audio in islice(self._audios, room):
            future: Future[Transcript] = Future()
            try:
                future = self._start(audio)
            except Error as error:
                future.set_exception(error.with_traceback(None))
            self._in_order.append(future)
            self._running.append(future)
            self._begun += 1
        self._bar.show(self._begun - len(self._running), self._total or self._begun)
        return bool(self._in_order)

    def _take(self) -> Transcript | Error | None:
        """The next result, if it is there."""
        if not self._in_order[0].done():
            return None
        future = self._in_order.popleft()
        # It is not raised, since its traceback would hold the models for as long as the caller keeps it.
        error = future.exception()
        return error if isinstance(error, Error) else future.result()
