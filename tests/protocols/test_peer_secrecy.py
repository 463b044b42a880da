"""What the server can read in what it holds."""

import numpy as np
import pytest
from support.liar import Liar, only
from support.toy import normal_updates, plain_mean

from veilsum.crypto import field
from veilsum.encoding import survey
from veilsum.encoding.layout import Layout, TensorSpec
from veilsum.encoding.plan import plan_sum
from veilsum.protocols.peer import escrow, server
from veilsum.protocols.peer.algebra import Frame, Masks, pairwise_masks, self_mask
from veilsum.protocols.peer.messages import Deal, Masked, PeerResult, Shares, Upload, rows_of

SIZE = 4096
ZEROS = [np.zeros(SIZE, np.float32)] * 5


def looks_uniform(values, top):
    counts = np.histogram(np.asarray(values, np.float64), 8, (0, top))[0]
    expected = len(values) / 8
    return ((counts - expected) ** 2 / expected).sum() < 60


def unrelated(words, truth):
    return abs(np.corrcoef(words.astype(np.float64), truth)[0, 1]) < 0.1


def frame_of(liar):
    job, policy = liar.sent(Upload)[-1][1].order.job, liar.sim.federation.policy
    return Frame(plan_sum(policy, job).shape, policy.capacity)


def test_uploads_of_zeros_are_uniform_and_fresh_each_round():
    liar = Liar(5)
    liar.sim.round(ZEROS)
    liar.sim.round(ZEROS)
    uploads = [masked for _, masked in liar.received(Masked) if len(masked.bulk)]
    assert len({bytes(masked.bulk) for masked in uploads}) == 10
    assert all(looks_uniform(masked.bulk.array(np.uint32), 2**32) for masked in uploads)
    lanes = np.concatenate([masked.lane.array(np.uint64) for masked in uploads])
    assert looks_uniform(lanes, field.PRIME)


def test_uploads_stay_hidden_without_the_self_masks():
    """Pairwise masks cancel in the sum. A slow member's update is safe only by its self-mask."""
    liar = Liar(5)
    liar.sim.round(ZEROS)
    bulks = [masked.bulk.array(np.uint32) for _, masked in liar.received(Masked)[-5:]]
    assert looks_uniform(np.sum(bulks, axis=0, dtype=np.uint32), 2**32)


def test_an_upload_stays_hidden_without_its_self_mask():
    """The server rebuilds every contributor's seed, so the pairwise masks must do the hiding."""
    liar = Liar(5)
    liar.sim.round(ZEROS)
    seed = liar.sim.members[0].state.peer.prepared.seed
    liar.sim.round(ZEROS)
    masked = dict(liar.received(Masked))["member-0"]
    bulk = masked.bulk.array(np.uint32).copy()
    Masks([], [self_mask(seed, masked.view)]).on_ring(bulk)
    assert looks_uniform(bulk, 2**32)


def test_the_sum_after_a_survey_has_its_own_secrets():
    liar = Liar(5)
    sets = []

    def note(upload):
        sets.append(liar.sim.members[0].state.peer.prepared)
        return upload

    liar.on_request[Upload] = only("member-0", note)
    liar.sim.round(ZEROS)
    survey, following = sets
    assert survey.seed != following.seed
    assert survey.advert.mask_key_commitment != following.advert.mask_key_commitment
    assert len(set(rows_of(b"".join(k.pair_keys + k.pair_seeds for k in sets), 32))) == 20


def test_only_its_owners_mask_key_opens_an_escrow():
    """The server rebuilds every contributor's seed, and the mask keys of those who drop."""
    liar, drawn = Liar(5), {}

    def note(name, deal):
        drawn.setdefault(name, liar.party(name).state.peer.prepared)
        return deal

    liar.on_request[Deal] = note
    liar.sim.round(ZEROS)
    sealed, own = dict(liar.received(Shares))["member-0"].escrow, drawn["member-0"]
    assert len(set(rows_of(escrow.unseal(own.mask_key, sealed), 32))) == 5
    for known in (own.seed, own.advert.mask_key_commitment, drawn["member-1"].mask_key):
        assert not any(escrow.unseal(known, sealed))


def test_a_key_set_that_is_shared_out_keeps_neither_its_mask_key_nor_its_x25519_key():
    liar = Liar(5)
    liar.sim.round(ZEROS)
    keys = liar.sim.members[0].state.peer.prepared
    assert keys.cohort
    assert keys.mask_key == keys.exchange_secret == b""


def test_pairwise_masks_cancel_only_within_one_view():
    def summed(other_view):
        seed, total = bytes(range(32)), np.zeros(SIZE, np.uint32)
        (pairwise_masks(0, {1: seed}, b"view") + pairwise_masks(1, {0: seed}, other_view)).on_ring(
            total
        )
        return total

    assert not summed(b"view").any()
    assert looks_uniform(summed(b"another"), 2**32)


def test_no_pairwise_seed_or_key_crosses_the_server_in_the_clear():
    liar = Liar(5)
    liar.sim.round(ZEROS)
    sets = [member.state.peer.prepared for member in liar.sim.members]
    liar.sim.round(ZEROS, drop={4: "upload"})
    transcript = liar.transcript()
    for secret in rows_of(b"".join(keys.pair_keys + keys.pair_seeds for keys in sets), 32):
        assert secret[:16] not in transcript


@pytest.mark.parametrize("drop", [{}, {0: "upload", 3: "upload"}, {9: "upload"}])
@pytest.mark.parametrize("cipher", ["masks", "lattice", "curve"])
@pytest.mark.parametrize("reveal", ["never", "final"])
def test_under_the_seal_all_that_the_server_holds_is_unrelated_to_the_sum(reveal, cipher, drop):
    size = 12 if cipher == "curve" else SIZE
    liar, updates = Liar(10, cipher=cipher, reveal=reveal), normal_updates(10, size)
    result = liar.sim.round(updates, drop=drop)
    truth = plain_mean(updates, result.included)
    assert np.abs(result.mean - truth).max() <= result.error_bound
    assert liar.sim.server.state.ledger is None
    held, frame = liar.sent(PeerResult)[-1][1], frame_of(liar)
    lane = held.lane.array(np.uint64)
    assert np.abs(field.to_signed(lane)).min() > 2**30  # no weight, and no empty rung
    if frame.cipher is None:
        assert looks_uniform(held.bulk.array(np.uint32), 2**32)
        assert unrelated(held.bulk.array(np.int32), truth)
    else:
        words = frame.cipher.decrypt(held.view, lane[frame.key], held.bulk)
        assert (
            unrelated(words, truth)
            if size == SIZE
            else not np.allclose(words / np.abs(words).max(), truth / np.abs(truth).max(), 0, 0.1)
        )


@pytest.mark.parametrize("cipher", ["masks", "lattice"])
def test_after_a_miss_the_opened_sum_says_nothing(cipher, monkeypatch):
    opened, summed = [], server._summed

    def spy(order, *rest):
        result = summed(order, *rest)
        if order.position == (2, 1):
            opened.append(result.opened.words().copy())
        return result

    monkeypatch.setattr(server, "_summed", spy)
    liar, updates = Liar(5, cipher=cipher), normal_updates(5, SIZE)
    liar.sim.round(updates)
    liar.forget()
    liar.sim.round([*updates[:4], 100 * updates[4]])
    assert looks_uniform(opened[0].view(np.uint32), 2**32)
    assert unrelated(opened[0], plain_mean(updates[:4]))
    first_try = [masked for _, masked in liar.received(Masked)[:5]]
    assert len({(len(masked.lane), len(masked.bulk)) for masked in first_try}) == 1
    assert liar.sent(PeerResult)[0][1].bulk is None


def test_the_survey_shows_the_largest_magnitude_and_not_how_many_reach_it():
    ladder = survey.Ladder.full(Layout((TensorSpec("w", (1,), "float32"),)))
    for exponents in ([3], [3, 3, 3], [3, -20, survey.ALL_ZERO]):
        sums = np.zeros(ladder.rungs.size, np.uint64)
        for exponent in exponents:
            sums = field.add(sums, ladder.fill(np.array([exponent])))
        assert ladder.read(sums)[0].tolist() == [3]
        assert looks_uniform(sums[sums != 0], field.PRIME)


def test_the_first_survey_carries_nothing_else():
    liar = Liar(5)
    liar.sim.round(normal_updates(5), [1, 2, 3, 4, 5])
    result = liar.sent(PeerResult)[0][1]
    filled = result.lane.array(np.uint64)[:-2] != 0
    assert result.bulk is None
    assert np.array_equal(filled, np.sort(filled)[::-1])
    assert looks_uniform(result.lane.array(np.uint64)[:-2][filled], field.PRIME)


def test_no_secret_shows_in_a_repr():
    liar = Liar(3)
    liar.sim.round(normal_updates(3))
    member = liar.sim.members[0]
    keys = member.state.peer.prepared
    things = (member, member.state, member.identity, keys, member.state.secret, liar.sim.server)
    shown = " ".join(map(repr, things))
    assert len(shown) < 150
    assert "\\x" not in shown
