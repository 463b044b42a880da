"""Sketches of a step, `weights - origin`, and the score by which they are ranked.

A count sketch (Charikar, Chen and Farach-Colton, ICALP 2002) adds each value, with a random sign,
to one of 512 random buckets, which keeps distances up to a few per cent. The error's variance
depends only on the chance that two values share a bucket. So whole chunks are first rotated at
random and added up, which is far cheaper, and raises that chance by a 64th at most.

The buckets are written as small integers times a power of two: `z = m * 2^e` for a member, and
`z' = r * 2^f` for the reference. Each side picks its own exponent, so neither can outgrow the
other's scale, and

    score = |z - z'|^2 - |z'|^2 = 4^e |m|^2 - 2^(e+f+1) <m, r>

puts members in the order of their distances.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from veilsum.arrays import Array, Floats
from veilsum.crypto.hashing import digest
from veilsum.crypto.streams import Stream

BUCKETS = 512
NORM_BITS = 11
MAX_NORM = (1 << NORM_BITS) + math.ceil(math.sqrt(BUCKETS) / 2)
"""The longest that a sketch's integers can be, once they are rounded."""
MAX_EXPONENT = 1100
SCORE_BITS = 64
FARTHEST = (1 << SCORE_BITS) - 1
_MANTISSA_BITS = 50
_EXPONENT_BIAS = 1 << 12
_CHUNK = 1 << 15
_SIGNS_OF_A_BYTE = 1.0 - 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)


@dataclass(frozen=True, repr=False)
class Sketch:
    """The vector `values * 2^exponent`."""

    values: tuple[int, ...]
    exponent: int

    @property
    def square(self) -> int:
        return sum(value * value for value in self.values)


def sketch_size(tensors: Sequence[Array]) -> int:
    return min(BUCKETS, sum(map(len, tensors)))


def sketch(
    fingerprint: bytes, round_number: int, tensors: Sequence[Array], origin: Sequence[Array] | None
) -> Sketch | None:
    """This round's public sketch of flat tensors, or None if it has no finite length."""
    stream = Stream(digest("count sketch", fingerprint, round_number))
    with np.errstate(over="ignore", invalid="ignore"):
        projected = _project(stream, tensors, origin)
    norm = math.hypot(*projected.tolist())
    if not math.isfinite(norm):
        return None
    exponent = math.frexp(norm)[1] - NORM_BITS
    values = np.rint(np.ldexp(projected, -exponent)).astype(np.int64)
    return Sketch(tuple(values.tolist()), exponent)


def score(square: int, exponent: int, product: int, reference_exponent: int) -> int:
    """The score for `|m|^2`, `e`, `<m, r>` and `f`, as a 64-bit integer that keeps its order.

    It is a floating-point number with room for the square of any float64.
    """
    lowest = min(exponent, reference_exponent)
    scaled = (square << (exponent - lowest)) - (2 * product << (reference_exponent - lowest))
    zero = 1 << (SCORE_BITS - 1)
    if scaled == 0:
        return zero
    length = scaled.bit_length()
    octave = length + exponent + lowest + _EXPONENT_BIAS
    magnitude = octave << _MANTISSA_BITS | (abs(scaled) << _MANTISSA_BITS) >> length
    return zero + magnitude if scaled > 0 else zero - magnitude


def _project(stream: Stream, tensors: Sequence[Array], origin: Sequence[Array] | None) -> Floats:
    chunks = _chunks(tensors)
    if origin is not None:
        chunks = (np.subtract(a, b, out=a) for a, b in zip(chunks, _chunks(origin), strict=True))
    if sum(map(len, tensors)) <= BUCKETS:
        return next(chunks, np.empty(0))
    slots = stream.read(_CHUNK, "<u2") % BUCKETS
    return np.asarray(np.bincount(slots, _fold(stream, chunks), BUCKETS), np.float64)


def _fold(stream: Stream, chunks: Iterable[Floats]) -> Floats:
    """The sum of the chunks, each with a random sign on every value and then a random rotation."""
    folded, signs = np.zeros(_CHUNK), np.empty((_CHUNK // 8, 8))
    for block, chunk in enumerate(chunks, 1):
        random = stream.read(len(signs) + 2, block=block)
        _SIGNS_OF_A_BYTE.take(random[2:], axis=0, out=signs, mode="wrap")
        chunk *= signs.reshape(-1)[: len(chunk)]
        turn = int.from_bytes(random[:2].tobytes(), "little") % _CHUNK
        head, wrapped = chunk[: _CHUNK - turn], chunk[_CHUNK - turn :]
        folded[turn : turn + len(head)] += head
        folded[: len(wrapped)] += wrapped
    return folded


def _chunks(tensors: Sequence[Array]) -> Iterator[Floats]:
    """The tensors end to end, in chunks that share one buffer."""
    chunk, filled = np.empty(_CHUNK), 0
    pieces: list[Array] = []
    for tensor in tensors:
        while filled + len(tensor) >= _CHUNK:
            room = _CHUNK - filled
            yield np.concatenate([*pieces, tensor[:room]], out=chunk)
            pieces, filled, tensor = [], 0, tensor[room:]
        pieces.append(tensor)
        filled += len(tensor)
    if filled:
        yield np.concatenate(pieces, out=chunk[:filled])
