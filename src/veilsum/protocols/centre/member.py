"""A member's side of the key-centre sum: one upload, and a check of the result."""

import numpy as np

from veilsum import memory
from veilsum.arrays import Words
from veilsum.crypto import curve, field
from veilsum.crypto.identity import seal, verify
from veilsum.crypto.streams import fresh_key
from veilsum.encoding.shape import Shape
from veilsum.errors import Forged, OutOfTurn, SumRejected, ViewMismatch
from veilsum.proofs import kernels, norm, pedersen
from veilsum.protocols.centre import bindings, vectors
from veilsum.protocols.centre.bindings import Slot, for_group
from veilsum.protocols.centre.messages import (
    Auxiliary,
    Call,
    Cover,
    Parcel,
    Release,
    SignedAuxiliary,
    Submit,
    Submitted,
)
from veilsum.protocols.centre.tags import TagLayout, TagVector
from veilsum.protocols.centre.vectors import Envelope, Tile, Tiling
from veilsum.protocols.contract import Opened, Position, Seat, Stake
from veilsum.wire import codec
from veilsum.wire.blob import BlobWriter
from veilsum.wire.codec import Count, Record


class CentreState(Record, frozen=True):
    """The last sum that this member took part in. It holds no secret."""

    position: Position | None = None
    turn: Count = 0
    view: bytes = b""
    lengths: tuple[Count, ...] = ()


def upload(
    state: CentreState, seat: Seat, request: Submit, stake: Stake
) -> tuple[CentreState, Submitted]:
    federation, order = seat.federation, request.order
    signed = (federation.fingerprint, order, request.round_key)
    verify(federation.sole("server").signing_key, request.signature, bindings.ROUND_KEY, *signed)
    view = Call.of(order, stake.basis, request.round_key).view(federation.fingerprint)
    if state.position is not None:
        if (order.position, request.turn) <= (state.position, state.turn):
            raise OutOfTurn("this turn to upload has passed")
        if order.position == state.position and view != state.view:
            raise ViewMismatch("a retry must be for the same sum as the first upload")

    parcel = None
    if request.wanted and stake.summand is not None and stake.summand.words is not None:
        slot = Slot(view, seat.identity.name, request.turn)
        parcel = _pack(seat, slot, request, stake.shape, stake.summand.words)
    lengths = tuple(group.length for group in stake.shape.groups)
    return CentreState(order.position, request.turn, view, lengths), Submitted(stake.basis, parcel)


def _pack(seat: Seat, slot: Slot, request: Submit, shape: Shape, words: Words) -> Parcel:
    key, blind = curve.random_scalar(), curve.random_scalar()
    commitment, mask_key = pedersen.commit(key, blind), slot.mask_key(key)
    tiling = Tiling.of(shape)
    layout = TagLayout(tiling)
    cover = Cover(fresh_key(), tuple(field.random(layout.spares).tolist()))
    sealed_cover = seal(request.round_key, codec.encode(cover).header, slot.context("cover"))

    tag_keys = bindings.tag_keys(seat.secret, seat.federation.run, request.order.round)
    r1, r2 = (TagVector.of_key(layout, tag_key) for tag_key in tag_keys)
    envelope, writer = Envelope(cover.key), BlobWriter(tiling.sealed_bytes)

    def encrypt(tile: Tile) -> tuple[int, int]:
        c = vectors.stream(mask_key, tile)
        kernels.add_words(c, words[tile.span])
        products = r1.product(tile, c), r2.product(tile, c)
        with writer.region(tile.sealed_start, tile.sealed_bytes) as sealed:
            envelope.seal_tile(tile, c, sealed)
        return products

    first, second = zip(*tiling.each(encrypt), strict=True)
    tags = r1.tags(first, cover.spare), r2.tags(second, cover.spare)
    ciphertext = writer.finish()
    sealed_digest = bindings.sealed_digest(sealed_cover, ciphertext.digest())
    transcript = slot.transcript(commitment, sealed_digest)

    proofs, start = [], 0
    for group, statement in enumerate(vectors.statements(seat, slot.name, shape)):
        part, start = words[start : start + statement.length], start + statement.length
        seed = for_group(transcript, group)
        proofs.append(norm.prove(statement, part, seed, for_group(mask_key, group)))

    auxiliary = Auxiliary(curve.scalar_bytes(key), curve.scalar_bytes(blind), tags)
    return Parcel(
        commitment,
        sealed_cover,
        ciphertext,
        envelope.seal_proof(np.concatenate(proofs)),
        _seal_auxiliary(seat, slot, transcript, auxiliary),
    )


def _seal_auxiliary(seat: Seat, slot: Slot, transcript: bytes, auxiliary: Auxiliary) -> bytes:
    signature = seat.identity.sign(bindings.AUXILIARY, transcript, auxiliary)
    plaintext = codec.encode(SignedAuxiliary(auxiliary, signature)).header
    centre = seat.federation.sole("key-centre")
    return seal(centre.encryption_key, plaintext, slot.context(bindings.AUXILIARY))


def open_result(state: CentreState, seat: Seat, result: Release) -> Opened:
    """Check the key centre's word for the list. `words` then checks the sum against its tags."""
    if (result.position, result.view) != (state.position, state.view):
        raise SumRejected("the result is not that of the sum which this member took part in")
    federation, tiling = seat.federation, Tiling(state.lengths)
    if not seat.members.keys() >= set(result.contributors):
        raise SumRejected("the list names someone whom this member does not know")
    signed = (result.view, bindings.weighted_list(seat, result.contributors), result.tags)
    try:
        verify(
            federation.sole("key-centre").signing_key, result.signature, bindings.RELEASE, *signed
        )
    except Forged:
        raise SumRejected("the key centre did not release this list") from None
    layout = TagLayout(tiling)
    if (len(result.words), len(result.spare)) != (4 * tiling.words, layout.spares):
        raise SumRejected("the result is not of the sum's size")

    def open_words() -> Words:
        _, tag_key = bindings.tag_keys(seat.secret, federation.run, result.position[0])
        r2 = TagVector.of_key(layout, tag_key)
        pad_key = bindings.pad_key(seat.secret, result.view)
        words = memory.empty(tiling.words, np.int32)

        def open_tile(tile: Tile) -> int:
            low, part = result.words.array(np.int32, tile.start, tile.count), words[tile.span]
            if federation.policy.sealed:
                kernels.unpad(part, low, vectors.stream(pad_key, tile))
            else:
                part[:] = low
            return r2.product(tile, kernels.from_words(part))

        if r2.tags(tiling.each(open_tile), result.spare) != result.tags:
            raise SumRejected("the result is not the sum of the listed uploads: a tag is false")
        return words

    return Opened(np.empty(0, np.uint64), open_words)
