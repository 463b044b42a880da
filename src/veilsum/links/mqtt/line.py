"""Numbered packets between two parties, exactly once, over frames that may be lost or replayed.

Each end keeps sending its `Status`. To deliver a packet, it offers it there; the other end grants
room for a window of chunks, and at last says that it has taken it. So the receiver sets the pace,
and neither it nor the broker ever holds more than a window. There is no I/O here, and no clock.
"""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from veilsum.crypto.hashing import digest
from veilsum.errors import Refused
from veilsum.links.channel import Channel, Opener, Sealed
from veilsum.links.mqtt import frames
from veilsum.links.mqtt.frames import Grant, Offer, Status
from veilsum.wire import codec
from veilsum.wire.blob import SPILL_BYTES, Blob
from veilsum.wire.codec import Packet

WINDOW_CHUNKS = 16
_WINDOW_SECONDS = 2.0
_FIRST_PROBE_SECONDS = 0.5
_SESSIONS_REMEMBERED = 1024


@dataclass
class _Outgoing:
    number: int
    size: int
    inline: bytes
    sealed: Sealed | None
    lap: int = 0
    sent: int = 0
    limit: int = 0


@dataclass
class _Incoming:
    offer: Offer
    opener: Opener
    began: float
    lap: int = 0
    limit: int = 2


class Line:
    """One end. After `feed`, `send` or `accept`, call `flush`."""

    def __init__(self, channel: Channel, publish: Callable[[bytes], None]) -> None:
        self._channel, self._publish = channel, publish
        self.session = os.urandom(frames.SESSION_BYTES)
        self.peer_session = b""
        self._retired: deque[bytes] = deque(maxlen=_SESSIONS_REMEMBERED)
        self._serial = 0
        self._due = self._asking = False
        self._probed = 0.0
        self._probes = 0
        self.busy = False
        self.heard = 0.0
        """When the peer last proved that it is there."""
        self.moved = 0.0
        """When a packet last got further, either way."""
        self.farewell = ""
        self._forget_packets()

    def _forget_packets(self) -> None:
        self._outgoing: _Outgoing | None = None
        self._incoming: _Incoming | None = None
        self._peer_serial = 0
        self._taken = 0
        self.peer_busy = False
        self.offered: Offer | None = None
        """The peer's offer, until `accept` or `decline`."""
        self._received: Packet | Refused | None = None

    @property
    def sending(self) -> bool:
        return self._outgoing is not None

    @property
    def receiving(self) -> bool:
        return self._incoming is not None

    def send(self, number: int, packet: Packet, now: float) -> None:
        """Offer a packet in place of any earlier one. Numbers must increase, from 1."""
        if len(packet) <= frames.INLINE_BYTES:
            self._outgoing = _Outgoing(number, len(packet), bytes(packet), None)
        else:
            context = _context(self.session, self.peer_session, number)
            self._outgoing = _Outgoing(
                number, len(packet), b"", self._channel.seal(packet, context)
            )
        self._progress(now, tell=True)

    def accept(self, offer: Offer, now: float, spill_bytes: int = SPILL_BYTES) -> None:
        self.offered = None
        self._progress(now, tell=True)
        if offer.inline:
            self._finish(offer.number, lambda: Packet.parse(Blob(offer.inline)))
        else:
            context = _context(self.peer_session, self.session, offer.number)
            opener = self._channel.opener(context, spill_bytes=spill_bytes)
            self._incoming = _Incoming(offer, opener, now)

    def decline(self, offer: Offer) -> None:
        self.offered, self._taken, self._due = None, offer.number, True

    def take(self) -> tuple[int, Packet | Refused] | None:
        """The packet that has just arrived, or why it is none, with its number."""
        received, self._received = self._received, None
        return None if received is None else (self._taken, received)

    def abandon(self) -> None:
        """Give up the packets under way, in both directions."""
        if self._incoming is not None:
            self.decline(self._incoming.offer)
        self._outgoing = self._incoming = None
        self._due = True

    def feed(self, frame: bytes, now: float) -> bool:
        """Take a frame from the broker. Returns whether it was news from the peer."""
        kind, body = frame[:1], memoryview(frame)[1:]
        with suppress(Refused):
            if kind == frames.CHUNK and self._incoming is not None:
                return self._feed_chunk(self._incoming, body, now)
            if kind == frames.STATUS and len(frame) <= frames.MAX_SMALL_FRAME_BYTES:
                packet, _ = self._channel.open([body], frames.STATUS)
                return self._feed_status(codec.decode(packet, Status), now)
        return False

    def probe(self, now: float, idle_seconds: float) -> bool:
        """Ask for a status if the peer has been quiet: soon if a packet is under way."""
        wait = idle_seconds
        if self._outgoing or self._incoming or not self.peer_session:
            wait = min(wait, _FIRST_PROBE_SECONDS * 2 ** min(self._probes, 10))
        if now - max(self.heard, self.moved, self._probed) < wait:
            return False
        self._probes += 1
        self.ping(now)
        return True

    def ping(self, now: float) -> None:
        self._probed, self._asking = now, True
        self.flush()

    def flush(self) -> None:
        outgoing, incoming = self._outgoing, self._incoming
        while outgoing and outgoing.sealed and outgoing.sent < outgoing.limit:
            self._publish(outgoing.sealed.chunk(outgoing.sent, frames.CHUNK))
            outgoing.sent += 1
        if not (self._due or self._asking):
            return
        offer = grant = None
        if outgoing:
            offer = Offer(
                outgoing.number, outgoing.size, outgoing.inline, outgoing.lap, outgoing.sent
            )
        if incoming:
            grant = Grant(
                incoming.offer.number, incoming.lap, incoming.opener.count, incoming.limit
            )
        self._serial += 1
        state = (self._asking, self.busy, self._taken, offer, grant)
        self._due = self._asking = False
        self._tell(Status(self.session, self.peer_session, self._serial, *state))

    def leave(self, farewell: str) -> None:
        self._serial += 1
        self._tell(Status(self.session, self.peer_session, self._serial, farewell=farewell[:400]))

    def will(self) -> bytes:
        """The frame for the broker to publish if this process vanishes."""
        return self._channel.seal(Packet(self.session), frames.WILL).chunk(0, frames.WILL)

    def is_will(self, frame: bytes) -> bool:
        """Whether this is the will of the peer's present process, which need not have died."""
        if frame[:1] == frames.WILL and len(frame) <= frames.MAX_SMALL_FRAME_BYTES:
            with suppress(Refused):
                return self._channel.open([frame[1:]], frames.WILL)[0].header == self.peer_session
        return False

    def _tell(self, status: Status) -> None:
        self._publish(frames.seal_status(self._channel, status))

    def _feed_status(self, status: Status, now: float) -> bool:
        if not status.session or status.session in self._retired:
            return False
        if status.heard != self.session:
            # A greeting, or a recording of one. Answering it commits us to nothing.
            self._serial += 1
            if status.session == self.peer_session:
                self._due = True
            else:
                self._tell(Status(self.session, status.session, self._serial, True, self.busy))
            return False
        if status.session != self.peer_session:
            self._change_peer(status.session)
        elif status.serial <= self._peer_serial:
            return False
        self._peer_serial, self.peer_busy, self.heard = status.serial, status.busy, now
        self._due |= status.ask
        self.farewell = status.farewell
        if status.farewell:
            self._change_peer(b"")
        else:
            self._read_grant(status, now)
            self._read_offer(status.offer)
        return True

    def _change_peer(self, session: bytes) -> None:
        if self.peer_session:
            self._retired.append(self.peer_session)
        self.peer_session, self._due = session, bool(session)
        self._forget_packets()

    def _read_grant(self, status: Status, now: float) -> None:
        outgoing, grant = self._outgoing, status.grant
        if outgoing and status.taken >= outgoing.number:
            self._outgoing = None
            self._progress(now)
        elif outgoing and outgoing.sealed and grant and grant.number == outgoing.number:
            if grant.lap > outgoing.lap:
                outgoing.lap, outgoing.sent = grant.lap, grant.have
            limit = min(grant.limit, grant.have + WINDOW_CHUNKS, len(outgoing.sealed))
            if limit > outgoing.limit:
                outgoing.limit = limit
                self._progress(now)

    def _read_offer(self, offer: Offer | None) -> None:
        incoming = self._incoming
        if incoming and offer and offer.number == incoming.offer.number:
            # A status follows the chunks that it counts, so the rest were lost.
            if offer.lap == incoming.lap and offer.sent > incoming.opener.count:
                incoming.lap += 1
                self._due = True
            return
        self._incoming = None
        self.offered = offer if offer and offer.number > self._taken else None
        # Our word that we took it was lost.
        self._due |= offer is not None and self.offered is None

    def _feed_chunk(self, incoming: _Incoming, chunk: memoryview, now: float) -> bool:
        opener = incoming.opener
        opener.feed(chunk)
        self.heard = now
        self._progress(now)
        if opener.complete or opener.size != incoming.offer.size:
            self._finish(incoming.offer.number, opener.packet)
            return True
        # On a slow network, keep so little under way that a status still gets through soon.
        rate = opener.count / max(now - incoming.began, 1e-3)
        window = max(2, min(WINDOW_CHUNKS, int(rate * _WINDOW_SECONDS)))
        if incoming.limit - opener.count <= window // 2:
            incoming.limit, self._due = opener.count + window, True
        return True

    def _finish(self, number: int, parse: Callable[[], Packet]) -> None:
        self._incoming, self._taken, self._due = None, number, True
        try:
            self._received = parse()
        except Refused as error:
            self._received = error.with_traceback(None)

    def _progress(self, now: float, *, tell: bool = False) -> None:
        self.moved, self._probes = now, 0
        self._due |= tell


def _context(sender: bytes, addressee: bytes, number: int) -> bytes:
    return digest("mqtt packet", sender, addressee, number)
