"""Vectors in the prime field of p = 2^61 - 1, as uint64 arrays."""

import operator
from collections.abc import Sequence

import numpy as np

from veilsum.arrays import Array, Buffer, Elements
from veilsum.crypto.streams import BLOCK_BYTES, Stream, fresh_key, scratch
from veilsum.errors import MalformedMessage

PRIME = (1 << 61) - 1
_P = np.uint64(PRIME)
_SHORT, _DOT_ROWS = 128, 8192
_LIMB_SHIFTS = [16 * (i + j) for i in range(4) for j in range(4)]
_PER_BLOCK = BLOCK_BYTES // 8


def _below_prime(values: Elements) -> Elements:
    """Reduce values under 2p, in place: subtracting p from a smaller one wraps to a larger."""
    np.minimum(values, values - _P, out=values)
    return values


def reduce(words: Elements) -> Elements:
    """Any uint64 words mod p."""
    carries, low = words >> np.uint64(61), words & _P
    low += carries
    np.minimum(low, np.subtract(low, _P, out=carries), out=low)
    return low


def add(left: Elements, right: Elements) -> Elements:
    return _below_prime(left + right)


def subtract(left: Elements, right: Elements) -> Elements:
    return _below_prime(left + (_P - right))


def from_signed(values: Array) -> Elements:
    """Integers of magnitude below p."""
    # As uint64, a negative value is huge, and adding p wraps it around to the right element.
    elements = values.astype(np.int64).view(np.uint64)
    np.minimum(elements, elements + _P, out=elements)
    return elements


def to_signed(elements: Elements) -> Array:
    """The int64 representatives nearest to zero."""
    values = elements.view(np.int64)
    return values - PRIME * (values > PRIME // 2)


def expand(key: bytes, count: int, *, block: int = 0) -> Elements:
    """61 bits each. One in 2^61 is p itself, which the arithmetic here takes for zero."""
    elements: Elements = Stream(key).read(count, np.uint64, block=block)
    elements &= _P
    return elements


def random(count: int) -> Elements:
    return expand(fresh_key(), count)


def dot(left: Array, right: Array) -> int:
    """The inner product mod p of two contiguous uint64 vectors, which need not be reduced.

    16-bit limbs keep every partial sum exact in float64, so BLAS does the work.
    """
    if len(left) <= _SHORT:
        return sum(map(operator.mul, left.tolist(), right.tolist())) % PRIME
    total = 0
    for start in range(0, len(left), _DOT_ROWS):
        a, b = (
            side[start : start + _DOT_ROWS].view(np.uint16).reshape(-1, 4).astype(np.float64)
            for side in (left, right)
        )
        total += sum(map(operator.lshift, map(int, (a.T @ b).ravel().tolist()), _LIMB_SHIFTS))
    return total % PRIME


def sum_streams(keys: Sequence[bytes], count: int, minus: Sequence[bytes] = ()) -> Elements:
    """The sum of `expand(key, count)` over the keys less `minus`, with one reduction at the end."""
    halves = np.zeros(2 * count, np.uint64)
    streams = [Stream(key) for key in (*keys, *minus)]
    raw = scratch(min(BLOCK_BYTES, 8 * count * len(streams)))
    out = raw.data
    for block, start in enumerate(range(0, count, _PER_BLOCK)):
        part = halves[2 * start : 2 * (start + _PER_BLOCK)]
        size = 4 * len(part)
        batch = BLOCK_BYTES // size
        for first in range(0, len(streams), batch):
            group = streams[first : first + batch]
            for row, stream in enumerate(group):
                stream.fill(block, size, out[row * size :])
            words = raw[: len(group) * size].view(np.uint64)
            words &= _P
            words[max(0, len(keys) - first) * size // 8 :] ^= _P  # p is all ones, so this negates
            rows = words.view(np.uint32).reshape(len(group), -1)
            part += rows[0] if len(group) == 1 else rows.sum(axis=0, dtype=np.uint64)
    low, high = halves[0::2], halves[1::2]
    # 2^32 * high is a rotation of its 61 bits, because 2^61 = 1.
    return reduce(low + ((high << np.uint64(32)) & _P) + (high >> np.uint64(29)))


def parse(data: Buffer, count: int) -> Elements:
    """Exactly `count` reduced elements from another party."""
    if len(data) != 8 * count:
        raise MalformedMessage(f"expected {count} field elements, got {len(data)} bytes")
    elements = np.frombuffer(data, np.uint64)
    if count and elements.max() >= _P:
        raise MalformedMessage("a field element is out of range")
    return elements
