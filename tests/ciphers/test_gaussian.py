import itertools

import numpy as np
import pytest
from scipy import stats

from veilsum.ciphers import gaussian, kernel
from veilsum.ciphers.ring import Ring

SUPPORT = np.arange(-gaussian.LARGEST, gaussian.LARGEST + 1)
IDEAL = np.exp(-(SUPPORT**2) / (2 * 6.4**2)) / (6.4 * np.sqrt(2 * np.pi))


@pytest.fixture(params=["numpy", "compiled"])
def sample(request):
    if request.param == "numpy":
        return gaussian.sample
    return kernel.CompiledSteps(Ring(12289), 8).errors


@pytest.fixture
def seeded(monkeypatch):
    keys = (index.to_bytes(32, "little") for index in itertools.count())
    for module in (gaussian, kernel):
        monkeypatch.setattr(module, "fresh_key", lambda: next(keys))


def test_thresholds_are_the_discrete_gaussian_to_64_bits():
    edges = [0, *gaussian.thresholds().tolist(), 2**64]
    mass = np.array([(high - low) / 2**64 for low, high in itertools.pairwise(edges)])
    np.testing.assert_allclose(mass, IDEAL, rtol=1e-13, atol=2**-63)
    assert mass.min() > 0
    assert np.array_equal(mass, mass[::-1])
    assert np.sqrt(mass @ SUPPORT**2) == pytest.approx(6.4, abs=1e-12)


def test_samples_follow_it_into_the_tails(seeded, sample):
    samples = sample(20_000_000)
    # Values past 27 have less mass than one cell of the 16-bit table.
    counts = np.bincount(samples.clip(-31, 31) + 31)
    expected = np.bincount(SUPPORT.clip(-31, 31) + 31, IDEAL) * len(samples)
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    assert np.abs(samples).max() <= gaussian.LARGEST


def test_kernel_reads_all_64_bits_at_each_threshold():
    edges = gaussian.thresholds()
    for uniform, first in ((edges - 1, -gaussian.LARGEST), (edges, 1 - gaussian.LARGEST)):
        random, out = uniform.astype(">u8").view(">u2").astype(np.uint16), np.zeros(200, np.int16)
        assert kernel._sample(random, gaussian.by_top_bits(), edges, out) == len(edges)
        assert out[: len(edges)].tolist() == list(range(first, first + len(edges)))


def test_kernel_draws_again_when_its_random_words_run_out(monkeypatch):
    monkeypatch.setattr(gaussian, "by_top_bits", lambda: np.full(1 << 16, 127, np.int8))
    samples = kernel.CompiledSteps(Ring(12289), 8).errors(100_000)
    assert samples[-30_000:].std() == pytest.approx(6.4, abs=0.2)


def test_neighbours_are_uncorrelated(seeded, sample):
    samples = sample(1_000_000).astype(float)
    for lag in (1, 2, 32, 2048, 1 << 17):
        assert abs(np.corrcoef(samples[lag:], samples[:-lag])[0, 1]) < 0.005


def test_every_call_is_fresh(sample):
    assert not np.array_equal(sample(100), sample(100))


@pytest.mark.parametrize(("terms", "count"), [(2, 1), (10, 10**6), (100, 10**5), (1000, 10**8)])
def test_sum_bound_holds_for_the_exact_distribution_and_is_close(terms, count):
    mass = np.ones(1)
    for _ in range(terms):
        mass = np.convolve(mass, IDEAL)
    magnitudes = np.abs(np.arange(len(mass)) - len(mass) // 2)
    bound = gaussian.sum_bound(terms, count, 40)
    assert count * mass[magnitudes > bound].sum() < 2**-40
    assert count * mass[magnitudes > 0.9 * bound].sum() > 2**-40
