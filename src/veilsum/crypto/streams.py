"""The pseudorandom generators: AES-256 keystreams in cache-sized blocks, each made on its own.

Block `i` of a stream is AES-GCM's encryption of zeros under nonce `i`, less the tag. That is
counter mode, but OpenSSL's GCM code is much the faster.

Block `i` of a mask is AES-XTS's encryption of the 64-bit numbers from `8 * i` on. XTS applies an
independent permutation at each place in the block, and none gets the same input twice. It is faster
still, but slower to set up.
"""

import os
from collections.abc import Sequence
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import DTypeLike

from veilsum import cores, memory
from veilsum.arrays import Array, Watch
from veilsum.crypto.hashing import derive_long

BLOCK_BYTES = 1 << 18
_TAG_BYTES = _AES_BYTES = 16
_XTS = modes.XTS(bytes(_AES_BYTES))
_ZEROS = memoryview(bytes(BLOCK_BYTES))
_SLIDE_BYTES = 64
_BLOCKS_PER_THREAD = 128
_BLOCKS_WATCHED = 16


def fresh_key() -> bytes:
    return os.urandom(32)


def counter_nonce(number: int) -> bytes:
    """An AES-GCM nonce, for a key under which no number is used twice."""
    return number.to_bytes(12, "little")


class Stream:
    """Random access to the keystream of one 32-byte key. Use one object per thread."""

    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def fill(self, block: int, size: int, out: memoryview) -> None:
        """Write the first `size` bytes of a block to `out`, spoiling the 16 bytes after them."""
        self._aes.encrypt_into(counter_nonce(block), _ZEROS[:size], None, out[: size + _TAG_BYTES])

    def read(self, count: int, dtype: DTypeLike = np.uint8, *, block: int = 0) -> Array:
        """`count` values, from the start of `block` on."""
        size = count * np.dtype(dtype).itemsize
        out = scratch(size)
        for index, start in enumerate(range(0, size, BLOCK_BYTES), block):
            self.fill(index, min(BLOCK_BYTES, size - start), out.data[start:])
        out[size:] = 0
        return out[:size].view(dtype)


def scratch(size: int = BLOCK_BYTES) -> Array:
    """Bytes with the room that `Stream.fill` needs."""
    return memory.empty(size + _TAG_BYTES, np.uint8)


def add_streams(
    total: Array, plus: Sequence[bytes], minus: Sequence[bytes] = (), before: Watch | None = None
) -> None:
    """Add and subtract the keys' masks in place, wrapping at the width of unsigned `total`.

    All masks pass over one block before the next, so the block stays in cache. `before` is shown
    every value just before it is masked.
    """
    per_block = BLOCK_BYTES // total.itemsize
    count = -(-len(total) // per_block)
    numbers = _numbers(1 << count.bit_length())

    def add_blocks(blocks: Sequence[int]) -> None:
        terms = [(_xts(key), np.add) for key in plus]
        terms += [(_xts(key), np.subtract) for key in minus]  # type: ignore[misc]
        raw = scratch(min(BLOCK_BYTES, _in_aes_blocks(total.nbytes)))
        out, masks = raw.data, raw.view(total.dtype)
        for block in blocks:
            if before is not None and (block - blocks[0]) % _BLOCKS_WATCHED == 0:
                stop = min(block + _BLOCKS_WATCHED, blocks[-1] + 1)
                before(block * per_block, total[block * per_block : stop * per_block])
            part = total[block * per_block : (block + 1) * per_block]
            mask = masks[: len(part)]
            source = numbers[block * _SLIDE_BYTES :][: _in_aes_blocks(part.nbytes)]
            for aes, combine in terms:
                aes.update_into(source, out)
                combine(part, mask, part)

    least = max(1, _BLOCKS_PER_THREAD // max(1, len(plus) + len(minus)))
    cores.spread(add_blocks, range(count), least=least)


@cache
def _numbers(blocks: int) -> memoryview:
    """Every block's plaintext. Each is a cache line past the last, so they stay in cache."""
    numbers = memory.empty((BLOCK_BYTES + blocks * _SLIDE_BYTES) // 8, np.uint64)
    numbers[:] = np.arange(len(numbers))
    return numbers.data.cast("B").toreadonly()


def _in_aes_blocks(size: int) -> int:
    return size + -size % _AES_BYTES


def _xts(key: bytes) -> CipherContext:
    """Each call of `update_into` starts again from the same tweak."""
    return Cipher(algorithms.AES(derive_long(key, "mask keys")), _XTS).encryptor()
