"""Each cheat is caught and named, and the round ends with the exact mean of the others."""

import os
import time
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace
from support.centre import CENTRE, Rig, assert_mean_of, updates

from veilsum import Contribution, RoundFailed, cores
from veilsum.crypto import curve
from veilsum.crypto.field import PRIME
from veilsum.proofs import norm
from veilsum.proofs.statement import TILE
from veilsum.protocols.centre import bindings, member, vectors
from veilsum.protocols.centre.messages import TURNS, Cover, Query, Submit
from veilsum.wire import codec
from veilsum.wire.blob import Blob
from veilsum.wire.link import Missing

CHEAT = "member-2"
OTHERS = [0, 1, 3, 4, 5]
PACK, SEAL_AUXILIARY = member._pack, member._seal_auxiliary


@pytest.fixture(params=["every-round", "final"])
def rig(request):
    return Rig(reveal=request.param)


def assert_caught(rig, reason, size=300):
    sent = updates(size=size)
    result = rig.sim.round(sent)
    assert_mean_of(result, sent, OTHERS)
    assert reason in result.excluded[2]


def send_words(monkeypatch, change, *, turns=range(TURNS), cheats=(CHEAT,)):
    """The cheat follows the protocol, on words that `change(words, shape)` has altered."""

    def pack(seat, slot, request, shape, words):
        if slot.name in cheats and slot.turn in turns:
            words = words.copy()
            change(words, shape)
        return PACK(seat, slot, request, shape, words)

    monkeypatch.setattr(member, "_pack", pack)


def send_auxiliary(monkeypatch, changes):
    def seal(seat, slot, transcript, auxiliary):
        change = changes.get(slot.name, lambda same: same)
        return SEAL_AUXILIARY(seat, slot, transcript, change(auxiliary))

    monkeypatch.setattr(member, "_seal_auxiliary", seal)


def send_parcel(rig, change):
    rig.on_reply = lambda name, _, reply: (
        replace(reply, parcel=change(reply.parcel)) if name == CHEAT else reply
    )


def just_over(words, shape):
    words[:] = 0
    words[:2] = shape.groups[0].bound, 1


def one_huge(words, shape):
    words[7] = 2**31 - 1


def wrapping(words, shape):
    words[:] = 0
    words[:2] = 2**30  # the squares add up to p + 1


@pytest.mark.parametrize("change", [just_over, one_huge, wrapping])
def test_words_past_the_bound(rig, monkeypatch, change):
    send_words(monkeypatch, change)
    assert_caught(rig, "norm")
    assert [seen.name for seen in rig.all(Submit)] == rig.names + [CHEAT] * (TURNS - 1)


def test_words_at_the_exact_bound_are_no_cheat(rig, monkeypatch):
    def at_bound(words, shape):
        words[:] = 0
        words[0] = shape.groups[0].bound

    send_words(monkeypatch, at_bound)
    assert rig.sim.round(updates()).excluded == {}


def test_a_light_member_cannot_use_a_heavy_members_bound(rig, monkeypatch):
    send_words(monkeypatch, lambda words, _: np.multiply(words, 3, out=words))
    assert list(rig.sim.round(updates(), [4, 4, 1, 4, 4, 4]).excluded) == [2]


class Drifting:
    metrics = ("rows",)

    def question(self, facts):
        return None

    def answer(self, facts):
        raise NotImplementedError

    def initial_model(self, facts):
        return {"w": np.zeros(200, np.float32), "running_mean": np.zeros(90, np.float32)}

    def train(self, model, facts, progress):
        return Contribution({k: v + np.float32(0.01) for k, v in model.items()}, 1, {"rows": 5})

    def evaluate(self, model, facts):
        return {}


@pytest.mark.parametrize("group", [0, 1, 2], ids=["parameters", "buffers", "metrics"])
def test_no_group_escapes_its_bound(monkeypatch, group):
    def overstep(words, shape):
        assert len(shape.groups) == 3
        words[sum(g.length for g in shape.groups[:group])] = shape.groups[group].bound + 1

    send_words(monkeypatch, overstep)
    summary, outcome = next(Rig(rounds=2).sim.train([Drifting()] * 6))
    assert {name: why.kind for name, why in summary.excluded.items()} == {CHEAT: "rejected"}
    assert outcome.metrics == {"rows": 25}


def test_a_random_ciphertext_with_true_tags(rig, monkeypatch):
    stream = vectors.stream

    def pack(seat, slot, request, *rest):
        honest = bindings.tag_keys(seat.secret, seat.federation.run, request.order.round)
        with monkeypatch.context() as patch:
            if slot.name == CHEAT:
                patch.setattr(
                    vectors,
                    "stream",
                    lambda key, tile: stream(key if key in honest else os.urandom(32), tile),
                )
            return PACK(seat, slot, request, *rest)

    monkeypatch.setattr(member, "_pack", pack)
    assert_caught(rig, "norm")


@pytest.mark.parametrize(
    ("part", "reason"), [("ciphertext", "auxiliary data"), ("proof", "does not open")]
)
def test_random_bytes(rig, part, reason):
    send_parcel(rig, lambda p: replace(p, **{part: Blob(os.urandom(len(getattr(p, part))))}))
    assert_caught(rig, reason)


@pytest.mark.parametrize("part", ["ciphertext", "proof"])
def test_bulk_of_another_size(rig, part):
    send_parcel(rig, lambda p: replace(p, **{part: Blob(bytes(getattr(p, part)), b"\0")}))
    assert_caught(rig, f"its {part} has")
    assert CHEAT not in rig.all(Query)[0].request.entries


def send_tiles(monkeypatch, seal):
    """The cheat seals each tile by `seal(honest, tile, values)`, and signs what comes of it."""
    honest = vectors.Envelope.seal_tile

    def pack(seat, slot, *rest):
        with monkeypatch.context() as patch:
            if slot.name == CHEAT:
                patch.setattr(
                    vectors.Envelope,
                    "seal_tile",
                    lambda self, tile, c, out: seal(partial(honest, self, out=out), tile, c),
                )
            return PACK(seat, slot, *rest)

    monkeypatch.setattr(member, "_pack", pack)


def not_reduced(honest, tile, values):
    return honest(tile, values + np.uint64(PRIME))


def misnumbered(honest, tile, values):
    return honest(vectors.Tile(tile.number + 1, tile.start, tile.count), values)


def test_a_ciphertext_that_is_not_reduced(rig, monkeypatch):
    send_tiles(monkeypatch, not_reduced)
    assert_caught(rig, "out of range")


@pytest.mark.parametrize(
    ("spoil", "spoilt", "reason"),
    [
        (not_reduced, {1}, "out of range"),
        (misnumbered, {4}, "not open"),
        (misnumbered, {0, 3}, "not open"),
    ],
)
def test_tiles_that_were_added_before_a_bad_one_leave_the_sum(monkeypatch, spoil, spoilt, reason):
    def seal(honest, tile, values):
        return spoil(honest, tile, values) if tile.number in spoilt else honest(tile, values)

    def open_slowly(self, sealed, tile):
        # The second thread is still adding when the first finds its bad tile.
        time.sleep(0.02 * (tile.number == 2))
        return open_tile(self, sealed, tile)

    open_tile = vectors.Envelope.open_tile
    monkeypatch.setattr(vectors.Envelope, "open_tile", open_slowly)
    monkeypatch.setattr(cores, "available", lambda: 2)
    monkeypatch.setattr(norm, "TILES_PER_THREAD", 2)
    send_tiles(monkeypatch, seal)
    assert_caught(Rig(), reason, size=4 * TILE + 1)


def test_words_that_wrap_in_an_upload_of_several_strands(monkeypatch):
    def wrapping_in_one_strand(words, shape):
        words[:] = 0
        words[[1, 5]] = 2**30

    send_words(monkeypatch, wrapping_in_one_strand)
    assert_caught(Rig(), "norm", size=1_200_000)


def test_another_members_upload(rig):
    send_parcel(rig, lambda _: rig.all(Submit)[0].reply.parcel)
    assert_caught(rig, "not its own")


def test_its_own_upload_from_an_earlier_round(rig):
    rig.sim.round(updates())
    earlier = rig.all(Submit)[2].reply.parcel
    send_parcel(rig, lambda _: earlier)
    assert_caught(rig, "not its own")


def test_auxiliary_data_signed_by_another(rig, monkeypatch):
    def seal(seat, slot, *rest):
        signer = rig.sim.members[0].identity if slot.name == CHEAT else seat.identity
        return SEAL_AUXILIARY(type(seat)(seat.federation, signer, seat.members), slot, *rest)

    monkeypatch.setattr(member, "_seal_auxiliary", seal)
    assert_caught(rig, "not its own")


def test_no_auxiliary_data(rig):
    send_parcel(rig, lambda parcel: replace(parcel, auxiliary=b""))
    assert_caught(rig, "missing")


@pytest.mark.parametrize("shifts", [(1, 0), (0, 1), (1, -1)])
def test_a_false_tag(rig, monkeypatch, shifts):
    def change(auxiliary):
        pairs = zip(auxiliary.tags, shifts, strict=True)
        return replace(auxiliary, tags=tuple(((tag + by) % PRIME,) for (tag,), by in pairs))

    send_auxiliary(monkeypatch, {CHEAT: change})
    assert_caught(rig, "tag")


def test_false_tags_that_cancel_are_caught(monkeypatch):
    def change(auxiliary):
        first, (one, other) = auxiliary.tags
        return replace(auxiliary, tags=(first, ((one + 1) % PRIME, (other - 1) % PRIME)))

    send_auxiliary(monkeypatch, {CHEAT: change})
    assert "tag" in Rig(4).sim.round(updates(4, TILE + 1)).excluded[2]


@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (2, 1), (2, 2)])
def test_too_few_or_too_many_tags(rig, monkeypatch, counts):
    def change(auxiliary):
        return replace(
            auxiliary, tags=(auxiliary.tags[0] * counts[0], auxiliary.tags[1] * counts[1])
        )

    send_auxiliary(monkeypatch, {CHEAT: change})
    assert_caught(rig, "auxiliary data")


def test_too_few_spare_coordinates(rig, monkeypatch):
    seal = member.seal

    def pack(seat, slot, *rest):
        def shorten(public, plaintext, context):
            if slot.name == CHEAT and context == slot.context("cover"):
                cover = codec.decode(codec.Packet(plaintext), Cover)
                plaintext = codec.encode(replace(cover, spare=cover.spare[1:])).header
            return seal(public, plaintext, context)

        monkeypatch.setattr(member, "seal", shorten)
        return PACK(seat, slot, *rest)

    monkeypatch.setattr(member, "_pack", pack)
    assert_caught(rig, "spare coordinates")


def shift_blind(by):
    def change(auxiliary):
        blind = int.from_bytes(auxiliary.blind, "little")
        return replace(auxiliary, blind=curve.scalar_bytes(blind + by))

    return change


def test_a_false_opening(rig, monkeypatch):
    send_auxiliary(monkeypatch, {CHEAT: shift_blind(1)})
    assert_caught(rig, "opening")


def test_two_false_openings_that_cancel(rig, monkeypatch):
    send_auxiliary(monkeypatch, {CHEAT: shift_blind(1), "member-4": shift_blind(-1)})
    sent = updates()
    result = rig.sim.round(sent)
    assert_mean_of(result, sent, [0, 1, 3, 5])
    assert all("opening" in reason for reason in result.excluded.values())


def test_a_bad_first_try_and_a_good_retry(rig, monkeypatch):
    send_words(monkeypatch, one_huge, turns=[0])
    sent = updates()
    assert_mean_of(rig.sim.round(sent), sent, range(6))
    first, second = (seen.reply.parcel for seen in rig.all(Submit) if seen.name == CHEAT)
    assert first.commitment != second.commitment


def test_a_retry_cannot_be_the_first_try_again(rig):
    kept = []

    def withhold_then_replay(parcel):
        kept.append(parcel)
        return replace(parcel, auxiliary=b"") if len(kept) == 1 else kept[0]

    send_parcel(rig, withhold_then_replay)
    assert_caught(rig, "not its own")


def test_a_cheat_that_goes_silent_at_its_retry_is_still_named(rig, monkeypatch):
    send_words(monkeypatch, one_huge)
    rig.on_reply = lambda name, request, reply: (
        Missing("timed out") if name != CENTRE and request.turn else reply
    )
    assert_caught(rig, "norm")


def test_too_many_cheats_fail_the_round_by_name_and_nothing_is_released(rig, monkeypatch):
    send_words(monkeypatch, one_huge, cheats=rig.names[:4])
    with pytest.raises(RoundFailed, match="only 2 members passed") as failure:
        rig.sim.round(updates())
    assert sorted(failure.value.missing) == rig.names[:4]


def test_a_member_that_was_screened_out_cannot_upload_anyway():
    rig, sent = Rig(keep_best=5), [0.2 * update for update in updates()]
    sent[2] = 8 * sent[2]
    rig.on_request = lambda _, request: (
        replace(request, wanted=True) if isinstance(request, Submit) else request
    )
    result = rig.sim.round(sent, base=np.zeros(300, np.float32), reference=sent[0])
    assert rig.all(Submit)[2].reply.parcel is not None
    assert_mean_of(result, sent, OTHERS)
