"""The long vectors of the key-centre sum, which every role makes and reads a tile at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from veilsum import cores, memory
from veilsum.arrays import Array, Elements
from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import counter_nonce
from veilsum.encoding.shape import Shape
from veilsum.errors import Forged
from veilsum.proofs import kernels
from veilsum.proofs.norm import TILES_PER_THREAD, Share
from veilsum.proofs.statement import TILE, Statement
from veilsum.protocols.contract import Seat
from veilsum.wire.blob import Blob

Value = TypeVar("Value")
_SEAL_BYTES = 16


@dataclass(frozen=True)
class Tile:
    number: int
    start: int
    count: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.count)

    @property
    def sealed_start(self) -> int:
        return 8 * self.start + _SEAL_BYTES * self.number

    @property
    def sealed_bytes(self) -> int:
        return 8 * self.count + _SEAL_BYTES

    def sealed_in(self, ciphertext: Blob) -> memoryview:
        return ciphertext.read(self.sealed_start, self.sealed_bytes)


class Tiling:
    """Cuts groups of these lengths into tiles. No tile spans two groups."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.tiles: list[Tile] = []
        self._firsts: list[int] = []
        self.words = 0
        for length in lengths:
            self._firsts.append(len(self.tiles))
            for start in range(0, length, TILE):
                count = min(TILE, length - start)
                self.tiles.append(Tile(len(self.tiles), self.words + start, count))
            self.words += length
        self.sealed_bytes = 8 * self.words + _SEAL_BYTES * len(self.tiles)

    @classmethod
    def of(cls, shape: Shape) -> "Tiling":
        return cls(group.length for group in shape.groups)

    def share(self, group: int, read: Callable[[Tile], Elements]) -> Share:
        return lambda tile: read(self.tiles[self._firsts[group] + tile])

    def each(self, work: Callable[[Tile], Value]) -> list[Value]:
        """Call `work` on every tile, over the cores, and return the values in order."""
        runs = cores.spread(lambda run: [*map(work, run)], self.tiles, least=TILES_PER_THREAD)
        return [value for run in runs for value in run]


_statements = lru_cache(maxsize=64)(Statement.together)


def statements(seat: Seat, name: str, shape: Shape) -> list[Statement]:
    """What this member must prove, with its weight from the roster."""
    share = seat.members[name].weight / seat.federation.heaviest
    return _statements(tuple((group.length, group.bound_for(share)) for group in shape.groups))


def stream(key: bytes, tile: Tile) -> Elements:
    return field.expand(derive(key, "tile", tile.number), tile.count)


def sum_streams(keys: Sequence[bytes], tile: Tile) -> Elements:
    total = stream(keys[0], tile)
    for key in keys[1:]:
        kernels.add_multiple(total, stream(key, tile))
    return total


class Envelope:
    """Hides one upload from all but the server. The key centre could take its masks off."""

    def __init__(self, key: bytes) -> None:
        self._tiles = AESGCM(derive(key, "ciphertext"))
        self._proof = AESGCM(derive(key, "proof"))

    def seal_tile(self, tile: Tile, values: Elements, out: Array) -> None:
        _seal(self._tiles, tile.number, values, out)

    def open_tile(self, sealed: Blob, tile: Tile) -> Elements:
        return _open(self._tiles, tile.number, tile.sealed_in(sealed), tile.count)

    def seal_proof(self, proof: Elements) -> Blob:
        sealed = np.empty(self.proof_bytes(len(proof)), np.uint8)
        _seal(self._proof, 0, proof, sealed)
        return Blob(sealed)

    def open_proof(self, sealed: Blob, count: int) -> Elements:
        return _open(self._proof, 0, sealed.read(0, len(sealed)), count)

    @staticmethod
    def proof_bytes(count: int) -> int:
        return 8 * count + _SEAL_BYTES


def _seal(cipher: AESGCM, number: int, values: Elements, out: Array) -> None:
    cipher.encrypt_into(counter_nonce(number), values.data.cast("B"), None, out.data)


def _open(cipher: AESGCM, number: int, data: memoryview, count: int) -> Elements:
    plain = memory.empty(8 * count, np.uint8).data
    try:
        cipher.decrypt_into(counter_nonce(number), data, None, plain)
    except InvalidTag:
        raise Forged("its upload does not open under the server's round key") from None
    return field.parse(plain, count)
