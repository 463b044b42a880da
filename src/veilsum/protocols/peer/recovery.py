"""The server rebuilds secrets from the released shares, and strips the masks that remain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from veilsum.arrays import Array, Elements
from veilsum.crypto import shamir
from veilsum.errors import RoundFailed
from veilsum.federation.policy import Policy
from veilsum.protocols.peer import graph
from veilsum.protocols.peer.algebra import (
    Masks,
    commit_to_seed,
    digest_share,
    mask_key_of,
    pairwise_masks,
    self_mask,
)
from veilsum.protocols.peer.messages import SHARE_DIGEST_BYTES, Advert, Counter, Shares
from veilsum.wire.courier import Courier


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
        if name in contributed:
            return commit_to_seed(secret) == prepared.adverts[name].seed_commitment
        return mask_key_of(secret).public == prepared.adverts[name].mask_key

    def from_true_shares(name: str, columns: slice) -> bytes:
        digests = prepared.shares[name].digests
        false = []
        for holder, shares in released.items():
            start = (2 * places[holder] + (name not in contributed)) * SHARE_DIGEST_BYTES
            if digest_share(shares[columns]) != digests[start : start + SHARE_DIGEST_BYTES]:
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
    prepared: Prepared,
    contributors: Sequence[str],
    secrets: Mapping[str, bytes],
    view: bytes,
    lane: Elements,
    ring: Array,
    policy: Policy,
) -> Elements:
    """Take off the contributors' self-masks, and their masks against those who did not upload."""
    places, names = prepared.places(), list(prepared.shares)
    public = {name: (places[name], prepared.adverts[name].mask_key) for name in contributors}
    masks = Masks([], [self_mask(secrets[name], view) for name in contributors])
    for index, name in enumerate(names):
        if name in public:
            continue
        near = (names[other] for other in graph.neighbours(index, len(names), policy))
        peers = [public[other] for other in near if other in public]
        # What the absent member would have added cancels what the others did.
        masks += pairwise_masks(mask_key_of(secrets[name]), places[name], peers, view)
        if len(masks.plus) + len(masks.minus) > 2_000:
            lane, masks = _apply(masks, lane, ring), Masks([], [])
    return _apply(masks, lane, ring)


def _apply(masks: Masks, lane: Elements, ring: Array) -> Elements:
    masks.on_ring(ring)
    return masks.on_lane(lane)
