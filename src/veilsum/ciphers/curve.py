"""Multi-key exponential ElGamal on Curve25519's prime-order group.

    c[j] = x[j]*G + k*R[j]                  with R[j] hashed to the curve from the view and j
    sum(x[j])*G = sum(c[j]) - sum(k)*R[j]   and a table gives the logarithm

All members use the same R[j], and nobody knows its logarithm. So k*R[j] is the key-homomorphic
function of Naor, Pinkas and Reingold (Eurocrypt 1999), pseudorandom under Diffie-Hellman.
"""

import functools

import numpy as np

from veilsum.arrays import Array, Elements, Words
from veilsum.ciphers.logarithms import as_points, map_points, table_for
from veilsum.crypto import curve
from veilsum.crypto.hashing import digest
from veilsum.crypto.streams import Stream, fresh_key
from veilsum.errors import InputError
from veilsum.wire.blob import Blob

MAX_WORDS = 1 << 20
MAX_BITS = 24
# A sum of limbs shows a little of each. With 528 bits, k mod the group's order stays uniform.
_LIMBS, _LIMB_BITS = 11, 48
_MAX_MEMBERS = 1 << 12


def _scalar(key: Elements) -> int:
    return sum(limb << _LIMB_BITS * i for i, limb in enumerate(key.tolist())) % curve.ORDER


@functools.lru_cache(maxsize=1)
def _bases(view: bytes, count: int) -> Array:
    """Every R[j]. They are public, and kept from a member's encryption for its decryption."""
    seed = digest("curve bases", view)
    return map_points(functools.partial(curve.hash_to_point, "curve base", seed), np.arange(count))


class CurveCipher:
    key_length = _LIMBS

    def __init__(self, words: int, bits: int, members: int) -> None:
        if words > MAX_WORDS:
            raise InputError(
                f'cipher="curve" takes at most {MAX_WORDS:,} values, and this model needs '
                f'{words:,}: use cipher="lattice"'
            )
        if bits > MAX_BITS or members > _MAX_MEMBERS:
            raise InputError(
                f'cipher="curve" takes at most bits={MAX_BITS} and {_MAX_MEMBERS:,} members'
            )
        self._words = words
        self._bits = bits
        self.size = words * curve.POINT_BYTES
        self.parameters = ("curve", 1, words, bits)

    def draw_key(self) -> Elements:
        return Stream(fresh_key()).read(_LIMBS, np.uint64) >> np.uint64(64 - _LIMB_BITS)

    def _add_pads(self, view: bytes, scalar: int, points: Array) -> Array:
        def add_pad(point: bytes, base: bytes) -> bytes:
            return curve.add(point, curve.times(scalar, base))

        return map_points(add_pad, points, _bases(view, self._words))

    def encrypt(self, view: bytes, key: Elements, words: Words) -> Blob:
        _bases.cache_clear()  # or a simulation's members would hash them once between them
        return Blob(self._add_pads(view, _scalar(key), table_for(self._bits).multiples(words)))

    def start_sum(self) -> "_CurveSum":
        return _CurveSum(self._words)

    def decrypt(self, view: bytes, key_sum: Elements, total: Blob) -> Words:
        """If any point has no logarithm in range, all the words are random.

        They then fail the tag like any forgery. An error of its own would tell a server that
        shifts one point whether the hidden sum is near the end of its range.
        """
        total.expect(self.size, "the summed ciphertext")
        points = self._add_pads(view, -_scalar(key_sum), as_points(total.read(0, self.size)))
        words = table_for(self._bits).logarithms(points, self._bits)
        if words is None:
            return Stream(fresh_key()).read(self._words, np.int32) >> 32 - self._bits
        return words


class _CurveSum:
    """Addition checks that a point is on the curve, but not that it is in the prime-order group.

    No secret ever multiplies an uploaded point, so a component of small order leaks nothing. It
    spoils the sum, as a member could with any point of the group.
    """

    def __init__(self, words: int) -> None:
        self._total = as_points(curve.IDENTITY * words)

    def add(self, ciphertext: Blob) -> None:
        ciphertext.expect(self._total.nbytes, "a ciphertext")
        points = as_points(ciphertext.read(0, len(ciphertext)))
        self._total = map_points(curve.add, self._total, points)

    def finish(self) -> Blob:
        return Blob(self._total)
