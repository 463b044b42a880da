import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from veilsum.privacy import gaussian
from veilsum.privacy.calibration import NoisePlan

# The sampler takes no seed, so each test is sized to fail by chance once in 10^9 runs.
FLUKE = 1e-9


def plan(sigma, cut=None):
    return NoisePlan(1.0, 1, sigma, cut or min(2**31 - 1, math.ceil(13 * sigma)), 1.0, 0.0)


def draw(count, sigma, cut=None):
    words = np.zeros(count, np.int32)
    gaussian.add_noise(words, plan(sigma, cut))
    return words


def fit(samples, sigma, cut=None):
    """The p-value of the samples against the discrete Gaussian, value by value."""
    cut = plan(sigma, cut).cut
    chances = np.exp(-0.5 * (np.arange(-cut, cut + 1) / sigma) ** 2)
    expected = chances / chances.sum() * len(samples)
    seen = np.bincount(samples + cut, minlength=len(expected))
    common = np.flatnonzero(expected > 50)
    starts = [0, *common[1:]]
    return stats.chisquare(np.add.reduceat(seen, starts), np.add.reduceat(expected, starts)).pvalue


@pytest.mark.parametrize("sigma", [0.5, 0.75, 1.0, 3.3, 63.9, 64.0, 200.7, 3000.0])
def test_each_value_has_its_probability(sigma):
    assert fit(draw(4_000_000, sigma), sigma) > FLUKE


@pytest.mark.parametrize("sigma", [1e5, 2.0**22 + 0.5, 2.0**27.9])
def test_wide_noise_is_gaussian_down_to_its_lowest_bits(sigma):
    samples = draw(2_000_000, sigma)
    edges = stats.norm.ppf(np.linspace(0, 1, 1001)) * sigma
    assert stats.chisquare(np.histogram(samples, edges)[0]).pvalue > FLUKE
    assert stats.chisquare(np.bincount(samples & 1023)).pvalue > FLUKE
    assert samples.std() == pytest.approx(sigma, rel=0.004)


def test_noise_slopes_within_a_stair():
    sigma, width = 8192.0, 256
    samples = draw(16_000_000, sigma)
    outer = samples[abs(samples) > sigma]
    inward = np.where(outer > 0, outer % width < width / 2, outer % width >= width / 2).mean()
    assert inward == pytest.approx(0.5 + 1.525 * width / sigma / 8, abs=0.0016)


def test_the_far_tail_has_its_probability(monkeypatch):
    """The stairs end early here, so that enough draws past them are kept to be counted."""
    monkeypatch.setattr(gaussian, "_SIGMAS_WITH_STAIRS", 4.9)
    staircase = gaussian._Staircase(10.0, 130)
    count = 150_000
    slots = np.full(count, gaussian._FAR_SLOT)
    coins = np.random.default_rng(0).integers(1 << 32, size=count)
    values, kept = staircase._judge(np.zeros(count, np.int64), slots, coins)
    far = np.concatenate([np.arange(-130, -49), np.arange(49, 131)])
    assert set(values[kept]) <= set(far)
    # A kept value must come `scale * f(x)` times per draw of a slot, as on the stairs.
    expected = count * staircase._scale * np.exp(-0.5 * (far / 10) ** 2)
    seen = np.array([(values[kept] == value).sum() for value in far])
    assert expected.sum() > 5000
    assert (abs(seen - expected) < 6.5 * np.sqrt(expected) + 5).all()


@pytest.mark.parametrize(("sigma", "cut"), [(3.0, 4), (1000.0, 1500)])
def test_nothing_passes_the_cut(sigma, cut):
    samples = draw(1_000_000, sigma, cut)
    assert abs(samples).max() == cut
    assert fit(samples, sigma, cut) > FLUKE


@pytest.mark.parametrize("floor", [0, 3])
def test_a_verdict_too_close_for_the_coin_is_settled_exactly(floor):
    bar = ((1 + 3 * floor) * math.exp(-1) - floor) * 2**32
    terms = Fraction(1 + 3 * floor), Fraction(1), Fraction(floor)
    verdicts = [gaussian._falls_below(int(bar), *terms) for _ in range(3000)]
    assert stats.binomtest(sum(verdicts), len(verdicts), bar % 1).pvalue > FLUKE
    assert gaussian._falls_below(int(bar) - 1, *terms)
    assert not gaussian._falls_below(int(bar) + 1, *terms)


@pytest.mark.parametrize(("sigma", "value"), [(1.0, 4), (1000.0, 1003)])
def test_close_verdicts_are_not_left_to_floating_point(sigma, value):
    staircase, count = gaussian._Staircase(sigma, 13_000), 3000
    slot = np.flatnonzero(staircase._first == value - value % staircase._width)[-1]
    curve = staircase._scale * staircase._width * math.exp(-((value / sigma) ** 2) / 2)
    bar = (curve - staircase._under[slot]) / staircase._crossed[slot] * 2**32
    _, kept = staircase._judge(*(np.full(count, x) for x in (value, slot, int(bar))))
    assert 0.05 < bar % 1 < 0.95
    assert stats.binomtest(int(kept.sum()), count, bar % 1).pvalue > FLUKE


@pytest.mark.parametrize(
    ("sigma", "cut"), [(0.75, 10), (63.9, 830), (1000.0, 1500), (3e4, 390_000)]
)
def test_the_curve_lies_over_a_stairs_sure_slots_and_under_its_last(sigma, cut):
    staircase = gaussian._Staircase(sigma, cut)
    width, edge = staircase._width, staircase._edge
    real = np.flatnonzero(staircase._under < gaussian._SLOTS)[:-1]
    stairs = (staircase._first[real] + edge) // width
    sure = np.bincount(stairs[: staircase._sure_slots], minlength=2 * edge // width)
    assert np.array_equal(staircase._under[real], sure[stairs])
    assert np.array_equal(staircase._crossed[real], (np.bincount(stairs) - sure)[stairs])
    values = np.arange(-edge, edge).reshape(-1, width)
    curve = staircase._scale * width * np.exp(-0.5 * (values / sigma) ** 2) * (abs(values) <= cut)
    assert (sure <= curve.min(axis=1)).all()
    assert (curve.max(axis=1) < np.bincount(stairs)).all()


@pytest.mark.parametrize("places", [[], [0], [5], [0, 4], [1, 2, 3, 5], list(range(6))])
def test_rejected_draws_go_and_each_other_stays_once(places):
    left = gaussian._without(np.arange(6), np.array(places, int))
    assert sorted(left) == sorted(set(range(6)) - set(places))


def test_noise_is_fresh_in_every_call_and_chunk():
    first, second = draw(1 << 21, 1e6), draw(1 << 21, 1e6)
    assert (first == second).mean() < 1e-4
    pairs = first.view(np.int64)
    assert len(np.unique(pairs)) > len(pairs) - 10
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.005


@pytest.mark.parametrize("count", [0, 1, 2, 7, 32_768, 262_145])
def test_noise_is_added_in_place_to_every_word_and_no_other(count):
    words = np.full(count + 2, 2**30, np.int32)
    gaussian.add_noise(words[1:-1], plan(2.0**26))
    assert words[0] == words[-1] == 2**30
    assert (words[1:-1] > 0).all()
    assert (words[1:-1] == 2**30).sum() <= count // 100_000 + (count > 7)
