"""The member's side of the peer sum: each step, and the rules that it refuses to break."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from veilsum.arrays import Elements, Watch, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import digest
from veilsum.crypto.identity import KEY_BYTES
from veilsum.crypto.shamir import SECRET_BYTES
from veilsum.crypto.streams import Stream, fresh_key
from veilsum.encoding.shape import CipherName, Shape, Summand
from veilsum.errors import OutOfTurn, SumRejected, UnsafeRequest, ViewMismatch
from veilsum.proofs.tag import Tagger
from veilsum.protocols.contract import Names, Opened, Position, Seat, Stake, is_survey
from veilsum.protocols.peer import escrow, graph, keysets
from veilsum.protocols.peer.algebra import Frame, Masks, pairwise_masks, seal_pads, self_mask
from veilsum.protocols.peer.messages import (
    BOX_BYTES,
    Advert,
    Advertise,
    Counter,
    Deal,
    Masked,
    PeerResult,
    Reveal,
    Revealed,
    Shares,
    Sign,
    Signed,
    Upload,
    check_table,
    row,
    split_rows,
)
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Digest, Record


class Joined(Record, frozen=True):
    """The sum that the member is in. The seeds of its masks are spent, and gone."""

    fingerprint: bytes
    position: Position
    view: Digest
    size: tuple[int, int, int, CipherName]
    masked_with: Names
    places: tuple[int, ...]
    """Of those masked with, in the cohort."""
    listed: Names | None
    pair_keys: bytes
    boxes: bytes
    """These and the pair keys are erased on release."""
    signed: Names | None = None

    def keys_by_name(self) -> dict[str, bytes]:
        rows = split_rows(self.pair_keys, len(self.masked_with), KEY_BYTES, "the pair keys")
        return dict(zip(self.masked_with, rows, strict=True))


class PeerState(Record, frozen=True):
    counter: Counter = (0, 0)
    prepared: keysets.KeySet | None = None
    joined: Joined | None = None


def advertise(state: PeerState, seat: Seat, request: Advertise) -> tuple[PeerState, Advert]:
    if request.counter <= state.counter:
        raise OutOfTurn("this key set's counter has been used")
    keys = keysets.draw(seat, request.counter)
    return replace(state, counter=request.counter, prepared=keys), keys.advert


def share(state: PeerState, seat: Seat, request: Deal) -> tuple[PeerState, Shares]:
    keys, shares = keysets.deal(seat, state.prepared, request)
    return replace(state, prepared=keys), shares


def upload(state: PeerState, seat: Seat, request: Upload, stake: Stake) -> tuple[PeerState, Masked]:
    keys, policy, names = state.prepared, seat.federation.policy, request.masked_with
    if keys is None or not keys.is_for(seat, request.counter) or not keys.cohort:
        raise OutOfTurn("this key set is spent, or was never shared out")
    place_of = {name: place for place, name in enumerate(keys.cohort) if name in seat.members}
    keysets.check_names(names, place_of, "the set to mask with")
    if seat.identity.name not in names or len(names) < policy.fewest_present:
        raise UnsafeRequest(
            f"the set to mask with must hold this member and {policy.fewest_present} in all"
        )
    check_table(request.boxes, len(names), BOX_BYTES, "the table of sealed shares")

    shape, places = stake.shape, [place_of[name] for name in names]
    frame = Frame(shape, policy.capacity)
    view = digest("view", stake.basis, frame.parameters, keys.cohort_digest, names)
    pair_keys = [row(keys.pair_keys, place, KEY_BYTES) for place in places]
    joined = Joined(
        keys.fingerprint,
        request.order.position,
        view,
        (shape.lane, shape.words, shape.bits, shape.cipher),
        names,
        tuple(places),
        stake.listed,
        b"".join(pair_keys),
        request.boxes,
    )
    state = replace(state, prepared=None, joined=joined)
    if stake.summand is None:
        return state, Masked(view)

    index = names.index(seat.identity.name)
    near = (places[other] for other in graph.neighbours(index, len(names), policy))
    seeds = {place: row(keys.pair_seeds, place, KEY_BYTES) for place in near}
    checks = b"".join(escrow.checks(seeds.values()))
    vouches = keysets.macs_to(pair_keys, "view", seat.identity.name, view)
    masks = pairwise_masks(places[index], seeds, view)
    masks.plus.append(self_mask(keys.seed, view))
    if policy.sealed:
        masks += seal_pads(seat.secret, view, [index])
    lane, bulk = _hide(stake.summand, shape, frame, masks, Tagger(seat.secret, view), view, index)
    return state, Masked(view, vouches, lane, bulk, checks)


def _hide(
    summand: Summand,
    shape: Shape,
    frame: Frame,
    masks: Masks,
    tagger: Tagger,
    view: bytes,
    index: int,
) -> tuple[Blob, Blob]:
    """A spoiled bulk makes the opened sum uniform, and looks like any other upload."""
    cipher, spoiled = frame.cipher, summand.words is None
    if (words := summand.words) is None:
        noise = Stream(fresh_key())
        words = np.zeros(shape.words, np.int32) if cipher else noise.read(shape.words, np.int32)
    bulk_pad, lane_pad = tagger.pads([index])
    lane, tag = np.empty(frame.lane, np.uint64), tagger.running(words)
    lane[frame.payload] = summand.lane
    if cipher is not None:
        key = cipher.draw_key()
        lane[frame.key] = cipher.draw_key() if spoiled else key
        bulk = cipher.encrypt(view, key, words)
    else:
        values = frame.ring.from_signed(words)
        masks.on_ring(values, lambda start, span: tag.take(start, words[start:][: len(span)]))
        bulk = frame.ring.pack(values)
    bulk_tag = (tag.finish() + bulk_pad) % field.PRIME
    lane[-2] = field.random(1)[0] if spoiled else bulk_tag
    lane[-1] = (tagger.of_lane(lane[:-1]) + lane_pad) % field.PRIME
    return Blob(masks.on_lane(lane)), bulk


def sign(state: PeerState, seat: Seat, request: Sign) -> tuple[PeerState, Signed]:
    joined, names = _joined(state, seat, request.position), request.contributors
    if joined.signed is not None:
        raise OutOfTurn("this member has signed a list for this sum already")
    _check_list(joined, seat, names)
    pair_keys = joined.keys_by_name()
    for name in keysets.false_macs(pair_keys, "view", names, request.vouches, joined.view):
        raise ViewMismatch(f"{name} did not vouch for the view that this member was shown", name)
    claim = digest("list", joined.view, names)
    signatures = keysets.macs_to([*pair_keys.values()], "list", seat.identity.name, claim)
    state, advert = advertise(state, seat, request.next_keys)
    endorsements = b""
    if request.endorse and pair_keys.keys() <= seat.members.keys():
        carrier = keysets.Carrier(pair_keys, is_survey(joined.position))
        endorsed = seat.identity.name, request.next_keys.counter, advert
        endorsements = b"".join(carrier.endorse(seat, peer, *endorsed) for peer in pair_keys)
    signed = Signed(signatures, advert, endorsements)
    return replace(state, joined=replace(joined, signed=names)), signed


def _check_list(joined: Joined, seat: Seat, names: tuple[str, ...]) -> None:
    keysets.check_names(names, dict.fromkeys(joined.masked_with), "the list of contributors")
    least = seat.federation.policy.min_members
    if len(names) < least:
        raise UnsafeRequest(f"a list of {len(names)} contributors is below min_members={least}")
    if joined.listed is None:
        return
    if joined.position[1] > 1 and names != joined.listed:
        raise UnsafeRequest("a second try must have the first try's contributors, and no others")
    if not set(names) <= set(joined.listed):
        raise UnsafeRequest("the contributors must come from the survey's list")


def reveal(state: PeerState, seat: Seat, request: Reveal) -> tuple[PeerState, Revealed]:
    joined = _joined(state, seat, request.position)
    if joined.signed is None or not joined.boxes:
        raise OutOfTurn("shares are released once, and only after a list is signed")
    pair_keys, threshold = joined.keys_by_name(), seat.federation.policy.threshold
    keysets.check_names(request.signers, pair_keys, "the list of signers")
    claim = digest("list", joined.view, joined.signed)
    false = keysets.false_macs(pair_keys, "list", request.signers, request.signatures, claim)
    if (count := len(request.signers) - len(false)) < threshold:
        raise UnsafeRequest(f"only {count} members signed this list, below threshold={threshold}")

    boxes = split_rows(joined.boxes, len(pair_keys), BOX_BYTES, "the table of sealed shares")
    opened = keysets.open_boxes([*pair_keys.values()], joined.places, boxes)
    contributors = set(joined.signed)
    shares = b"".join(
        both[:SECRET_BYTES] if name in contributors else both[SECRET_BYTES:]
        for name, both in zip(joined.masked_with, opened, strict=True)
    )
    next_shares = None
    if request.next_keys is not None:
        carrier = keysets.Carrier(pair_keys, is_survey(joined.position))
        keys, next_shares = keysets.deal(
            seat, state.prepared, request.next_keys, carrier, request.endorsements
        )
        state = replace(state, prepared=keys)
    spent = replace(joined, pair_keys=b"", boxes=b"")
    return replace(state, joined=spent), Revealed(shares, next_shares)


def open_result(state: PeerState, seat: Seat, result: PeerResult) -> Opened:
    joined, names = _joined(state, seat, result.position), result.contributors
    if result.view != joined.view or joined.signed not in (None, names):
        raise SumRejected("the result is not for the view and list that this member signed")
    _check_list(joined, seat, names)
    policy, view = seat.federation.policy, joined.view
    frame, tagger = Frame(Shape(*joined.size), policy.capacity), Tagger(seat.secret, view)
    contributors = set(names)
    indices = [i for i, name in enumerate(joined.masked_with) if name in contributors]
    unseal = -seal_pads(seat.secret, view, indices) if policy.sealed else None
    lane: Elements = field.parse(result.lane.read(0, 8 * frame.lane + 1), frame.lane)
    lane = unseal.on_lane(lane) if unseal else lane
    bulk_pad, lane_pad = tagger.pads(indices)
    if (tagger.of_lane(lane[:-1]) + lane_pad) % field.PRIME != int(lane[-1]):
        raise SumRejected("the lane's tag does not match")

    def words() -> Words:
        if result.bulk is None:
            raise SumRejected("the result has no bulk")
        if unseal is None:
            return frame.ring.read_signed(result.bulk)
        if frame.cipher is not None:
            return frame.cipher.decrypt(view, lane[frame.key], result.bulk)
        values = frame.ring.zeros()
        frame.ring.add_packed(values, result.bulk)
        unseal.on_ring(values)
        return frame.ring.to_signed(values)

    @contextmanager
    def checking(words: Words) -> Iterator[Watch]:
        tag = tagger.running(words)
        yield tag.take
        if (tag.finish() + bulk_pad) % field.PRIME != int(lane[-2]):
            raise SumRejected("the bulk's tag does not match")

    return Opened(lane[frame.payload], words, checking)


def _joined(state: PeerState, seat: Seat, position: Position) -> Joined:
    joined, fingerprint = state.joined, seat.federation.fingerprint
    if joined is None or (joined.fingerprint, joined.position) != (fingerprint, position):
        raise OutOfTurn("this member is not in that sum")
    return joined
