"""Inputs that break other secure aggregators, under every protocol."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support.liar import Liar, only
from support.toy import Walker, assert_exact, normal_updates, plain_mean

from veilsum import (
    Contribution,
    Federation,
    InputError,
    Member,
    PolicyError,
    RoundFailed,
    Simulation,
    memory,
    secure_mean,
    secure_sum,
)
from veilsum.protocols.centre.messages import Submit
from veilsum.protocols.peer.messages import Upload
from veilsum.simulation.dropouts import STEPS

POLICIES = {
    "masks": {},
    "sealed masks": {"reveal": "never"},
    "open lattice": {"cipher": "lattice"},
    "multikey": {"protocol": "multikey"},
    "verifiable": {"protocol": "verifiable", "clip_norm": 128},
}


@pytest.fixture(params=POLICIES)
def policy(request):
    return POLICIES[request.param]


def tolerance(policy):
    """The key-centre sum has a fixed step, of clip_norm / 2^24."""
    return policy.get("clip_norm", 0) / 2**23


@pytest.mark.parametrize("values", [[0.5, 1, 9, 100], [20, -100]])
def test_nothing_is_clipped(policy, values):
    assert secure_mean([values] * 5, **policy).tolist() == values


@pytest.mark.parametrize("weight", [60_000, 250_000, 1e15, 1e-15])
def test_large_and_small_weights_do_not_wrap(policy, weight):
    updates, weights = normal_updates(10), [weight * (1 + i % 3) for i in range(10)]
    mean = secure_mean(updates, weights, **policy)
    assert np.allclose(mean, plain_mean(updates, None, weights), 0, 1e-6 + tolerance(policy))


def test_tiny_values_keep_their_relative_accuracy(policy):
    policy = policy | ({"clip_norm": 1e-4} if "clip_norm" in policy else {})
    updates = normal_updates(10, scale=1e-5)
    error = secure_mean(updates, [10] * 10, **policy) - plain_mean(updates)
    assert np.linalg.norm(error) <= 1e-6 * np.linalg.norm(plain_mean(updates))


def test_counters_and_empty_tensors_come_back_as_they_went_in(policy):
    update = {
        "weight": np.ones((2, 3), np.float32),
        "count": np.array(7),
        "empty": np.zeros((0, 4), np.float32),
        "flags": np.array([True, False]),
        "small": np.array([-128, 127], np.int8),
    }
    mean = secure_mean([update] * 4, [1, 2, 3, 4], **policy)
    assert list(mean) == list(update)
    for name, tensor in update.items():
        assert (mean[name].dtype, mean[name].shape) == (tensor.dtype, tensor.shape)
        assert np.allclose(mean[name], tensor, 0, tolerance(policy) * (name == "weight"))


def test_an_update_with_nothing_in_it(policy):
    assert secure_mean([np.zeros(0)] * 3, **policy).shape == (0,)
    assert secure_mean([{}] * 3, **policy) == {}
    assert secure_mean([np.zeros(3)] * 3, **policy).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_state_dict_goes_in_and_the_result_loads(policy, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def network():
        layers = torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2)
        return torch.nn.Sequential(*layers).to(getattr(torch, dtype))

    states = [network().state_dict() for _ in range(3)]
    mean, model = secure_mean(states, **policy), network()
    model.load_state_dict(mean)
    assert mean._metadata == states[0]._metadata
    for name, tensor in mean.items():
        assert tensor.dtype == states[0][name].dtype
        expected = torch.stack([state[name].double() for state in states]).mean(0)
        step = torch.finfo(getattr(torch, dtype)).eps
        assert torch.allclose(tensor.double(), expected, step, 1e-8 + tolerance(policy))


def test_pytorch_and_numba_are_not_imported_for_small_numpy_updates():
    program = (
        "import sys, veilsum; veilsum.secure_mean([[1.0], [2.0], [3.0]]);"
        "print(sorted({'torch', 'numba', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"bias": np.array([0, np.nan, 0, 0])}, "'bias' holds NaN"),
        ({"bias": np.array([0, -np.inf, 0, 0])}, "'bias' holds NaN or infinity"),
        ({"bias": np.zeros(1)}, r"'bias' has shape (1,), not (4,)"),
        ({"bias": np.zeros(4, np.float32)}, "'bias' has dtype float32"),
        ({"bias": np.zeros(4, complex)}, "'bias' has dtype complex128"),
        ({"other": np.zeros(4)}, "'bias' is missing"),
        ({"bias": np.zeros(4), "more": np.zeros(1)}, "'more' is not in the model"),
    ],
)
def test_a_faulty_update_stays_out_and_only_its_member_knows_why(policy, fault, reason):
    liar, updates = Liar(5, **policy), [{"bias": np.full(4, float(i))} for i in range(5)]
    for faulty in (0, 4):  # with a survey first, and without
        result = liar.sim.round([fault if i == faulty else u for i, u in enumerate(updates)])
        assert list(result.excluded) == [faulty]
        assert reason in result.excluded[faulty]
        assert np.allclose(result.mean["bias"], np.mean(result.included), 0, 1e-4)
    # Less the tensor's name. A word as short as "NaN" would turn up in ciphertext by chance.
    assert reason.partition(" ")[2].encode() not in liar.transcript()
    with pytest.raises(InputError, match="member 1: tensor"):
        secure_mean([updates[0], fault, *updates[2:]], **policy)


def test_members_may_order_their_tensors_differently():
    updates = [{"a": [1.0], "b": [2.0]}, {"b": [4.0], "a": [3.0]}, {"a": [5.0], "b": [0.0]}]
    assert {k: v.tolist() for k, v in secure_mean(updates).items()} == {"a": [3], "b": [2]}


def test_a_zero_weight_counts_for_nothing_and_bad_weights_are_errors(policy):
    updates = [[1.0], [3.0], [100.0]]
    assert secure_mean(updates, [1, 1, 0], **policy).tolist() == [2]
    for weights, cause in [
        ([0, 0, 0], "all weights are 0"),
        ([1, -1, 1], "member 1: a weight is negative"),
        ([1, 1, np.nan], "member 2: a weight is NaN"),
        ([1, 1, 1e30], "member 2: a weight must be"),
        ([1, 1], "2 weights for 3 members"),
    ]:
        with pytest.raises(InputError, match=cause):
            secure_mean(updates, weights, **policy)


def test_a_round_fails_when_only_weightless_members_are_left(policy):
    with pytest.raises(RoundFailed, match=r"weights are (all )?0"):
        Simulation(4, **policy).round(normal_updates(4), [1, 0, 0, 0], drop={0: "upload"})


@pytest.mark.parametrize("clip_norm", [0, -1, float("nan")])
def test_a_senseless_clip_norm_is_refused_when_the_policy_is_built(policy, clip_norm):
    with pytest.raises(PolicyError, match="clip_norm"):
        Simulation(5, **policy | {"clip_norm": clip_norm})


def test_every_cohort_size(policy):
    for count in range(2, 21):
        updates, pair = normal_updates(count), {"min_members": 2} if count == 2 else {}
        result = Simulation(count, **policy, **pair).round(updates)
        assert result.included == list(range(count))
        assert_exact(result, updates)


@pytest.mark.parametrize("step", STEPS)
def test_dropouts_up_to_the_limit_leave_the_exact_mean(policy, step):
    sim, updates = Simulation(10, **policy), normal_updates(10)
    for gone in ([0, 4, 9], [1, 4, 5], [], [2]):
        result = sim.round(updates, drop=dict.fromkeys(gone, step))
        assert list(result.excluded) == ([] if step in ("sign", "release") else gone)
        assert_exact(result, updates)


@pytest.mark.parametrize("step", STEPS)
def test_one_dropout_past_the_limit_fails_by_name_and_the_next_round_is_right(policy, step):
    if policy.get("protocol") == "verifiable" and step in ("sign", "release"):
        step = "upload"  # its members have nothing left to do by then
    sim, updates = Simulation(10, **policy), normal_updates(10)
    for _ in range(2):
        with pytest.raises(
            RoundFailed, match=r"member-1 .*member-3 .*member-5 .*member-8"
        ) as caught:
            sim.round(updates, drop=dict.fromkeys([1, 3, 5, 8], step))
        assert len(caught.value.missing) == 4
        result = sim.round(updates)
        assert not result.excluded
        assert_exact(result, updates)


def test_a_failed_round_leaves_the_model_as_it_was(policy):
    sim, models = Simulation(4, rounds=2, **policy), []
    too_many = {0: "upload", 1: "upload"}
    for summary, _ in sim.train([Walker([5.0])] * 4, drop=lambda n: too_many if n == 3 else {}):
        models.append((summary.failure is not None, round(float(sim.trained().model["w"][0]), 3)))
    assert models == [(False, 1), (False, 3), (True, 3), (False, 4), (False, 4)]


def test_a_member_that_never_answers_is_named(policy):
    liar, updates = Liar(5, **policy), normal_updates(5)
    liar.on_request = dict.fromkeys((Upload, Submit), only("member-2", lambda _: None))
    result = liar.sim.round(updates)
    assert result.excluded == {2: 'withheld at step "upload"'}
    assert_exact(result, updates)


def test_a_simulation_holds_no_upload_once_it_is_summed(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._Pool())  # or earlier tests' arrays would serve
    updates = [np.ones(2_000_000, np.float32)] * 12
    simulation = Simulation(12)
    tracemalloc.start()
    try:
        simulation.round(updates)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * updates[0].nbytes


def test_a_party_with_a_stale_file_is_told_that_the_fingerprints_differ(policy):
    sim = Simulation(5, **policy)
    parties, run = list(sim.federation.parties.values()), sim.federation.run
    stale = Federation(parties, run=run, rounds=9, **policy)
    member = Member(stale, sim.members[1].identity, Walker([0.0]))
    sim._local.parties["member-1"] = member
    assert "the fingerprints differ" in sim.round(normal_updates(5)).excluded[1]
    assert "the fingerprints differ" in str(member.refusal)


def test_a_marker_in_an_update_weight_or_metric_never_reaches_the_server(policy):
    marker = 1.2345678806304932

    class Marked(Walker):
        def train(self, model, facts, progress):
            update = {"w": np.full(64, marker, np.float32), "steps": np.array(987_654)}
            return Contribution(update, marker, self.evaluate(model, facts))

        def evaluate(self, model, facts):
            return {"distance": marker}

    liar = Liar(4, rounds=2, **policy)
    others = [Walker(target) for target in normal_updates(3, 64)]
    outcomes = [outcome for _, outcome in liar.sim.train([Marked(np.zeros(64)), *others])]
    assert [len(outcome.included) for outcome in outcomes] == [4] * 4
    transcript = liar.transcript()
    for kind in ("<f4", ">f4", "<f8", ">f8"):
        assert np.array([marker], kind).tobytes()[:8] * (2 if "4" in kind else 1) not in transcript
    assert b"1.234567" not in transcript
    # In fixed point the marker would show as a run of equal words.
    for _, reply in liar.replies:
        if (bulk := getattr(reply, "bulk", None)) and len(bulk) > 256:
            assert len(np.unique(bulk.array(np.uint32, 0, 64))) > 60


@pytest.mark.parametrize("max_value", [0, 1, 1000, 2**31, 2**60])
def test_secure_sum_is_exact_up_to_its_bound(policy, max_value):
    rng = np.random.default_rng(0)
    values = [rng.integers(-max_value, max_value, 9, endpoint=True) for _ in range(7)]
    for row in values:
        row[:2] = max_value, -max_value
    total = secure_sum(values, max_value, **policy)
    assert total.dtype == np.int64
    assert total.tolist() == np.sum(values, axis=0).tolist()


def test_secure_sum_refuses_what_it_cannot_add_exactly():
    for values, max_value, cause in [
        ([[1]] * 4, 2**61, "could overflow"),
        ([[1]] * 4, 2**70, "could overflow"),
        ([[1], [1], [11], [1]], 10, "member 2: the array has a value past max_value"),
        ([[1], [1], [-11], [1]], 10, "member 2: the array has a value past max_value"),
        ([[1.5]] * 4, 10, "takes integers"),
        ([[1]] * 4, -1, "not negative"),
    ]:
        with pytest.raises(InputError, match=cause):
            secure_sum(values, max_value)


def test_misuse_of_the_simulation_names_its_cause():
    sim, updates = Simulation(3), normal_updates(3)
    nested = [np.zeros(1)]
    for _ in range(9):
        nested = [nested]
    for arguments, cause in [
        ({"updates": updates[:2]}, "2 updates for 3 members"),
        ({"updates": dict(enumerate(updates))}, "as a list"),
        ({"updates": ["a", "b", "c"]}, "cannot be summed"),
        ({"updates": [nested] * 3}, "nested past the limit"),
        ({"updates": [[np.zeros(0)] * 20_001] * 3}, "limit of 20000 tensors"),
        ({"updates": updates, "base": np.zeros(3, np.float32)}, "base differs"),
        ({"updates": updates, "base": updates[0] * np.nan}, "base holds NaN"),
        ({"updates": updates, "drop": {3: "keys"}}, "drop names member 3"),
        ({"updates": updates, "drop": {1: "lunch"}}, "not a step"),
    ]:
        with pytest.raises(InputError, match=cause):
            sim.round(**arguments)
    assert_exact(sim.round(updates), updates)
