"""A progress bar for work that turns out to be long."""

from __future__ import annotations

import time

from . import _native
from ._closing import Closing

# Shorter work shows none.
QUIET_S = 1.0


class Progress(Closing):
    def __init__(self, unit: str, is_wanted: bool) -> None:
        self._bar = _native.Bar(unit) if is_wanted else None
        self._from = time.monotonic() + QUIET_S

    def show(self, done: float, total: float | None) -> None:
        if (bar := self._bar) and total and time.monotonic() >= self._from:
            bar.show(int(done), int(total))

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar and time.monotonic() >= self._from:
            bar.clear()
