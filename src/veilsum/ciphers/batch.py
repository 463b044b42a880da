"""The lattice's steps on one batch of words, in NumPy. `kernel` has the same steps, compiled.

A batch's residues are packed without gaps. They are read as 64 rows, and each column is written,
lowest bits first, down a column of as many 64-bit words as the prime has bits. Whole rows can then
be shifted at once.
"""

import numpy as np

from veilsum.arrays import Array, Words
from veilsum.ciphers import gaussian
from veilsum.ciphers.ring import Ring

ROWS = 64


class Steps:
    """`uniform` mod q is the transform of a, and `secret` comes from `prepare`."""

    def __init__(self, ring: Ring, bits: int) -> None:
        self._ring, self._bits = ring, bits
        self._width = ring.prime.bit_length()
        self._word, shift = np.divmod(self._width * np.arange(ROWS), 64)
        self._shift = shift.astype(np.uint64)[:, None]

    def prepare(self, secret: Array) -> Array:
        return self._ring.prepare(secret)

    def errors(self, count: int) -> Array:
        return gaussian.sample(count)

    def encrypt(
        self, uniform: Array, secret: Array, errors: Array, words: Words, packed: Array
    ) -> None:
        """packed = a*secret + errors * 2^bits + words, mod q."""
        values = np.left_shift(errors, self._bits, dtype=np.int64) + words
        self._ring.multiply_add(uniform, secret, values)
        self._pack(values, packed)

    def add(self, total: Array, packed: Array) -> None:
        """total = total + packed, mod q."""
        values = self.unpack(total) + self.unpack(packed)
        # NumPy vectorises division by a constant, but not the remainder.
        self._pack(values - values // self._ring.prime * self._ring.prime, total)

    def decrypt(self, uniform: Array, secret: Array, packed: Array, lift: int, out: Words) -> None:
        """out = (a*secret + packed + lift, mod q), mod 2^bits, less 2^(bits - 1)."""
        values = self.unpack(packed) + lift
        self._ring.multiply_add(uniform, secret, values)
        out[:] = (values & (1 << self._bits) - 1) - (1 << self._bits - 1)

    def unpack(self, packed: Array) -> Array:
        words = packed.reshape(self._width, -1)
        values: Array = words[self._word] >> self._shift
        values |= words.take(self._word + 1, axis=0, mode="clip") << 64 - self._shift
        return values.view(np.int64).reshape(-1) & (1 << self._width) - 1

    def _pack(self, values: Array, packed: Array) -> None:
        rows, words = values.view(np.uint64).reshape(ROWS, -1), packed.reshape(self._width, -1)
        # Rows are narrower than words, so one starts in each word, and only the last runs over.
        firsts = np.searchsorted(self._word, np.arange(self._width))
        np.bitwise_or.reduceat(rows << self._shift, firsts, out=words)
        lasts = firsts[1:] - 1
        words[1:] |= rows[lasts] >> 64 - self._shift[lasts]
