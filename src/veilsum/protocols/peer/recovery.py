"""The server rebuilds secrets from the released shares, and strips the masks that remain."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from veilsum.crypto import shamir
from veilsum.crypto.identity import KEY_BYTES
from veilsum.errors import RoundFailed
from veilsum.federation.policy import Policy
from veilsum.protocols.peer import escrow, graph
from veilsum.protocols.peer.algebra import Masks, commit, digest_share, pairwise_masks, self_mask
from veilsum.protocols.peer.messages import (
    MAC_BYTES,
    SHARE_DIGEST_BYTES,
    Advert,
    Counter,
    Shares,
    row,
    rows_of,
)
from veilsum.protocols.peer.totals import Total
from veilsum.wire.courier import Courier

_MASKS_AT_ONCE = 2_000


@dataclass(frozen=True, repr=False)
class Prepared:
    """A cohort's key sets, as the server knows them."""

    counter: Counter
    adverts: dict[str, Advert]
    """The cohort, in order."""
    shares: dict[str, Shares]
    """Those who shared theirs out, in order: the set to mask with."""

    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.adverts)}


def rebuild_secrets(
    courier: Courier,
    prepared: Prepared,
    contributors: Sequence[str],
    released: Mapping[str, bytes],
    policy: Policy,
) -> dict[str, bytes]:
    """Each contributor's seed, and the mask key of everyone else masked with."""
    places, contributed, threshold = prepared.places(), set(contributors), policy.threshold

    def combine(holders: Sequence[str], columns: slice) -> bytes:
        rows = np.array([np.frombuffer(released[name][columns], np.uint16) for name in holders])
        return shamir.combine([places[name] for name in holders], rows)

    def is_true(name: str, secret: bytes) -> bool:
        advert = prepared.adverts[name]
        due = advert.seed_commitment if name in contributed else advert.mask_key_commitment
        return commit(secret) == due

    def from_true_shares(name: str, columns: slice) -> bytes:
        digests = prepared.shares[name].digests
        false = []
        for holder, shares in released.items():
            dealt = row(digests, 2 * places[holder] + (name not in contributed), SHARE_DIGEST_BYTES)
            if digest_share(shares[columns]) != dealt:
                false.append(holder)
        holders = [holder for holder in released if holder not in false][:threshold]
        if len(holders) == threshold and is_true(name, secret := combine(holders, columns)):
            return secret
        # If more holders disagree with the dealer than can be corrupt, the dealer is at fault.
        if len(holders) == threshold or len(false) >= policy.quorum:
            blamed = {name: "dealt false shares"}
            courier.culprits |= blamed
        else:
            blamed = dict.fromkeys(false, f"its share of {name}'s secret is not the one dealt")
        raise RoundFailed(f"the secret of {name} cannot be rebuilt", blamed)

    together, secrets = combine([*released][:threshold], slice(None)), {}
    for index, name in enumerate(prepared.shares):
        columns = slice(index * shamir.SECRET_BYTES, (index + 1) * shamir.SECRET_BYTES)
        secret = together[columns]
        secrets[name] = secret if is_true(name, secret) else from_true_shares(name, columns)
    return secrets


def strip_masks(
    courier: Courier, prepared: Prepared, secrets: Mapping[str, bytes], total: Total, policy: Policy
) -> None:
    """Take off the contributors' self-masks, and their masks against those who did not upload."""
    masks = Masks([], [self_mask(secrets[name], total.view) for name in total.vouches])
    for place, seeds in _seeds_with_the_absent(courier, prepared, secrets, total, policy):
        masks += -pairwise_masks(place, seeds, total.view)
        if len(masks.plus) + len(masks.minus) > _MASKS_AT_ONCE:
            _apply(masks, total)
            masks = Masks([], [])
    _apply(masks, total)


def _seeds_with_the_absent(
    courier: Courier, prepared: Prepared, secrets: Mapping[str, bytes], total: Total, policy: Policy
) -> Iterator[tuple[int, dict[int, bytes]]]:
    """Each contributor's place, and its seeds by place. At the end it raises if one is disputed."""
    places, names = prepared.places(), list(prepared.shares)
    escrows = {
        name: escrow.unseal(secrets[name], shares.escrow)
        for name, shares in prepared.shares.items()
        if name not in total.vouches
    }
    if not escrows:
        return
    disputes = defaultdict(list)
    for index, name in enumerate(names):
        if name in escrows:
            continue
        near = [names[other] for other in graph.neighbours(index, len(names), policy)]
        checks = dict(zip(near, rows_of(total.seed_checks[name], MAC_BYTES), strict=True))
        seeds = {n: row(escrows[n], places[name], KEY_BYTES) for n in near if n in escrows}
        for absent, check in zip(seeds, escrow.checks(seeds.values()), strict=True):
            if check != checks[absent]:
                disputes[absent].append(name)
        yield places[name], {places[absent]: seed for absent, seed in seeds.items()}
    if disputes:
        raise _disputed(courier, disputes, policy)


def _disputed(courier: Courier, disputes: Mapping[str, list[str]], policy: Policy) -> RoundFailed:
    """One of each pair lies. A member that more dispute than can be corrupt is the one."""
    opponents = defaultdict(list, disputes)
    for absent, contributors in disputes.items():
        for name in contributors:
            opponents[name].append(absent)
    culprits = {
        name: "its pairwise seeds are false"
        for name, others in opponents.items()
        if len(others) >= policy.quorum
    }
    courier.culprits |= culprits
    suspects = {name: f"disputes a seed with {others[0]}" for name, others in opponents.items()}
    return RoundFailed("the masks of a member that dropped cannot be rebuilt", culprits or suspects)


def _apply(masks: Masks, total: Total) -> None:
    masks.on_ring(total.ring)
    total.lane = masks.on_lane(total.lane)
