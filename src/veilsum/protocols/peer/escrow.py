"""A member's pairwise seeds, left with the server under its mask key in case it drops out.

The seeds come from the same key agreement as the pair keys, which spares a second one. Nothing
shows that an escrow holds the true seeds, so each contributor sends a check of those it used.
"""

from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from veilsum.crypto.hashing import derive_each, digest
from veilsum.crypto.identity import KEY_BYTES
from veilsum.crypto.streams import counter_nonce
from veilsum.protocols.peer.messages import MAC_BYTES
from veilsum.wire.sealing import TAG_BYTES

_NONCE = counter_nonce(0)
"""A mask key seals one escrow."""


def size(members: int) -> int:
    return members * KEY_BYTES + TAG_BYTES


def seal(mask_key: bytes, seeds: bytes) -> bytes:
    return _cipher(mask_key).encrypt(_NONCE, seeds, None)


def unseal(mask_key: bytes, escrow: bytes) -> bytes:
    """Zeros stand for the seeds of an escrow that does not open. They fail every check."""
    try:
        return _cipher(mask_key).decrypt(_NONCE, escrow, None)
    except InvalidTag:
        return bytes(len(escrow) - TAG_BYTES)


def checks(seeds: Iterable[bytes]) -> list[bytes]:
    return [mac[:MAC_BYTES] for mac in derive_each(seeds, "seed check")]


def _cipher(mask_key: bytes) -> AESGCM:
    return AESGCM(digest("escrow", mask_key))
