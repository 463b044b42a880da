"""A lying server gains nothing, and neither verifier can test a guess of an update."""

import os

import numpy as np
import pytest
from msgspec.structs import replace
from support.centre import CENTRE, Rig, assert_mean_of, assert_refused, updates

from veilsum import Contribution, KeyCentre, Member
from veilsum.crypto import curve, field
from veilsum.crypto.field import PRIME
from veilsum.crypto.identity import ExchangeKey
from veilsum.encoding.job import Job
from veilsum.encoding.plan import plan_sum
from veilsum.encoding.shape import Summand
from veilsum.errors import Behind, Forged, OutOfTurn, SumRejected, UnsafeRequest, ViewMismatch
from veilsum.proofs import kernels, norm
from veilsum.proofs.statement import Statement
from veilsum.protocols.centre import bindings, centre, member, server, vectors
from veilsum.protocols.centre.bindings import Slot, for_group
from veilsum.protocols.centre.messages import Cover, Query, Release, Settle, Settled, Submit
from veilsum.protocols.centre.tags import TagLayout
from veilsum.protocols.contract import Seat, Stake
from veilsum.protocols.secret import DrawSecret
from veilsum.wire import codec
from veilsum.wire.blob import Blob
from veilsum.wire.link import Missing

STEPS = 2**24
"""To a `clip_norm`, in these small cohorts."""
TILING = vectors.Tiling([300])
[TILE] = TILING.tiles


def words_of(update):
    return np.rint(update.astype(np.float64) * STEPS).astype(np.int32)


def add_to_words(result, change):
    return replace(result, words=Blob(result.words.array(np.int32) + change))


FORGERIES = {
    "one coordinate": lambda r: add_to_words(r, np.eye(1, 300, 17, np.int32)[0]),
    "a top bit": lambda r: add_to_words(r, np.eye(1, 300, 299, np.int32)[0] << 31),
    "an upload dropped from the sum": lambda r: add_to_words(r, -words_of(updates()[0])),
    "a name dropped from the list": lambda r: replace(r, contributors=r.contributors[1:]),
    "a stranger on the list": lambda r: replace(r, contributors=(*r.contributors, "stranger")),
    "the spare coordinates": lambda r: replace(r, spare=r.spare[::-1]),
    "zeros": lambda r: replace(r, words=Blob(bytes(1200)), spare=(0, 0), tags=(0,)),
    "no tags": lambda r: replace(r, tags=()),
    "more spare coordinates": lambda r: replace(r, spare=r.spare * 2),
    "more words": lambda r: replace(r, words=Blob(bytes(r.words), bytes(4))),
    "fewer words": lambda r: replace(r, words=r.words.cut(0, 1196)),
}


@pytest.mark.parametrize("reveal", ["every-round", "final"])
@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_every_member_rejects_a_false_result(reveal, forge):
    rig = Rig(reveal=reveal)
    rig.on_request = lambda _, request: forge(request) if isinstance(request, Release) else request
    with pytest.raises(SumRejected):
        rig.sim.round(updates())
    for party in rig.sim.members:
        assert isinstance(party.refusal, SumRejected)
        assert party.state.ledger.position == (0, 0)


def seat_of(party, members=None):
    federation = party.federation
    return Seat(federation, party.identity, members or federation.members, party.state.secret.key)


def test_a_result_holds_only_for_the_members_own_view_and_weights():
    rig = Rig()
    rig.sim.round(updates())
    party, result = rig.sim.members[0], rig.all(Release)[0].request
    state, roster = party.state.centre, party.federation.members
    member.open_result(state, seat_of(party), result).words()
    with pytest.raises(SumRejected):
        member.open_result(replace(state, view=bytes(32)), seat_of(party), result)
    lighter = roster | {"member-1": replace(roster["member-1"], weight=0.5)}
    with pytest.raises(SumRejected):
        member.open_result(state, seat_of(party, lighter), result)


def test_an_earlier_rounds_result_is_rejected():
    rig = Rig(reveal="every-round")
    rig.sim.round(updates())
    earlier = rig.all(Release)[0].request
    rig.on_request = lambda _, request: (
        replace(earlier, position=request.position) if isinstance(request, Release) else request
    )
    with pytest.raises(SumRejected):
        rig.sim.round(updates(seed=1))


class OtherBase:
    def base(self, job):
        return np.full(300, 0.001, np.float32)

    def contribute(self, job, round):
        return Contribution(updates()[0])


def give_another_model(rig, indices):
    for index in indices:
        identity = rig.sim.members[index].identity
        rig.stand_ins[identity.name] = Member(rig.sim.federation, identity, OtherBase()).handle


def test_a_member_that_was_given_another_model_is_left_out():
    rig, sent = Rig(), updates()
    give_another_model(rig, [0])
    result = rig.sim.round(sent, base=np.zeros(300, np.float32))
    assert_mean_of(result, sent, range(1, 6))
    assert "another model" in result.excluded[0]
    assert rig.names[0] not in {seen.name for seen in rig.all(Release)}


def test_the_key_centre_will_not_mix_models_even_if_the_server_would():
    rig, sent = Rig(), updates()
    give_another_model(rig, [5])
    rig.on_reply = lambda name, _, reply: (
        replace(reply, basis=rig.all(Submit)[0].reply.basis) if name == "member-5" else reply
    )
    assert_mean_of(rig.sim.round(sent, base=np.zeros(300, np.float32)), sent, range(5))
    assert list(rig.all(Query)[0].reply.faults) == ["member-5"]


class Halted(Exception):
    pass


def halted_before(kind, rig):
    """Play a round up to a request of this kind, and return that request unsent."""

    def halt(_, request):
        if isinstance(request, kind):
            raise Halted(request)
        return request

    rig.on_request = halt
    with pytest.raises(Halted) as halted:
        rig.sim.round(updates())
    return halted.value.args[0]


@pytest.fixture(params=["running", "restarted"])
def rig(request, tmp_path):
    rig = Rig()
    if request.param == "restarted":
        rig.keep_centre_in(tmp_path)
    return rig


def test_a_second_release_is_refused(rig):
    settle = halted_before(Settle, rig)
    released = rig.send(CENTRE, settle)
    assert isinstance(released, Settled)
    assert_refused(
        rig.send(CENTRE, replace(settle, contributors=settle.contributors[1:])), OutOfTurn
    )
    assert rig.send(CENTRE, settle) == released


def test_a_release_cannot_be_reopened_by_a_retry(rig):
    settle = halted_before(Settle, rig)
    rig.send(CENTRE, settle)
    assert_refused(rig.send(CENTRE, replace(rig.all(Query)[0].request, turn=1)), OutOfTurn)


@pytest.mark.parametrize("indices", [[0, 1], [0, 0, 0], [0, 1, 2, 2], [0, 1, 5], []])
def test_a_list_that_is_short_or_padded_is_refused(rig, indices):
    rig.on_reply = lambda name, _, reply: Missing("timed out") if name == "member-5" else reply
    settle = halted_before(Settle, rig)
    names = tuple(rig.names[index] for index in indices)
    assert_refused(rig.send(CENTRE, replace(settle, contributors=names)), UnsafeRequest)
    assert isinstance(rig.send(CENTRE, settle), Settled)


def test_a_list_past_the_cohort_is_refused():
    rig = Rig(cohort=4)
    settle = halted_before(Settle, rig)
    state = rig.sim.centre.state
    held = dict.fromkeys(rig.names, state.ledger.held[settle.contributors[0]])
    answered_for_all = replace(state, ledger=replace(state.ledger, held=held))
    with pytest.raises(UnsafeRequest, match="the list has 6 members"):
        rig.sim.centre.step(answered_for_all, replace(settle, contributors=tuple(rig.names)))


def test_uploads_of_an_earlier_round_cannot_fill_a_list(rig):
    halted_before(Settle, rig)
    rig.on_reply = lambda name, _, reply: Missing("timed out") if name == "member-5" else reply
    settle = halted_before(Settle, rig)
    assert_refused(rig.send(CENTRE, replace(settle, contributors=tuple(rig.names))), UnsafeRequest)


def test_a_second_query_on_one_proof_is_refused(rig):
    halted_before(Settle, rig)
    [seen] = rig.all(Query)
    assert rig.send(CENTRE, seen.request) == seen.reply
    again = replace(seen.request, entries={"member-0": seen.request.entries["member-0"]})
    assert_refused(rig.send(CENTRE, again), OutOfTurn)
    as_retry = rig.send(CENTRE, replace(again, turn=1))
    assert (list(as_retry.faults), len(as_retry.answers)) == (["member-0"], 0)


def test_a_query_on_an_earlier_round_is_refused(rig):
    for _ in range(2):
        rig.sim.round(updates())
    assert_refused(rig.send(CENTRE, rig.all(Query)[0].request), OutOfTurn)


def test_a_round_has_one_view(rig):
    settle = halted_before(Settle, rig)
    other = replace(settle.call, setting=bytes(32))
    assert_refused(rig.send(CENTRE, Query(other, 1, {})), ViewMismatch)
    assert_refused(rig.send(CENTRE, replace(settle, call=other)), OutOfTurn)


def with_order(request, **changes):
    return replace(
        request, call=replace(request.call, order=replace(request.call.order, **changes))
    )


def test_a_swapped_job_round_or_name_gets_no_answer(rig):
    query = halted_before(Query, rig)
    job = query.call.order.job
    renamed = {"stranger": query.entries["member-0"], "member-1": query.entries["member-0"]}
    for swapped in (
        with_order(query, job=replace(job, metrics=("more",))),
        with_order(query, round=9),
        replace(query, entries=renamed),
    ):
        reply = rig.send(CENTRE, swapped)
        assert reply.faults.keys() == swapped.entries.keys()
        assert len(reply.answers) == len(reply.probe) == 0
    impossible = with_order(query, job=Job("evaluation", job.layout))
    assert_refused(rig.send(CENTRE, impossible), UnsafeRequest)
    assert rig.send(CENTRE, query).faults == {}


def test_a_swapped_shared_secret_gets_no_answer_and_no_release(rig):
    settle = halted_before(Settle, rig)
    rig._deliver(CENTRE, DrawSecret(5, ()))
    assert_refused(rig.send(CENTRE, settle), Behind)


def test_a_lapsed_shared_secret_gets_no_release(monkeypatch):
    rig = Rig()
    settle = halted_before(Settle, rig)
    monkeypatch.setattr("veilsum.roles.centre.time.time", lambda: 2.0**63)
    assert_refused(rig.send(CENTRE, settle), Behind)


def test_a_key_centre_without_a_record_answers_for_no_earlier_upload():
    rig = Rig()
    halted_before(Settle, rig)
    rig.stand_ins[CENTRE] = KeyCentre(rig.sim.federation, rig.sim.centre.identity).handle
    assert_refused(rig.send(CENTRE, rig.all(Query)[0].request), Behind)


def test_a_member_uploads_only_to_the_servers_own_round_key():
    rig = Rig()
    submit = halted_before(Submit, rig)
    swapped = replace(submit, round_key=ExchangeKey(os.urandom(32)).public)
    assert_refused(rig.send("member-0", swapped), Forged)


def test_a_member_retries_a_bounded_number_of_times_and_for_one_view():
    rig = Rig()
    halted_before(Query, rig)
    submit = rig.all(Submit)[0].request
    key = ExchangeKey(os.urandom(32)).public
    signed = (rig.sim.federation.fingerprint, submit.order, key)
    signature = rig.sim.server.identity.sign(bindings.ROUND_KEY, *signed)
    assert_refused(rig.send("member-0", Submit(submit.order, key, signature, 1)), ViewMismatch)
    assert rig.send("member-0", replace(submit, turn=1)).parcel is not None
    assert_refused(rig.send("member-0", submit), OutOfTurn)
    assert rig.send("member-0", replace(submit, turn=2)).kind == "MalformedMessage"


def test_the_probe_is_the_same_at_a_retry_and_after_a_restart_and_new_each_round(rig):
    rig.on_reply = lambda name, request, reply: (
        replace(reply, parcel=replace(reply.parcel, auxiliary=b""))
        if name == "member-0" and request.turn == 0
        else reply
    )
    for _ in range(2):
        rig.sim.round(updates())
    first, retry, later, _ = (seen.reply.probe for seen in rig.all(Query))
    assert first == retry != later
    assert len({seen.reply.query for seen in rig.all(Query)}) == 4


def test_members_cannot_compute_the_blend():
    rig = Rig()
    rig.sim.round(updates())
    seat = seat_of(rig.sim.members[0])
    real = Seat(seat.federation, rig.sim.centre.identity, seat.members, seat.secret)
    assert centre._blend(seat, 1) != centre._blend(real, 1)


def assert_uniform(elements):
    assert len(set(elements.tolist())) == len(elements)
    assert abs(elements.astype(float).mean() / PRIME - 0.5) < 0.1


def test_the_servers_transcript_cannot_confirm_a_guess(monkeypatch):
    rig, secret = Rig(), os.urandom(32)
    monkeypatch.setattr(server, "fresh_key", lambda: secret)
    rig.sim.round([np.zeros(300, np.float32)] * 6)  # the right guess is all zeros
    [query], [settle], result = rig.all(Query), rig.all(Settle), rig.all(Release)[0].request

    ciphertexts = []
    for seen in rig.all(Submit):
        parcel, context = seen.reply.parcel, Slot(result.view, seen.name, 0).context("cover")
        cover = codec.decode(codec.Packet(ExchangeKey(secret).unseal(parcel.cover, context)), Cover)
        ciphertexts.append(vectors.Envelope(cover.key).open_tile(parcel.ciphertext, TILE))
    assert_uniform(np.concatenate(ciphertexts))

    # If the guess is right, a ciphertext is the masks, which the key centre's replies are made of.
    statement = Statement(300, STEPS)
    r = norm._query(statement, for_group(query.reply.query, 0)).r
    answers = query.reply.answers.array(np.uint64).reshape(6, -1)[:, 1 : 1 + statement.columns]
    folded = [kernels.dots(statement.columns_of(c), r) for c in ciphertexts]
    assert_uniform(field.subtract(answers.ravel(), np.concatenate(folded)))
    total = (np.sum(ciphertexts, axis=0, dtype=object) % PRIME).astype(np.uint64)
    assert_uniform(field.subtract(total, settle.reply.masks.array(np.uint64)))
    assert all(result.tags)
    assert np.count_nonzero(result.words.array(np.int32)) > 290


def test_the_key_centres_transcript_cannot_confirm_a_guess():
    rig = Rig()
    rig.sim.round([np.zeros(300, np.float32)] * 6)  # the right guess is all zeros
    party, query = rig.sim.centre, rig.all(Query)[0].request
    federation, secret = party.federation, party.state.shared.key
    seat = Seat(federation, party.identity, federation.members, secret)
    r1, r2 = (vectors.stream(key, TILE) for key in bindings.tag_keys(secret, federation.run, 1))
    transcript = b"".join(bytes(rig.packet(seen.request)) for seen in rig.all(Query | Settle))

    gaps = []
    for seen in rig.all(Submit):
        slot = Slot(query.call.view(federation.fingerprint), seen.name, 0)
        entry = query.entries[seen.name]
        auxiliary = centre._open_entry(seat, slot, entry, TagLayout(TILING))
        key = int.from_bytes(auxiliary.key, "little")
        assert entry.commitment != curve.times_base(key)
        c = vectors.stream(slot.mask_key(key), TILE)
        gaps.append(
            [
                (t - field.dot(r, c)) % PRIME
                for (t,), r in zip(auxiliary.tags, (r1, r2), strict=True)
            ]
        )
        assert c[:2].tobytes() not in bytes(seen.reply.parcel.ciphertext)
        assert entry.sealed_digest != bindings.sealed_digest(
            seen.reply.parcel.cover, Blob(c).digest()
        )
        # It would need the cover to redo the digest, and the basis or round key to test a model.
        for unseen in (seen.reply.parcel.cover, seen.reply.basis, seen.request.round_key):
            assert unseen not in transcript
    # One spare coordinate would leave the two gaps in a fixed ratio.
    assert len({first * pow(second, -1, PRIME) % PRIME for first, second in gaps}) == 6


def test_no_two_proofs_share_their_blinds_or_projections(monkeypatch):
    keys, prove = [], norm.prove

    def watched(statement, words, seed, key):
        keys.extend([seed, key])
        return prove(statement, words, seed, key)

    monkeypatch.setattr(norm, "prove", watched)
    Rig(3).sim.round([{"w": update, "running_mean": update} for update in updates(3)])
    assert len(set(keys)) == len(keys) == 3 * 2 * 2


def test_the_projections_seed_covers_all_that_fixes_the_two_shares():
    def seed(view=b"v", name="a", turn=0, commitment=b"k", cover=b"e", sealed=b"c"):
        digest = bindings.sealed_digest(cover, Blob(sealed).digest())
        return Slot(view, name, turn).transcript(commitment, digest)

    changes = dict.fromkeys(["view", "commitment", "cover", "sealed"], b"x") | {
        "name": "b",
        "turn": 1,
    }
    assert seed() not in {seed(**{part: value}) for part, value in changes.items()}


def test_a_member_that_is_not_wanted_uploads_nothing_whatever_it_holds():
    rig = Rig()
    submit, party = halted_before(Submit, rig), rig.sim.members[0]
    shape = plan_sum(party.federation.policy, submit.order.job).shape
    stake = Stake(shape, bytes(32), Summand(np.empty(0, np.uint64), np.zeros(300, np.int32)))
    for wanted in (True, False):
        request = replace(submit, wanted=wanted)
        _, reply = member.upload(member.CentreState(), seat_of(party), request, stake)
        assert (reply.parcel is not None) == wanted
