"""The lattice's secrets and errors: a discrete Gaussian, by inverting its distribution function.

A sample is the number of thresholds at or below a uniform 64-bit value. The top 16 bits settle
that for all but one value in a thousand, so the other 48 are drawn only then.
"""

import functools
import math
from fractions import Fraction
from itertools import accumulate

import numpy as np

from veilsum.arrays import Array
from veilsum.crypto.streams import Stream, fresh_key

SIGMA = 6.4
LARGEST = 57
"""Beyond this, a value's probability rounds to nothing in 64 bits."""
UNSETTLED = 127
_LOW_BITS = np.uint64(48)


@functools.cache
def thresholds() -> Array:
    """Entry i is 2^64 times the probability of a sample of at most `i - LARGEST`."""
    weights = [Fraction(math.exp(-((x / SIGMA) ** 2) / 2)) for x in range(-LARGEST, LARGEST + 1)]
    *partial, total = accumulate(weights)
    return np.array([round(part / total * 2**64) for part in partial], np.uint64)


def _invert(uniform: Array) -> Array:
    return (np.searchsorted(thresholds(), uniform, "right") - LARGEST).astype(np.int8)


@functools.cache
def by_top_bits() -> Array:
    """The sample for each value of the top 16 bits, or `UNSETTLED`."""
    table = _invert(np.arange(1 << 16, dtype=np.uint64) << _LOW_BITS)
    table[thresholds() >> _LOW_BITS] = UNSETTLED
    return table


def sample(count: int) -> Array:
    """Fresh int8 samples."""
    top = Stream(fresh_key()).read(count, np.uint16)
    samples = by_top_bits().take(top, mode="wrap")
    unsettled = np.flatnonzero(samples == UNSETTLED)
    low = Stream(fresh_key()).read(len(unsettled), np.uint64) >> np.uint64(16)
    samples[unsettled] = _invert(top[unsettled].astype(np.uint64) << _LOW_BITS | low)
    return samples


def sum_bound(terms: int, count: int, failure_bits: int) -> int:
    """The least B that `count` sums of `terms` samples provably keep to, bar a 2^-bits chance.

    A sum reaches B + 1 in magnitude with probability at most 2 exp(-(B + 1)^2 / (2 terms sigma^2)).
    """
    return math.floor(SIGMA * math.sqrt(2 * terms * math.log(count << failure_bits + 1)))
