"""Each rule of the peer sum, against a server that breaks it."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.liar import Liar, only
from support.toy import assert_exact, normal_updates

from veilsum import Identity, Job, RoundFailed
from veilsum.crypto import field, shamir
from veilsum.crypto.hashing import derive
from veilsum.crypto.identity import ExchangeKey
from veilsum.errors import (
    Behind,
    Forged,
    MalformedMessage,
    OutOfTurn,
    SumRejected,
    UnsafeRequest,
    ViewMismatch,
)
from veilsum.protocols.centre.messages import Submit
from veilsum.protocols.contract import Seat
from veilsum.protocols.peer import keysets
from veilsum.protocols.peer.algebra import commit
from veilsum.protocols.peer.messages import (
    BOX_BYTES,
    MAC_BYTES,
    Advertise,
    Deal,
    Masked,
    PeerResult,
    Reveal,
    Revealed,
    Sign,
    Upload,
)
from veilsum.roles.ledger import Scales
from veilsum.wire.blob import Blob
from veilsum.wire.courier import Refusal

UPDATES = normal_updates(10)
VICTIM = "member-0"
CIPHERS = [{}, {"reveal": "never"}, {"cipher": "lattice"}, {"protocol": "multikey"}]


def steady(**policy):
    """Ten members after one round: threshold and min_members 7, max_corrupt 2."""
    liar = Liar(10, **policy)
    liar.sim.round(UPDATES)
    liar.forget()
    return liar


def held(liar, kind, updates=UPDATES, when=lambda request: True, **arguments):
    return liar.stop_before(kind, lambda: liar.sim.round(updates, **arguments), when)


def rows(table, width, keep):
    return b"".join(table[width * index : width * (index + 1)] for index in keep)


def shortened(request, keep):
    """An honest-looking request that names only these of the members."""
    names, table, width = {
        Upload: ("masked_with", "boxes", BOX_BYTES),
        Sign: ("contributors", "vouches", MAC_BYTES),
        Reveal: ("signers", "signatures", MAC_BYTES),
    }[type(request)]
    return replace(
        request,
        **{
            names: tuple(getattr(request, names)[index] for index in keep),
            table: rows(getattr(request, table), width, keep),
        },
    )


def test_forged_keys_are_refused():
    liar = Liar(10)
    deal = held(liar, Deal)[VICTIM]
    impostor = Seat(liar.sim.federation, Identity.generate("member-3"), {})
    adverts = list(deal.adverts)
    for forged in (
        keysets.draw(impostor, deal.counter).advert,
        replace(adverts[3], exchange_key=adverts[4].exchange_key),
        replace(adverts[3], mask_key_commitment=adverts[4].mask_key_commitment),
        adverts[4],
    ):
        request = replace(deal, adverts=(*adverts[:3], forged, *adverts[4:]))
        liar.refuses(VICTIM, request, Forged, "keys shown for member-3")
    request = replace(deal, adverts=(adverts[1], *adverts[1:]))
    liar.refuses(VICTIM, request, Forged, "own keys")
    liar.refuses(VICTIM, replace(deal, adverts=deal.adverts[1:]), MalformedMessage, "differ in")


def test_keys_from_an_earlier_key_set_are_refused():
    liar = Liar(10)
    old = held(liar, Deal)[VICTIM]
    new = held(liar, Deal)[VICTIM]
    liar.refuses(
        VICTIM, replace(new, adverts=new.adverts[:1] + old.adverts[1:]), Forged, "member-1"
    )
    liar.refuses(VICTIM, old, OutOfTurn, "not advertised")
    liar.refuses(VICTIM, Advertise(old.counter), OutOfTurn, "counter has been used")


def with_advert(reveal, index, advert):
    adverts = reveal.next_keys.adverts
    forged = (*adverts[:index], advert, *adverts[index + 1 :])
    return replace(reveal, next_keys=replace(reveal.next_keys, adverts=forged))


@pytest.mark.parametrize("attempt", [0, 1])
def test_forged_keys_that_ride_on_a_sum_are_refused(attempt):
    liar = Liar(10)
    reveal = held(liar, Reveal, when=lambda reveal: reveal.position[1] == attempt)[VICTIM]
    adverts = reveal.next_keys.adverts
    for forged in (replace(adverts[3], exchange_key=adverts[4].exchange_key), adverts[4]):
        liar.refuses(VICTIM, with_advert(reveal, 3, forged), Forged, "keys shown for member-3")
    moved = rows(reveal.endorsements, MAC_BYTES, [0, 1, 2, 4, 4, 5, 6, 7, 8, 9])
    request = replace(with_advert(reveal, 3, adverts[4]), endorsements=moved)
    liar.refuses(VICTIM, request, Forged, "keys shown for member-3")
    liar.refuses(VICTIM, replace(reveal, endorsements=b""), MalformedMessage, "endorsements")
    fewer = Deal(reveal.next_keys.counter, reveal.next_keys.cohort[:9], adverts[:9])
    liar.refuses(VICTIM, replace(reveal, next_keys=fewer), UnsafeRequest, "sum's members")


def test_neither_a_stolen_state_nor_a_stolen_key_file_forges_the_next_rounds_keys():
    liar = steady()
    reveal, victim = held(liar, Reveal)[VICTIM], liar.party(VICTIM)
    deal, federation = reveal.next_keys, liar.sim.federation
    forged = replace(deal.adverts[3], exchange_key=deal.adverts[4].exchange_key)

    def forgery(pair_keys, identity, *, as_survey=False):
        seat = Seat(federation, identity, federation.members)
        carrier = keysets.Carrier(pair_keys, as_survey)
        mac = carrier.endorse(seat, "member-3", "member-3", deal.counter, forged)
        return replace(with_advert(reveal, 3, forged), endorsements=mac * 10)

    stolen = victim.state.peer.joined.keys_by_name()
    for request in (
        forgery(stolen, Identity.generate(VICTIM)),
        forgery(stolen, Identity.generate(VICTIM), as_survey=True),
        forgery(dict.fromkeys(stolen, bytes(32)), victim.identity),
    ):
        liar.refuses(VICTIM, request, Forged, "keys shown for member-3")
    # One who holds both is that member.
    assert isinstance(liar.send(VICTIM, forgery(stolen, victim.identity)), Revealed)


def test_each_rounds_pair_keys_are_agreed_anew():
    liar = steady()
    reveal = held(liar, Reveal)[VICTIM]
    state = liar.party(VICTIM).state.peer
    own = ExchangeKey(state.prepared.exchange_secret)
    liar.send(VICTIM, reveal)
    keys = liar.party(VICTIM).state.peer.prepared
    agreed = own.agree(reveal.next_keys.adverts[1].exchange_key)
    assert keys.pair_keys[32:64] == derive(agreed, "pair", keys.cohort_digest, 0, 1)


def test_a_cohort_of_the_servers_own_choosing_is_refused():
    liar = Liar(10)
    deal = held(liar, Deal)[VICTIM]
    names, adverts = deal.cohort, deal.adverts
    liar.refuses(VICTIM, Deal(deal.counter, names[:6], adverts[:6]), UnsafeRequest, "not safe")
    twice = Deal(deal.counter, names[:1] + names[1:2] * 7, adverts[:1] + adverts[1:2] * 7)
    liar.refuses(VICTIM, twice, UnsafeRequest, "twice")
    stranger = replace(deal, cohort=(*names[:9], "server"))
    liar.refuses(VICTIM, stranger, UnsafeRequest, "no place")


def test_a_cohort_too_large_for_the_threshold_is_refused():
    liar = Liar(10, cohort=5)
    counter = held(liar, Deal)[VICTIM].counter[0], 99
    adverts = tuple(liar.send(name, Advertise(counter)) for name in liar.names)
    liar.refuses(VICTIM, Deal(counter, tuple(liar.names), adverts), UnsafeRequest, "not safe")


def test_a_key_set_is_shared_out_once():
    liar = Liar(10)
    deal = held(liar, Deal)[VICTIM]
    assert liar.send(VICTIM, deal) == liar.send(VICTIM, deal)
    other = Deal(deal.counter, deal.cohort[:8], deal.adverts[:8])
    liar.refuses(VICTIM, other, OutOfTurn, "shared out already")


def test_a_member_does_not_mask_with_too_few():
    liar = steady()
    upload = held(liar, Upload)[VICTIM]
    liar.refuses(VICTIM, shortened(upload, range(6)), UnsafeRequest, "7 in all")
    liar.refuses(VICTIM, shortened(upload, range(1, 10)), UnsafeRequest, "this member")
    liar.refuses(VICTIM, shortened(upload, [0] + [1] * 7), UnsafeRequest, "twice")
    liar.refuses(VICTIM, replace(upload, boxes=b""), MalformedMessage, "sealed shares")


def assert_nobody_signs_with_the_victim(liar, **arguments):
    """The server puts the victim on the list, although it was shown something else."""
    uploads = held(liar, Upload, **arguments)
    victim_request = liar.on_request.pop(Upload, lambda _, r: r)(VICTIM, uploads[VICTIM])
    masked = {name: liar.send(name, r) for name, r in (uploads | {VICTIM: victim_request}).items()}
    order = uploads[VICTIM].order
    for index, name in enumerate(liar.names[:7]):
        vouches = b"".join(rows(masked[n].vouches, MAC_BYTES, [index]) for n in liar.names[:7])
        sign = Sign(order.position, tuple(liar.names[:7]), vouches, Advertise((order.round, 99)))
        liar.refuses(name, sign, ViewMismatch, "did not vouch")
        reveal = Reveal(order.position, (), b"", None)
        liar.refuses(name, reveal, OutOfTurn, "only after a list is signed")
    assert not liar.received(Revealed)


def test_withheld_shares_do_not_strip_a_members_masks():
    liar = steady()
    liar.on_request[Upload] = lambda _, upload: shortened(upload, range(7))
    assert_nobody_signs_with_the_victim(liar)


def test_a_different_model_for_one_member_is_not_summed():
    liar = steady()
    liar.sim._desks[0].base = lambda job: np.ones(40, np.float32)
    assert_nobody_signs_with_the_victim(liar, base=np.zeros(40, np.float32))


def test_a_different_scale_for_one_member_is_not_summed():
    liar = steady()
    member = liar.party(VICTIM)
    ledger = member.state.ledger
    scales = Scales(ledger.scales.layout, (ledger.scales.exponents[0] + 3,))
    member._commit(replace(member.state, ledger=replace(ledger, scales=scales)))
    assert_nobody_signs_with_the_victim(liar)


@pytest.mark.parametrize("change", [{"label": b"lr=0"}, {"weighted": True}])
def test_a_different_job_for_one_member_is_not_summed(change):
    liar = steady()
    liar.on_request[Upload] = lambda _, upload: replace(
        upload, order=replace(upload.order, job=replace(upload.order.job, **change))
    )
    assert_nobody_signs_with_the_victim(liar)


def test_an_honest_server_leaves_out_a_member_with_another_view():
    liar, base = steady(), np.zeros(40, np.float32)
    liar.sim._desks[0].base = lambda job: base + 1
    result = liar.sim.round(UPDATES, base=base)
    assert result.excluded == {0: "holds another model, scale or cohort"}
    assert_exact(result, UPDATES)


def test_a_short_padded_or_foreign_list_is_not_signed():
    liar = steady()
    sign = held(liar, Sign)[VICTIM]
    liar.refuses(VICTIM, shortened(sign, range(6)), UnsafeRequest, "below min_members")
    liar.refuses(VICTIM, shortened(sign, [0] * 7), UnsafeRequest, "twice")
    foreign = replace(sign, contributors=(*sign.contributors[:9], "server"))
    liar.refuses(VICTIM, foreign, UnsafeRequest, "no place")
    liar.refuses(VICTIM, replace(sign, position=(9, 1)), OutOfTurn, "not in that sum")


def test_a_member_that_did_not_upload_cannot_be_listed():
    liar = steady()
    sign = held(liar, Sign, drop={9: "upload"})[VICTIM]
    padded = replace(sign, contributors=tuple(liar.names), vouches=sign.vouches + bytes(MAC_BYTES))
    liar.refuses(VICTIM, padded, ViewMismatch, "member-9 did not vouch")


def test_split_lists_release_nothing():
    liar = steady()
    signs = held(liar, Sign)
    signatures = {
        name: liar.send(name, sign if index < 5 else shortened(sign, range(1, 10))).signatures
        for index, (name, sign) in enumerate(signs.items())
    }
    for index, name in enumerate(liar.names):
        table = b"".join(rows(signatures[n], MAC_BYTES, [index]) for n in liar.names)
        reveal = Reveal(signs[name].position, tuple(liar.names), table, None)
        liar.refuses(name, reveal, UnsafeRequest, "only 5 members signed")
    assert not liar.received(Revealed)


def test_a_member_signs_one_list_and_repeats_only_that():
    liar = steady()
    sign = held(liar, Sign)[VICTIM]
    assert liar.send(VICTIM, sign) == liar.send(VICTIM, sign)
    other = replace(shortened(sign, range(1, 10)), next_keys=Advertise((99, 0)))
    liar.refuses(VICTIM, other, OutOfTurn, "signed a list")


def test_too_few_or_repeated_signatures_release_nothing():
    liar = steady()
    reveal = held(liar, Reveal)[VICTIM]
    liar.refuses(VICTIM, shortened(reveal, range(6)), UnsafeRequest, "below threshold")
    liar.refuses(VICTIM, shortened(reveal, [1] * 7), UnsafeRequest, "twice")


def test_a_vouch_does_not_pass_for_a_signature():
    liar = steady()
    reveal = held(liar, Reveal)[VICTIM]
    vouches = dict(liar.sent(Sign))[VICTIM].vouches
    liar.refuses(VICTIM, replace(reveal, signatures=vouches), UnsafeRequest, "only 0 members")


def test_only_one_of_a_members_two_secrets_is_ever_released():
    liar = steady()
    adverts = {
        member.identity.name: member.state.peer.prepared.advert for member in liar.sim.members
    }
    reveals = held(liar, Reveal, drop={9: "upload"})
    replies = [liar.send(name, reveal).shares for name, reveal in reveals.items()]
    together = shamir.combine(
        range(7), np.array([np.frombuffer(r, np.uint16) for r in replies[:7]])
    )
    for index, (name, advert) in enumerate(adverts.items()):
        secret = rows(together, shamir.SECRET_BYTES, [index])
        assert (commit(secret) == advert.seed_commitment) == (name != "member-9")
        assert (commit(secret) == advert.mask_key_commitment) == (name == "member-9")
    liar.refuses(VICTIM, shortened(reveals[VICTIM], range(8)), OutOfTurn, "released once")
    joined = liar.party(VICTIM).state.peer.joined
    assert joined.boxes == joined.pair_keys == b""


def test_a_key_set_is_spent_on_upload():
    liar = steady()
    upload = held(liar, Upload)[VICTIM]
    first = liar.send(VICTIM, upload)
    assert liar.send(VICTIM, upload) == first
    liar.refuses(VICTIM, shortened(upload, range(7)), OutOfTurn, "joined a cohort")
    later = replace(upload, order=replace(upload.order, round=upload.order.round + 1))
    liar.refuses(VICTIM, later, OutOfTurn, "key set is spent")


def test_every_replayed_request_is_refused():
    liar = Liar(10)
    liar.sim.round(UPDATES)
    kinds = (Advertise, Deal, Upload, Sign, Reveal, PeerResult)
    old = [request for name, request in liar.sent(kinds) if name == VICTIM]
    held(liar, Sign)
    assert {type(request) for request in old} == set(kinds)
    for request in old:
        liar.refuses(VICTIM, request, OutOfTurn, "")


def test_rounds_only_increase_even_past_a_sum_that_had_no_result():
    liar = steady()
    held(liar, Sign)
    held(liar, Sign)
    upload = held(liar, Upload)[VICTIM]
    earlier = replace(
        upload, order=replace(upload.order, round=upload.order.round - 2), wanted=False
    )
    liar.refuses(VICTIM, earlier, OutOfTurn, "rounds only increase")


def test_a_member_takes_no_order_that_it_is_not_level_with():
    liar = steady()
    upload = held(liar, Upload)[VICTIM]
    for change, error, cause in [
        ({"after": (0, 0)}, Behind, "last result"),
        ({"secret_id": bytes(32)}, Behind, "another shared secret"),
        ({"attempt": 3}, UnsafeRequest, "calls for that try"),
        ({"attempt": 0}, UnsafeRequest, "calls for that try"),
        ({"job": Job("sum", upload.order.job.layout)}, UnsafeRequest, "takes integers"),
    ]:
        liar.refuses(VICTIM, replace(upload, order=replace(upload.order, **change)), error, cause)
    liar.refuses(VICTIM, Submit(upload.order, bytes(32), bytes(64)), UnsafeRequest, "protocol")


def test_there_is_no_second_try_after_a_sum_that_did_not_miss():
    liar = steady()
    upload = held(liar, Upload)[VICTIM]
    again = replace(upload.order, round=upload.order.round - 1, attempt=3)
    liar.refuses(VICTIM, replace(upload, order=again), UnsafeRequest, "calls for that try")


def test_a_second_try_is_over_the_identical_list():
    liar = steady()
    second = held(liar, Sign, normal_updates(10, scale=100), lambda sign: sign.position[1] == 3)
    liar.refuses(VICTIM, shortened(second[VICTIM], range(9)), UnsafeRequest, "first try's")


def test_contributors_come_from_the_surveys_list():
    liar, updates = Liar(10), [*UPDATES[:9], UPDATES[9] * np.nan]
    sign = held(liar, Sign, updates, lambda sign: sign.position[1] == 1)[VICTIM]
    padded = replace(sign, contributors=tuple(liar.names), vouches=sign.vouches + bytes(MAC_BYTES))
    liar.refuses(VICTIM, padded, UnsafeRequest, "survey's list")


def test_a_member_off_the_surveys_list_does_not_upload():
    liar = Liar(10)
    drop_survey = only("member-9", lambda m: replace(m, lane=None, bulk=None))
    liar.on_reply[Masked] = drop_survey
    upload = held(liar, Upload, when=lambda upload: upload.order.attempt == 1)["member-9"]
    assert liar.send("member-9", replace(upload, wanted=True)).lane is None


def add_one(blob, dtype, index):
    values = blob.array(dtype).copy()
    values[index] ^= 1
    return Blob(values)


ALTERATIONS = {
    "a word": lambda r: replace(r, bulk=add_one(r.bulk, np.uint8, 0)),
    "the weight": lambda r: replace(r, lane=add_one(r.lane, np.uint64, 3)),
    "the survey": lambda r: replace(r, lane=add_one(r.lane, np.uint64, 37)),
    "the bulk's tag": lambda r: replace(r, lane=add_one(r.lane, np.uint64, -2)),
    "the lane's tag": lambda r: replace(r, lane=add_one(r.lane, np.uint64, -1)),
    "the list": lambda r: replace(r, contributors=r.contributors[1:]),
    "the view": lambda r: replace(r, view=bytes(32)),
    "no bulk": lambda r: replace(r, bulk=None),
    "a short bulk": lambda r: replace(r, bulk=r.bulk.cut(0, 8)),
    "a short lane": lambda r: replace(r, lane=r.lane.cut(0, 8)),
}


@pytest.mark.parametrize("policy", CIPHERS)
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_an_altered_sum_is_rejected_with_one_verdict(policy, alteration):
    liar = steady(**policy)
    results, ledger = held(liar, PeerResult), liar.party(VICTIM).state.ledger
    verdict = liar.send(VICTIM, ALTERATIONS[alteration](results[VICTIM]))
    assert verdict == Refusal("SumRejected", "the result is not the sum of the listed uploads")
    assert liar.party(VICTIM).state.ledger is ledger
    liar.refuses(VICTIM, results[VICTIM], OutOfTurn, "awaits no such result")


def test_the_simulation_raises_on_an_altered_sum_and_then_recovers():
    liar = steady()
    liar.on_request[PeerResult] = lambda _, result: ALTERATIONS["a word"](result)
    with pytest.raises(SumRejected):
        liar.sim.round(UPDATES)
    liar.on_request.clear()
    assert_exact(liar.sim.round(UPDATES), UPDATES)


@pytest.mark.parametrize("flip", [1 << 31, 1 << 30])
def test_a_forgery_in_the_top_bits_of_many_words_is_caught(flip):
    """Arithmetic modulo a power of two would pass these half of the time."""
    liar = steady()
    for index, (name, result) in enumerate(held(liar, PeerResult).items()):
        words = result.bulk.array(np.uint32).copy()
        words[index : 2 * index + 1] += np.uint32(flip)
        assert liar.send(name, replace(result, bulk=Blob(words))).kind == "SumRejected"


def test_a_scaled_sum_and_another_list_are_rejected_by_one_who_did_not_sign():
    liar = steady()
    liar.on_request[Sign] = lambda name, sign: None if name in liar.names[:2] else sign
    results = held(liar, PeerResult)
    result = results[VICTIM]
    lane = result.lane.array(np.uint64)
    doubled = replace(result, lane=Blob(field.add(lane, lane)))
    assert liar.send(VICTIM, replace(doubled, bulk=Blob(2 * result.bulk.array("u4")))).kind
    shorter = replace(result, contributors=result.contributors[:-1])
    assert liar.send("member-1", shorter).kind == "SumRejected"


def test_a_false_lane_is_rejected_by_a_member_that_checks_only_the_lane():
    liar = steady()
    for member in liar.sim.members:
        member._lane_only = True
    results = held(liar, PeerResult)
    assert not isinstance(liar.send("member-1", replace(results["member-1"], bulk=None)), Refusal)
    assert liar.send(VICTIM, ALTERATIONS["the weight"](results[VICTIM])).kind == "SumRejected"


def test_a_round_fails_by_name_when_members_refuse():
    liar = steady()
    liar.on_request[Sign] = lambda _, sign: shortened(sign, range(6))
    with pytest.raises(RoundFailed, match=r"member-0 .a list of 6 contributors is below"):
        liar.sim.round(UPDATES)


@pytest.mark.parametrize("padding", ["member-9", "stranger", None])
def test_one_who_did_not_sign_rejects_a_padded_or_empty_list(padding):
    liar = steady()
    liar.on_request[Sign] = only(VICTIM, lambda _: None)
    result = held(liar, PeerResult)[VICTIM]
    names = (*result.contributors, padding) if padding else ()
    assert liar.send(VICTIM, replace(result, contributors=names)).kind == "SumRejected"


@pytest.mark.parametrize("reveal", ["every-round", "never"])
def test_a_change_to_any_limb_of_any_kind_of_tensor_is_rejected(reveal):
    """The check rides on the decoding, so it must be shown every word that is decoded."""
    update = {"a": np.ones(1, np.float32), "b": np.ones(1), "count": np.array(3)}
    liar = Liar(10, reveal=reveal)
    liar.sim.round([update] * 10)
    results = held(liar, PeerResult, [update] * 10)
    words = len(results[VICTIM].bulk) // 4
    assert 5 <= words < 10
    for index, (name, result) in zip(range(words), results.items(), strict=False):
        altered = replace(result, bulk=add_one(result.bulk, np.uint32, index))
        assert liar.send(name, altered).kind == "SumRejected"
    assert not isinstance(liar.send("member-9", results["member-9"]), Refusal)


def test_an_altered_exact_sum_is_rejected():
    liar = Liar(5)
    liar.on_request[PeerResult] = lambda _, result: ALTERATIONS["a word"](result)
    with pytest.raises(SumRejected):
        liar.sim.sum([np.arange(4)] * 5, 3)
