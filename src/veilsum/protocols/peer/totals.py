"""The server's running sum. Uploads are folded in as they come, and dropped."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from veilsum.crypto import field
from veilsum.errors import Declined, MalformedMessage
from veilsum.protocols.peer.algebra import Frame
from veilsum.protocols.peer.messages import MAC_BYTES, Masked, check_table
from veilsum.wire.blob import Blob, Shelf
from veilsum.wire.courier import Courier


class _Upload(NamedTuple):
    view: bytes
    vouches: bytes
    seed_checks: bytes
    lane: Blob
    bulk: Blob


class Total:
    """The sum of the uploads in one view."""

    def __init__(self, frame: Frame, view: bytes) -> None:
        self.view = view
        self.vouches: dict[str, bytes] = {}
        self.seed_checks: dict[str, bytes] = {}
        self.lane = np.zeros(frame.lane, np.uint64)
        self.ring = np.empty(0) if frame.cipher else frame.ring.zeros()
        self.ciphertext = frame.cipher.start_sum() if frame.cipher else None
        self._frame = frame

    def add(self, name: str, upload: _Upload) -> None:
        """Raises `MalformedMessage` before it changes anything."""
        lane = field.parse(upload.lane.read(0, 8 * len(self.lane) + 1), len(self.lane))
        if self.ciphertext is not None:
            self.ciphertext.add(upload.bulk)
        else:
            self._frame.ring.add_packed(self.ring, upload.bulk)
        self.lane = field.add(self.lane, lane)
        self.vouches[name], self.seed_checks[name] = upload.vouches, upload.seed_checks


class Collector:
    """Sums the uploads of the view that most members hold.

    The server cannot compute the view, which is keyed by the members' secret. It goes by the first
    that it sees, and shelves uploads in any other until it knows which has the majority.
    """

    def __init__(self, courier: Courier, frame: Frame, peers: int, neighbours: int) -> None:
        self._courier, self._frame = courier, frame
        self._peers, self._neighbours = peers, neighbours
        self._total: Total | None = None
        self._shelf = Shelf()
        self._shelved: dict[str, _Upload] = {}
        self._views: dict[str, bytes] = {}

    def take(self, name: str, reply: Masked, wanted: bool) -> None:
        self._views[name] = reply.view
        if not wanted:
            return
        if reply.lane is None or reply.bulk is None:
            self._courier.exclude(name, "declined", str(Declined()))
            return
        upload = _Upload(reply.view, reply.vouches, reply.seed_checks, reply.lane, reply.bulk)
        self._total = self._total or Total(self._frame, reply.view)
        if reply.view == self._total.view:
            self._add(self._total, name, upload)
        else:
            lane, bulk = self._shelf.keep(reply.lane), self._shelf.keep(reply.bulk)
            self._shelved[name] = upload._replace(lane=lane, bulk=bulk)

    def finish(self) -> tuple[Total, list[str]]:
        """The sum, and all who hold its view."""
        view = next((view for view, _ in Counter(self._views.values()).most_common(1)), b"")
        total, self._total = self._total, None
        if total is None or total.view != view:
            total = Total(self._frame, view)
            for name, upload in self._shelved.items():
                if upload.view == view:
                    self._add(total, name, upload)
        for name, held in self._views.items():
            if held != view:
                self._courier.exclude(name, "rejected", "holds another model, scale or cohort")
        return total, sorted(name for name, held in self._views.items() if held == view)

    def _add(self, total: Total, name: str, upload: _Upload) -> None:
        try:
            check_table(upload.vouches, self._peers, MAC_BYTES, "the table of vouches")
            check_table(upload.seed_checks, self._neighbours, MAC_BYTES, "the table of seed checks")
            total.add(name, upload)
        except MalformedMessage as error:
            self._courier.exclude(name, "rejected", str(error))
