"""The messages of the key-centre sum, in the order in which they are sent."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from veilsum.crypto.field import PRIME
from veilsum.crypto.hashing import digest
from veilsum.federation.roster import MAX_ROSTER
from veilsum.protocols.contract import Names, Order, Ordered, SumResult
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Digest, Message, Name, Record, Signature

TURNS = 2
"""How often a member may upload for one sum."""
Turn: TypeAlias = Annotated[int, Meta(ge=0, lt=TURNS)]
MAX_TAGS = 16
"""With more, the vectors that tags are made with would be shorter, and messages longer."""
Element: TypeAlias = Annotated[int, Meta(ge=0, lt=PRIME)]
Tags: TypeAlias = Annotated[tuple[Element, ...], Meta(max_length=MAX_TAGS)]
Spare: TypeAlias = Annotated[tuple[Element, ...], Meta(max_length=2 * MAX_TAGS)]
Box: TypeAlias = Annotated[bytes, Meta(max_length=1024)]


class Call(Record, frozen=True):
    """All that the members of one sum must have seen alike."""

    order: Order
    setting: Digest

    @classmethod
    def of(cls, order: Order, basis: bytes, round_key: bytes) -> "Call":
        # From the bare basis, whose key it holds, the key centre could test a guess of the model.
        return cls(order, digest("setting", basis, round_key))

    def view(self, fingerprint: bytes) -> bytes:
        return digest("key-centre view", fingerprint, self)


class Submit(Ordered, frozen=True):
    """Server to member. One that is not `wanted` only stands by, to check the result."""

    round_key: Digest
    signature: Signature
    turn: Turn = 0
    wanted: bool = True


class Cover(Record, frozen=True):
    """Sealed to the server's round key."""

    key: Digest
    """Opens the ciphertext and the proof."""
    spare: Spare
    """Two uniform coordinates a tag, which keep it from telling the key centre anything."""


class Auxiliary(Record, frozen=True):
    """Sealed to the key centre: the commitment's opening, and the tags under r1 and r2."""

    key: Digest
    blind: Digest
    tags: tuple[Tags, Tags]


class SignedAuxiliary(Record, frozen=True):
    auxiliary: Auxiliary
    signature: Signature


class Entry(Record, frozen=True):
    """What the key centre is shown of an upload."""

    commitment: Digest
    sealed_digest: Digest
    auxiliary: Box


class Parcel(Record, frozen=True):
    commitment: Digest
    cover: Box
    ciphertext: Blob
    proof: Blob
    auxiliary: Box


class Submitted(Message, frozen=True):
    """Member to server."""

    basis: Digest
    parcel: Parcel | None


class Query(Message, frozen=True):
    """Server to key centre: every upload of one turn."""

    call: Call
    turn: Turn
    entries: Annotated[dict[Name, Entry], Meta(max_length=MAX_ROSTER)]


class Answers(Message, frozen=True):
    """Key centre to server. The blobs are empty if every entry has a fault."""

    faults: Annotated[dict[Name, Annotated[str, Meta(max_length=200)]], Meta(max_length=MAX_ROSTER)]
    query: Digest
    answers: Blob
    """For each entry without a fault: its tags under the probe, then an answer per group."""
    probe: Blob
    """r1 + l * r2, piece by piece, and then for the spare coordinates."""


class Settle(Message, frozen=True):
    """Server to key centre: the list to release."""

    call: Call
    contributors: Names


class Settled(Message, frozen=True):
    """Key centre to server."""

    masks: Blob
    """The listed members' masks, summed, less the noise and the pad."""
    tags: Tags
    """The sum's, under r2. The spare coordinates make them uniform to the server."""
    signature: Signature


class Release(SumResult, frozen=True):
    """Server to members."""

    words: Blob
    """The low 32 bits of each word of the sum, with the pad still on under the seal."""
    spare: Spare
    tags: Tags
    signature: Signature
