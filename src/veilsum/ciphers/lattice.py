"""A multi-key cipher over Ring-LWE, as in Bell et al., "ACORN", USENIX Security 2023.

    c = a*s + T*e + x  mod q      per block of N words, with T = 2^bits and a hashed from the view
    sum(x) = (sum(c) - a*sum(s)  mod q, centred)  mod T

The secret s and the errors e are Gaussian. Decoding is right while every |sum(e)| is at most the
noise bound B, so q is the smallest prime with a transform that holds (2B + 1) * T values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from veilsum import cores, memory
from veilsum.arrays import Array, Elements, Words
from veilsum.ciphers import gaussian
from veilsum.ciphers.batch import ROWS, Steps
from veilsum.ciphers.ring import DEGREE, MAX_PRIME, Ring, smallest_prime
from veilsum.crypto import field
from veilsum.crypto.hashing import digest
from veilsum.crypto.streams import BLOCK_BYTES, Stream
from veilsum.errors import InputError
from veilsum.wire.blob import SPILL_BYTES, Blob, BlobWriter

FAILURE_BITS = 40
BATCH_WORDS = 32 * DEGREE
"""Blocks are transformed 32 at a time. Word i of a batch of k blocks lies in block i mod k."""
MOST_UNCOMPILED_WORDS = 8 * DEGREE
_SLOT_FAILURE_BITS = 60
_ELEMENT_BITS = 60
_BATCHES_PER_THREAD = 8


class _Batch(NamedTuple):
    number: int
    words: slice
    packed: slice
    """Its 64-bit words in a ciphertext."""

    def read(self, ciphertext: Blob) -> Array:
        return ciphertext.array(np.uint64, self.packed.start, _length(self.packed))


def _length(part: slice) -> int:
    return int(part.stop - part.start)


class _Batches:
    """How a vector of residues is cut up. Zeros fill out the last batch's rows."""

    def __init__(self, words: int, prime: int) -> None:
        self.words = -(-words // ROWS) * ROWS
        self._width = prime.bit_length()
        self.size = self.words * self._width // 8

    def each(self, work: Callable[[_Batch], None]) -> None:
        def run(numbers: Sequence[int]) -> None:
            for number in numbers:
                start = number * BATCH_WORDS
                stop = min(start + BATCH_WORDS, self.words)
                packed = slice(start * self._width // 64, stop * self._width // 64)
                work(_Batch(number, slice(start, stop), packed))

        cores.spread(run, range(-(-self.words // BATCH_WORDS)), least=_BATCHES_PER_THREAD)


class LatticeCipher:
    def __init__(self, words: int, bits: int, members: int) -> None:
        # One more bit of margin leaves room for the chance that a key's slot overflows.
        self.noise_bound = gaussian.sum_bound(members, words, FAILURE_BITS + 1)
        self.prime = smallest_prime(2 * self.noise_bound + 1 << bits)
        if self.prime > MAX_PRIME:
            raise InputError(
                f"the lattice cipher keeps its prime under 2^50 for 128-bit security, which "
                f"{members} members at bits={bits} would pass: use fewer of either"
            )
        self._words, self._bits = words, bits
        self._batches = _Batches(words, self.prime)
        self.size = self._batches.size

        # A field element holds several of the key's coefficients, each in a signed slot.
        self._slot_bits = gaussian.sum_bound(members, DEGREE, _SLOT_FAILURE_BITS).bit_length() + 1
        self._slot_shifts = self._slot_bits * np.arange(_ELEMENT_BITS // self._slot_bits)
        self.key_length = -(-DEGREE // len(self._slot_shifts))
        self.parameters = ("lattice", 2, words, bits, DEGREE, self.prime, self._slot_bits)

    def draw_key(self) -> Elements:
        slots = np.zeros((self.key_length, len(self._slot_shifts)), np.int64)
        slots.reshape(-1)[:DEGREE] = gaussian.sample(DEGREE)
        return field.from_signed(slots @ (1 << self._slot_shifts))

    def _secret(self, key: Elements) -> Array:
        half = 1 << self._slot_bits - 1
        raised = field.to_signed(key) + (half << self._slot_shifts).sum()
        slots: Array = (raised[:, None] >> self._slot_shifts & 2 * half - 1) - half
        return slots.reshape(-1)[:DEGREE]

    @functools.cached_property
    def _steps(self) -> Steps:
        if self._words <= MOST_UNCOMPILED_WORDS:
            return Steps(Ring(self.prime), self._bits)

        from veilsum.ciphers.kernel import CompiledSteps

        return CompiledSteps(Ring(self.prime), self._bits)

    def _public(self, view: bytes) -> Callable[[_Batch], Array]:
        """A function that gives the uniform words of a batch's polynomials `a`."""
        seed = digest("lattice public polynomials", view, self.parameters)

        def uniform(batch: _Batch) -> Array:
            count = -(-_length(batch.words) // DEGREE) * DEGREE
            block = batch.number * (8 * BATCH_WORDS // BLOCK_BYTES)
            return Stream(seed).read(count, np.uint64, block=block)

        return uniform

    def encrypt(self, view: bytes, key: Elements, words: Words) -> Blob:
        steps, uniform = self._steps, self._public(view)
        secret = steps.prepare(self._secret(key))
        writer = BlobWriter(self.size)

        def encrypt_batch(batch: _Batch) -> None:
            part, count = np.ascontiguousarray(words[batch.words]), _length(batch.words)
            if len(part) < count:
                part = np.concatenate([part, np.zeros(count - len(part), np.int32)])
            errors = steps.errors(count)
            with writer.region(8 * batch.packed.start, 8 * _length(batch.packed)) as packed:
                steps.encrypt(uniform(batch), secret, errors, part, packed.view(np.uint64))

        self._batches.each(encrypt_batch)
        return writer.finish()

    def start_sum(self) -> "_LatticeSum":
        return _LatticeSum(self._batches, self._steps)

    def decrypt(self, view: bytes, key_sum: Elements, total: Blob) -> Words:
        """The noise is never checked: a verdict on it would be an oracle on the errors."""
        total.expect(self.size, "the summed ciphertext")
        steps, uniform = self._steps, self._public(view)
        secret = steps.prepare(-self._secret(key_sum))
        words = memory.empty(self._batches.words, np.int32)
        # This lifts every right result into [0, q), so that none needs centring.
        lift = (self.noise_bound << self._bits) + (1 << self._bits - 1)

        def decrypt_batch(batch: _Batch) -> None:
            steps.decrypt(uniform(batch), secret, batch.read(total), lift, words[batch.words])

        self._batches.each(decrypt_batch)
        return words[: self._words]


class _LatticeSum:
    """Every bit pattern stands for a residue, so an upload of the right size is a ciphertext."""

    def __init__(self, batches: _Batches, steps: Steps) -> None:
        self._batches, self._steps = batches, steps
        self._total = memory.zeros(batches.size // 8, np.uint64)

    def add(self, ciphertext: Blob) -> None:
        ciphertext.expect(self._batches.size, "a ciphertext")

        def add_batch(batch: _Batch) -> None:
            self._steps.add(self._total[batch.packed], batch.read(ciphertext))

        self._batches.each(add_batch)

    def finish(self) -> Blob:
        total, self._total = Blob(self._total), np.empty(0, np.uint64)
        # A large sum moves to a file, which makes room for the words that it opens to.
        return total if len(total) <= SPILL_BYTES else Blob.collect(len(total), total.chunks())
