"""What both sides of the peer sum compute alike.

Member i, with self-mask seed b_i, pairwise seeds s_ij and shared secret S, uploads

    x_i + PRG(b_i) + sum of PRG(s_ij) over j > i - sum of PRG(s_ij) over j < i + F_S(i) - F_S(i+1)

where j runs over its neighbours in `graph`. Every stream is bound to the view, and the last two
terms are there only under the seal. Without a cipher x is the lane and the bulk; with one it is
the lane alone, which then carries the cipher's key.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from veilsum.arrays import Array, Elements, Watch
from veilsum.ciphers.base import Cipher
from veilsum.ciphers.choose import choose_cipher
from veilsum.crypto import field
from veilsum.crypto.hashing import derive, derive_each, digest
from veilsum.crypto.streams import add_streams
from veilsum.encoding.ring import Ring
from veilsum.encoding.shape import Shape
from veilsum.protocols.peer.messages import SHARE_DIGEST_BYTES

TAGS = 2
"""The lane ends with the bulk's tag and its own."""


class Frame:
    """The sizes of a sum on the wire. The full lane is: the summand's, the cipher key, the tags."""

    def __init__(self, shape: Shape, capacity: int) -> None:
        self.ring = Ring(shape.words, shape.bits)
        self.cipher: Cipher | None = choose_cipher(shape.cipher, shape.words, shape.bits, capacity)
        self.payload = slice(0, shape.lane)
        self.key = slice(shape.lane, shape.lane + (self.cipher.key_length if self.cipher else 0))
        self.lane = self.key.stop + TAGS
        self.bulk_bytes = self.cipher.size if self.cipher else self.ring.size
        cipher = self.cipher.parameters if self.cipher else ()
        self.parameters = (shape.lane, shape.words, shape.bits, cipher)


@dataclass(repr=False)
class Masks:
    """Keys whose streams are to be added, and keys whose streams are to be subtracted."""

    plus: list[bytes]
    minus: list[bytes]

    def __add__(self, other: "Masks") -> "Masks":
        return Masks(self.plus + other.plus, self.minus + other.minus)

    def __neg__(self) -> "Masks":
        return Masks(self.minus, self.plus)

    def on_lane(self, lane: Elements) -> Elements:
        plus, minus = (derive_each(keys, "lane") for keys in (self.plus, self.minus))
        return field.add(lane, field.sum_streams(plus, len(lane), minus))

    def on_ring(self, values: Array, before: Watch | None = None) -> None:
        if len(values):
            add_streams(values, self.plus, self.minus, before)


def commit(secret: bytes) -> bytes:
    return digest("commitment", secret)


def digest_share(share: bytes) -> bytes:
    return digest("share", share)[:SHARE_DIGEST_BYTES]


def self_mask(seed: bytes, view: bytes) -> bytes:
    return digest("self mask", seed, view)


def pairwise_masks(place: int, seeds: Mapping[int, bytes], view: bytes) -> Masks:
    """One member's masks, from its seed with the peer at each place."""
    masks = Masks([], [])
    for other, key in zip(seeds, derive_each(seeds.values(), "pairwise mask", view), strict=True):
        (masks.plus if other > place else masks.minus).append(key)
    return masks


def seal_pads(secret: bytes, view: bytes, places: Sequence[int]) -> Masks:
    """The summed pads of these members. They telescope to two for each unbroken run.

    The index never wraps around, or a full list would cancel every pad.
    """
    present = set(places)
    return Masks(
        [derive(secret, "seal", view, i) for i in places if i - 1 not in present],
        [derive(secret, "seal", view, i + 1) for i in places if i + 1 not in present],
    )
