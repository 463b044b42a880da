"""One member's malformed or false message: the round goes on without it, or fails by name."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.liar import Liar, only
from support.toy import assert_exact, normal_updates

from veilsum import RoundFailed
from veilsum.errors import SumRejected
from veilsum.protocols.peer import escrow
from veilsum.protocols.peer.messages import Advert, Masked, Reveal, Revealed, Shares, Signed
from veilsum.protocols.secret import Dealt
from veilsum.wire.blob import Blob

UPDATES = normal_updates(10)
BAD = "member-0"


def flipped(data):
    return bytes(byte ^ 1 for byte in data)


@pytest.mark.parametrize("policy", [{}, {"protocol": "multikey"}])
@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (Advert, lambda m: replace(m, signature=bytes(64))),
        (Shares, lambda m: replace(m, boxes=m.boxes[1:])),
        (Shares, lambda m: replace(m, digests=b"")),
        (Masked, lambda m: replace(m, bulk=Blob(m.bulk.read(0, 99), b"x"))),
        (Masked, lambda m: replace(m, lane=Blob(b"\xff" * len(m.lane)))),
        (Shares, lambda m: replace(m, escrow=m.escrow[1:])),
        (Masked, lambda m: replace(m, vouches=b"")),
        (Masked, lambda m: replace(m, seed_checks=b"")),
        (Masked, lambda m: replace(m, view=bytes(32))),
    ],
)
def test_the_round_goes_on_without_a_malformed_upload(policy, kind, edit):
    liar = Liar(10, **policy)
    liar.on_reply[kind] = only(BAD, edit)
    result = liar.sim.round(UPDATES)
    assert list(result.excluded) == [0]
    assert_exact(result, UPDATES)


def test_a_signed_but_unusable_key_is_left_out():
    liar = Liar(10)

    def low_order(advert):
        counter = liar.party(BAD).state.peer.counter
        public = bytes(32), advert.seed_commitment, advert.mask_key_commitment
        signed = (liar.sim.federation.fingerprint, counter, BAD, *public)
        return Advert(*public, liar.party(BAD).identity.sign("key set", *signed))

    liar.on_reply[Advert] = only(BAD, low_order)
    assert "X25519" in liar.sim.round(UPDATES).excluded[0]


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (Signed, lambda m: replace(m, signatures=b"")),
        (Signed, lambda m: replace(m, signatures=flipped(m.signatures))),
        (Revealed, lambda m: replace(m, shares=b"x")),
        (Revealed, lambda m: replace(m, shares=flipped(m.shares))),
        (Revealed, lambda m: replace(m, shares=b"\xff" * len(m.shares))),
    ],
)
@pytest.mark.parametrize("drop", [{}, {5: "upload"}])
def test_a_false_signature_or_share_is_set_aside(kind, edit, drop):
    liar = Liar(10)
    liar.sim.round(UPDATES)
    liar.on_reply[kind] = only(BAD, edit)
    result = liar.sim.round(UPDATES, drop=drop)
    assert list(result.excluded) == list(drop)
    assert_exact(result, UPDATES)


@pytest.mark.parametrize("edit", [flipped, lambda table: table[1:], lambda table: table * 2])
def test_a_false_endorsement_costs_nobody_their_place(edit):
    liar = Liar(10)
    liar.on_reply[Signed] = only(BAD, lambda m: replace(m, endorsements=edit(m.endorsements)))
    result = liar.sim.round(UPDATES)
    assert not result.excluded
    assert result.cost.exchanges == Liar(10).sim.round(UPDATES).cost.exchanges
    assert_exact(result, UPDATES)


def test_a_false_share_with_none_to_spare_fails_by_name():
    liar = Liar(10)
    liar.sim.round(UPDATES)
    liar.on_reply[Revealed] = only(BAD, lambda m: replace(m, shares=flipped(m.shares)))
    with pytest.raises(RoundFailed, match=r"member-0 .its share"):
        liar.sim.round(UPDATES, drop=dict.fromkeys([7, 8, 9], "release"))


def test_a_dealer_of_false_shares_fails_the_round_by_name():
    liar = Liar(10)
    liar.on_reply[Shares] = only(BAD, lambda m: replace(m, boxes=flipped(m.boxes)))
    with pytest.raises(RoundFailed, match="secret of member-0 cannot be rebuilt"):
        liar.sim.round(UPDATES)


def with_escrow(edit):
    """A federation past its first round, whose next sum has an altered escrow from `BAD`."""
    liar, mask_keys = Liar(10), []

    def note(reveal):
        mask_keys.append(liar.party(BAD).state.peer.prepared.mask_key)
        return reveal

    def alter(revealed):
        shares = revealed.next_keys
        return replace(
            revealed, next_keys=replace(shares, escrow=edit(mask_keys[-1], shares.escrow))
        )

    liar.on_request[Reveal], liar.on_reply[Revealed] = only(BAD, note), only(BAD, alter)
    assert_exact(liar.sim.round(UPDATES), UPDATES)
    liar.on_reply.clear()
    return liar


def false_seeds(count):
    def edit(mask_key, sealed):
        seeds = escrow.unseal(mask_key, sealed)
        return escrow.seal(mask_key, flipped(seeds[: 32 * count]) + seeds[32 * count :])

    return edit


@pytest.mark.parametrize("edit", [false_seeds(10), lambda _, sealed: flipped(sealed)])
def test_a_dropout_with_a_false_escrow_fails_one_round_and_is_left_out(edit):
    liar = with_escrow(edit)
    with pytest.raises(RoundFailed, match=r"member-0 .its pairwise seeds") as failed:
        liar.sim.round(UPDATES, drop={0: "upload"})
    assert "member-1" not in str(failed.value)
    result = liar.sim.round(UPDATES)
    assert list(result.excluded) == [0]
    assert_exact(result, UPDATES)


def test_one_disputed_seed_names_both_members_and_leaves_out_neither():
    liar = with_escrow(false_seeds(2))
    with pytest.raises(RoundFailed, match=r"member-0 .disputes.*member-1 .disputes"):
        liar.sim.round(UPDATES, drop={0: "upload"})
    assert not liar.sim.round(UPDATES).excluded


def test_false_seed_checks_do_not_frame_those_who_dropped():
    liar = Liar(10)
    liar.sim.round(UPDATES)
    liar.on_reply[Masked] = only(BAD, lambda m: replace(m, seed_checks=flipped(m.seed_checks)))
    with pytest.raises(RoundFailed, match=r"member-0 .its pairwise seeds"):
        liar.sim.round(UPDATES, drop=dict.fromkeys([1, 2, 3], "upload"))
    assert list(liar.sim.round(UPDATES).excluded) == [0]


@pytest.mark.parametrize("policy", [{}, {"protocol": "multikey"}])
def test_a_well_formed_but_false_upload_never_yields_a_mean(policy):
    liar = Liar(10, **policy)
    liar.sim.round(UPDATES)

    def garble(masked):
        bulk = masked.bulk.array(np.uint8).copy()
        bulk[0] ^= 1
        return replace(masked, bulk=Blob(bulk))

    liar.on_reply[Masked] = only(BAD, garble)
    with pytest.raises(SumRejected):
        liar.sim.round(UPDATES)
    liar.on_reply.clear()
    assert_exact(liar.sim.round(UPDATES), UPDATES)


@pytest.mark.parametrize(
    "edit",
    [lambda m: replace(m, signature=bytes(64)), lambda m: replace(m, boxes={}), lambda _: None],
)
def test_another_member_draws_the_secret_if_the_first_does_not(edit):
    liar = Liar(10)
    liar.on_reply[Dealt] = only(BAD, edit)
    assert_exact(liar.sim.round(UPDATES), UPDATES)
    assert not liar.sim.round(UPDATES).excluded
