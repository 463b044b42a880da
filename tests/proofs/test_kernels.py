"""The field kernels agree with Python integers, in NumPy and compiled."""

import numpy as np
import pytest

from veilsum.crypto.field import PRIME
from veilsum.proofs import kernels

EDGES = [0, 1, 2, (1 << 32) - 1, 1 << 32, 1 << 60, PRIME // 2, PRIME - 2, PRIME - 1]


@pytest.fixture(autouse=True, params=["numpy", "compiled"])
def engine(request, monkeypatch):
    monkeypatch.setattr(kernels, "_compiles", lambda _: request.param == "compiled")


def elements(kind, shape, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "largest":
        return np.full(shape, PRIME - 1, np.uint64)
    if kind == "edges":
        return rng.choice(np.array(EDGES, np.uint64), shape)
    return rng.integers(0, PRIME, shape, np.uint64)


KINDS = pytest.mark.parametrize("kind", ["uniform", "edges", "largest"])


@KINDS
@pytest.mark.parametrize("count", [1, 7, 32768])
def test_products_and_dots(kind, count):
    left, right = elements(kind, count), elements(kind, count, seed=1)
    exact = left.astype(object) * right.astype(object)
    assert kernels.multiply(left, right).tolist() == (exact % PRIME).tolist()
    assert kernels.dot(left, right) == exact.sum() % PRIME


@KINDS
@pytest.mark.parametrize("shape", [(1, 1), (1001, 2), (512, 64)])
def test_dots_of_rows(kind, shape):
    vectors, weights = elements(kind, shape), elements(kind, shape[1], seed=1)
    exact = vectors.astype(object) @ weights.astype(object)
    assert kernels.dots(vectors, weights).tolist() == (exact % PRIME).tolist()


@KINDS
@pytest.mark.parametrize("factor", [0, 1, -1, PRIME // 3])
def test_add_multiple(kind, factor):
    total, values = elements(kind, 1001), elements(kind, 1001, seed=1)
    total[0] = values[0] = PRIME  # a keystream may hold it
    exact = total.astype(object) + factor * values.astype(object)
    kernels.add_multiple(total, values, factor)
    assert total.tolist() == (exact % PRIME).tolist()


def test_signed_words():
    grids = np.meshgrid([*EDGES, PRIME], [0, 1, -1, 2, -2, 2**31 - 1, -(2**31)])
    elements, words = (grid.ravel() for grid in grids)
    assert kernels.from_words(words.astype(np.int32)).tolist() == (words % PRIME).tolist()
    total = elements.astype(np.uint64)
    kernels.add_words(total, words.astype(np.int32))
    assert total.tolist() == ((elements + words) % PRIME).tolist()


def test_the_pad_comes_off_also_where_the_sum_wraps_around_the_field():
    pads = [0, 1, 5, 2**31, 2**32 - 1, 2**40, PRIME - 2**31, PRIME - 5, PRIME - 1]
    values = [0, 1, -1, 4, 5, -5, -6, 2**31 - 2, 1 - 2**31]
    pad, words = (grid.ravel() for grid in np.meshgrid(pads, values))
    out = np.empty(len(words), np.int32)
    kernels.unpad(out, ((pad + words) % PRIME).astype(np.int32), pad.astype(np.uint64))
    assert out.tolist() == words.tolist()


@KINDS
@pytest.mark.parametrize("strands", kernels.STRANDS)
def test_subset_sums(kind, strands):
    values = elements(kind, (3000, strands))
    picks = np.random.default_rng(2).integers(0, 256, (3000, kernels.LANES), np.uint8)
    sums = kernels.SubsetSums(strands)
    for part in (slice(0, 1), slice(1, 3000)):
        sums.add(values[part].ravel(), picks[part])
    subsets = np.unpackbits(picks, axis=1, bitorder="little")
    exact = subsets.T.astype(object) @ values.astype(object)
    assert sums.totals().tolist() == (exact % PRIME).tolist()


def test_subset_sums_refuse_a_width_that_has_no_loop():
    with pytest.raises(ValueError, match="3 strands"):
        kernels.SubsetSums(3)
