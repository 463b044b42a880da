"""Honest rounds of the key-centre sum, through the real roles."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support.centre import CENTRE, Rig, assert_mean_of, assert_refused, updates

from veilsum import (
    Contribution,
    Federation,
    Identity,
    KeyCentre,
    Member,
    Party,
    RoundFailed,
    Server,
)
from veilsum.encoding.job import Job
from veilsum.encoding.tensors import flatten
from veilsum.errors import StorageError, UnsafeRequest
from veilsum.links.local import LocalLink
from veilsum.proofs.statement import TILE
from veilsum.protocols.centre import server
from veilsum.protocols.centre.messages import Release, Submit
from veilsum.roles.messages import Dismiss, HandOver, Poll
from veilsum.wire import blob
from veilsum.wire.link import Missing

SAMPLE = Path(__file__).parent.parent / "formats" / "centre-1"


@pytest.mark.parametrize("reveal", ["every-round", "final", "never"])
@pytest.mark.parametrize("size", [1, 127, 128, TILE + 1])
def test_the_mean_is_exact_in_one_exchange(reveal, size):
    rig = Rig(reveal=reveal)
    for seed in range(2):
        sent = updates(size=size, seed=seed)
        result = rig.sim.round(sent)
        assert_mean_of(result, sent, range(6))
    assert result.cost.exchanges == 1


def test_a_large_update_spills_to_disk_and_costs_little_over_eight_bytes(monkeypatch):
    monkeypatch.setitem(blob.BlobWriter.__init__.__kwdefaults__, "spill_bytes", 1 << 20)
    monkeypatch.setattr(server, "_shelf_memory", lambda _: 0)
    sent = updates(3, 1_000_000)
    result = Rig(3).sim.round(sent)
    assert_mean_of(result, sent, range(3))
    assert result.cost.upload_bytes <= 8.3e6


def test_the_server_never_keeps_the_largest_uploads_in_memory():
    assert server._shelf_memory(blob.SPILL_BYTES + 1) < blob.SPILL_BYTES


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("size", [1, 300])
def test_honest_members_at_or_past_the_bound_and_at_zero_pass(size, bits):
    unit = np.full(size, size**-0.5, np.float32)
    result = Rig(4, bits=bits).sim.round([unit, 1000 * unit, 0 * unit, unit])
    assert result.excluded == {}
    np.testing.assert_allclose(result.mean, 0.75 * unit, rtol=0.01)


def test_weights_come_from_the_roster():
    sent, weights = updates(), [60_000, 250_000, 1000, 0, 30_000, 250_000]
    result = Rig().sim.round(sent, weights)
    assert result.excluded == {}
    np.testing.assert_allclose(result.mean, np.average(sent, 0, weights), atol=1e-6)


def test_exact_sums_are_proved_too():
    values = list(np.random.default_rng(0).integers(-(2**58), 2**58, (6, 200)))
    assert Rig().sim.sum(values, 2**58).tolist() == np.sum(values, axis=0).tolist()


def test_dropouts_and_unusable_updates_are_left_out_up_to_the_limit():
    rig, sent = Rig(), updates()
    sent[1] = sent[1] * np.nan
    assert_mean_of(rig.sim.round(sent, drop={0: "upload", 2: "upload"}), sent, [3, 4, 5])
    assert rig.names[1] in {seen.name for seen in rig.all(Release)}
    assert not any(seen.request.turn for seen in rig.all(Submit))
    with pytest.raises(RoundFailed, match="only 2 members") as failure:
        rig.sim.round(sent, drop=dict.fromkeys([0, 2, 3], "upload"))
    assert sorted(failure.value.missing) == rig.names[:4]
    assert_mean_of(rig.sim.round(sent), sent, [0, 2, 3, 4, 5])


def test_a_silent_key_centre_fails_the_round_by_name():
    rig = Rig()
    rig.on_reply = lambda name, _, reply: Missing("timed out") if name == CENTRE else reply
    with pytest.raises(RoundFailed) as failure:
        rig.sim.round(updates())
    assert CENTRE in failure.value.missing


def test_a_key_centre_that_forgot_everything_deals_anew():
    rig, sent = Rig(), updates()
    rig.sim.round(sent)
    rig.stand_ins[CENTRE] = KeyCentre(rig.sim.federation, rig.sim.centre.identity).handle
    assert_mean_of(rig.sim.round(sent), sent, range(6))
    assert rig.sim.members[0].state.secret.terms != rig.sim.centre.state.shared.terms


def test_keep_best_sums_the_nearest_and_the_rest_upload_nothing():
    rig, sent = Rig(keep_best=4), [0.2 * update for update in updates()]
    sent[1], sent[4] = 8 * sent[1], 8 * sent[4]
    base = np.zeros(300, np.float32)
    result = rig.sim.round(sent, base=base, reference=sent[0] + sent[2])
    assert_mean_of(result, sent, [0, 2, 3, 5])
    assert "screened" in result.excluded[1]
    assert [s.reply.parcel is None for s in rig.all(Submit)] == [i in (1, 4) for i in range(6)]
    assert len({member.state.ledger.head() for member in rig.sim.members}) == 1


@pytest.mark.parametrize("reveal", ["every-round", "final"])
def test_the_key_centre_adds_all_the_noise_once(reveal):
    rig = Rig(noise_multiplier=0.5, reveal=reveal)
    zeros = [np.zeros(2 * TILE, np.float32)] * 6
    first, second = (rig.sim.round(zeros, drop={0: "upload"}).mean * 5 for _ in range(2))
    for noise in (first[:TILE], first[TILE:], second):
        assert noise.std() == pytest.approx(0.5, rel=0.04)
    for one, other in ((first, second), (first[:TILE], first[TILE:])):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.04


class Batches:
    """A linear model behind BatchNorm, whose statistics move far past `clip_norm`."""

    metrics = ("loss",)

    def __init__(self, seed):
        self.torch = torch = pytest.importorskip("torch")
        noise = torch.randn(200, 4, generator=torch.Generator().manual_seed(seed))
        self.rows, self.targets = 1000 + 50 * noise, noise[:, :1] - noise[:, 1:2]

    def question(self, facts):
        return None

    def answer(self, facts):
        raise NotImplementedError

    def _network(self, model=None):
        self.torch.manual_seed(0)
        nn = self.torch.nn
        network = nn.Sequential(nn.BatchNorm1d(4, momentum=0.5), nn.Linear(4, 1))
        if model is not None:
            network.load_state_dict({k: self.torch.tensor(v.copy()) for k, v in model.items()})
        return network

    def initial_model(self, facts):
        return self._network().state_dict()

    def train(self, model, facts, progress):
        network = self._network(model)
        optimiser = self.torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            (network(self.rows) - self.targets).square().mean().backward()
            optimiser.step()
        return Contribution(network.state_dict())

    def evaluate(self, model, facts):
        return {
            "loss": (self._network(model).eval()(self.rows) - self.targets).square().mean().item()
        }


def test_batch_norm_trains_and_the_model_is_handed_over_only_at_the_end():
    rig = Rig(4, rounds=8, clip_norm=0.5)
    for summary, outcome in rig.sim.train([Batches(seed) for seed in range(4)]):
        assert summary.excluded == {}
        assert summary.outcome is None
        if summary.steps < 8:
            assert rig.sim.server.trained() is None
            assert_refused(rig.send(rig.names[0], HandOver("model", True)), UnsafeRequest)
        last = outcome
    assert last.metrics["loss"] / 4 < 0.05
    model = rig.sim.server.trained().model
    assert model["0.num_batches_tracked"] == 40
    np.testing.assert_allclose(model["0.running_mean"], 1000, rtol=0.01)


class Constant:
    def __init__(self, value):
        self.update = np.full(3, value, np.float32)

    def base(self, job):
        return None

    def contribute(self, job, round):
        return Contribution(self.update)


def test_a_member_enrolled_by_certificate_is_summed_under_its_certified_weight():
    keys = {name: Identity.generate(name) for name in ("a", "b", "c", "new", "s", "k", "admitter")}
    roles = dict.fromkeys("abc", "member") | {
        "s": "server",
        "k": "key-centre",
        "admitter": "admitter",
    }
    parties = [Party.of(keys[name], role) for name, role in roles.items()]
    federation = Federation(parties, protocol="verifiable", clip_norm=1.0, reveal="every-round")
    guest = Party.of(keys["new"], weight=0.5)
    certificate = federation.certify(keys["admitter"], guest, int(time.time()) + 1000)
    members = {name: Member(federation, keys[name], Constant(0.0)) for name in "abc"}
    members["new"] = Member(federation, keys["new"], Constant(0.35), certificate=certificate)
    link = LocalLink(members | {"k": KeyCentre(federation, keys["k"])})
    job = Job("mean", flatten(Constant(0).update).layout)
    [mean] = Server(federation, keys["s"], link).round(job).outcome.values.values()
    np.testing.assert_allclose(mean, 0.05, atol=1e-6)
    assert [member.refusal for member in members.values()] == [None] * 4


def test_the_record_stays_flat_and_keeps_no_key_after_a_release(tmp_path):
    rig, sizes = Rig(), []
    rig.keep_centre_in(tmp_path)
    for seed in range(8):
        sent = updates(seed=seed)
        assert_mean_of(rig.sim.round(sent), sent, range(6))
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert max(sizes) - min(sizes) < 16
    assert rig.send(CENTRE, Poll()).round == 8
    with KeyCentre(rig.sim.federation, rig.sim.centre.identity, folder=tmp_path) as centre:
        assert centre.state.ledger.held == {}


def test_dismissal():
    rig = Rig()
    assert not rig.sim.centre.dismissed
    rig.sim.centre.handle(rig.packet(Dismiss()))
    assert rig.sim.centre.dismissed


def sample_centre(folder):
    roles = dict.fromkeys("abc", "member") | {"server": "server", CENTRE: "key-centre"}
    keys = {name: Identity(name, name.encode().ljust(32)) for name in roles}
    parties = [Party.of(keys[name], role) for name, role in roles.items()]
    federation = Federation(parties, run="sample", protocol="verifiable", clip_norm=1.0)
    return KeyCentre(federation, keys[CENTRE], folder=folder)


def test_the_sample_record_opens(tmp_path):
    with sample_centre(shutil.copytree(SAMPLE, tmp_path / "centre")) as centre:
        ledger = centre.state.ledger
    assert (ledger.round, ledger.next_turn, sorted(ledger.held)) == (7, 1, ["a", "b", "c"])


def test_a_damaged_record_is_not_taken_for_an_empty_one(tmp_path):
    state = shutil.copytree(SAMPLE, tmp_path / "centre") / "state"
    state.write_bytes(damaged := state.read_bytes()[:-1])
    with pytest.raises(StorageError, match="damaged"):
        sample_centre(state.parent)
    assert state.read_bytes() == damaged
