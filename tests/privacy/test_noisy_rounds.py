"""Differential privacy through whole rounds. The noise takes no seed: bounds are 6 sigmas wide."""

import dataclasses
import math
import re

import numpy as np
import pytest
from support.toy import Walker, normal_updates, walkers

from veilsum import KeyCentre, Member, Server, Simulation
from veilsum.crypto.identity import Identity
from veilsum.encoding import encoder
from veilsum.encoding.job import Job
from veilsum.encoding.plan import plan_sum
from veilsum.encoding.scale import Scale
from veilsum.encoding.sweep import Update
from veilsum.encoding.tensors import flatten
from veilsum.errors import InputError, PolicyError, RoundFailed
from veilsum.federation.policy import Policy
from veilsum.federation.roster import Federation, Party
from veilsum.links.local import LocalLink
from veilsum.privacy.account import Account
from veilsum.roles.work import Contribution

PROTOCOLS = ["masking", "multikey", "verifiable"]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
SIZE = 20_000


def zeros(count, size=SIZE):
    return [np.zeros(size, np.float32)] * count


def assert_noise(values, deviation):
    assert values.std() == pytest.approx(deviation, rel=6 / math.sqrt(2 * values.size))
    assert abs(values.mean()) < 6 * deviation / math.sqrt(values.size)


@every_protocol
def test_the_sum_carries_the_promised_noise_when_the_most_drop_and_collude(protocol, monkeypatch):
    """Colluders know their own noise, which is as if they added none."""
    honest, calls = encoder.add_noise, []

    def add_unless_colluding(words, plan):
        calls.append(plan)
        if len(calls) > 2:
            honest(words, plan)

    monkeypatch.setattr(encoder, "add_noise", add_unless_colluding)
    simulation = Simulation(10, protocol=protocol, clip_norm=0.5, noise_multiplier=3)
    assert simulation.federation.policy.max_corrupt == 2
    result = simulation.round(zeros(10), drop=dict.fromkeys([1, 4, 9], "upload"))
    assert len(result.included) == 7
    assert len(calls) == (0 if protocol == "verifiable" else 7)
    assert_noise(7 * result.mean, 1.5)
    with pytest.raises(RoundFailed):
        simulation.round(zeros(10), drop=dict.fromkeys([1, 4, 5, 9], "upload"))


@every_protocol
def test_each_round_has_fresh_noise(protocol):
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1)
    first, second = (simulation.round(zeros(4)).mean for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 6 / math.sqrt(SIZE)


@every_protocol
@pytest.mark.parametrize("size", [3.0, 1e30, 1e300])
def test_one_member_moves_the_sum_by_no_more_than_the_clip_norm(protocol, size):
    updates = [np.zeros(100)] * 3 + [np.full(100, size)]
    simulation = Simulation(4, protocol=protocol, clip_norm=2, noise_multiplier=1e-6)
    result = simulation.round(updates)
    np.testing.assert_allclose(4 * result.mean, 0.2, rtol=1e-3)


def test_rounding_never_passes_the_accounted_norm(monkeypatch):
    """With the bound pulled in to the mean, about half of all roundings must be done again."""
    monkeypatch.setattr(encoder, "add_noise", lambda words, plan: None)
    update = normal_updates(1, 400)[0]
    policy = Policy(10, clip_norm=1, noise_multiplier=0.01, bits=12)
    plan = plan_sum(policy, Job("mean", flatten(update).layout))
    bound = round(plan.noise.steps**2 + 400 / 6)
    plan.noise = dataclasses.replace(plan.noise, max_norm_squared=bound)
    for seed in range(50):
        own = Update([update], None, 1.0, (), bytes([seed]) * 32)
        words = encoder.encode(plan, Scale.fixed(plan, 1.0), own).words.astype(np.int64)
        assert 0.9 * bound < words @ words <= bound


@every_protocol
def test_updates_far_below_one_step_are_not_erased(protocol):
    simulation = Simulation(10, protocol=protocol, clip_norm=1, noise_multiplier=1e-4, bits=16)
    updates = [np.full(100_000, 3e-5, np.float32)] * 10  # a tenth of a step
    assert simulation.round(updates).mean.mean() == pytest.approx(3e-5, rel=0.06)


@every_protocol
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_a_non_finite_update_counts_as_zero_plus_noise(protocol, flaw):
    updates = [np.full(SIZE, 0.004, np.float32) for _ in range(4)]
    for update in updates[:3]:
        update[7] = flaw
    result = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=0.01).round(updates)
    assert result.included == [0, 1, 2, 3]
    assert_noise(4 * result.mean - 0.004, 0.01 * (1 if protocol == "verifiable" else 2 / 3**0.5))


class Unfit(Walker):
    def train(self, model, facts, progress):
        raise InputError("no rows are usable")


class Misshapen(Walker):
    def train(self, model, facts, progress):
        return Contribution({"w": model["w"][:-1], "steps": model["steps"]})


@every_protocol
@pytest.mark.parametrize("kind", [Unfit, Misshapen])
def test_a_member_that_cannot_train_does_not_show_it(protocol, kind):
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1, rounds=1)
    [(summary, _)] = simulation.train([*walkers(3), kind(np.zeros(6))])
    assert len(summary.included) == 4
    assert not summary.excluded


@every_protocol
def test_no_statistic_metric_weight_or_counter_leaves_a_member(protocol):
    trainers = [Walker(np.zeros(6), weight=1000 + index) for index in range(4)]
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1, rounds=2)
    rounds = list(simulation.train(trainers))
    assert [summary.job.kind for summary, _ in rounds] == ["mean", "mean"]
    for summary, outcome in rounds:
        assert (outcome.weight, outcome.metrics, outcome.values["steps"]) == (4, {}, 0)
        assert plan_sum(simulation.federation.policy, summary.job).shape.words == 6


@every_protocol
def test_batch_statistics_stay_local(protocol):
    base = {"w": np.zeros(5, np.float32), "bn.running_mean": np.ones(3, np.float32)}
    update = base | {"bn.running_mean": np.full(3, 77, np.float32)}
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1)
    assert (simulation.round([update] * 4, base=base).mean["bn.running_mean"] == 1).all()


@every_protocol
@pytest.mark.parametrize("kind", ["sum", "metrics", "evaluation"])
def test_members_refuse_a_server_that_asks_for_an_exact_figure(protocol, kind, monkeypatch):
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1)
    layout = flatten(np.zeros(3, np.int64 if kind == "sum" else np.float32)).layout
    job = {
        "sum": Job("sum", layout, max_value=9, weighted=False),
        "metrics": Job("mean", layout, ("loss",)),
        "evaluation": Job("evaluation", metrics=("loss",)),
    }[kind]
    with pytest.raises(InputError, match="outside the privacy accounting"):
        simulation.server.round(job)
    lax = Simulation(4, protocol=protocol, clip_norm=1).federation.policy
    monkeypatch.setattr("veilsum.roles.server.plan_sum", lambda _, job: plan_sum(lax, job))
    with pytest.raises(RoundFailed, match="outside the privacy accounting"):
        simulation.server.round(job)


class Still:
    def base(self, job):
        return None

    def contribute(self, job, round):
        return Contribution(np.zeros(5, np.float32))


@every_protocol
def test_the_account_survives_restarts_and_stops_at_the_budget(protocol, tmp_path):
    roles = dict.fromkeys("abc", "member") | {"s": "server"}
    roles |= {"k": "key-centre"} if protocol == "verifiable" else {}
    keys = {name: Identity.generate(name) for name in roles}
    parties = [Party.of(keys[name], role) for name, role in roles.items()]
    federation = Federation(parties, protocol=protocol, clip_norm=1, epsilon=2, rounds=3)
    link = LocalLink({"k": KeyCentre(federation, keys["k"])} if "k" in keys else {})
    server = Server(federation, keys["s"], link)
    job = Job("mean", flatten(np.zeros(5, np.float32)).layout)

    def restart():
        for name in "abc":
            if name in link.parties:
                link.parties[name].close()
            link.parties[name] = Member(federation, keys[name], Still(), folder=tmp_path / name)
        return link.parties["a"].epsilon

    assert restart() == 0
    for done in (1, 2, 3):
        reported = server.round(job).epsilon
        spent = Account.after(done, federation.policy.noise_multiplier).epsilon(1e-5)
        assert restart() == pytest.approx(spent) == reported
    with pytest.raises(RoundFailed, match="spent its privacy budget"):
        server.round(job)
    assert 1.9999 < restart() <= 2


@pytest.mark.parametrize("protocol", PROTOCOLS[:2])
def test_an_upload_is_charged_even_if_its_round_fails(protocol):
    simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=2)
    with pytest.raises(RoundFailed):
        simulation.round(zeros(4, 5), drop={0: "upload", 1: "sign"})
    assert [member.state.account.uploads for member in simulation.members] == [0, 1, 1, 1]


def test_a_run_that_ends_at_its_budget_still_hands_over_the_model():
    simulation = Simulation(5, protocol="verifiable", clip_norm=1, epsilon=3, rounds=3)
    drops = {2: {0: "upload", 1: "upload"}}
    list(simulation.train(walkers(5), drop=lambda round: drops.get(round, {})))
    assert simulation.server.trained().steps == 2


@every_protocol
def test_narrow_widths_round_without_bias(protocol):
    simulation = Simulation(4, protocol=protocol, clip_norm=1, bits=14)
    updates = [np.full(50_000, 1.1e-4, np.float32)] * 4  # a fraction of a step
    mean = simulation.round(updates).mean
    assert mean.std() > 5e-5
    assert mean.mean() == pytest.approx(1.1e-4, rel=0.06)


@every_protocol
def test_a_width_too_narrow_is_refused_with_the_one_that_would_do(protocol):
    def round_at(bits):
        simulation = Simulation(4, protocol=protocol, clip_norm=1, noise_multiplier=1, bits=bits)
        return simulation.round(zeros(4))

    with pytest.raises(PolicyError, match="too narrow") as refusal:
        round_at(12)
    needed = int(re.search(r"use bits=(\d+)", str(refusal.value))[1])
    with pytest.raises(PolicyError):
        round_at(needed - 1)
    assert len(round_at(needed).included) == 4


def test_a_hundred_members_with_little_noise_fit_sixteen_bits():
    updates = normal_updates(100, 2000, scale=0.001)
    simulation = Simulation(members=100, clip_norm=0.1, noise_multiplier=0.01, bits=16)
    result = simulation.round(updates)
    error = result.mean - np.mean(updates, axis=0)
    assert 0.01 * 0.1 / 100 < error.std() < 4e-5
    assert result.epsilon == pytest.approx(5476, abs=1)
