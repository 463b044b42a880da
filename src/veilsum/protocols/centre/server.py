"""The server's side of the key-centre sum.

1. Members upload c = x + masks, with a commitment to the masks' key, a proof and tags.
2. The key centre opens the commitments, and answers for its share of each proof and tag.
3. The server finishes those checks and keeps what passes in its sum. The others may try once more.
4. The key centre releases the sum of the listed members' masks.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from veilsum import memory
from veilsum.arrays import Elements, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import digest_bulk
from veilsum.crypto.identity import ExchangeKey
from veilsum.crypto.streams import fresh_key
from veilsum.encoding.shape import Shape
from veilsum.errors import Declined, Forged, MalformedMessage, Refused, RoundFailed
from veilsum.proofs import kernels, norm
from veilsum.protocols.centre import bindings, vectors
from veilsum.protocols.centre.bindings import Slot, for_group
from veilsum.protocols.centre.messages import (
    TURNS,
    Answers,
    Call,
    Cover,
    Entry,
    Parcel,
    Query,
    Release,
    Settle,
    Settled,
    Submit,
    Submitted,
)
from veilsum.protocols.centre.tags import TagLayout, TagVector
from veilsum.protocols.centre.vectors import Envelope, Tile, Tiling
from veilsum.protocols.contract import Opened, Order, Seat, SecureSum, Summed
from veilsum.wire import codec
from veilsum.wire.blob import SPILL_BYTES, Blob, Shelf
from veilsum.wire.codec import Packet
from veilsum.wire.courier import Courier, Exclusion

_SHELF_BYTES, _SHELF_UPLOADS = 1 << 26, 3
_OTHER_VIEW = "it holds another model, scale or shared secret than most members"


class CentreSum(SecureSum):
    """The `SecureSum` of `protocol="verifiable"`. It keeps nothing between rounds."""

    def run(
        self,
        courier: Courier,
        seat: Seat,
        order: Order,
        shape: Shape,
        cohort: Sequence[str],
        invited: Sequence[str],
    ) -> Summed:
        policy, work = seat.federation.policy, _Sum(courier, seat, order, shape)
        uploads = work.collect(0, cohort, set(invited))
        senders = sorted([*uploads, *work.faults])
        courier.require(len(senders), policy.min_members, "uploaded")
        [(basis, _)] = Counter(work.bases[name] for name in senders).most_common(1)
        call = Call.of(order, basis, work.round_key.public)

        work.admit(call, basis, 0, uploads)
        for turn in range(1, TURNS):
            again = [name for name in work.faults if work.bases[name] == basis]
            work.admit(call, basis, turn, work.collect(turn, again, again))
        for name, fault in work.faults.items():
            # A cheat that goes silent at its retry is still named for its fault.
            courier.excluded[name] = Exclusion("rejected", fault)
        courier.require(len(work.admitted), policy.min_members, "passed the checks")

        words, notice = work.release(call)
        opened = None if policy.sealed else Opened(np.empty(0, np.uint64), lambda: words)
        audience = tuple(name for name in cohort if work.bases.get(name) == basis)
        return Summed(
            order.position, notice.view, notice.contributors, audience, opened, lambda _: notice
        )


def _shelf_memory(upload_bytes: int) -> int:
    """The same for any cohort. The smallest needs no disk, unless each upload alone does."""
    return _SHELF_BYTES + (_SHELF_UPLOADS * upload_bytes if upload_bytes <= SPILL_BYTES else 0)


@dataclass(frozen=True, repr=False)
class _Upload:
    entry: Entry
    cover: bytes
    ciphertext: Blob
    proof: Blob


class _Sum:
    """One sum in progress."""

    def __init__(self, courier: Courier, seat: Seat, order: Order, shape: Shape) -> None:
        self._courier, self._seat, self._order, self._shape = courier, seat, order, shape
        self._centre = seat.federation.sole("key-centre").name
        self._tiling = Tiling.of(shape)
        self._total = memory.zeros(self._tiling.words, np.uint64)
        self._tags = TagLayout(self._tiling)
        self._spare = np.zeros(self._tags.spares, np.uint64)
        self.round_key = ExchangeKey(fresh_key())
        self.bases: dict[str, bytes] = {}
        self.faults: dict[str, str] = {}
        self.admitted: list[str] = []

    def collect(
        self, turn: int, asked: Sequence[str], wanted: Collection[str]
    ) -> dict[str, _Upload]:
        """Uploads wait on a shelf, since none can be summed before the key centre has answered."""
        key, fingerprint = self.round_key.public, self._seat.federation.fingerprint
        signature = self._seat.identity.sign(bindings.ROUND_KEY, fingerprint, self._order, key)
        submit = {want: Submit(self._order, key, signature, turn, want) for want in (False, True)}
        requests = {name: submit[name in wanted] for name in asked}
        uploads, shelf = {}, Shelf(_shelf_memory(self._tiling.sealed_bytes))
        for name, reply in self._courier.ask("upload", requests, Submitted):
            self.bases[name] = reply.basis
            if name not in wanted:
                continue
            if reply.parcel is None:
                self._courier.exclude(name, "declined", str(Declined()))
                continue
            try:
                uploads[name] = self._shelve(name, reply.parcel, shelf)
            except MalformedMessage as error:
                self.faults[name] = str(error)
        return uploads

    def _shelve(self, name: str, parcel: Parcel, shelf: Shelf) -> _Upload:
        claims = vectors.statements(self._seat, name, self._shape)
        parcel.ciphertext.expect(self._tiling.sealed_bytes, "its ciphertext")
        parcel.proof.expect(Envelope.proof_bytes(sum(s.proof_length for s in claims)), "its proof")
        # Not `Blob.digest`, which in a simulation the member has worked out already.
        hashed = digest_bulk(parcel.ciphertext.chunks(), len(parcel.ciphertext))
        digest = bindings.sealed_digest(parcel.cover, hashed)
        entry = Entry(parcel.commitment, digest, parcel.auxiliary)
        return _Upload(entry, parcel.cover, shelf.keep(parcel.ciphertext), shelf.keep(parcel.proof))

    def admit(self, call: Call, basis: bytes, turn: int, uploads: dict[str, _Upload]) -> None:
        """Check the uploads together with the key centre, and add up those that pass."""
        for name in [name for name in uploads if self.bases[name] != basis]:
            del uploads[name]
            self.faults[name] = _OTHER_VIEW
        if not uploads:
            return
        query = Query(call, turn, {name: upload.entry for name, upload in uploads.items()})
        reply = self._courier.ask_centre("check", self._centre, query, Answers)
        self.faults |= {name: reply.faults[name] for name in uploads if name in reply.faults}
        answered = self._split_answers([n for n in uploads if n not in reply.faults], reply)
        view = call.view(self._seat.federation.fingerprint)
        for name, answers in answered.items():
            try:
                self._check_and_add(Slot(view, name, turn), uploads.pop(name), answers, reply)
            except Refused as error:
                self.faults[name] = str(error)
            else:
                self.faults.pop(name, None)
                self.admitted.append(name)

    def _split_answers(self, names: Sequence[str], reply: Answers) -> Mapping[str, Blob]:
        parts, start = {}, 0
        for name in names:
            claims = vectors.statements(self._seat, name, self._shape)
            size = 8 * (self._tags.count + sum(statement.answer_length for statement in claims))
            parts[name], start = reply.answers.cut(start, size), start + size
        self._expect_of_centre(reply.answers, start)
        if names:
            self._expect_of_centre(reply.probe, 8 * self._tags.length)
        return parts

    def _check_and_add(self, slot: Slot, upload: _Upload, answers: Blob, reply: Answers) -> None:
        plaintext = self.round_key.unseal(upload.cover, slot.context("cover"))
        cover: Cover = codec.decode(Packet(plaintext), Cover)
        if len(cover.spare) != self._tags.spares:
            raise MalformedMessage("its spare coordinates are too few or too many")
        envelope = Envelope(cover.key)
        claims = vectors.statements(self._seat, slot.name, self._shape)
        proofs = envelope.open_proof(upload.proof, sum(s.proof_length for s in claims))
        transcript = slot.transcript(upload.entry.commitment, upload.entry.sealed_digest)
        expected, answered = np.split(answers.array(np.uint64), [self._tags.count])
        read = partial(envelope.open_tile, upload.ciphertext)
        probe = TagVector(self._tags, lambda at: reply.probe.array(np.uint64, at.start, at.count))
        added: dict[Tile, int] = {}

        def take(tile: Tile) -> Elements:
            """The proof's pass serves the tags and the sum too, so a tile is opened once."""
            values = read(tile)
            added[tile] = probe.product(tile, values)
            kernels.add_multiple(self._total[tile.span], values)
            return values

        try:
            for group, statement in enumerate(claims):
                proof, proofs = np.split(proofs, [statement.proof_length])
                answer, answered = np.split(answered, [statement.answer_length])
                seed, query = for_group(transcript, group), for_group(reply.query, group)
                norm.verify(statement, self._tiling.share(group, take), seed, proof, query, answer)
            tags = probe.tags([added[tile] for tile in self._tiling.tiles], cover.spare)
            if tags != tuple(expected.tolist()):
                raise Forged("the tag of its ciphertext is false")
        except Refused:
            for tile in added:
                kernels.add_multiple(self._total[tile.span], read(tile), -1)
            raise
        self._spare = field.add(self._spare, np.array(cover.spare, np.uint64))

    def release(self, call: Call) -> tuple[Words, Release]:
        """The sum's words, which mean nothing to the server under the seal, and the notice."""
        names = tuple(sorted(self.admitted))
        reply = self._courier.ask_centre("release", self._centre, Settle(call, names), Settled)
        self._expect_of_centre(reply.masks, 8 * self._tiling.words)
        federation, words = self._seat.federation, memory.empty(self._tiling.words, np.int32)

        def unmask(tile: Tile) -> None:
            part = self._total[tile.span]
            kernels.add_multiple(part, reply.masks.array(np.uint64, tile.start, tile.count), -1)
            # The copy keeps the low 32 bits.
            words[tile.span] = part if federation.policy.sealed else field.to_signed(part)

        self._tiling.each(unmask)
        view, spare = call.view(federation.fingerprint), tuple(self._spare.tolist())
        return words, Release(
            self._order.position, view, names, Blob(words), spare, reply.tags, reply.signature
        )

    def _expect_of_centre(self, blob: Blob, size: int) -> None:
        if len(blob) != size:
            fault = f"it sent {len(blob)} bytes where {size} were due"
            raise RoundFailed("the key centre did not do its part", {self._centre: fault})
