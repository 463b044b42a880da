"""Cutting tensors into cache-sized blocks, so that huge and tiny ones cost the same per value."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from veilsum import memory
from veilsum.arrays import Array, Floats, Words

BLOCK_VALUES = 1 << 18
"""With fewer, the interpreter's work between NumPy's calls shows, and threads queue for the GIL."""


@dataclass(frozen=True)
class Block:
    """Pieces of one or more tensors. Its words are limb after limb, the highest first."""

    pieces: tuple[tuple[int, int, int], ...]
    """Tensor, start and stop."""
    size: int
    first_value: int
    first_word: int
    limbs: int

    @cached_property
    def tensors(self) -> Array:
        return np.array([tensor for tensor, _, _ in self.pieces])

    @cached_property
    def _lengths(self) -> Array:
        return np.array([stop - start for _, start, stop in self.pieces])

    @cached_property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self._lengths) - self._lengths)

    def within_one(self, arrays: Sequence[Array]) -> Array | None:
        """The block's values where they lie, if that is in a single tensor."""
        return self._views(arrays)[0] if len(self.pieces) == 1 else None

    def gather(self, arrays: Sequence[Array], buffer: Array) -> Array:
        """The block's values, cast into the front of `buffer`."""
        return np.concatenate(self._views(arrays), out=buffer[: self.size], casting="unsafe")

    def split(self, values: Array, arrays: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
        """Each piece's part of `values`, and its place in `arrays`."""
        return zip([values[span] for span in self._spans], self._views(arrays), strict=True)

    @cached_property
    def _spans(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), (self.starts + self._lengths).tolist()))

    def _views(self, arrays: Sequence[Array]) -> list[Array]:
        """Only the first piece can be less than its whole tensor."""
        tensor, start, stop = self.pieces[0]
        return [arrays[tensor][start:stop], *[arrays[piece[0]] for piece in self.pieces[1:]]]

    def per_value(self, per_tensor: Array) -> Any:
        """Something to broadcast against the block's values."""
        if len(self.pieces) == 1:
            return per_tensor[self.pieces[0][0]]
        return np.repeat(per_tensor[self.tensors], self._lengths)

    def raise_peaks(self, peaks: Floats, values: Array) -> None:
        """Raise each tensor's peak to the largest magnitude in its piece. NaN stays."""
        if len(self.pieces) == 1:
            tensor, highest = self.pieces[0][0], np.maximum.reduce(values)
            peak = max(peaks[tensor], highest, -np.minimum.reduce(values))
            peaks[tensor] = highest if math.isnan(highest) else peak
        else:
            found = np.maximum.reduceat(np.abs(values), self.starts)
            peaks[self.tensors] = np.maximum(peaks[self.tensors], found)

    def limbs_in(self, words: Words) -> Array:
        span = words[self.first_word : self.first_word + self.limbs * self.size]
        return span.reshape(self.limbs, self.size)


def blocks_per_thread(base: Sequence[Array] | None) -> int:
    """Without a base a pass mostly waits for memory, and a second thread pays off later."""
    return 32 if base is None else 8


def work_buffers(values: int) -> Floats:
    """Two rows, each with room for any block of this many values."""
    return memory.empty(2 * min(values, BLOCK_VALUES)).reshape(2, -1 if values else 0)


def cut(
    sizes: Iterable[tuple[int, int]], limbs: int, first_value: int, first_word: int
) -> list[Block]:
    """Blocks for tensors given as (index, size)."""
    groups: list[list[tuple[int, int, int]]] = []
    room = 0
    for tensor, size in sizes:
        for start in range(0, size, BLOCK_VALUES):
            length = min(BLOCK_VALUES, size - start)
            if length > room or length < size:
                groups.append([])
                room = BLOCK_VALUES
            groups[-1].append((tensor, start, start + length))
            room -= length
    blocks = []
    for pieces in groups:
        size = sum(stop - start for _, start, stop in pieces)
        blocks.append(Block(tuple(pieces), size, first_value, first_word, limbs))
        first_value, first_word = first_value + size, first_word + limbs * size
    return blocks
