"""The sketch, the secure multiplication and the secure comparison, each on its own."""

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.screening import plain_distance

from veilsum.crypto import curve
from veilsum.errors import MalformedMessage
from veilsum.protocols.screening import combination, comparison, product
from veilsum.protocols.screening.sketch import FARTHEST, MAX_NORM, Sketch, score, sketch

SEED = bytes(32)
ORDER_TWO = (2**255 - 20).to_bytes(32, "little")
OFF_CURVE = (2).to_bytes(32, "little")


def length(sketched):
    return np.sqrt(sketched.square) * 2.0**sketched.exponent


@pytest.mark.parametrize(
    "vector",
    [
        np.random.default_rng(0).normal(size=100_000),
        np.ones(100_000),
        np.tile(np.eye(512)[0], 200),
    ],
    ids=["noise", "constant", "one heavy column"],
)
def test_sketch_keeps_length(vector):
    sketched = sketch(SEED, 1, [vector], None)
    assert len(sketched.values) == 512
    assert length(sketched) == pytest.approx(np.linalg.norm(vector), rel=0.12)


@pytest.mark.parametrize(
    "places",
    [np.arange(100_000), np.arange(64) << 15, np.arange(4096) << 9],
    ids=["all", "one in each chunk", "one in each 512"],
)
def test_sketch_is_unbiased_and_moves_a_square_by_six_per_cent(places):
    vector = np.zeros(places[-1] + 1, np.float32)
    vector[places] = 1
    ratios = [length(sketch(SEED, r, [vector], None)) ** 2 / len(places) for r in range(100)]
    assert np.mean(ratios) == pytest.approx(1, abs=0.02)
    assert np.std(ratios) < 0.075


def test_small_model_is_not_projected():
    tensors = [np.array([3.0, -1.0]), np.array([]), np.array([0.5])]
    sketched = sketch(SEED, 1, tensors, [np.ones(2), np.array([]), np.zeros(1)])
    assert [value * 2.0**sketched.exponent for value in sketched.values] == [2, -2, 0.5]


def test_sketch_ignores_how_values_are_cut_into_tensors():
    random = np.random.default_rng(1)
    weights, origin = random.normal(size=(2, 98_304))
    cuts = np.sort(random.integers(0, len(weights), 1999))
    pieces = sketch(SEED, 1, np.split(weights, cuts), np.split(origin, cuts))
    assert pieces == sketch(SEED, 1, [weights - origin], None)


def test_each_round_and_federation_has_its_own_sketch():
    vector = [np.arange(1000.0)]
    assert len({sketch(s, r, vector, None) for s in (SEED, b"1" * 32) for r in (1, 2)}) == 4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_narrow_floats_are_subtracted_in_full_precision(dtype):
    weights, origin = np.full(600, 60_000, dtype), np.linspace(-60_000, 1, 600).astype(dtype)
    exact = weights.astype(np.float64) - origin.astype(np.float64)
    assert sketch(SEED, 1, [weights], [origin]) == sketch(SEED, 1, [exact], None)


def test_sketch_makes_no_copy_of_the_model():
    weights = np.ones(4_000_000, np.float32)
    tracemalloc.start()
    sketch(SEED, 1, [weights], [weights])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 10


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e306, 1e306), max_size=20))
def test_sketch_fills_its_range_and_never_passes_it(values):
    sketched = sketch(SEED, 1, [np.array(values)], None)
    assert sketched.square <= MAX_NORM**2
    assert (sketched.square > 1000**2) == any(values)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(-1000, 1000), min_size=3, max_size=3), min_size=3, max_size=3),
    st.lists(st.integers(-20, 20), min_size=2, max_size=2),
    st.integers(-1060, 990),
)
def test_scores_are_in_the_order_of_distances(vectors, offsets, exponent):
    reference = Sketch(tuple(vectors[2]), exponent)
    pair = [Sketch(tuple(v), exponent + o) for v, o in zip(vectors, offsets, strict=False)]
    scores = [
        score(own.square, own.exponent, int(np.dot(own.values, reference.values)), exponent)
        for own in pair
    ]
    one, other = (plain_distance(own, reference) for own in pair)
    assert all(0 <= value < FARTHEST for value in scores)
    assert (scores[0] < scores[1], scores[0] > scores[1]) == (one < other, one > other)


def secure_product(own, reference):
    key = product.ReferenceKey()
    random_half, kept_half = product.multiply(own, key.encrypt(Sketch(reference, 0)))
    return product.decrypt(key.public, random_half, kept_half, key.open(random_half))


@pytest.mark.parametrize(
    ("own", "reference"),
    [
        ((), ()),
        ((0, 0), (5, -7)),
        ((2048, -2048, 31, 32, -32, -33, 1), (0, 1, 2, 3, 4, 5, 2048)),
        ((2048, 240), (2048, 205)),
        ((2048, 240), (-2048, -205)),
    ],
)
def test_member_learns_the_inner_product(own, reference):
    assert secure_product(own, reference) == np.dot(own, reference)


def extreme_sketches(size):
    """As many of one value as a sketch can hold; and staircases, which no split makes cheap."""
    shapes = [[value] * size for value in (0, 1, 31, 32, 33, 96, 200, MAX_NORM)]
    shapes += [[*range(top, 0, -1), *[0] * size][:size] for top in (150, 228, 232, 300)]
    shapes += [[1400, *range(180, 0, -1), *[0] * size][:size]]
    for shape, sign in itertools.product(shapes, (1, -1)):
        fits = np.cumsum(np.square(shape)) <= MAX_NORM**2
        yield tuple((sign * np.where(fits, shape, 0))[::-1].tolist())


@pytest.mark.parametrize("size", [1, 100, 300, 512])
def test_sketches_with_the_most_and_the_largest_digits(size):
    logarithms = [curve.random_scalar() for _ in range(size)]
    points = list(map(curve.times_base, logarithms))
    for values in extreme_sketches(size):
        expected = sum(value * x for value, x in zip(values, logarithms, strict=True))
        assert combination.combine(values, points) == curve.times_base(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_logarithm_has_no_gap_at_a_stride_and_stops_at_the_end(sign):
    reach = 1 << product.TABLE_BITS - 1
    for value in (reach - 1, reach, reach + 1, 2 * reach, product.MAX_PRODUCT):
        assert secure_product((sign,), (value,)) == sign * value
    assert secure_product((sign,), (product.MAX_PRODUCT + 1,)) is None


def test_random_half_is_blinded():
    encrypted = product.ReferenceKey().encrypt(Sketch((1, 2), 0))
    halves = {product.multiply((0, 0), encrypted)[0] for _ in range(2)}
    assert len(halves - {curve.IDENTITY}) == 2


def test_equal_reference_values_have_unrelated_ciphertexts():
    encrypted = product.ReferenceKey().encrypt(Sketch((0, 0, 0), 0))
    assert len({point for pair in encrypted.ciphertexts for point in pair}) == 6


def test_small_order_part_of_a_ciphertext_carries_no_bit_back():
    encrypted = product.ReferenceKey().encrypt(Sketch((1,), 0))
    ((random_half, hidden),) = encrypted.ciphertexts
    marked = replace(encrypted, ciphertexts=((curve.add(random_half, ORDER_TWO), hidden),))
    returned = product.multiply((1,), marked)[0]
    assert curve.times(1, returned) == returned  # which refuses any other point


@pytest.mark.parametrize("value", [0, 1, 64])
def test_bad_point_is_refused_whatever_it_is_multiplied_by(value):
    encrypted = product.ReferenceKey().encrypt(Sketch((1,), 0))
    with pytest.raises(MalformedMessage):
        product.multiply((value,), replace(encrypted, ciphertexts=((OFF_CURVE, OFF_CURVE),)))


@pytest.fixture
def additions(monkeypatch):
    secure_product((), ())  # which builds the table
    calls = []
    for name in ("add", "subtract"):
        real = getattr(curve, name)
        monkeypatch.setattr(curve, name, lambda *p, real=real: calls.append(1) or real(*p))
    return calls


@pytest.mark.parametrize("size", [2, 100, 512])
def test_curve_work_does_not_depend_on_the_values(additions, size):
    counts = set()
    for own in extreme_sketches(size):
        additions.clear()
        secure_product(own, (3,) * (size - 1) + (2000,))
        counts.add(len(additions))
    assert len(counts) == 1


def test_a_refusal_takes_the_same_work_whatever_the_bad_points_value(additions):
    values, counts = (1500, 0, -700, 3, 90), set()
    for bad in range(len(values)):
        points = [OFF_CURVE if place == bad else curve.IDENTITY for place in range(len(values))]
        additions.clear()
        with pytest.raises(MalformedMessage):
            combination.combine(values, points)
        counts.add(len(additions))
    assert len(counts) == 1


def test_the_random_halves_recur_but_the_same_reference_encrypts_afresh():
    one, other = (product.ReferenceKey().encrypt(Sketch((5, 5), 0)) for _ in range(2))
    assert [half for half, _ in one.ciphertexts] == [half for half, _ in other.ciphertexts]
    assert len({hidden for _, hidden in (*one.ciphertexts, *other.ciphertexts)}) == 4


def hashes(prefix_set):
    return [prefix_set[start : start + 8] for start in range(0, len(prefix_set), 8)]


def test_sets_meet_in_one_hash_exactly_when_the_first_is_larger():
    edges = [0, 1, 2, 3, 2**32, 2**63 - 1, 2**63, 2**63 + 1, FARTHEST - 1, FARTHEST]
    for a, b in itertools.product(edges, repeat=2):
        first = comparison.Prefixes(a).hashed(SEED, first=True)
        second = comparison.Prefixes(b).hashed(SEED, first=False)
        assert comparison.meet(first, second) == (a > b)
        assert len(set(hashes(first)) & set(hashes(second))) == (a > b)


@pytest.mark.parametrize("value", [0, 12345, FARTHEST])
@pytest.mark.parametrize("first", [True, False])
def test_set_shows_neither_the_count_nor_the_places_of_bits(value, first):
    members = hashes(comparison.Prefixes(value).hashed(SEED, first=first))
    assert members == sorted(set(members))
    assert len(members) == 64
    assert not set(members) & set(hashes(comparison.Prefixes(value).hashed(b"1" * 32, first=first)))
