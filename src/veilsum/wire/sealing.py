"""Authenticated encryption of bulk data, chunk by chunk, under a key that is used once.

    chunk i = AES-256-GCM(key, nonce i | the size of all sealed chunks, the i-th piece)

With the size in every nonce, no chunk can be moved or dropped.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.ciphers.algorithms import AES256
from cryptography.hazmat.primitives.ciphers.modes import GCM

from veilsum import memory
from veilsum.arrays import Buffer
from veilsum.errors import Forged, MalformedMessage
from veilsum.wire.blob import SPILL_BYTES, Blob, BlobWriter

TAG_BYTES = 16
_BULK_CHUNK = 1 << 20
_CACHE_LINE = 64


class Chunks:
    """The cipher for `size` bytes, in chunks of `chunk_bytes`."""

    def __init__(self, key: bytes, size: int, chunk_bytes: int) -> None:
        self._key, self._aes = AES256(key), AESGCM(key)
        self.size, self.chunk_bytes = size, chunk_bytes
        self.count = -(-size // chunk_bytes)
        self.sealed_size = size + TAG_BYTES * self.count

    def seal(self, index: int, *pieces: Buffer) -> memoryview:
        """The chunk that these pieces make up. They are not joined first."""
        sealed, done = _room(sum(map(len, pieces)) + TAG_BYTES), 0
        aes = Cipher(self._key, GCM(self._nonce(index))).encryptor()
        for piece in pieces:
            done += aes.update_into(piece, sealed[done:])
        aes.finalize()
        sealed[done:] = aes.tag
        return sealed

    def open(self, index: int, sealed: Buffer, out: memoryview) -> None:
        if len(sealed) != len(out) + TAG_BYTES:
            raise Forged("a chunk of sealed data has the wrong size")
        try:
            self._aes.decrypt_into(self._nonce(index), sealed, None, out)
        except InvalidTag:
            raise Forged("sealed data does not open: it is altered, or for another key") from None

    def _nonce(self, index: int) -> bytes:
        return index.to_bytes(4, "little") + self.sealed_size.to_bytes(8, "little")


class Unsealer:
    """Opens chunks in order, into memory or, past `spill_bytes`, a file.

    A refused chunk changes nothing.
    """

    def __init__(self, chunks: Chunks, spill_bytes: int = SPILL_BYTES) -> None:
        self._chunks, self._spill_bytes = chunks, spill_bytes
        self._memory = memoryview(b"")
        """All of the data, or with a file, room for one chunk."""
        self._file: BlobWriter | None = None
        self.count = 0
        """Chunks taken so far."""

    def feed(self, sealed: Buffer) -> None:
        chunks = self._chunks
        start = self.count * chunks.chunk_bytes
        size = min(chunks.chunk_bytes, chunks.size - start)
        place = 0 if self._file else start
        plain = self._memory[place : place + size] if self.count else _room(size)
        chunks.open(self.count, sealed, plain)
        if self.count == 0:
            self._make_room(plain)
        if self._file is not None:
            self._file.append(plain)
        self.count += 1

    @property
    def complete(self) -> bool:
        return self.count == self._chunks.count

    def finish(self) -> Blob:
        if not self.complete:
            raise MalformedMessage("sealed data is cut short")
        return Blob(self._memory) if self._file is None else self._file.finish()

    def _make_room(self, first: memoryview) -> None:
        """Only once a chunk has opened is the size known to be the sender's."""
        size, self._memory = self._chunks.size, first
        if size > self._spill_bytes:
            self._file = BlobWriter(size, spill_bytes=self._spill_bytes)
        elif size > len(first):
            self._memory = _room(size)
            self._memory[: len(first)] = first


def _room(size: int) -> memoryview:
    """Its end is aligned, and so are the arrays that a packet ends with."""
    slack = -size % _CACHE_LINE
    return memory.empty(slack + size, np.uint8).data[slack:]


def _even_chunks(pieces: Iterable[Buffer]) -> Iterator[Buffer]:
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= _BULK_CHUNK:
            yield held[:_BULK_CHUNK]
            del held[:_BULK_CHUNK]
    if held:
        yield held


def seal_bulk(key: bytes, size: int, pieces: Iterable[Buffer]) -> Blob:
    chunks = Chunks(key, size, _BULK_CHUNK)
    sealed = (chunks.seal(index, plain) for index, plain in enumerate(_even_chunks(pieces)))
    return Blob.collect(chunks.sealed_size, sealed)


def unseal_bulk(key: bytes, sealed: Blob) -> Blob:
    step = _BULK_CHUNK + TAG_BYTES
    size = max(0, len(sealed) - TAG_BYTES * -(-len(sealed) // step))
    unsealer = Unsealer(Chunks(key, size, _BULK_CHUNK))
    for chunk in sealed.chunks(step):
        unsealer.feed(chunk)
    return unsealer.finish()
