import functools
import tracemalloc

import numpy as np
import pytest
import sympy
from scipy import stats
from support.ciphers import VIEW, encrypt_and_add, random_words

from veilsum import cores, memory
from veilsum.ciphers import gaussian, lattice
from veilsum.ciphers.lattice import BATCH_WORDS, MOST_UNCOMPILED_WORDS, LatticeCipher
from veilsum.ciphers.ring import DEGREE
from veilsum.crypto import field
from veilsum.errors import InputError
from veilsum.wire import blob
from veilsum.wire.blob import Blob, BlobWriter


def residues(cipher, ciphertext):
    parts = {}
    unpack = cipher._steps.unpack
    cipher._batches.each(lambda batch: parts.update({batch.number: unpack(batch.read(ciphertext))}))
    return np.concatenate([parts[number] for number in sorted(parts)])


def fix_errors(monkeypatch, cipher, error):
    monkeypatch.setattr(cipher._steps, "errors", lambda count: np.full(count, error, np.int16))


@pytest.mark.parametrize("bits", [8, 17, 32])
@pytest.mark.parametrize(
    "count", [1, 100, DEGREE + 1, MOST_UNCOMPILED_WORDS, MOST_UNCOMPILED_WORDS + 1, BATCH_WORDS + 1]
)
def test_exact_at_awkward_sizes(count, bits):
    cipher, rows = LatticeCipher(count, bits, 3), random_words(count, bits, 3)
    assert np.array_equal(cipher.decrypt(VIEW, *encrypt_and_add(cipher, rows)), rows.sum(axis=0))
    assert cipher.size <= (count + 63) * cipher.prime.bit_length() / 8


def test_exact_for_the_largest_cohort():
    cipher, rows = LatticeCipher(500, 32, 1000), random_words(500, 32, 1000)
    assert np.array_equal(cipher.decrypt(VIEW, *encrypt_and_add(cipher, rows)), rows.sum(axis=0))


@pytest.mark.parametrize("count", [4, 20_000])
@pytest.mark.parametrize(("bits", "members"), [(16, 3), (32, 10), (32, 1000)])
def test_decoding_holds_at_the_noise_bound_and_not_past_it(monkeypatch, count, bits, members):
    cipher = LatticeCipher(count, bits, members)
    key = cipher.draw_key()
    words = np.resize(np.array([-1 << bits - 1, (1 << bits - 1) - 1], np.int32), count)

    def decodes(noise):
        fix_errors(monkeypatch, cipher, noise)
        return np.array_equal(cipher.decrypt(VIEW, key, cipher.encrypt(VIEW, key, words)), words)

    assert decodes(cipher.noise_bound)
    assert decodes(-cipher.noise_bound)
    # q is 1 mod 4096, so a value that wraps around it is off by 1 mod 4096.
    assert not decodes(-cipher.noise_bound - 1)
    assert not decodes(cipher.prime // 2**bits - cipher.noise_bound + 1)


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize(("count", "members"), [(1, 2), (10**6, 10), (124 * 10**6, 1000)])
def test_prime_is_the_smallest_that_holds_the_noise(count, members, bits):
    cipher = LatticeCipher(count, bits, members)
    least = (2 * cipher.noise_bound + 1) * 2**bits
    assert cipher.noise_bound >= gaussian.sum_bound(members, count, 40)
    assert least <= cipher.prime < 2 ** (bits + 13)
    assert cipher.prime % (2 * DEGREE) == 1
    assert sympy.isprime(cipher.prime)
    assert not any(map(sympy.isprime, range(cipher.prime - 2 * DEGREE, least - 1, -2 * DEGREE)))


def test_a_prime_past_the_security_limit_is_refused():
    with pytest.raises(InputError, match="128-bit"):
        LatticeCipher(1000, 32, 10**8)


def test_a_million_parameters_take_at_most_5_6_bytes_each():
    cipher = LatticeCipher(10**6, 32, 10)
    assert cipher.size + 8 * cipher.key_length <= 5.6e6


@pytest.mark.parametrize("members", [2, 10, 100, 1000])
def test_key_slots_hold_the_cohorts_sum_at_its_bound(monkeypatch, members):
    cipher = LatticeCipher(1, 32, members)
    bound = gaussian.sum_bound(members, DEGREE, 60)
    signs = np.random.default_rng(0).choice([-1, 1], DEGREE)
    signs[:20], signs[20:40] = 1, -1
    parts = iter([signs * (bound // 2), signs * (bound - bound // 2)])
    monkeypatch.setattr(gaussian, "sample", lambda _: next(parts))
    key_sum = field.add(cipher.draw_key(), cipher.draw_key())
    assert np.array_equal(cipher._secret(key_sum), signs * bound)
    assert cipher.key_length <= 410


def test_secrets_and_errors_have_the_stated_width():
    count = 4 * BATCH_WORDS
    cipher = LatticeCipher(count, 16, 10)
    secrets = np.concatenate([cipher._secret(cipher.draw_key()) for _ in range(100)])
    zero_key = np.zeros(cipher.key_length, np.uint64)
    noise = residues(cipher, cipher.encrypt(VIEW, zero_key, np.zeros(count, np.int32)))
    errors = (noise - cipher.prime * (noise > cipher.prime // 2)) / 2**16
    assert secrets.std() == pytest.approx(6.4, abs=0.1)
    assert errors.std() == pytest.approx(6.4, abs=0.1)
    assert not np.array_equal(errors[:BATCH_WORDS], errors[BATCH_WORDS : 2 * BATCH_WORDS])


@pytest.mark.parametrize("count", [1, MOST_UNCOMPILED_WORDS + 1])
def test_padding_carries_errors_like_any_word(count):
    cipher = LatticeCipher(count, 16, 10)
    zero_key = np.zeros(cipher.key_length, np.uint64)
    padding = residues(cipher, cipher.encrypt(VIEW, zero_key, np.ones(count, np.int32)))[count:]
    errors = (padding - cipher.prime * (padding > cipher.prime // 2)) / 2**16
    assert len(errors) == 63
    assert np.array_equal(errors, errors.round())
    assert errors.std() > 3


def test_ciphertext_at_an_odd_address():
    cipher, rows = LatticeCipher(20_000, 32, 3), random_words(20_000, 32, 1)
    key, upload = encrypt_and_add(cipher, rows)
    moved = Blob(memoryview(b"x" + bytes(upload))[1:])
    running = cipher.start_sum()
    running.add(moved)
    assert running.finish() == upload
    assert np.array_equal(cipher.decrypt(VIEW, key, moved), rows[0])


def test_no_block_shares_its_pad_with_another(monkeypatch):
    count = 3 * BATCH_WORDS
    cipher = LatticeCipher(count, 32, 10)
    key = cipher.draw_key()
    fix_errors(monkeypatch, cipher, 0)
    drawn = []
    read = lattice.Stream.read

    def recording(*arguments, **options):
        words = read(*arguments, **options)
        drawn.extend(words.tolist())
        return words

    monkeypatch.setattr(lattice.Stream, "read", recording)
    pads = residues(cipher, cipher.encrypt(VIEW, key, np.zeros(count, np.int32)))
    assert len(set(drawn)) == len(set(pads.tolist())) == count
    assert stats.kstest(pads / cipher.prime, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("count", [100, 20_000])
def test_any_bytes_of_the_right_size_add_and_decrypt(count):
    cipher = LatticeCipher(count, 32, 1000)
    largest = Blob(b"\xff" * cipher.size)
    running = cipher.start_sum()
    for _ in range(1000):
        running.add(largest)
    expected = 1000 * (2 ** cipher.prime.bit_length() - 1) % cipher.prime
    assert set(residues(cipher, running.finish()).tolist()) == {expected}
    assert len(cipher.decrypt(VIEW, cipher.draw_key(), largest)) == count


def test_threads_give_the_same_sum(monkeypatch):
    count = 24 * BATCH_WORDS + 3
    cipher, rows = LatticeCipher(count, 32, 2), random_words(count, 32, 2)
    monkeypatch.setattr(cores, "available", lambda: 3)
    key_sum, total = encrypt_and_add(cipher, rows)
    monkeypatch.setattr(cores, "available", lambda: 1)
    assert np.array_equal(cipher.decrypt(VIEW, key_sum, total), rows.sum(axis=0))


def test_memory_with_ciphertexts_on_disk(monkeypatch):
    count = 8_000_000
    monkeypatch.setattr(cores, "available", lambda: 1)
    monkeypatch.setattr(lattice, "BlobWriter", functools.partial(BlobWriter, spill_bytes=0))
    monkeypatch.setattr(lattice, "SPILL_BYTES", 0)
    monkeypatch.setattr(blob, "BlobWriter", lattice.BlobWriter)
    monkeypatch.setattr(memory, "LARGEST", 1 << 20)  # so that the pool hides no large array
    cipher, (words,) = LatticeCipher(count, 32, 4), random_words(count, 32, 1)
    key = cipher.draw_key()
    cipher.encrypt(VIEW, key, words)  # so that Numba's own memory is not counted
    tracemalloc.start()
    try:
        upload = cipher.encrypt(VIEW, key, words)
        member_peak = tracemalloc.get_traced_memory()[1]
        running = cipher.start_sum()
        running.add(upload)
        opened = cipher.decrypt(VIEW, key, running.finish())
        server_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(opened, words)
    assert member_peak < 0.5 * count
    assert server_peak < 5.5 * count
