"""The key centre's side: it answers for each upload once, and releases one list a round.

It never sees a ciphertext, and it learns no verdict on a proof or a tag.
"""

import os
from collections.abc import Mapping
from functools import partial

import numpy as np

from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.identity import verify
from veilsum.encoding.shape import Shape
from veilsum.errors import Forged, MalformedMessage, OutOfTurn, Refused, UnsafeRequest, ViewMismatch
from veilsum.privacy.gaussian import add_noise
from veilsum.proofs import kernels, norm, pedersen
from veilsum.protocols.centre import bindings, vectors
from veilsum.protocols.centre.bindings import Slot, for_group
from veilsum.protocols.centre.messages import (
    TURNS,
    Answers,
    Auxiliary,
    Entry,
    Query,
    Settle,
    Settled,
    SignedAuxiliary,
    Tags,
)
from veilsum.protocols.centre.tags import TagLayout, TagVector
from veilsum.protocols.centre.vectors import Tile, Tiling
from veilsum.protocols.contract import Seat
from veilsum.wire import codec
from veilsum.wire.blob import Blob, BlobWriter
from veilsum.wire.codec import Count, Digest, Name, Packet, Record


class Held(Record, frozen=True):
    """What a release needs of one upload."""

    mask_key: Digest
    tags: Tags


class Ledger(Record, frozen=True):
    """The record of queries and releases. Every earlier round, and every earlier turn, is spent."""

    round: Count = 0
    next_turn: Count = 0
    view: bytes = b""
    held: dict[Name, Held] = {}  # noqa: RUF012 (msgspec copies it)
    """Each member's latest upload in this round. The release empties it."""


def answer(ledger: Ledger, seat: Seat, query: Query, shape: Shape) -> tuple[Ledger, Answers]:
    round, view = query.call.order.round, query.call.view(seat.federation.fingerprint)
    if (round, query.turn) < (ledger.round, ledger.next_turn):
        raise OutOfTurn("the key centre answers one query for each proof")
    resumed = round == ledger.round and ledger.next_turn > 0
    if resumed and view != ledger.view:
        raise ViewMismatch("the key centre has answered for another view of this round")

    slots = {name: Slot(view, name, query.turn) for name in query.entries}
    tiling = Tiling.of(shape)
    layout = TagLayout(tiling)
    opened, faults = _open_entries(seat, slots, query.entries, layout)
    seed = os.urandom(32)
    if not opened:
        return ledger, Answers(faults, seed, Blob(), Blob())

    blend = _blend(seat, round)
    claims = {name: vectors.statements(seat, name, shape) for name in opened}
    lengths = (layout.count + sum(s.answer_length for s in c) for c in claims.values())
    writer = BlobWriter(8 * sum(lengths))
    held = dict(ledger.held) if resumed else {}
    for name, auxiliary in opened.items():
        entry, (first, second) = query.entries[name], auxiliary.tags
        mask_key = slots[name].mask_key(_scalar(auxiliary.key))
        transcript = slots[name].transcript(entry.commitment, entry.sealed_digest)
        blended = [(a + blend * b) % field.PRIME for a, b in zip(first, second, strict=True)]
        writer.append(np.array(blended, np.uint64))
        for group, statement in enumerate(claims[name]):
            masks = tiling.share(group, partial(vectors.stream, mask_key))
            keys = (for_group(key, group) for key in (transcript, mask_key, seed))
            writer.append(norm.answer(statement, masks, *keys))
        held[name] = Held(mask_key, second)
    answers = Answers(faults, seed, writer.finish(), _probe(seat, round, layout, blend))
    return Ledger(round, query.turn + 1, view, held), answers


def _open_entries(
    seat: Seat, slots: Mapping[str, Slot], entries: Mapping[str, Entry], layout: TagLayout
) -> tuple[dict[str, Auxiliary], dict[str, str]]:
    """The auxiliary data that is good, and what is wrong with the rest."""
    opened, faults = {}, {}
    for name, entry in entries.items():
        try:
            opened[name] = _open_entry(seat, slots[name], entry, layout)
        except Refused:
            faults[name] = "its auxiliary data is missing, or not its own for this upload"
    openings = {
        name: pedersen.Opening(entries[name].commitment, _scalar(data.key), _scalar(data.blind))
        for name, data in opened.items()
    }
    for name in pedersen.false_openings(openings):
        del opened[name]
        faults[name] = "the opening of its key's commitment is false"
    return opened, faults


def _open_entry(seat: Seat, slot: Slot, entry: Entry, layout: TagLayout) -> Auxiliary:
    member = seat.members.get(slot.name)
    if member is None:
        raise Forged("not a member")
    plaintext = seat.identity.exchange.unseal(entry.auxiliary, slot.context(bindings.AUXILIARY))
    signed: SignedAuxiliary = codec.decode(Packet(plaintext), SignedAuxiliary)
    transcript = slot.transcript(entry.commitment, entry.sealed_digest)
    verify(member.signing_key, signed.signature, bindings.AUXILIARY, transcript, signed.auxiliary)
    if any(len(tags) != layout.count for tags in signed.auxiliary.tags):
        raise MalformedMessage("the tags are too few or too many")
    return signed.auxiliary


def _scalar(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _blend(seat: Seat, round: int) -> int:
    """l, which members must not know. Two values of it for one r1 would give the server r2."""
    r1, _ = bindings.tag_keys(seat.secret, seat.federation.run, round)
    return int(field.expand(derive(seat.identity.seed, "tag blend", r1), 1)[0])


def _probe(seat: Seat, round: int, layout: TagLayout, blend: int) -> Blob:
    r1, r2 = bindings.tag_keys(seat.secret, seat.federation.run, round)
    writer = BlobWriter(8 * layout.length)
    for piece in layout.pieces:
        probe = vectors.stream(r1, piece)
        kernels.add_multiple(probe, vectors.stream(r2, piece), blend)
        writer.append(probe)
    return writer.finish()


def release(ledger: Ledger, seat: Seat, request: Settle, shape: Shape) -> tuple[Ledger, Settled]:
    federation, names = seat.federation, request.contributors
    policy, view = federation.policy, request.call.view(federation.fingerprint)
    if view != ledger.view or not ledger.held:
        raise OutOfTurn("the key centre releases once a round, for the sum that it answered for")
    if len(set(names)) != len(names) or any(name not in ledger.held for name in names):
        raise UnsafeRequest("the list repeats a member, or names one without a checked upload")
    if not policy.min_members <= len(names) <= policy.capacity:
        raise UnsafeRequest(
            f"the list has {len(names)} members, and the policy needs "
            f"{policy.min_members} to {policy.capacity}"
        )

    # A member of weight 0 adds nothing, so it hides nobody.
    weighty = {name for name, member in seat.members.items() if member.weight > 0}
    if len(weighty.intersection(names)) < min(policy.min_members, len(weighty)):
        raise UnsafeRequest("too many of the listed members' weights are 0")

    tiling, mask_keys = Tiling.of(shape), [ledger.held[name].mask_key for name in names]
    _, tag_key = bindings.tag_keys(seat.secret, federation.run, ledger.round)
    layout = TagLayout(tiling)
    r2 = TagVector.of_key(layout, tag_key)
    pad_key = bindings.pad_key(seat.secret, view)
    writer = BlobWriter(8 * tiling.words)

    def write(tile: Tile) -> int:
        masks = vectors.sum_streams(mask_keys, tile)
        if shape.noise is not None:
            noise = np.zeros(tile.count, np.int32)
            add_noise(noise, shape.noise)
            kernels.add_words(masks, -noise)
        product = r2.product(tile, masks)
        if policy.sealed:
            kernels.add_multiple(masks, vectors.stream(pad_key, tile), -1)
        writer.write(8 * tile.start, masks)
        return product

    of_masks = r2.tags(tiling.each(write), [0] * layout.spares)
    # An upload held since format 2 may have too few tags. Members then reject the sum.
    columns = zip(of_masks, *(ledger.held[name].tags for name in names), strict=False)
    tags = tuple((sum(of_uploads) - masked) % field.PRIME for masked, *of_uploads in columns)
    listed = bindings.weighted_list(seat, names)
    signature = seat.identity.sign(bindings.RELEASE, view, listed, tags)
    return Ledger(ledger.round, TURNS, view), Settled(writer.finish(), tags, signature)
