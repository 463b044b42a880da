"""Steps 1 and 2 on the member: a fresh key set, advertised and then shared out.

They bind only the fingerprint (which covers the run), the cohort and a counter, so they can ride
on the previous sum. Each pair agrees a seed for its masks, and a key that the seed says nothing of.
The pair keys seal the shares, and later make the MACs that stand in for signatures: only the
addressee checks each one, so it need convince nobody else.

They also endorse the key set that rides on their sum. A survey and the sum after it are over the
same update, so there the next seeds and pair keys are hashed from these, and not agreed anew.
"""

import hmac
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from veilsum.crypto import shamir
from veilsum.crypto.hashing import derive, derive_each, derive_long, digest
from veilsum.crypto.identity import KEY_BYTES, ExchangeKey, verify
from veilsum.crypto.streams import counter_nonce, fresh_key
from veilsum.errors import Forged, MalformedMessage, OutOfTurn, UnsafeRequest
from veilsum.federation.roster import Party
from veilsum.protocols.contract import Names, Seat
from veilsum.protocols.peer import escrow
from veilsum.protocols.peer.algebra import commit, digest_share
from veilsum.protocols.peer.messages import (
    MAC_BYTES,
    Advert,
    Counter,
    Deal,
    Shares,
    rows_of,
    split_rows,
)
from veilsum.wire.codec import Record


class KeySet(Record, frozen=True):
    """It serves one sum."""

    fingerprint: bytes
    counter: Counter
    seed: bytes
    mask_key: bytes
    exchange_secret: bytes
    """This and the mask key are erased once the shares are dealt."""
    advert: Advert
    cohort: Names = ()
    """Empty until the shares are dealt."""
    cohort_digest: bytes = b""
    pair_seeds: bytes = b""
    pair_keys: bytes = b""

    def is_for(self, seat: Seat, counter: Counter) -> bool:
        return (self.fingerprint, self.counter) == (seat.federation.fingerprint, counter)


class Carrier(NamedTuple):
    """The sum that a key set rides on."""

    pair_keys: Mapping[str, bytes]
    is_survey: bool

    def endorse(self, seat: Seat, peer: str, owner: str, counter: Counter, advert: Advert) -> bytes:
        """The MAC between this member and `peer` that stands in for the advert's signature.

        Into a later round it takes their long-term keys too, which a stolen state lacks.
        """
        lasting = b""
        if not self.is_survey:
            lasting = seat.identity.shared_with(seat.members[peer].encryption_key)
        return derive(self.pair_keys[peer], "key set", lasting, owner, counter, advert)[:MAC_BYTES]


def draw(seat: Seat, counter: Counter) -> KeySet:
    seed, mask_key, exchange_secret = shamir.draw_secret(), shamir.draw_secret(), fresh_key()
    public = ExchangeKey(exchange_secret).public, commit(seed), commit(mask_key)
    name, fingerprint = seat.identity.name, seat.federation.fingerprint
    signature = seat.identity.sign("key set", fingerprint, counter, name, *public)
    return KeySet(fingerprint, counter, seed, mask_key, exchange_secret, Advert(*public, signature))


def check_advert(fingerprint: bytes, counter: Counter, party: Party, advert: Advert) -> None:
    public = advert.exchange_key, advert.seed_commitment, advert.mask_key_commitment
    try:
        signed = (fingerprint, counter, party.name, *public)
        verify(party.signing_key, advert.signature, "key set", *signed)
    except Forged:
        raise Forged(f"the keys shown for {party.name} are not signed by it") from None


def check_names(names: Sequence[str], among: Mapping[str, object], what: str) -> None:
    if any(map(operator.ge, names, names[1:])):
        raise UnsafeRequest(f"{what} names a member twice, or is out of order")
    for name in names:
        if name not in among:
            raise UnsafeRequest(f"{what} names {name!r}, who has no place in it")


def deal(
    seat: Seat,
    keys: KeySet | None,
    request: Deal,
    carrier: Carrier | None = None,
    endorsements: bytes = b"",
) -> tuple[KeySet, Shares]:
    if keys is None or not keys.is_for(seat, request.counter) or keys.cohort:
        raise OutOfTurn("this key set was not advertised, or is shared out already")
    _check_cohort(seat, keys, request)
    endorsed = _endorsed(seat, request, carrier, endorsements) if carrier else ()
    _check_adverts(seat, keys, request, endorsed)
    cohort, place = request.cohort, request.cohort.index(seat.identity.name)
    fingerprint = seat.federation.fingerprint
    cohort_digest = digest("cohort", fingerprint, keys.counter, cohort, request.adverts)
    inherited = carrier.pair_keys.values() if carrier and carrier.is_survey else None
    agreed = inherited or _agree(keys, request.adverts, place)
    pairs = [
        derive_long(secret, "pair", cohort_digest, min(place, i), max(place, i))
        for i, secret in enumerate(agreed)
    ]
    pair_keys = [pair[:KEY_BYTES] for pair in pairs]
    pair_seeds = b"".join([pair[KEY_BYTES:] for pair in pairs])
    threshold = seat.federation.policy.threshold
    shares = shamir.split(keys.seed + keys.mask_key, threshold, len(cohort)).tobytes()
    rows = zip(derive_each(pair_keys, "box"), rows_of(shares, 2 * shamir.SECRET_BYTES), strict=True)
    nonce = counter_nonce(place)
    boxes = [AESGCM(key).encrypt(nonce, row, None) for key, row in rows]
    digests = map(digest_share, rows_of(shares, shamir.SECRET_BYTES))
    dealt = replace(
        keys,
        mask_key=b"",
        exchange_secret=b"",
        cohort=cohort,
        cohort_digest=cohort_digest,
        pair_seeds=pair_seeds,
        pair_keys=b"".join(pair_keys),
    )
    return dealt, Shares(b"".join(boxes), b"".join(digests), escrow.seal(keys.mask_key, pair_seeds))


def _agree(keys: KeySet, adverts: Sequence[Advert], place: int) -> list[bytes]:
    own = ExchangeKey(keys.exchange_secret)
    return [fresh_key() if i == place else own.agree(a.exchange_key) for i, a in enumerate(adverts)]


def _check_cohort(seat: Seat, keys: KeySet, request: Deal) -> None:
    policy, cohort = seat.federation.policy, request.cohort
    if len(request.adverts) != len(cohort):
        raise MalformedMessage("the cohort and its keys differ in number")
    check_names(cohort, seat.members, "the cohort")
    # The policy has made sure that 2 * threshold > capacity + max_corrupt.
    if not policy.fewest_present <= len(cohort) <= policy.capacity:
        raise UnsafeRequest(
            f"a cohort of {len(cohort)} is not safe: the policy allows "
            f"{policy.fewest_present} to {policy.capacity}"
        )


def _check_adverts(seat: Seat, keys: KeySet, request: Deal, endorsed: Collection[str]) -> None:
    shown = dict(zip(request.cohort, request.adverts, strict=True))
    if shown.pop(seat.identity.name, None) != keys.advert:
        raise Forged("the cohort does not hold this member's own keys")
    for name in shown:
        if name not in endorsed:
            check_advert(seat.federation.fingerprint, keys.counter, seat.members[name], shown[name])


def _endorsed(seat: Seat, request: Deal, carrier: Carrier, endorsements: bytes) -> set[str]:
    """A false endorsement leaves it to the signature, so no member can stop the others by one."""
    if request.cohort != tuple(carrier.pair_keys):
        raise UnsafeRequest("a key set that rides on a sum must be for that sum's members")
    macs = split_rows(endorsements, len(request.cohort), MAC_BYTES, "the table of endorsements")
    return {
        name
        for name, advert, mac in zip(request.cohort, request.adverts, macs, strict=True)
        if hmac.compare_digest(mac, carrier.endorse(seat, name, name, request.counter, advert))
    }


def open_boxes(
    pair_keys: Sequence[bytes], dealers: Sequence[int], boxes: list[bytes]
) -> list[bytes]:
    """Zeros stand for a box that does not open, so that one bad dealer spoils only its own."""
    rows = []
    for key, dealer, box in zip(derive_each(pair_keys, "box"), dealers, boxes, strict=True):
        try:
            rows.append(AESGCM(key).decrypt(counter_nonce(dealer), box, None))
        except InvalidTag:
            rows.append(bytes(2 * shamir.SECRET_BYTES))
    return rows


def macs_to(pair_keys: Sequence[bytes], label: str, sender: str, claim: bytes) -> bytes:
    return b"".join(mac[:MAC_BYTES] for mac in derive_each(pair_keys, label, sender, claim))


def false_macs(
    pair_keys: Mapping[str, bytes], label: str, senders: Sequence[str], macs: bytes, claim: bytes
) -> list[str]:
    """The senders whose MAC is not of this claim."""
    rows = split_rows(macs, len(senders), MAC_BYTES, f"the table of MACs on the {label}")
    return [
        name
        for name, mac in zip(senders, rows, strict=True)
        if not hmac.compare_digest(mac, derive(pair_keys[name], label, name, claim)[:MAC_BYTES])
    ]
