import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.toy import assert_exact, normal_updates, plain_mean

from veilsum import RoundFailed, Simulation, secure_mean
from veilsum.encoding import blocks, numbers
from veilsum.encoding.encoder import encode
from veilsum.encoding.job import Job
from veilsum.encoding.plan import plan_sum
from veilsum.encoding.ring import Ring
from veilsum.encoding.scale import Scale
from veilsum.encoding.survey import exponents_of
from veilsum.encoding.sweep import Update
from veilsum.encoding.tensors import flatten
from veilsum.federation.policy import Policy
from veilsum.simulation.dropouts import STEPS

DTYPES = [
    np.float16,
    ml_dtypes.bfloat16,
    np.float32,
    np.float64,
    np.int16,
    np.uint8,
    np.int64,
    bool,
]
SHAPES = [(), (0,), (1,), (5,), (2, 3), (3, 0, 2), (blocks.BLOCK_VALUES + 3,)]
POLICIES = [{}, {"reveal": "final"}, {"cipher": "lattice"}, {"bits": 12}, {"bits": 21}]


def draw(rng, shape, dtype, scale):
    if dtype in (np.int16, np.uint8, np.int64, bool):
        return rng.integers(0, {bool: 2, np.int64: 2**40}.get(dtype, 200), shape).astype(dtype)
    scale = np.clip(scale, 1e-4, 1e3) if dtype == np.float16 else scale
    return np.asarray(scale * rng.normal(size=shape)).astype(dtype)


@settings(max_examples=60)
@given(
    layout=st.lists(st.tuples(st.sampled_from(SHAPES), st.sampled_from(DTYPES)), max_size=5),
    weights=st.lists(st.floats(1e-6, 1e9), min_size=4, max_size=9),
    scales=st.lists(st.floats(-20, 20), min_size=2, max_size=3),
    steps=st.lists(st.sampled_from(STEPS[:3]), max_size=2),
    policy=st.sampled_from(POLICIES),
    with_base=st.booleans(),
)
def test_any_layout_weights_and_dropouts_give_the_plain_mean(
    layout, weights, scales, steps, policy, with_base
):
    rng, count = np.random.default_rng(0), len(weights)
    sim = Simulation(count, **policy)
    spare = count - sim.federation.policy.fewest_present
    for scale in scales:
        *updates, base = (
            [draw(rng, shape, dtype, 10**scale) for shape, dtype in layout]
            for _ in range(count + 1)
        )
        drop = dict(zip(rng.permutation(count)[:spare].tolist(), steps, strict=False))
        result = sim.round(updates, weights, base if with_base else None, drop)
        assert sorted(result.excluded) == sorted(drop)
        for index, (shape, dtype) in enumerate(layout):
            mean, tensors = result.mean[index], [update[index] for update in updates]
            assert (mean.shape, mean.dtype) == (shape, dtype)
            error = mean.astype(np.float64) - plain_mean(tensors, result.included, weights)
            assert np.abs(error).max(initial=0) <= result.error_bound[index]


@pytest.mark.parametrize(("members", "allowed"), [(10, 1e-6), (100, 1e-5)])
def test_relative_error_needs_no_tuning(members, allowed):
    rng = np.random.default_rng(members)
    sizes = [(1e-30, np.float32), (1e-5, np.float32), (1, np.float32), (1e30, np.float32)]
    sizes += [(1e-300, np.float64), (1e290, np.float64)]
    updates = [[draw(rng, 3000, dtype, size) for size, dtype in sizes] for _ in range(members)]
    for weights in ([1e6] + [1] * (members - 1), rng.uniform(1, 250_000, members)):
        for index, mean in enumerate(secure_mean(updates, weights)):
            size = sizes[index][0]
            expected = plain_mean([update[index] for update in updates], None, weights) / size
            error = np.linalg.norm(mean.astype(np.float64) / size - expected)
            assert error <= allowed * np.linalg.norm(expected)


@pytest.mark.parametrize("weight", [1.0, 0.25, 3.0])
@pytest.mark.parametrize("size", [1e-44, 1e-30, 1.0, 1e37])
def test_float32_encodes_to_the_same_words_with_and_without_a_base_of_zeros(weight, size):
    [values] = normal_updates(1, 70_000, scale=size)
    plan = plan_sum(Policy(10), Job("mean", flatten(values).layout))
    peak = np.abs(values).max(keepdims=True).astype(np.float64)
    scale = Scale.surveyed(plan, tuple(exponents_of(peak, weight)), same_updates=True)
    alone, based = (
        encode(plan, scale, Update([values], base, weight, (), bytes(32))).words
        for base in (None, [np.zeros_like(values)])
    )
    assert np.abs(alone).max() > 2**25
    assert np.array_equal(alone, based)


def test_float64_keeps_its_precision():
    updates = list(np.random.default_rng(0).normal(size=(10, 500)))
    assert np.abs(secure_mean(updates) - plain_mean(updates)).max() < 1e-15


def test_the_extremes_of_each_dtype_come_back():
    for dtype in (np.float16, np.float32, np.float64):
        limits = np.finfo(dtype)
        update = [np.array([value], dtype) for value in (limits.max, limits.min, limits.tiny)]
        for mean, value in zip(secure_mean([update] * 3, [1e18, 1e18, 1e18]), update, strict=True):
            assert np.allclose(mean, value, 1e-7 if dtype != np.float64 else 1e-13, 0)
    whole = np.array([2**63 - 1, -(2**63)])
    assert np.allclose(secure_mean([whole] * 3), whole, 1e-15, 0)


def test_a_base_keeps_the_precision_of_a_small_change():
    base = np.full(50, 1000.0)
    updates = [base + change for change in normal_updates(5, 50, 1e-6)]
    result = Simulation(5, bits=16).round(updates, base=base)
    assert result.error_bound < 1e-8
    assert_exact(result, updates)


def test_a_steady_round_takes_three_exchanges_and_four_bytes_a_parameter():
    sim = Simulation(10)
    for seed in range(3):
        result = sim.round(normal_updates(10, 100_000, seed=seed))
    assert result.cost.exchanges == 3
    assert result.cost.upload_bytes < 4.1 * 100_000
    assert result.cost.member_seconds > 0 < result.cost.server_seconds


@pytest.mark.parametrize("policy", [{}, {"protocol": "multikey"}, {"reveal": "never"}])
def test_a_miss_gets_a_second_try_and_the_full_accuracy(policy):
    sim, sums = Simulation(5, **policy), []
    for scale in (1, 1.5, 100, 100, 1, 1e-12, 1e20, 0, 1e20):
        updates = normal_updates(5, 500, scale)
        result = sim.round(updates)
        sums.append(result.cost.exchanges // (4 if policy else 3))
        assert result.error_bound <= 1e-6 * (scale or 1e20)
        assert_exact(result, updates)
    assert sums[1:] == [1, 2, 1, 2, 3, 3, 1, 1]


def test_a_frozen_tensor_costs_no_second_try():
    sim = Simulation(4)
    for _ in range(3):
        result = sim.round([[update, np.zeros(5)] for update in normal_updates(4)])
    assert result.cost.exchanges == 3


def test_a_second_try_without_its_list_fails_by_name_and_keeps_the_new_scale():
    sim, large = Simulation(5), normal_updates(5, scale=100)
    sim.round(normal_updates(5))
    with pytest.raises(RoundFailed, match=r"second try needs every contributor.*member-2"):
        sim.round(large, drop={2: "sign"})
    assert_exact(sim.round(large), large)
    assert sim.server.state.ledger.position == (3, 1)


def test_the_layout_may_change_between_rounds():
    sim = Simulation(3)
    for size, scale in [(5, 1), (9, 1e9), (5, 1e-9)]:
        updates = normal_updates(3, size, scale)
        assert_exact(sim.round(updates), updates)


@pytest.mark.parametrize("policy", [{}, {"max_weight": 4}, {"protocol": "verifiable"}])
def test_clip_norm_scales_parameters_down_and_leaves_buffers_alone(policy):
    def update(w):
        return {"w": np.array(w, np.float32), "bn.running_var": np.array([500.0]), "n": np.array(9)}

    updates = [update([30, 40]), update([0.3, 0]), update([0, -1e30])]
    mean = Simulation(3, clip_norm=1, **policy).round(updates, [1, 2, 1]).mean
    assert np.allclose(mean["w"], [(0.6 + 0.6) / 4, (0.8 - 1) / 4], 0, 1e-5)
    assert np.allclose([mean["bn.running_var"][0], mean["n"]], [500, 9], 1e-9)


def test_with_clip_norm_no_survey_runs_and_its_bounds_are_enforced():
    sim = Simulation(5, clip_norm=10, max_weight=5, buffers=["stats"], buffer_bound=100)
    updates = [{"w": [1.0], "stats": [50.0]} for _ in range(5)]
    updates[1]["stats"] = [101.0]
    assert "'stats' changed by more than buffer_bound" in sim.round(updates).excluded[1]
    assert sim.server.state.ledger.scales is None
    updates[1]["stats"] = [50.0]
    assert "max_weight" in sim.round(updates, [1, 1, 1, 6, 1]).excluded[3]


def test_narrow_rounding_is_unbiased():
    update = np.full(20_000, 0.001, np.float32)
    update[0] = 1
    result = Simulation(5, bits=8).round([update] * 5)
    assert result.error_bound > 0.01
    assert abs(result.mean[1:].mean() - 0.001) < 2e-4


@pytest.mark.parametrize("bits", range(8, 33))
def test_the_ring_packs_to_its_width(bits):
    count, half = 140_001, 1 << bits - 1
    words = np.random.default_rng(bits).integers(-half, half, count).astype(np.int32)
    ring = Ring(count, bits)
    blob = ring.pack(ring.from_signed(words.copy()))
    assert len(blob) <= count * bits / 8 + 8
    assert np.array_equal(ring.read_signed(blob), words)


@given(st.lists(st.floats(-1e18, 1e18), min_size=1, max_size=9))
def test_metrics_add_up_at_any_size(values):
    for code, step in ((numbers.IN_LANE, 2.0**-147), (numbers.IN_WORDS, 2.0**-39)):
        digits = [code.encode([value]) for value in values]
        assert np.abs(digits).max() <= 1 << code.digit_bits
        expected = pytest.approx(math.fsum(values), rel=1e-15, abs=5 * step)
        assert code.decode(np.sum(digits, axis=0)) == [expected]
