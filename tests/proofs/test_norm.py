"""The norm proof: honest vectors pass, each kind of false claim fails, and nothing leaks."""

import math
import subprocess
import sys

import numpy as np
import pytest

from veilsum.crypto import field
from veilsum.crypto.field import PRIME
from veilsum.crypto.hashing import digest
from veilsum.encoding.shape import MAX_PROVED_NORM
from veilsum.errors import Forged, InputError
from veilsum.proofs import kernels, norm
from veilsum.proofs.statement import PROJECTIONS, SPREAD, TILE, Range, Statement

SEED, KEY, QUERY = digest("seed"), digest("key"), digest("query")


def tiles(vector):
    return lambda tile: vector[tile * TILE : (tile + 1) * TILE]


def check(statement, words, *, edit=None, shared=None, seed=SEED, query=QUERY):
    """Prove `words`, and verify against a ciphertext of `shared`, by default the same words."""
    words = np.asarray(words, np.int32)
    masks = field.expand(digest("masks"), len(words))
    ciphertext = field.add(field.from_signed(words if shared is None else shared), masks)
    proof = norm.prove(statement, words, SEED, KEY)
    assert len(proof) == statement.proof_length
    if edit is not None:
        proof_masks = norm._proof_masks(statement, KEY)
        plain = field.subtract(proof, proof_masks).astype(object)
        edit(plain)
        proof = field.add((plain % PRIME).astype(np.uint64), proof_masks)
    answer = norm.answer(statement, tiles(masks), seed, KEY, query)
    assert len(answer) == statement.answer_length
    norm.verify(statement, tiles(ciphertext), seed, proof, query, answer)


def at_bound(length, bound, seed=0):
    """A dense vector whose norm is exactly `bound`."""
    words = np.random.default_rng(seed).normal(size=length)
    words[:12] = 0
    words = np.trunc(words * bound / np.linalg.norm(words)).astype(np.int64)
    for index in range(12):
        words[index] = math.isqrt(bound**2 - int(words @ words))
    assert words @ words == bound**2
    return words


STRANDED = {2: 600_001, 4: 2 * norm.TILES_PER_THREAD * TILE + 3}
LENGTHS = [13, PROJECTIONS, PROJECTIONS + 1, 1000, TILE, TILE + 1, *STRANDED.values()]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("bound", [1000, MAX_PROVED_NORM])
def test_the_exact_bound_passes_and_just_over_it_fails(length, bound):
    words = at_bound(length, bound)
    check(Statement(length, bound), words)
    words[np.flatnonzero(words == 0)[0]] = 1
    with pytest.raises(Forged):
        check(Statement(length, bound), words)


@pytest.mark.parametrize("length", [1, 2, *LENGTHS])
@pytest.mark.parametrize("bound", [1, 2, 3, MAX_PROVED_NORM])
def test_zero_and_single_coordinates_pass(length, bound):
    for value in (0, bound, -bound):
        check(Statement(length, bound), [0] * (length - 1) + [value])


def test_equal_coordinates_pass():
    # Their subset sums are far from zero; only the differences are small.
    check(Statement(4096, MAX_PROVED_NORM), np.full(4096, MAX_PROVED_NORM // 64))


@pytest.mark.parametrize("length", [1, 100, 5000])
@pytest.mark.parametrize("value", [1001, -1001, 2**31 - 1, -(2**31)])
def test_one_huge_coordinate_fails(length, value):
    with pytest.raises(Forged):
        check(Statement(length, 1000), [value] + [0] * (length - 1))


def test_any_words_give_a_proof_that_fails():
    with pytest.raises(Forged):
        check(Statement(3 * TILE, MAX_PROVED_NORM), np.full(3 * TILE, -(2**31)))


@pytest.mark.parametrize(("length", "count"), [(2, 2), (500, 2), (8192, 8192), (1 << 17, 1 << 17)])
def test_squares_that_wrap_to_a_small_sum_fail(length, count):
    words = np.zeros(length, np.int32)
    words[:count] = math.isqrt((PRIME + 1) // count)
    statement = Statement(length, MAX_PROVED_NORM)
    gram, _, _ = norm._prover_sums(statement, words, SEED, norm._blinds(statement, KEY))
    assert sum(gram.diagonal().tolist()) % PRIME == 1
    with pytest.raises(Forged):
        check(statement, words)


def without_projections(monkeypatch):
    monkeypatch.setattr(
        norm._Projector,
        "projections",
        lambda self: np.zeros(self._statement.projections, np.uint64),
    )


@pytest.mark.parametrize(("strands", "strand"), [(2, 0), (2, 1), (4, 0), (4, 1), (4, 2), (4, 3)])
def test_squares_that_wrap_within_one_strand_fail(monkeypatch, strands, strand):
    statement = Statement(STRANDED[strands], MAX_PROVED_NORM)
    assert statement.strands == strands
    words = np.zeros(statement.length, np.int32)
    words[strand::strands][:8192] = 2**24  # each is within the bound, and the squares are p + 1
    with pytest.raises(Forged):
        check(statement, words)
    without_projections(monkeypatch)
    check(statement, words)


@pytest.mark.parametrize("strands", STRANDED)
def test_strands_whose_squares_wrap_only_together_fail(monkeypatch, strands):
    # The projections vouch only that no one strand wraps, so this must fail without their help.
    without_projections(monkeypatch)
    statement = Statement(STRANDED[strands], MAX_PROVED_NORM)
    words = np.zeros(statement.length, np.int32)
    words[:8192] = 2**24
    with pytest.raises(Forged):
        check(statement, words)


@pytest.mark.parametrize("strands", STRANDED)
def test_strands_that_are_each_within_the_bound_fail_together(strands):
    words = np.zeros(STRANDED[strands], np.int32)
    words[:2] = 1000
    with pytest.raises(Forged):
        check(Statement(len(words), 1000), words)


@pytest.mark.parametrize("strands", STRANDED)
def test_the_rows_of_a_strand_hold_the_values_that_are_projected_with_it(strands):
    statement = Statement(STRANDED[strands], 10)
    for strand in range(strands):
        words = np.zeros(statement.length, np.int32)
        words[strand::strands] = 1
        gram, _, projections = norm._prover_sums(
            statement, words, SEED, norm._blinds(statement, KEY)
        )
        only = [k == strand for k in range(strands)]
        assert projections.reshape(PROJECTIONS, strands).any(axis=0).tolist() == only
        assert (statement.row_sets[1:] @ gram.diagonal() > 0).tolist() == only


@pytest.mark.parametrize("others", [(), (10,), (10_000, 10)], ids=["bare", "metrics", "buffers"])
def test_the_proofs_add_little_to_a_long_upload(others):
    for length in range(1_000_000, 2_500_000, 10_000):
        statements = Statement.together([(size, MAX_PROVED_NORM) for size in (length, *others)])
        assert sum(8 * statement.proof_length for statement in statements) < 0.29 * length
    assert statements[0].strands == 4


def test_a_value_that_is_no_bit_cannot_make_up_the_excess():
    statement, words = Statement(200, 1000), at_bound(200, 1001)
    blind = int(norm._blinds(statement, KEY)[statement.columns])
    excess = 1001**2 - 1000**2

    def stretch_first_bit(proof):
        proof[0] += excess
        proof[statement.bit_count] += excess * blind

    with pytest.raises(Forged):
        check(statement, words, edit=stretch_first_bit)


def test_an_understated_gram_matrix_fails():
    statement = Statement(200, 1000)

    def understate(proof):
        proof[2 * statement.bit_count] -= 1001**2 - 1000**2

    with pytest.raises(Forged):
        check(statement, at_bound(200, 1001), edit=understate)


def test_every_element_of_the_proof_counts():
    statement, words = Statement(40, 3), [1, 2] + [0] * 38
    check(statement, words, edit=lambda _: None)
    for index in range(statement.proof_length):
        with pytest.raises(Forged):
            check(statement, words, edit=lambda proof, i=index: np.add.at(proof, i, 1))


@pytest.mark.parametrize("index", [0, TILE - 1, TILE, TILE + 2])
def test_a_proof_holds_for_its_own_vector_only(index):
    words = at_bound(TILE + 3, 1000)
    other = words.copy()
    other[index] += 1
    with pytest.raises(Forged):
        check(Statement(len(words), 2000), words, shared=other)


def test_projections_depend_on_the_seed_and_differ_between_tiles():
    with pytest.raises(Forged):
        check(Statement(1000, 1000), at_bound(1000, 1000), seed=digest("another"))
    statement, words = Statement(2 * TILE, 10), np.zeros(2 * TILE, np.int32)
    words[0], words[TILE] = 1, -1
    *_, projections = norm._prover_sums(statement, words, SEED, norm._blinds(statement, KEY))
    assert projections.any()


def test_what_the_verifier_opens_is_blinded():
    statement, words = Statement(1000, 1000), np.zeros(1000, np.int32)
    masks = field.expand(digest("masks"), 1000)
    proof = norm.prove(statement, words, SEED, KEY)
    own, _ = norm._measure(statement, tiles(masks), SEED, proof, QUERY)
    opened = field.subtract(own, norm.answer(statement, tiles(masks), SEED, KEY, QUERY)[:-1])
    # Unblinded, the zero vector and the zero bits would open as zeros.
    for seen in (opened, proof):
        assert len(set(seen.tolist())) == len(seen)
        assert abs(seen.astype(float).mean() / PRIME - 0.5) < 0.03


@pytest.mark.parametrize("top", [1, 2, 3, 4, 5, 7, 8, 100])
def test_bits_reach_exactly_their_range(top):
    span = Range(top)
    bits = span.bits(np.arange(top + 1, dtype=np.uint64)).reshape(top + 1, -1)
    assert set(bits.ravel().tolist()) == {0, 1}
    assert (bits @ span.weights).tolist() == list(range(top + 1))
    assert span.weights.sum() == top


@pytest.mark.parametrize(
    ("length", "bound"), [(0, 1), (2**32 + 1, 1), (10, 0), (10, 2 * MAX_PROVED_NORM)]
)
def test_conditions_on_field_bound_and_dimension_are_enforced(length, bound):
    with pytest.raises(InputError):
        Statement(length, bound)


def test_the_stated_errors_follow_from_the_constants():
    reach = Statement(2**32, MAX_PROVED_NORM).reach
    assert (2**32 + 1) * 2 * reach < PRIME
    assert (4 / math.sqrt(2 * math.pi) + 4 * 0.56) * reach / math.sqrt(PRIME) <= 0.5
    assert PROJECTIONS == 8 * kernels.LANES - 1 == 127
    assert 2 * PROJECTIONS * math.exp(-(SPREAD**2)) < 2**-84


def test_a_small_proof_and_the_roles_load_no_compiler():
    program = """
import sys, numpy
from veilsum.protocols.centre import centre, member, server
from veilsum.proofs import norm, statement
norm.prove(statement.Statement(30000, 5), numpy.zeros(30000, "int32"), bytes(32), bytes(32))
sys.exit("numba" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
