import itertools

import numpy as np
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from veilsum import memory
from veilsum.crypto import field, shamir, streams
from veilsum.crypto.hashing import digest, statement
from veilsum.crypto.identity import ExchangeKey, Identity, is_usable, seal, verify
from veilsum.errors import Forged, MalformedMessage

P = field.PRIME
KEYS = [bytes([n]) * 32 for n in range(5)]
elements = st.integers(0, P - 1) | st.sampled_from([0, 1, P - 1])


def test_the_stream_is_aes_256_in_counter_mode():
    stream = streams.Stream(KEYS[1]).read(streams.BLOCK_BYTES + 50)
    for block, part in enumerate(np.split(stream, [streams.BLOCK_BYTES])):
        counter = block.to_bytes(12, "little") + (2).to_bytes(4, "big")
        aes = Cipher(algorithms.AES(KEYS[1]), modes.CTR(counter)).encryptor()
        assert bytes(part) == aes.update(bytes(len(part)))


def test_seeds_whose_words_differ_only_in_order_give_unrelated_streams():
    words = np.arange(8, dtype=np.uint32)
    first, second = (streams.Stream(w.tobytes()).read(100_000) for w in (words, words[::-1]))
    assert abs(np.unpackbits(first ^ second).mean() - 0.5) < 0.005


def mask(key, count, dtype):
    """AES-256-XTS of the numbers from eight times each block's."""
    both = blake3(statement("mask keys"), key=key).digest(64)
    xts = Cipher(algorithms.AES(both), modes.XTS(bytes(16)))
    blocks = range(1 + count * np.dtype(dtype).itemsize // streams.BLOCK_BYTES)
    numbers = ((np.arange(streams.BLOCK_BYTES // 8) + 8 * block).tobytes() for block in blocks)
    return np.frombuffer(b"".join(xts.encryptor().update(n) for n in numbers), dtype, count)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("count", [1, 1000, 700_001])
def test_streams_add_and_subtract_across_blocks(dtype, count):
    total = np.ones(count, dtype)
    streams.add_streams(total, KEYS[:2], KEYS[2:3])
    a, b, c = (mask(key, count, dtype) for key in KEYS[:3])
    assert np.array_equal(total, 1 + a + b - c)


def test_no_part_of_a_mask_repeats():
    masks = np.zeros((2, 3 * streams.BLOCK_BYTES // 8), np.uint64)
    for row, key in zip(masks, KEYS, strict=False):
        streams.add_streams(row, [key])
    assert len(np.unique(masks)) == masks.size


def test_threads_add_the_same_streams_as_one(monkeypatch):
    alone, threaded = np.zeros((2, 600_000), np.uint32)
    streams.add_streams(alone, KEYS)
    monkeypatch.setattr(streams, "_BLOCKS_PER_THREAD", 1)
    monkeypatch.setattr(streams.cores, "available", lambda: 3)
    streams.add_streams(threaded, KEYS)
    assert np.array_equal(alone, threaded)


@given(st.lists(st.tuples(elements, elements), max_size=20))
def test_field_arithmetic_agrees_with_python_integers(pairs):
    a, b = (np.array([pair[side] for pair in pairs], np.uint64) for side in (0, 1))
    assert field.add(a, b).tolist() == [(x + y) % P for x, y in pairs]
    assert field.subtract(a, b).tolist() == [(x - y) % P for x, y in pairs]
    assert field.dot(a, b) == sum(x * y for x, y in pairs) % P
    assert np.array_equal(field.from_signed(field.to_signed(a)), a)


def test_long_inner_products_and_reductions_are_exact():
    worst = np.full(20_000, 2**64 - 1, np.uint64)
    assert field.dot(worst, worst) == 20_000 * (2**64 - 1) ** 2 % P
    words = [0, P - 1, P, P + 1, 2 * P, 2**64 - 1]
    assert field.reduce(np.array(words, np.uint64)).tolist() == [word % P for word in words]


@pytest.mark.parametrize("count", [1, 7, 20_000, 40_000])
def test_summed_field_streams_equal_the_sum_of_each(count):
    expected = sum(field.expand(key, count).astype(object) for key in KEYS) % P
    assert field.sum_streams(KEYS, count).tolist() == expected.tolist()
    for cut in range(len(KEYS)):
        less = sum(field.expand(key, count).astype(object) for key in KEYS[cut:])
        mixed = field.sum_streams(KEYS[:cut], count, KEYS[cut:])
        assert mixed.tolist() == ((expected - 2 * less) % P).tolist()


def test_unreduced_or_miscounted_field_elements_are_refused():
    with pytest.raises(MalformedMessage, match="out of range"):
        field.parse(P.to_bytes(8, "little"), 1)
    with pytest.raises(MalformedMessage, match="expected 2"):
        field.parse(bytes(8), 2)


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    secret = shamir.draw_secret()
    rows = shamir.split(secret, 3, 5)
    for holders in itertools.permutations(range(5), 3):
        assert shamir.combine(holders, rows[list(holders)]) == secret
    for holders in itertools.combinations(range(5), 2):
        assert shamir.combine(holders, rows[list(holders)]) != secret


def test_sharing_is_exact_for_the_largest_cohort():
    secret = shamir.draw_secret()
    rows = shamir.split(secret, 700, 1000)
    assert shamir.combine(range(300, 1000), rows[300:]) == secret


def test_a_share_of_a_fixed_secret_is_uniform():
    shares = shamir.split(bytes(40_000), 2, 2)[0]
    counts = np.histogram(shares, 16, (0, shamir.PRIME))[0]
    assert ((counts - 1250) ** 2 / 1250).sum() < 80


def test_digests_keep_labels_and_parts_apart():
    assert (
        len({digest("a", "bc"), digest("ab", "c"), digest("a", "b", "c"), digest("a", b"bc")}) == 4
    )


def test_signatures_and_boxes_are_bound_to_their_purpose():
    alice, bob = Identity.generate("alice"), Identity.generate("bob")
    signature = alice.sign("list", 1)
    verify(alice.signing_key, signature, "list", 1)
    for key, label, part in [(bob, "list", 1), (alice, "view", 1), (alice, "list", 2)]:
        with pytest.raises(Forged):
            verify(key.signing_key, signature, label, part)
    box = seal(bob.encryption_key, b"text", b"here")
    assert bob.exchange.unseal(box, b"here") == b"text"
    for reader, context in [(alice, b"here"), (bob, b"there")]:
        with pytest.raises(Forged):
            reader.exchange.unseal(box, context)


def test_a_low_order_public_key_is_refused():
    with pytest.raises(Forged, match="X25519"):
        ExchangeKey(KEYS[1]).agree(bytes(32))


def test_pooled_memory_is_not_reused_while_any_view_of_it_lives():
    array = memory.empty(100_000, np.int32)
    array[:] = 7
    view, address = array[10:20].view(np.uint8).data, array.ctypes.data
    del array
    others = [memory.zeros(100_000, np.int32) for _ in range(3)]
    assert np.frombuffer(view, np.int32).tolist() == [7] * 10
    assert address not in [other.ctypes.data for other in others]
    del view
    assert memory.empty(100_000, np.int32).ctypes.data == address


def small_order_coordinates():
    """Found by halving: the double of u is (u^2 - 1)^2 / 4u(u^2 + Au + 1)."""
    p, a = 2**255 - 19, 486662

    def roots(square):
        guess = pow(square, (p + 3) // 8, p)
        tries = (guess, guess * pow(2, (p - 1) // 4, p))
        return [sign * root % p for root in tries for sign in (1, -1) if root**2 % p == square % p]

    # With w = u + 1/u, the double is (w^2 - 4) / 4(w + A).
    sums = [2 * double + root for double in (1, -1) for root in roots(8 + 4 * a * double)]
    eighths = [(w + root) * pow(2, -1, p) % p for w in sums for root in roots(w * w - 4)]
    return [0, 1, p - 1, p, p + 1, *eighths]


def test_agreement_and_its_refusals_match_openssl():
    small = small_order_coordinates()
    assert len(small) == 7
    own, reference = ExchangeKey(KEYS[1]), X25519PrivateKey.from_private_bytes(KEYS[1])
    assert own.public == reference.public_key().public_bytes_raw()
    for coordinate, step, top in itertools.product(small, (0, 2), (0, 1 << 255)):
        public = (coordinate + step + top).to_bytes(32, "little")
        try:
            expected = reference.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            assert not is_usable(public)
            with pytest.raises(Forged):
                own.agree(public)
        else:
            assert own.agree(public) == expected


@pytest.mark.parametrize("size", [0, 31, 33])
def test_a_public_key_of_another_size_is_refused(size):
    with pytest.raises(Forged):
        ExchangeKey(KEYS[1]).agree(b"\x09" * size)
