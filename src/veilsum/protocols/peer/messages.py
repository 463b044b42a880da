"""The five steps' messages. A table has one fixed-width row per named member, in their order."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from veilsum.crypto.shamir import SECRET_BYTES
from veilsum.errors import MalformedMessage
from veilsum.protocols.contract import Names, Ordered, Position, SumResult
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Count, Digest, Message, Signature

MAC_BYTES = 16
BOX_BYTES = 2 * SECRET_BYTES + 16
SHARE_DIGEST_BYTES = 8
Counter: TypeAlias = tuple[Count, Count]
"""Names a key set: the round in which it was prepared, and a serial number."""


def check_table(data: bytes, rows: int, width: int, what: str) -> None:
    if len(data) != rows * width:
        raise MalformedMessage(f"{what} has {len(data)} bytes, not {rows * width}")


def rows_of(data: bytes, width: int) -> list[bytes]:
    return [data[start : start + width] for start in range(0, len(data), width)]


def row(data: bytes, index: int, width: int) -> bytes:
    return data[index * width : (index + 1) * width]


def split_rows(data: bytes, rows: int, width: int, what: str) -> list[bytes]:
    check_table(data, rows, width, what)
    return rows_of(data, width)


class Advertise(Message, frozen=True):
    counter: Counter


class Advert(Message, frozen=True):
    exchange_key: Digest
    seed_commitment: Digest
    mask_key_commitment: Digest
    signature: Signature


class Deal(Message, frozen=True):
    counter: Counter
    cohort: Names
    adverts: Annotated[tuple[Advert, ...], Meta(max_length=10_000)]


class Shares(Message, frozen=True):
    boxes: bytes
    """For each holder: its shares of the seed and of the mask key, sealed."""
    digests: bytes
    """Of both shares for each holder, so that the server can set a false one aside."""
    escrow: bytes
    """Its pairwise seed with each member of the cohort, encrypted under the mask key."""


class Upload(Ordered, frozen=True):
    counter: Counter
    masked_with: Names
    boxes: bytes
    wanted: bool
    """False for a member that only holds shares."""


class Masked(Message, frozen=True):
    view: Digest
    vouches: bytes = b""
    """A MAC of the view, for each member masked with."""
    lane: Blob | None = None
    """None from a member that contributes nothing."""
    bulk: Blob | None = None
    seed_checks: bytes = b""
    """A MAC under its seed with each neighbour, to check that one's escrow if it drops out."""


class Sign(Message, frozen=True):
    position: Position
    contributors: Names
    vouches: bytes
    next_keys: Advertise
    endorse: bool = False
    """Whether the next keys are likely to be dealt on this sum's release."""


class Signed(Message, frozen=True):
    signatures: bytes
    """A MAC of the list, for each member masked with."""
    next_keys: Advert
    endorsements: bytes = b""
    """If asked for: a MAC of the next keys, for each member masked with."""


class Reveal(Message, frozen=True):
    position: Position
    signers: Names
    signatures: bytes
    next_keys: Deal | None
    endorsements: bytes = b""
    """With `next_keys`: each member's MAC of its next keys."""


class Revealed(Message, frozen=True):
    shares: bytes
    """For each member masked with: a share of its seed if it contributed, else of its mask key."""
    next_keys: Shares | None


class PeerResult(SumResult, frozen=True):
    lane: Blob
    bulk: Blob | None
    """Ring words; or the summed ciphertext, if the seal hides its key from the server."""
