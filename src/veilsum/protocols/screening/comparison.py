"""Secure comparison: the server learns which of two scores is larger, and no more.

By Lin and Tzeng's 0/1-encoding (ACNS 2005), `a > b` exactly when, at some bit, `a` has a 1, `b` has
a 0, and all higher bits agree. So each side hashes one value per bit, under a key of the pair's:

    first     (bit, higher bits of a)    where a has a 1, and else a filler of its own
    second    (bit, higher bits of b)    where b has a 0, and else a filler of its own

The two sets share one hash if `a > b`, and none otherwise. Sorting hides which bit it was.
The keyed hash is the first half of an AES-256 block.
"""

import struct
from typing import Annotated, TypeAlias

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import AES256
from cryptography.hazmat.primitives.ciphers.modes import ECB
from msgspec import Meta

from veilsum.protocols.screening.sketch import SCORE_BITS

_BLOCK = struct.Struct("<IIQ")
"""Whether it is a filler, the bit, and the higher bits or the filler's side."""
_HASH_BYTES = 8
_SET_BYTES = SCORE_BITS * _HASH_BYTES
PrefixSet: TypeAlias = Annotated[bytes, Meta(min_length=_SET_BYTES, max_length=_SET_BYTES)]


class Prefixes:
    """One score's values to hash, for either side of a comparison."""

    def __init__(self, score: int) -> None:
        self._blocks = {
            first: b"".join(_block(score, bit, first) for bit in range(SCORE_BITS))
            for first in (False, True)
        }

    def hashed(self, pair_key: bytes, *, first: bool) -> bytes:
        # No two blocks are equal, so this is AES as a pseudorandom function of each.
        aes = Cipher(AES256(pair_key), ECB()).encryptor()
        return np.sort(np.frombuffer(aes.update(self._blocks[first]), ">u8")[::2]).tobytes()


def _block(score: int, bit: int, first: bool) -> bytes:
    if (score >> bit & 1) == first:
        return _BLOCK.pack(False, bit, score >> (bit + 1))
    return _BLOCK.pack(True, bit, first)


def meet(one: bytes, other: bytes) -> bool:
    """Whether the first member's score is the larger."""
    return not set(memoryview(one).cast("Q")).isdisjoint(memoryview(other).cast("Q"))
