"""What a norm proof claims, and the sizes that follow from it. `norm` has the algebra."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from veilsum.arrays import Array, Elements
from veilsum.crypto.field import PRIME
from veilsum.errors import InputError
from veilsum.proofs.kernels import LANES, STRANDS

TILE = 1 << 17
"""The values that are worked on at a time. With fewer, threads would queue for the GIL."""
PROJECTIONS = 8 * LANES - 1
SPREAD = 8
"""An honest projection lies within this many bounds of zero."""
MAX_LENGTH = 1 << 32
_WRAP_MARGIN = 59
_MAX_ROWS = 64
_STRAND_BYTES, _OTHER_BYTES = 60_000, 20_000
"""The most that each strand adds to a proof, and the most that the rest of it takes."""
_BYTES_PER_VALUE = 0.29
"""Strands make a proof quicker. There are as many as keep an upload's proofs within this."""


class Range:
    """Writes the integers from 0 to `top`, and no others, as bits under fixed weights."""

    def __init__(self, top: int) -> None:
        self.top = top
        powers = [1 << place for place in range(top.bit_length() - 1)]
        self.weights = np.array([*powers, top - sum(powers)], np.uint64)

    def __len__(self) -> int:
        return len(self.weights)

    def bits(self, values: Elements) -> Elements:
        """Each value's bits in turn. A value past `top` gets those of `top`, and fails later."""
        values = np.minimum(values, np.uint64(self.top))
        last = values >> np.uint64(len(self) - 1)
        rest = values - last * self.weights[-1]
        bits = (rest[:, None] >> np.arange(len(self), dtype=np.uint64)) & np.uint64(1)
        bits[:, -1] = last
        return np.ravel(bits)


@dataclass(frozen=True)
class Statement:
    """That a vector of `length` integers has a Euclidean norm of at most `bound`."""

    length: int
    bound: int
    beside: int = 0
    """The bytes of the other proofs in the same upload."""

    @classmethod
    def together(cls, claims: Sequence[tuple[int, int]]) -> list["Statement"]:
        """For one upload's groups, each given as its length and its bound."""
        sizes = [8 * cls(*claim).proof_length for claim in claims]
        return [cls(*claim, sum(sizes) - size) for claim, size in zip(claims, sizes, strict=True)]

    def __post_init__(self) -> None:
        if not 1 <= self.length <= MAX_LENGTH:
            raise InputError(f"a norm proof covers 1 to {MAX_LENGTH} values, not {self.length}")
        if self.bound < 1 or _WRAP_MARGIN * (SPREAD * self.bound) ** 2 > PRIME:
            raise InputError(f"a norm bound of {self.bound} cannot be proved in this field")

    @property
    def is_short(self) -> bool:
        """Then the values stand in for the projections."""
        return self.length <= PROJECTIONS

    @cached_property
    def strands(self) -> int:
        """Value i is in strand i mod this. Each strand is projected on its own."""
        room = _BYTES_PER_VALUE * self.length - self.beside - _OTHER_BYTES
        return max(count for count in STRANDS if count == 1 or count * _STRAND_BYTES <= room)

    @property
    def projections(self) -> int:
        return min(self.length, PROJECTIONS) * self.strands

    @cached_property
    def row_sets(self) -> Elements:
        """Zeros and ones: the sets of rows whose squares must each add up to at most bound^2.

        First all rows. Then each strand's, since sums that do not wrap alone could wrap together.
        """
        sets = [np.ones(self.rows, bool)]
        if self.strands > 1:
            sets += [np.arange(self.rows) % self.strands == k for k in range(self.strands)]
        return np.array(sets, np.uint64)

    @property
    def reach(self) -> int:
        """How far from zero a projection may lie."""
        return self.bound if self.is_short else SPREAD * self.bound

    @cached_property
    def projection_range(self) -> Range:
        return Range(2 * self.reach)

    @cached_property
    def square_range(self) -> Range:
        return Range(self.bound**2)

    @cached_property
    def bit_count(self) -> int:
        of_squares = len(self.row_sets) * len(self.square_range)
        return of_squares + self.projections * len(self.projection_range)

    @property
    def tiles(self) -> range:
        return range(-(-self.length // TILE))

    @cached_property
    def rows(self) -> int:
        """The proof grows with the square of the rows, and the answer with the columns."""
        return min(_MAX_ROWS, 1 << self.length.bit_length() // 3)

    @property
    def columns(self) -> int:
        return -(-self.length // self.rows)

    @property
    def proof_length(self) -> int:
        return 2 * self.bit_count + self.rows * (self.rows + 1) // 2 + self.rows

    @property
    def answer_length(self) -> int:
        return self.columns + self.bit_count + 1

    def columns_of(self, tile: Array) -> Array:
        """A tile's columns of the matrix, one after the other, with zeros to fill the last."""
        if missing := -len(tile) % self.rows:
            tile = np.concatenate([tile, np.zeros(missing, tile.dtype)])
        return tile.reshape(-1, self.rows)
