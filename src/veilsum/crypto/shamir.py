"""Shamir sharing of many secrets at once, in the field of 65,521 elements.

A secret is a row of 17 elements (271 bits), shared element by element. In so small a field a
share is two bytes an element, and whole matrix products are exact in float64. Holder `i` gets the
polynomials' values at `i + 1`.
"""

import os
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from veilsum.arrays import Array

PRIME = 65_521
SECRET_ELEMENTS = 17
SECRET_BYTES = 2 * SECRET_ELEMENTS
_GENERATOR = 17
_STACK_ROWS = 4


def _uniform(count: int) -> Array:
    while True:
        draws = np.frombuffer(os.urandom(2 * (count + count // 100 + 8)), np.uint16)
        draws = draws[draws < PRIME]
        if len(draws) >= count:
            return draws[:count]


def draw_secret() -> bytes:
    return _uniform(SECRET_ELEMENTS).tobytes()


@cache
def _tables() -> tuple[Array, Array]:
    """The generator's powers, and the logarithms."""
    powers = np.ones(1, np.int64)
    while len(powers) < PRIME - 1:
        powers = np.concatenate([powers, powers * pow(_GENERATOR, len(powers), PRIME) % PRIME])
    powers = powers[: PRIME - 1]
    logarithms = np.zeros(PRIME, np.int64)
    logarithms[powers] = np.arange(PRIME - 1)
    return powers, logarithms


@lru_cache(maxsize=2)
def _vandermonde(holders: int, threshold: int) -> Array:
    """In stacks of a few rows: BLAS would start threads of its own for one large product."""
    powers, logarithms = _tables()
    points = np.arange(holders + -holders % _STACK_ROWS) + 1
    exponents = np.outer(logarithms[points], np.arange(threshold)) % (PRIME - 1)
    return np.asarray(powers[exponents], np.float64).reshape(-1, _STACK_ROWS, threshold)


def split(secrets: bytes, threshold: int, holders: int) -> Array:
    """A uint16 row per holder, of which any `threshold` give the secrets and fewer nothing."""
    constants = np.frombuffer(secrets, np.uint16)
    coefficients = np.empty((len(constants), threshold))
    coefficients[:, 0] = constants
    coefficients[:, 1:] = _uniform(coefficients[:, 1:].size).reshape(len(constants), -1)
    values = (_vandermonde(holders, threshold) @ coefficients.T).reshape(-1, len(constants))
    return np.asarray(values[:holders].astype(np.int64) % PRIME, np.uint16)


def combine(holders: Sequence[int], shares: Array) -> bytes:
    """The secrets, from a row of shares for each of `threshold` distinct holders."""
    powers, logarithms = _tables()
    points = np.array(holders) + 1
    # Lagrange weights at zero, as logarithms. The diagonal's zero has logarithm 0 in the table.
    gaps = logarithms[(points - points[:, None]) % PRIME].sum(axis=1)
    weights = powers[(logarithms[points].sum() - logarithms[points] - gaps) % (PRIME - 1)]
    total = np.einsum("h,hs->s", weights, shares, dtype=np.int64)
    return bytes((total % PRIME).astype(np.uint16))
