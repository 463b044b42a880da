import numpy as np
import pytest

from veilsum.ciphers.batch import Steps
from veilsum.ciphers.kernel import CompiledSteps
from veilsum.ciphers.ring import DEGREE, MAX_PRIME, Ring, _is_prime, smallest_prime

PRIMES = [smallest_prime(least) for least in (1 << 15, 1 << 40, MAX_PRIME - (1 << 20))]


def schoolbook(left, right, prime):
    """In Python integers: multiply term by term, then fold with X^N = -1."""
    full = np.zeros(2 * DEGREE, object)
    for power in np.flatnonzero(right):
        full[power : power + DEGREE] += left.astype(object) * int(right[power])
    return ((full[:DEGREE] - full[DEGREE:]) % prime).tolist()


def packed_zeros(count, prime):
    return np.zeros(count * prime.bit_length() // 64, np.uint64)


@pytest.mark.parametrize("kind", [Steps, CompiledSteps])
@pytest.mark.parametrize("prime", PRIMES)
def test_transform_agrees_with_schoolbook_multiplication(prime, kind):
    rng = np.random.default_rng(prime)
    ring = Ring(prime)
    public = rng.integers(0, prime, DEGREE)
    secret = rng.integers(-2047, 2048, DEGREE)
    transform = [value * DEGREE % prime for value in ring.prepare(public).tolist()]
    steps, packed = kind(ring, 8), packed_zeros(DEGREE, prime)
    zeros = np.zeros(DEGREE, np.int16), np.zeros(DEGREE, np.int32)
    steps.encrypt(np.array(transform, np.uint64), steps.prepare(secret), *zeros, packed)
    assert steps.unpack(packed).tolist() == schoolbook(public, secret, prime)


@pytest.mark.parametrize("blocks", [1, 3, 8, 13, 32])
@pytest.mark.parametrize("prime", PRIMES)
def test_kernel_agrees_with_numpy(prime, blocks):
    rng = np.random.default_rng(blocks)
    ring, bits = Ring(prime), min(32, prime.bit_length() - 8)
    plain, compiled = Steps(ring, bits), CompiledSteps(ring, bits)
    size, count = blocks * DEGREE, blocks * DEGREE - 64
    errors = rng.integers(-57, 58, count, np.int16)
    words = rng.integers(-(2**31), 2**31, count, np.int32)
    any_bytes = rng.integers(0, 2**64, len(packed_zeros(count, prime)), np.uint64)

    def results(steps, uniform, secret):
        packed, opened = ~any_bytes, np.empty(count, np.int32)
        steps.encrypt(uniform.copy(), secret, errors, words, packed)
        total = packed.copy()
        steps.add(total, any_bytes)
        steps.decrypt(uniform.copy(), secret, any_bytes, prime // 2, opened)
        return packed.tobytes(), total.tobytes(), opened.tobytes()

    worst = np.full(size, prime // 2, np.uint64), np.ones(DEGREE, np.int64)
    largest = np.full(size, 2**64 - 1, np.uint64), np.full(DEGREE, prime // 2)
    usual = rng.integers(0, 2**64, size, np.uint64), rng.integers(0, prime, DEGREE)
    for uniform, secret in (worst, largest, usual):
        expected = results(plain, uniform, secret)
        assert results(compiled, uniform, compiled._centred(secret)) == expected


@pytest.mark.parametrize("kind", [Steps, CompiledSteps])
@pytest.mark.parametrize("width", range(15, 51))
def test_residues_of_every_width_are_packed_without_gaps(width, kind):
    prime = smallest_prime(1 << width - 1)
    width, rng = prime.bit_length(), np.random.default_rng(width)
    packed = rng.integers(0, 2**64, 3 * width, np.uint64)
    columns = [int.from_bytes(packed[column::3].tobytes(), "little") for column in range(3)]
    values = [(column >> row * width) % 2**width for row in range(64) for column in columns]
    steps, total = kind(Ring(prime), 8), np.zeros_like(packed)
    steps.add(total, packed)
    assert steps.unpack(total).tolist() == [value % prime for value in values]


def test_primality_agrees_with_trial_division():
    for number in range(4097, 400_000, 2048):
        assert _is_prime(number) == all(number % d for d in range(2, int(number**0.5) + 1))


@pytest.mark.parametrize("composite", [3_215_031_751, 2_152_302_898_747, 341_550_071_728_321])
def test_strong_pseudoprimes_are_not_taken_for_primes(composite):
    assert not _is_prime(composite)


def test_search_starts_at_its_bound():
    assert [smallest_prime(least) for least in (12288, 12289, 12290)] == [12289, 12289, 40961]
