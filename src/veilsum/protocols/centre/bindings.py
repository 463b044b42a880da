"""What each key, box and signature of the key-centre sum is bound to."""

from collections.abc import Iterable
from dataclasses import dataclass

from veilsum.crypto import curve
from veilsum.crypto.hashing import derive, digest
from veilsum.protocols.contract import Seat

ROUND_KEY = "server's round key"
AUXILIARY = "auxiliary data"
RELEASE = "key centre's release"


@dataclass(frozen=True)
class Slot:
    """One member's one turn in one sum. Nothing made for a slot is valid in another."""

    view: bytes
    name: str
    turn: int

    def context(self, purpose: str) -> bytes:
        return digest(purpose, self.view, self.name, self.turn)

    def mask_key(self, key: int) -> bytes:
        """The key of the masks, from the scalar that is committed to."""
        return derive(curve.scalar_bytes(key), "masks", self.context("masks"))

    def transcript(self, commitment: bytes, sealed_digest: bytes) -> bytes:
        """Fixes both shares of the update. The member signs it, and projections come from it."""
        return digest("transcript", self.context("transcript"), commitment, sealed_digest)


def sealed_digest(cover: bytes, ciphertext_digest: bytes) -> bytes:
    """A hash of the sealed bytes: one of the ciphertext would let the key centre test a guess."""
    return digest("sealed upload", cover, ciphertext_digest)


def weighted_list(seat: Seat, names: Iterable[str]) -> list[tuple[str, float]]:
    """The weights are signed too: members divide by those that the proofs were checked under."""
    return [(name, float(seat.members[name].weight)) for name in names]


def for_group(key: bytes, group: int) -> bytes:
    return derive(key, "group", group)


def tag_keys(secret: bytes, run: str, round: int) -> tuple[bytes, bytes]:
    """The keys of r1 and r2."""
    return derive(secret, "r1", run, round), derive(secret, "r2", run, round)


def pad_key(secret: bytes, view: bytes) -> bytes:
    return derive(secret, "release pad", view)
