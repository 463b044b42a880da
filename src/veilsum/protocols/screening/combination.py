"""`sum(value * point)` for a sketch's secret values, by Pippenger's method over two signed digits.

The server picks the points and can time the reply. So the number of additions depends only on how
many values there are, even when a point is refused.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from veilsum.arrays import Array
from veilsum.crypto import curve
from veilsum.errors import MalformedMessage
from veilsum.protocols.screening.sketch import MAX_NORM

_Term: TypeAlias = tuple[int, bytes]
_SPLITS = np.arange(1, MAX_NORM)
"""The possible bounds on a low digit. Only a value that reaches the bound has a high digit."""
_LEVELS = _SPLITS + (MAX_NORM + _SPLITS) // (2 * _SPLITS)
"""For each split, the largest low digit and the largest high one together."""


def combine(values: Sequence[int], points: Sequence[bytes]) -> bytes:
    """The values' Euclidean length is at most `MAX_NORM`."""
    reaching = len(values) - np.searchsorted(np.sort(np.abs(values)), _SPLITS)
    best = np.argmin(_LEVELS + reaching)
    split, count = int(_SPLITS[best]), int(reaching[best])
    highs, lows = [], []
    for value, point in zip(values, points, strict=True):
        high, raised_low = divmod(value + split, 2 * split)
        highs.append((high, point))
        lows.append((raised_low - split, point))
    # What this split saves on the budget is spent on empty levels.
    upper, _ = _by_levels(_largest_first(highs)[:count], budget(len(values)) - split - count)
    lows.append((split, curve.add(upper, upper)))
    total, refusal = _by_levels(_largest_first(lows), split)
    if refusal is not None:
        raise refusal
    return total


@cache
def budget(size: int) -> int:
    """The fewest levels and high digits, together, that serve any sketch of this many values."""

    def suffices(additions: int) -> bool:
        # To cost more at every split, a sketch needs this many values that reach each.
        needed: Array = np.maximum.accumulate((additions + 1 - _LEVELS)[::-1])[::-1].clip(0)
        return bool(needed[0] > size or needed @ (2 * _SPLITS - 1) > MAX_NORM**2)

    return bisect_left(range(MAX_NORM), True, key=suffices)


def _largest_first(terms: Iterable[_Term]) -> list[_Term]:
    return sorted(terms, key=lambda term: -abs(term[0]))


def _by_levels(terms: Sequence[_Term], level: int) -> tuple[bytes, MalformedMessage | None]:
    """A point joins a running sum at its digit's level. That sum is counted once at each level.

    A point whose digit is zero joins too, and a bad one does not stop the work. Otherwise a
    refusal, or its timing, would show the size of that point's value.
    """
    running = total = curve.IDENTITY
    refusal = None
    for digit, point in terms:
        for _ in range(level - abs(digit)):
            total = curve.add(total, running)
        level = abs(digit)
        try:
            running = (curve.subtract if digit < 0 else curve.add)(running, point)
        except MalformedMessage as error:
            refusal = error
    for _ in range(level):
        total = curve.add(total, running)
    return total, refusal
