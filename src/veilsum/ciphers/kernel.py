"""The lattice's steps on one batch, compiled. Importing this module imports Numba.

A step is a few long calls, so threads seldom wait for the interpreter's lock.

Residues are integers held in float64. A fused multiply-add gives the rounding error of a product,
so arithmetic mod q < 2^50 is exact, and it vectorises where 64-bit integer products do not.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic

from veilsum import memory
from veilsum.arrays import Array, Floats, Words
from veilsum.ciphers import gaussian
from veilsum.ciphers.batch import ROWS, Steps
from veilsum.ciphers.gaussian import LARGEST, UNSETTLED
from veilsum.ciphers.ring import DEGREE, Ring
from veilsum.crypto.streams import Stream, fresh_key
from veilsum.jit import compiled

_inlined = numba.njit(forceinline=True, error_model="numpy")


class CompiledSteps(Steps):
    """These overwrite `uniform`."""

    def __init__(self, ring: Ring, bits: int) -> None:
        super().__init__(ring, bits)
        self._q = float(ring.prime)
        self._roots = self._centred(ring.inverse_roots)

    def _centred(self, residues: Array) -> Floats:
        centred: Floats = residues - self._q * (residues > self._q / 2)
        return centred

    def prepare(self, secret: Array) -> Array:
        return self._centred(super().prepare(secret))

    def errors(self, count: int) -> Array:
        errors, done = memory.empty(count, np.int16), 0
        while done < count:
            random = Stream(fresh_key()).read(count + count // 128 + 4, np.uint16)
            done += _sample(random, gaussian.by_top_bits(), gaussian.thresholds(), errors[done:])
        return errors

    def encrypt(
        self, uniform: Array, secret: Array, errors: Array, words: Words, packed: Array
    ) -> None:
        pads, row = self._pads(uniform, secret), self._spare_row(packed)
        _encrypt(pads, errors, words, packed, row, self._q, self._width, self._bits)

    def add(self, total: Array, packed: Array) -> None:
        _add(total, packed, self._spare_row(packed), self._ring.prime, self._width)

    def decrypt(self, uniform: Array, secret: Array, packed: Array, lift: int, out: Words) -> None:
        _decrypt(self._pads(uniform, secret), packed, lift, out, self._q, self._width, self._bits)

    def _pads(self, uniform: Array, secret: Floats) -> Floats:
        pads = uniform.view(np.float64)
        _multiply(pads, secret, self._roots, self._q)
        return pads

    def _spare_row(self, packed: Array) -> Array:
        return np.empty(len(packed) // self._width, np.int64)


def _type_fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float64(numba.float64, numba.float64, numba.float64), emit


_fma = cast(Callable[[float, float, float], float], intrinsic(_type_fma))


@_inlined
def _reduce(value: float, q: float) -> float:
    """A residue of magnitude about q / 2 at most."""
    return _fma(-np.rint(value * (1.0 / q)), q, value)


@_inlined
def _times(value: float, factor: float, q: float) -> float:
    rounded = value * factor
    return _reduce(rounded, q) + _fma(value, factor, -rounded)


@_inlined
def _modulo(word: np.uint64, q: float) -> float:
    low = word & np.uint64(0xFFFFFFFF)
    return _reduce(float(word - low), q) + float(low)


@compiled()
def _multiply(work: Floats, prepared: Floats, roots: Floats, q: float) -> None:
    """The ring's product, in place. At first `work` holds the bits of the uniform words."""
    span = len(work) // DEGREE

    # The pointwise product, with the first stage of the inverse transform.
    for group in range(DEGREE // 2):
        first, second, root = (
            prepared[2 * group],
            prepared[2 * group + 1],
            roots[DEGREE // 2 + group],
        )
        start = 2 * group * span
        upper, lower = work[start : start + span], work[start + span : start + 2 * span]
        for i in range(span):
            a = _times(_modulo(np.float64(upper[i]).view(np.uint64), q), first, q)
            b = _times(_modulo(np.float64(lower[i]).view(np.uint64), q), second, q)
            upper[i] = _reduce(a + b, q)
            lower[i] = _times(a - b, root, q)

    # The other ten stages, two to a pass over memory.
    groups, span = DEGREE // 8, 2 * span
    while groups:
        for group in range(groups):
            root = roots[groups + group]
            left, right = roots[2 * (groups + group)], roots[2 * (groups + group) + 1]
            start = 4 * group * span
            row0 = work[start : start + span]
            row1 = work[start + span : start + 2 * span]
            row2 = work[start + 2 * span : start + 3 * span]
            row3 = work[start + 3 * span : start + 4 * span]
            for i in range(span):
                a, b = row0[i] + row1[i], _times(row0[i] - row1[i], left, q)
                c, d = row2[i] + row3[i], _times(row2[i] - row3[i], right, q)
                row0[i] = _reduce(a + c, q)
                row1[i] = _reduce(b + d, q)
                row2[i] = _times(a - c, root, q)
                row3[i] = _times(b - d, root, q)
        groups, span = groups // 4, span * 4


@_inlined
def _residue(value: float, q: float) -> np.int64:
    reduced = _reduce(value, q)
    return np.int64(reduced + q if reduced < 0 else reduced)


@_inlined
def _place(packed: Array, row: int, width: int) -> tuple[Array, Array, np.uint64]:
    """The words in which a row starts, those into which it may run, and its shift."""
    columns, word = len(packed) // width, row * width // 64
    start = word * columns
    following = start + columns * (word + 1 < width)
    shift = np.uint64(row * width % 64)
    return packed[start : start + columns], packed[following : following + columns], shift


@_inlined
def _join(low: np.uint64, high: np.uint64, shift: np.uint64, width: int) -> np.int64:
    joined = low >> shift | high << np.uint64(1) << np.uint64(63) - shift
    return np.int64(joined) & (1 << width) - 1


@compiled()
def _pack_row(values: Array, row: int, width: int, packed: Array) -> None:
    """This leaves the bits of the other rows as they are."""
    low, high, shift = _place(packed, row, width)
    ones, rest = np.uint64((1 << width) - 1), np.uint64(64) - shift
    for i in range(len(low)):
        low[i] = low[i] & ~(ones << shift) | np.uint64(values[i]) << shift
    if rest < np.uint64(width):
        for i in range(len(high)):
            high[i] = high[i] & ~(ones >> rest) | np.uint64(values[i]) >> rest


@compiled()
def _sample(random: Array, by_top_bits: Array, thresholds: Array, out: Array) -> int:
    """`gaussian.sample` from 16-bit words, for as long as they last. Returns how many it drew."""
    used = 0
    for i in range(len(out)):
        if used + 4 > len(random):
            return i
        out[i] = by_top_bits[random[np.uint64(used)]]
        if out[i] != UNSETTLED:
            used += 1
            continue
        uniform, value = np.uint64(0), -LARGEST
        for _ in range(4):
            uniform, used = uniform << np.uint64(16) | random[used], used + 1
        for threshold in thresholds:
            value += threshold <= uniform
        out[i] = value
    return len(out)


@compiled()
def _encrypt(
    pads: Floats, errors: Array, words: Words, packed: Array, values: Array,
    q: float, width: int, bits: int,
) -> None:  # fmt: skip
    columns = len(values)
    for row in range(ROWS):
        start = row * columns
        pad, error, word = pads[start:], errors[start:], words[start:]
        for i in range(columns):
            values[i] = _residue(pad[i] + ((np.int64(error[i]) << bits) + word[i]), q)
        _pack_row(values, row, width, packed)


@compiled()
def _add(total: Array, packed: Array, values: Array, q: int, width: int) -> None:
    """`total` is below q and `packed` below 2q, so two subtractions reduce their sum."""
    for row in range(ROWS):
        low, high, shift = _place(total, row, width)
        other_low, other_high, _ = _place(packed, row, width)
        for i in range(len(values)):
            value = _join(low[i], high[i], shift, width)
            value += _join(other_low[i], other_high[i], shift, width)
            value -= q if value >= q else 0
            values[i] = value - q if value >= q else value
        _pack_row(values, row, width, total)


@compiled()
def _decrypt(
    pads: Floats, packed: Array, lift: int, out: Words, q: float, width: int, bits: int
) -> None:
    columns, half = len(out) // ROWS, 1 << bits - 1
    for row in range(ROWS):
        low, high, shift = _place(packed, row, width)
        pad, word = pads[row * columns :], out[row * columns :]
        for i in range(columns):
            value = _join(low[i], high[i], shift, width) + lift
            word[i] = (_residue(pad[i] + value, q) & 2 * half - 1) - half
