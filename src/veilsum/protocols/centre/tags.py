"""The key-centre sum's tags: products with a secret vector that is far shorter than an upload.

Tile t meets piece t // 16 of the vector, and counts toward tag t % 16. So no tag meets a piece
twice, and each is as hard to forge as one product with a vector of full length. Each tag also has
two spare coordinates to itself.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from veilsum import cores
from veilsum.arrays import Elements
from veilsum.crypto import field
from veilsum.proofs import kernels
from veilsum.protocols.centre import vectors
from veilsum.protocols.centre.messages import MAX_TAGS
from veilsum.protocols.centre.vectors import Tile, Tiling


class TagLayout:
    """Where each piece lies in a vector that tags are made with. The last is for the spares."""

    def __init__(self, tiling: Tiling) -> None:
        self.count = min(MAX_TAGS, len(tiling.tiles))
        self.spares = 2 * self.count
        self.pieces: list[Tile] = []
        start = 0
        for first in range(0, len(tiling.tiles), MAX_TAGS):
            longest = max(tile.count for tile in tiling.tiles[first : first + MAX_TAGS])
            self.pieces.append(Tile(len(self.pieces), start, longest))
            start += longest
        self.pieces.append(Tile(len(self.pieces), start, self.spares))
        self.length = start + self.spares


class TagVector:
    def __init__(self, layout: TagLayout, read: Callable[[Tile], Elements]) -> None:
        self._layout = layout
        # Each thread works through consecutive tiles, so it needs one piece at a time.
        self._read = lru_cache(2 * cores.available())(read)

    @classmethod
    def of_key(cls, layout: TagLayout, key: bytes) -> "TagVector":
        return cls(layout, partial(vectors.stream, key))

    def product(self, tile: Tile, values: Elements) -> int:
        piece = self._read(self._layout.pieces[tile.number // MAX_TAGS])
        return kernels.dot(piece[: tile.count], values)

    def tags(self, products: Sequence[int], spare: Sequence[int]) -> tuple[int, ...]:
        """From every tile's product in order, and the spare coordinates."""
        weights = self._read(self._layout.pieces[-1]).tolist()
        padding = [weight * value for weight, value in zip(weights, spare, strict=True)]
        return tuple(
            (sum(products[tag::MAX_TAGS]) + padding[2 * tag] + padding[2 * tag + 1]) % field.PRIME
            for tag in range(self._layout.count)
        )
