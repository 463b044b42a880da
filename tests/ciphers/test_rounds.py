"""Whole rounds under each cipher."""

import numpy as np
import pytest
from support.toy import assert_exact, normal_updates

from veilsum import Simulation, VeilsumError, secure_mean, secure_sum
from veilsum.ciphers.curve import MAX_WORDS

CASES = [("lattice", 300), ("lattice", 70_000), ("curve", 60)]


@pytest.mark.parametrize("protocol", ["masking", "multikey"])
@pytest.mark.parametrize(("cipher", "size"), CASES)
@pytest.mark.parametrize("step", ["keys", "shares", "upload", "sign", "release"])
def test_mean_with_a_dropout_and_after_it(protocol, cipher, size, step):
    simulation = Simulation(5, protocol=protocol, cipher=cipher)
    for seed, drop in enumerate([{2: step}, None]):
        updates = normal_updates(5, size, seed=seed)
        result = simulation.round(updates, drop=drop)
        assert (2 in result.included) == (drop is None or step in ("sign", "release"))
        assert_exact(result, updates)


@pytest.mark.parametrize(("cipher", "size"), CASES)
def test_an_update_that_outgrows_the_scale_is_not_lost(cipher, size):
    simulation = Simulation(4, protocol="multikey", cipher=cipher)
    updates = normal_updates(4, size)
    simulation.round(updates)
    updates[1] = 1000 * updates[1]
    result = simulation.round(updates)
    assert len(result.included) == 4
    assert_exact(result, updates)


@pytest.mark.parametrize("cipher", ["lattice", "curve"])
def test_exact_sum_over_several_limbs(cipher):
    values = np.random.default_rng(0).integers(-(2**50), 2**50, (3, 20))
    found = secure_sum(list(values), 2**50, protocol="multikey", cipher=cipher)
    assert np.array_equal(found, values.sum(axis=0))


def test_a_large_cohort_gets_the_lattice_by_default():
    updates = normal_updates(70, 1_000_000)
    result = Simulation(70).round(updates, drop=dict.fromkeys(range(21), "upload"))
    assert_exact(result, updates)
    assert len(result.included) == 49
    assert result.cost.upload_bytes > 5 * 1_000_000


def test_a_model_too_large_for_the_curve_is_refused_with_the_limit():
    with pytest.raises(VeilsumError, match="1,048,576"):
        secure_mean(normal_updates(3, MAX_WORDS + 1), cipher="curve")
