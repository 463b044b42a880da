"""What goes through the broker: topics, and the four kinds of frame.

A frame is one byte for its kind, then one sealed chunk or box.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta

from veilsum.crypto.hashing import digest
from veilsum.crypto.identity import Identity
from veilsum.federation.roster import Certificate, Party
from veilsum.links.channel import Channel
from veilsum.wire import codec
from veilsum.wire.codec import MAX_PACKET_BYTES, Count, Record

STATUS, CHUNK, WILL, KNOCK = b"s", b"c", b"w", b"k"
CHUNK_BYTES = 127 << 10
"""With its overhead, a frame fits 128 KiB, the smallest limit among common brokers."""
INLINE_BYTES = 1 << 12
"""A packet up to this size rides in a status."""
MAX_SMALL_FRAME_BYTES = 2 * INLINE_BYTES
SESSION_BYTES = 16

Session: TypeAlias = Annotated[bytes, Meta(max_length=SESSION_BYTES)]


class Offer(Record, frozen=True):
    """The packet that the sender wants to deliver, and how far it has got."""

    number: Count
    size: Annotated[int, Meta(ge=1, le=MAX_PACKET_BYTES)]
    inline: Annotated[bytes, Meta(max_length=INLINE_BYTES)] = b""
    lap: Count = 0
    sent: Count = 0


class Grant(Record, frozen=True):
    """The receiver has `have` chunks, and room for those below `limit`."""

    number: Count
    lap: Count
    """Goes up when a chunk was lost: the sender then starts again from `have`."""
    have: Count
    limit: Count


class Status(Record, frozen=True):
    """All that one end has to say. Each replaces the last, so any may be lost or repeated."""

    session: Session
    """Random, and new in each process."""
    heard: Session
    """The other end's session, which proves that this status is no recording from before it."""
    serial: Count
    ask: bool = False
    """Asks for a status in return."""
    busy: bool = False
    taken: Count = 0
    offer: Offer | None = None
    grant: Grant | None = None
    farewell: Annotated[str, Meta(max_length=400)] = ""


class Knock(Record, frozen=True):
    """Tells the server who calls on a topic that its roster may not list."""

    party: Party
    session: Session
    certificate: Certificate | None


def seal_status(channel: Channel, status: Status) -> bytes:
    return channel.seal(codec.encode(status), STATUS).chunk(0, STATUS)


class Topics:
    """Made from public keys alone, so no name shapes a topic, and a stale file still connects."""

    def __init__(self, prefix: str, server: Party) -> None:
        self._root = f"{prefix}/{_label(server)}"
        self.server_inbox = f"{self._root}/up/+"

    def up(self, party: Party | Identity) -> str:
        return f"{self._root}/up/{_label(party)}"

    def down(self, party: Party | Identity) -> str:
        return f"{self._root}/down/{_label(party)}"


def _label(party: Party | Identity) -> str:
    return digest("topic", party.name, party.signing_key, party.encryption_key).hex()[:32]
