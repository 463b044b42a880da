"""Which cipher a sum uses. The rule reads only public sizes, so every party gets one answer."""

import functools

from veilsum.ciphers.base import Cipher
from veilsum.ciphers.curve import CurveCipher
from veilsum.ciphers.lattice import LatticeCipher
from veilsum.encoding.shape import CipherName

# Costs to a member, with its share of the server's, in units of one byte of mask.
_LATTICE_PER_WORD = 70
_LATTICE_PER_SUM = 90_000_000
"""Most of this is loading Numba, spread over a hundred rounds."""
_KEY_PER_PEER = 8_000


def _lattice_is_cheaper(words: int, bits: int, members: int) -> bool:
    # By default a member masks with half the others. If 30% drop, the server redoes 0.3 * 0.7.
    masks = (members // 2 + 2) * 121 // 100
    by_masks = masks * words * (2 if bits <= 16 else 4)
    by_lattice = masks * _KEY_PER_PEER + words * _LATTICE_PER_WORD + _LATTICE_PER_SUM
    return by_lattice < by_masks


@functools.lru_cache(maxsize=16)
def choose_cipher(name: CipherName, words: int, bits: int, members: int) -> Cipher | None:
    """The cipher for sums of at most `members` uploads, or None for masks.

    Raises `InputError` for a sum past the cipher's limits.
    """
    if words == 0 or name == "masks":
        return None
    if name == "curve":
        return CurveCipher(words, bits, members)
    if name == "lattice" or _lattice_is_cheaper(words, bits, members):
        return LatticeCipher(words, bits, members)
    return None
