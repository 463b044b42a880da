"""CKKS through TenSEAL: a peer for the lattice, with NVIDIA FLARE's settings, and for screening."""

import time
from typing import NamedTuple

import numpy as np
import tenseal

DEGREE = 8192
MODULUS_BITS = [60, 40, 40]
ROTATING_MODULUS_BITS = [60, 40, 60]
"""With a shorter last prime, the noise of a rotation swamps the values."""
SCALE = 2.0**40
_SLOTS = DEGREE // 2


class Measurement(NamedTuple):
    encrypt_seconds: float
    decrypt_seconds: float
    bytes: int


def _context(modulus_bits: list[int]) -> tenseal.Context:
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=modulus_bits, n_threads=1
    )
    context.global_scale = SCALE
    return context


def measure(parameters: int) -> Measurement:
    """CPU time to encrypt and serialise an update, then to load and decrypt it, on one thread."""
    context = _context(MODULUS_BITS)
    update = np.random.default_rng(0).normal(0, 0.1, parameters).astype(np.float32)

    start = time.process_time()
    # TenSEAL would cut a longer vector into the same pieces, and print a warning.
    ciphertexts = [
        tenseal.ckks_vector(context, update[first : first + _SLOTS].tolist()).serialize()
        for first in range(0, parameters, _SLOTS)
    ]
    encrypted = time.process_time()
    pieces = [tenseal.ckks_vector_from(context, data).decrypt() for data in ciphertexts]
    decrypted = time.process_time()

    np.testing.assert_allclose(np.concatenate(pieces), update, atol=1e-5)
    return Measurement(encrypted - start, decrypted - encrypted, sum(map(len, ciphertexts)))


def product_seconds(members: int, size: int) -> float:
    """CPU time for each member's product with an encrypted vector: screening's first step alone.

    Making the keys is not counted, and nothing is blinded, proved or compared.
    """
    context = _context(ROTATING_MODULUS_BITS)
    context.generate_galois_keys()
    # TenSEAL adds up a vector in the fewest rotations if its length is a power of two.
    padded = 1 << (size - 1).bit_length()
    reference, *sketches = np.random.default_rng(0).normal(0, 0.1, (1 + members, padded))

    start = time.process_time()
    sent = tenseal.ckks_vector(context, reference.tolist()).serialize()
    replies = [
        tenseal.ckks_vector_from(context, sent).dot(sketch.tolist()).serialize()
        for sketch in sketches
    ]
    products = [tenseal.ckks_vector_from(context, reply).decrypt()[0] for reply in replies]
    seconds = time.process_time() - start

    np.testing.assert_allclose(products, np.array(sketches) @ reference, atol=1e-4)
    return seconds


def run(quick: bool = False) -> list[dict]:
    parameters = 100_000 if quick else 1_000_000
    return [{"system": "TenSEAL CKKS", "parameters": parameters, **measure(parameters)._asdict()}]


if __name__ == "__main__":
    print(*run(), sep="\n")
