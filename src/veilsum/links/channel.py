"""Packets between two machines: sealed to the addressee, and provably from the sender.

    pair   = X25519(own long-term key, the peer's)
    way    = BLAKE3(pair; sender's name and keys, addressee's name and keys)
    key    = BLAKE3(way; ticket, size, context)          a random ticket for each message
    chunk  = ticket | size | i | the packet's i-th chunk, sealed under the key (wire/sealing.py)

The size fixes how many chunks there are and how long each is, so none can be dropped, moved, sent
back to its sender or taken from another message. A reply is sealed with its request's ticket as
the context, so it answers that request alone. Nothing here depends on the federation's
fingerprint: a party with a stale file must still be able to hear that it is stale.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from veilsum import memory
from veilsum.arrays import Buffer
from veilsum.crypto.hashing import derive
from veilsum.crypto.identity import Identity
from veilsum.crypto.streams import fresh_key
from veilsum.errors import MalformedMessage, OutOfTurn
from veilsum.federation.roster import Party
from veilsum.wire.blob import CHUNK_BYTES, SPILL_BYTES, Blob
from veilsum.wire.codec import MAX_PACKET_BYTES, Packet
from veilsum.wire.sealing import TAG_BYTES, Chunks, Unsealer

_FRONT = struct.Struct("<32sQI")  # ticket, the packet's size, the chunk's index
OVERHEAD_BYTES = _FRONT.size + TAG_BYTES


class Channel:
    """One party's end. Both ends must use the same `chunk_bytes`."""

    def __init__(self, identity: Identity, peer: Party, chunk_bytes: int = CHUNK_BYTES) -> None:
        pair = identity.exchange.agree(peer.encryption_key)
        own, other = ((end.name, end.signing_key, end.encryption_key) for end in (identity, peer))
        self._outward = derive(pair, "channel", own, other, chunk_bytes)
        self._inward = derive(pair, "channel", other, own, chunk_bytes)
        self._chunk_bytes = chunk_bytes
        memory.keep_freed_buffers()

    def seal(self, packet: Packet, context: bytes = b"") -> "Sealed":
        return Sealed(self._outward, packet, context, self._chunk_bytes)

    def opener(self, context: bytes = b"", *, spill_bytes: int = SPILL_BYTES) -> "Opener":
        """For chunks that come one by one. A packet past `spill_bytes` is kept on disk."""
        return Opener(self._inward, context, self._chunk_bytes, spill_bytes)

    def open(self, chunks: Iterable[Buffer], context: bytes = b"") -> tuple[Packet, bytes]:
        """The packet in exactly these chunks, and its ticket. Otherwise `Refused`."""
        opener = self.opener(context)
        for chunk in chunks:
            opener.feed(chunk)
        return opener.packet(), opener.ticket


class Sealed:
    """A message's chunks, each made when it is asked for, as often as it is."""

    def __init__(self, way: bytes, packet: Packet, context: bytes, chunk_bytes: int) -> None:
        self.ticket = fresh_key()
        self._chunks = _cipher(way, self.ticket, len(packet), context, chunk_bytes)
        front = next(packet.chunks(self._chunks.size - sum(map(len, packet.blobs))))
        parts = [Blob(front), *packet.blobs]
        self._spans = [*zip(parts, pairwise([0, *accumulate(map(len, parts))]), strict=True)]

    def __len__(self) -> int:
        return self._chunks.count

    def __iter__(self) -> Iterator[bytes]:
        return map(self.chunk, range(len(self)))

    def chunk(self, index: int, prefix: bytes = b"") -> bytes:
        front = _FRONT.pack(self.ticket, self._chunks.size, index)
        return b"".join((prefix, front, self._chunks.seal(index, *self._plain(index))))

    def _plain(self, index: int) -> Iterator[memoryview]:
        start = index * self._chunks.chunk_bytes
        end = start + self._chunks.chunk_bytes
        for part, (low, high) in self._spans:
            if (first := max(low, start)) < (last := min(high, end)):
                yield from part.pieces(first - low, last - first)


class Opener:
    """Takes one message's chunks in order. A refused chunk changes nothing."""

    def __init__(self, way: bytes, context: bytes, chunk_bytes: int, spill_bytes: int) -> None:
        self._way, self._context = way, context
        self._chunk_bytes, self._spill_bytes = chunk_bytes, spill_bytes
        self._unsealer: Unsealer | None = None
        self.ticket = b""
        self.size = 0

    @property
    def count(self) -> int:
        """Chunks taken so far."""
        return self._unsealer.count if self._unsealer else 0

    @property
    def complete(self) -> bool:
        return self._unsealer is not None and self._unsealer.complete

    def feed(self, chunk: Buffer) -> None:
        if len(chunk) <= OVERHEAD_BYTES:
            raise MalformedMessage("a sealed chunk is cut short")
        ticket, size, index = _FRONT.unpack_from(chunk)
        if index != self.count or (self._unsealer and (ticket, size) != (self.ticket, self.size)):
            raise OutOfTurn("a sealed chunk is out of order, or from another message")
        expected = min(self._chunk_bytes, size - index * self._chunk_bytes)
        if size > MAX_PACKET_BYTES or len(chunk) - OVERHEAD_BYTES != expected:
            raise MalformedMessage("a sealed chunk has the wrong size")
        unsealer = self._unsealer or Unsealer(
            _cipher(self._way, ticket, size, self._context, self._chunk_bytes), self._spill_bytes
        )
        unsealer.feed(memoryview(chunk)[_FRONT.size :])
        self._unsealer, self.ticket, self.size = unsealer, ticket, size

    def packet(self) -> Packet:
        if self._unsealer is None:
            raise MalformedMessage("a sealed message is cut short")
        return Packet.parse(self._unsealer.finish())


def _cipher(way: bytes, ticket: bytes, size: int, context: bytes, chunk_bytes: int) -> Chunks:
    return Chunks(derive(way, "channel message", ticket, size, context), size, chunk_bytes)
