"""Unsigned values of any width from 8 to 63 bits, packed without gaps.

They are stored in planes, lowest bits first: a 32-, 16- and 8-bit plane as far as the width
allows, then a plane for each bit left. Whole-array operations can then do the work.
"""

import numpy as np
from numpy.typing import DTypeLike

from veilsum.arrays import Array, Buffer


def packed_size(count: int, width: int) -> int:
    return count * (width // 8) + -(-count // 8) * (width % 8)


def _planes(width: int) -> list[tuple[int, np.dtype[np.unsignedinteger]]]:
    """The byte offset and type of each plane of whole bytes."""
    whole = width // 8
    return [(whole & -2 * size, np.dtype(f"<u{size}")) for size in (4, 2, 1) if whole & size]


def _upper_type(bits: int) -> np.dtype[np.unsignedinteger]:
    """What lies above the lowest plane is cheapest to handle in a type no wider than it needs."""
    return np.min_scalar_type((1 << bits) - 1)


def pack(values: Array, width: int) -> list[Array]:
    """The planes of the low `width` bits of integers."""
    (_, lowest), *higher = _planes(width)
    planes = [values.astype(lowest)]
    low_bits = 8 * lowest.itemsize
    if width == low_bits:
        return planes
    upper = np.empty(len(values), _upper_type(width - low_bits))
    np.right_shift(values, low_bits, out=upper, casting="unsafe")
    for _, kind in higher:
        planes.append(upper.astype(kind))
        upper >>= 8 * kind.itemsize
    rest = upper.astype(np.uint8, copy=False)
    return planes + [np.packbits(rest & 1 << bit) for bit in range(width % 8)]


def unpack(data: Buffer, count: int, width: int, dtype: DTypeLike) -> Array:
    """New values of a type that holds `width` bits, from `packed_size(count, width)` bytes."""
    (_, lowest), *higher = _planes(width)
    low = np.frombuffer(data, lowest, count)
    low_bits = 8 * lowest.itemsize
    if width == low_bits:
        return low.astype(dtype)
    upper = np.zeros(count, _upper_type(width - low_bits))
    if width % 8:
        bits = np.frombuffer(data, np.uint8, offset=width // 8 * count).reshape(width % 8, -1)
        for plane in bits[::-1]:
            upper += upper
            upper += np.unpackbits(plane, count=count)
    for offset, kind in reversed(higher):
        upper <<= 8 * kind.itemsize
        upper |= np.frombuffer(data, kind, count, offset * count)
    values = upper.astype(dtype)
    values <<= low_bits
    values |= low
    return values
