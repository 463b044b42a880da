"""The loops of `kernels`, for Numba. Only `kernels` imports this, and only for long inputs."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from veilsum.arrays import Array, Elements, Words
from veilsum.crypto.field import PRIME
from veilsum.jit import compiled
from veilsum.proofs import kernels

_P = np.uint64(PRIME)
_LOW = np.uint64((1 << 32) - 1)
_29, _32, _61 = np.uint64(29), np.uint64(32), np.uint64(61)
_LANES = kernels.LANES
_LANES_AT_ONCE = 4
"""So many lanes' buckets fit the first-level cache."""
_OUT = types.uint64[::1]
# Read-only types take writable arrays too, so each loop compiles once.
_VECTOR = types.Array(types.uint64, 1, "C", readonly=True)
_MATRIX = types.Array(types.uint64, 2, "C", readonly=True)
_WORDS = types.Array(types.int32, 1, "C", readonly=True)
_PICKS = types.Array(types.uint8, 1, "C", readonly=True)

_inlined = njit(inline="always")
_product = _inlined(kernels.product)
_unpadded = _inlined(kernels.unpadded)


@_inlined
def _reduce(value: np.uint64) -> np.uint64:
    value = (value & _P) + (value >> _61)
    return min(value, value - _P)


@_inlined
def _element(word: np.int32) -> np.uint64:
    value = np.uint64(np.int64(word))
    return min(value, value + _P)


@_inlined
def _dot(left: Elements, right: Elements) -> np.uint64:
    """For fewer than 2^29 terms."""
    low = high = np.uint64(0)
    for i in range(min(len(left), len(right))):
        term = _product(left[i], right[i])
        low += term & _LOW
        high += term >> _32
    return _reduce(low + ((high << _32) & _P) + (high >> _29))


@compiled(_VECTOR, _VECTOR)
def dot(left: Elements, right: Elements) -> np.uint64:
    return _dot(left, right)


@compiled(_MATRIX, _VECTOR)
def dots(vectors: Elements, weights: Elements) -> Elements:
    out = np.empty(len(vectors), np.uint64)
    for i in range(len(vectors)):
        out[i] = _dot(vectors[i], weights)
    return out


@compiled(_OUT, _VECTOR, types.uint64)
def add_multiple(total: Elements, values: Elements, factor: np.uint64) -> None:
    if factor == 1:
        for i in range(len(total)):
            total[i] = _reduce(total[i] + values[i])
    else:
        for i in range(len(total)):
            total[i] = _reduce(total[i] + _product(factor, values[i]))


@compiled(_OUT, _WORDS)
def add_words(total: Elements, words: Words) -> None:
    for i in range(len(total)):
        total[i] = _reduce(total[i] + _element(words[i]))


@compiled(_OUT, _WORDS)
def from_words(out: Elements, words: Words) -> None:
    for i in range(len(out)):
        out[i] = _element(words[i])


@compiled(types.int32[::1], _WORDS, _VECTOR)
def unpad(out: Words, low: Words, pad: Elements) -> None:
    for i in range(len(out)):
        out[i] = _unpadded(low[i], pad[i])


def _type_scatter(
    _context: Any, buckets: Any, values: Any, picks: Any, place: Any, first: Any, strands: Any
) -> Any:
    """Add the strands' values at a place to the picked bucket of each lane from `first` on.

    Numba makes no vector instruction of so short a loop, so this is written in LLVM's terms.
    """
    if not isinstance(strands, types.IntegerLiteral):
        return None
    width, word = strands.literal_value, ir.IntType(64)
    vector = ir.VectorType(word, width)
    prime = vector([PRIME] * width)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        buckets, values, picks = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], given[:3], strict=True)
        )
        place, first = given[3:5]

        def row(data: Any, index: Any) -> Any:
            start = builder.gep(data, [builder.mul(index, word(width))])
            return builder.bitcast(start, vector.as_pointer())

        value = builder.load(row(values, place), align=8)
        for offset in range(_LANES_AT_ONCE):
            lane = builder.add(first, word(offset))
            pick = builder.gep(picks, [builder.add(builder.mul(place, word(_LANES)), lane)])
            slot = builder.add(builder.mul(lane, word(256)), builder.zext(builder.load(pick), word))
            bucket = row(buckets, slot)
            total = builder.add(builder.load(bucket, align=8), value)
            less = builder.sub(total, prime)
            least = builder.select(builder.icmp_unsigned("<", total, less), total, less)
            builder.store(least, bucket, align=8)

    return types.void(buckets, values, picks, place, first, strands), emit


_scatter = cast(Callable[..., None], intrinsic(prefer_literal=True)(_type_scatter))


@compiled(_OUT, _MATRIX, _PICKS)
def fill_buckets(buckets: Elements, values: Elements, picks: Array) -> None:
    """`values` has a column for each of 1, 2 or 4 strands."""
    places, strands = values.shape
    for first in range(0, _LANES, _LANES_AT_ONCE):
        if strands == 4:
            for place in range(places):
                _scatter(buckets, values, picks, place, first, 4)
        elif strands == 2:
            for place in range(places):
                _scatter(buckets, values, picks, place, first, 2)
        else:
            for place in range(places):
                _scatter(buckets, values, picks, place, first, 1)
