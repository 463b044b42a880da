"""The field loops that the norm proof and the key-centre sum spend their time in.

Short inputs run in NumPy and compile nothing. `compiled` holds the same loops for long ones.
"""

from functools import cache
from types import ModuleType
from typing import Any, cast

import numpy as np

from veilsum import memory
from veilsum.arrays import Array, Elements, Words
from veilsum.crypto import field

LANES = 16
"""Random bytes per place. Each of their bits says whether the place is in one subset."""
STRANDS = (1, 2, 4)
"""Wider additions are no quicker for each value."""
_WORTH_COMPILING = 1 << 15
_PRIME = field.PRIME
_P = np.uint64(_PRIME)
_LOW = np.uint64((1 << 32) - 1)
_3, _29, _32, _61 = np.uint64(3), np.uint64(29), np.uint64(32), np.uint64(61)
_BITS_OF_BYTE = ((np.arange(256) >> np.arange(8)[:, None]) & 1).astype(np.float64)


def product(left: Any, right: Any) -> Any:
    """`left * right` mod p, below 2^63 but not reduced. It rests on 2^61 = 1."""
    left_low, left_high, right_low, right_high = (
        left & _LOW,
        left >> _32,
        right & _LOW,
        right >> _32,
    )
    low = left_low * right_low
    middle = left_low * right_high + left_high * right_low
    high = left_high * right_high
    return (low & _P) + (low >> _61) + ((middle << _32) & _P) + (middle >> _29) + (high << _3)


def multiply(left: Elements, right: Elements) -> Elements:
    return field.reduce(product(left, right))


def dot(left: Elements, right: Elements) -> int:
    return int(_compiled().dot(left, right)) if _compiles(len(left)) else field.dot(left, right)


def dots(vectors: Elements, weights: Elements) -> Elements:
    """The product of each of a matrix's rows with `weights`."""
    if _compiles(vectors.size):
        return cast(Elements, _compiled().dots(vectors, weights))
    terms = product(vectors, weights)
    return _join((terms & _LOW).sum(axis=1), (terms >> _32).sum(axis=1))


def add_multiple(total: Elements, values: Elements, factor: int = 1) -> None:
    """`total += factor * values`, in place."""
    element = np.uint64(factor % field.PRIME)
    if _compiles(len(total)):
        _compiled().add_multiple(total, values, element)
    else:
        total[:] = field.reduce(total + (values if factor == 1 else product(values, element)))


def add_words(total: Elements, words: Words) -> None:
    """`total += words`, in place."""
    if _compiles(len(total)):
        _compiled().add_words(total, words)
    else:
        total[:] = field.add(total, field.from_signed(words))


def from_words(words: Words) -> Elements:
    if not _compiles(len(words)):
        return field.from_signed(words)
    elements = memory.empty(len(words), np.uint64)
    _compiled().from_words(elements, words)
    return elements


def unpadded(low: Any, pad: Any) -> Any:
    """The signed word x, from the low 32 bits of (x + pad) mod p.

    p is -1 mod 2^32, so those bits are off by one exactly where x + pad left the range [0, p).
    """
    word = np.int32(low - np.int32(pad))
    padded = np.int64(pad) + word
    return word - (padded >= _PRIME) + (padded < 0)


def unpad(out: Words, low: Words, pad: Elements) -> None:
    if _compiles(len(out)):
        _compiled().unpad(out, low, pad)
    else:
        out[:] = unpadded(low, pad)


class SubsetSums:
    """The sums of 8 * LANES random subsets of each strand of a vector that comes in pieces.

    A value goes into one of 256 buckets per lane, so one addition serves eight subsets. Value i
    belongs to strand i mod `strands`. The strands share their subsets, so that the addition, as
    one vector instruction, serves them all.
    """

    def __init__(self, strands: int) -> None:
        if strands not in STRANDS:
            raise ValueError(f"no loop is compiled for {strands} strands")
        self._strands = strands
        self._buckets = memory.zeros(LANES * 256 * strands, np.uint64)

    def add(self, values: Elements, picks: Array) -> None:
        """`picks` holds LANES bytes for each of at most 2^21 places: a value of each strand."""
        strands = self._strands
        by_place = values.reshape(-1, strands)
        picks = picks.reshape(len(by_place), LANES)
        if _compiles(len(values)):
            _compiled().fill_buckets(self._buckets, by_place, picks.ravel())
            return
        lanes = np.ascontiguousarray(picks.T, np.intp)
        low, high = (
            np.stack([[np.bincount(lane, strand, 256) for lane in lanes] for strand in half.T], -1)
            for half in _halves(by_place)
        )
        self._buckets = field.add(self._buckets, _join(low, high).ravel())

    def totals(self) -> Elements:
        """A row for each subset, and a column for each strand."""
        buckets = self._buckets.reshape(LANES, 256, self._strands)
        low, high = (_BITS_OF_BYTE @ half for half in _halves(buckets))
        return _join(low, high).reshape(-1, self._strands)


def _halves(values: Elements) -> tuple[Array, Array]:
    return (values & _LOW).astype(np.float64), (values >> _32).astype(np.float64)


def _join(low: Array, high: Array) -> Elements:
    """`low + 2^32 * high` mod p, for whole numbers below 2^61."""
    low, high = low.astype(np.uint64, copy=False), high.astype(np.uint64, copy=False)
    return field.reduce(low + ((high << _32) & _P) + (high >> _29))


def _compiles(size: int) -> bool:
    # Loading is the whole cost, so once that is paid short inputs use the compiled loops too.
    return size >= _WORTH_COMPILING or _compiled.cache_info().currsize > 0


@cache
def _compiled() -> ModuleType:
    from veilsum.proofs import compiled

    return compiled
