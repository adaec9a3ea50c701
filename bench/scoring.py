"""Word errors with Whisper's normalisers, and a paired bootstrap."""

import numpy
from clips import words
from numpy.typing import NDArray
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

ENGLISH, BASIC = EnglishTextNormalizer(), BasicTextNormalizer()
RESAMPLES = 2000

# How many of a sample's units are counted, and how many it has.
Count = tuple[int, int]


def normalised(text: str, language: str) -> str:
    """Scripts without spaces are scored by character."""
    return str(ENGLISH(text)) if language == "en" else " ".join(words(BASIC(text)))


def edit_costs(reference: list[str], heard: list[str], anywhere: bool = False) -> NDArray[numpy.int32]:
    """Edit distances between all prefixes. With `anywhere`, words before the reference cost nothing."""
    found, steps = numpy.array(heard, dtype=str), numpy.arange(len(heard) + 1)
    costs = numpy.zeros((len(reference) + 1, len(heard) + 1), dtype=numpy.int32)
    costs[0] = 0 if anywhere else steps
    for row, expected in enumerate(reference, 1):
        above = costs[row - 1]
        without_insertions = numpy.append(row, numpy.minimum(above[:-1] + (found != expected), above[1:] + 1))
        costs[row] = numpy.minimum.accumulate(without_insertions - steps) + steps
    return costs


def errors_by_word(reference: list[str], heard: list[str]) -> list[int]:
    """An inserted word counts against the reference word before it."""
    costs, errors = edit_costs(reference, heard), [0] * max(len(reference), 1)
    row, column = len(reference), len(heard)
    while row or column:
        if (
            row
            and column
            and costs[row, column] == costs[row - 1, column - 1] + (reference[row - 1] != heard[column - 1])
        ):
            row, column = row - 1, column - 1
            errors[row] += reference[row] != heard[column]
        elif row and costs[row, column] == costs[row - 1, column] + 1:
            row -= 1
            errors[row] += 1
        else:
            column -= 1
            errors[max(row - 1, 0)] += 1
    return errors


def percentage(counts: list[Count]) -> float:
    return 100 * sum(counted for counted, _ in counts) / max(sum(units for _, units in counts), 1)


def interval(counts: list[Count], baseline: list[Count]) -> tuple[float, float]:
    """The 95% interval of the difference in points, from resampling both runs' samples in pairs."""
    own, other = numpy.array(counts), numpy.array(baseline)
    drawn = numpy.random.default_rng(0).integers(len(own), size=(RESAMPLES, len(own)))
    differences = (own[drawn, 0] - other[drawn, 0]).sum(axis=1) / own[drawn, 1].sum(axis=1).clip(1)
    low, high = 100 * numpy.quantile(differences, [0.025, 0.975])
    return low, high
