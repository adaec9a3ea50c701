"""Who spoke when: RTTM files, and diarization error."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from scipy.optimize import linear_sum_assignment

Turn = tuple[float, float, str]
"""A start, an end and a speaker."""
FRAMES_PER_SECOND = 100
COLLAR_S = 0.25


@dataclass(frozen=True)
class Errors:
    """In seconds. Where two speak at once, both count."""

    speech: float = 0
    missed: float = 0
    false_alarm: float = 0
    confusion: float = 0

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def percentages(self) -> list[float]:
        """The whole error, and then its three parts."""
        parts = [100 * part / self.speech for part in (self.missed, self.false_alarm, self.confusion)]
        return [sum(parts), *parts]


def read_rttm(path: Path) -> list[Turn]:
    rows = (line.split() for line in path.read_text().splitlines() if line.startswith("SPEAKER"))
    return [(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in rows]


def speakers(turns: list[Turn]) -> list[str]:
    return sorted({speaker for *_, speaker in turns})


def frame(seconds: float) -> int:
    return max(0, round(seconds * FRAMES_PER_SECOND))


def activity(turns: list[Turn], frames: int) -> Any:
    """A row for each speaker."""
    names = speakers(turns)
    rows = numpy.zeros((len(names), frames), numpy.float32)
    for start, end, speaker in turns:
        rows[names.index(speaker), frame(start) : frame(end)] = 1
    return rows


def errors(reference: list[Turn], found: list[Turn]) -> Errors:
    """Leaves out COLLAR_S on either side of each boundary in the reference, and pairs the speakers as best it can."""
    frames = frame(max(end for _, end, _ in reference + found) + COLLAR_S)
    scored = numpy.ones(frames, bool)
    for boundary in (time for start, end, _ in reference for time in (start, end)):
        scored[frame(boundary - COLLAR_S) : frame(boundary + COLLAR_S)] = False
    right, heard = (activity(turns, frames)[:, scored] for turns in (reference, found))
    shared = right @ heard.T
    matched = shared[linear_sum_assignment(shared, maximize=True)].sum()
    both = numpy.minimum(right.sum(0), heard.sum(0)).sum()
    parts = right.sum(), right.sum() - both, heard.sum() - both, both - matched
    return Errors(*(float(part) / FRAMES_PER_SECOND for part in parts))


def pairing(reference: list[Turn], found: list[Turn]) -> dict[str, str]:
    """For each speaker that was found, the one in the reference that it stands for, if there is one."""
    frames = frame(max(end for _, end, _ in reference + found))
    rows, columns = linear_sum_assignment(activity(reference, frames) @ activity(found, frames).T, maximize=True)
    return {speakers(found)[column]: speakers(reference)[row] for row, column in zip(rows, columns, strict=True)}
