"""The ring of `bits` bits in which masks are added, and its packed form on the wire."""

import numpy as np

from veilsum import memory
from veilsum.arrays import Array, Words
from veilsum.wire import packing
from veilsum.wire.blob import Blob

_CHUNK_WORDS = 1 << 18


class Ring:
    """Words are held in the narrowest unsigned type that fits; only their low `bits` count."""

    def __init__(self, words: int, bits: int) -> None:
        self._words, self._bits = words, bits
        self._dtype = np.dtype(np.uint8 if bits <= 8 else np.uint16 if bits <= 16 else np.uint32)
        self._spare_bits = 8 * self._dtype.itemsize - bits
        self._chunk_starts = range(0, words, _CHUNK_WORDS)
        self.size = packing.packed_size(words, bits)

    def zeros(self) -> Array:
        return memory.zeros(self._words, self._dtype)

    def from_signed(self, words: Words) -> Array:
        """A view of the words, where the ring is as wide."""
        return words.view(np.uint32).astype(self._dtype, copy=False)

    def to_signed(self, values: Array) -> Words:
        """Takes over `values`."""
        signed = values.view(f"i{values.itemsize}")
        if self._spare_bits:
            signed <<= self._spare_bits
            signed >>= self._spare_bits
        return signed.astype(np.int32, copy=False)

    def pack(self, values: Array) -> Blob:
        if not self._spare_bits:
            return Blob(values)
        parts = (values[start : start + _CHUNK_WORDS] for start in self._chunk_starts)
        planes = (plane for part in parts for plane in packing.pack(part, self._bits))
        return Blob.collect(self.size, planes)

    def add_packed(self, total: Array, blob: Blob) -> None:
        blob.expect(self.size, "the bulk")
        chunks = blob.chunks(packing.packed_size(_CHUNK_WORDS, self._bits))
        for start, data in zip(self._chunk_starts, chunks, strict=True):
            part = total[start : start + _CHUNK_WORDS]
            if self._spare_bits:
                part += packing.unpack(data, len(part), self._bits, self._dtype)
            else:
                part += np.frombuffer(data, self._dtype)

    def read_signed(self, blob: Blob) -> Words:
        if self._spare_bits:
            values = self.zeros()
            self.add_packed(values, blob)
            return self.to_signed(values)
        blob.expect(self.size, "the bulk")
        return self.to_signed(blob.array(self._dtype))
