"""The ring Z_q[X] / (X^N + 1), with its number-theoretic transform (NTT).

With psi of order 2N mod q, the transform evaluates a polynomial at the odd powers of psi, where
products are pointwise. The butterflies follow Longa and Naehrig, "Speeding up the Number Theoretic
Transform for Faster Ideal Lattice-Based Cryptography", 2016.

Polynomials are the columns of an array of N rows, so one butterfly spans all of them.
"""

import functools
from itertools import count

import numpy as np

from veilsum.arrays import Array

DEGREE = 2048
MAX_PRIME = 1 << 50
# Miller-Rabin with these bases has no false positive below 3.8 * 10^18.
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23)


def _is_prime(odd: int) -> bool:
    twos = ((odd - 1) & (1 - odd)).bit_length() - 1
    for witness in _WITNESSES:
        powers = [pow(witness, (odd - 1) >> shift, odd) for shift in range(twos, 0, -1)]
        if powers[0] != 1 and odd - 1 not in powers:
            return False
    return True


def smallest_prime(least: int) -> int:
    """The first prime from `least` on that is 1 mod 2N, as the transform needs."""
    first = least + (1 - least) % (2 * DEGREE)
    return next(filter(_is_prime, count(first, 2 * DEGREE)))


class Ring:
    """Arithmetic in NumPy. `kernel` has the same product, compiled."""

    def __init__(self, prime: int) -> None:
        self.prime = prime

    @functools.cached_property
    def _psi(self) -> int:
        q = self.prime
        candidates = (pow(base, (q - 1) // (2 * DEGREE), q) for base in count(2))
        return next(root for root in candidates if pow(root, DEGREE, q) == q - 1)

    def _bit_reversed_powers(self, root: int) -> Array:
        powers = np.ones(1, np.int64)
        while len(powers) < DEGREE:
            step = np.array([pow(root, DEGREE // (2 * len(powers)), self.prime)])
            powers = np.concatenate([powers, self._times(powers, step) % self.prime])
        return powers

    @functools.cached_property
    def _roots(self) -> Array:
        return self._bit_reversed_powers(self._psi)

    @functools.cached_property
    def inverse_roots(self) -> Array:
        return self._bit_reversed_powers(pow(self._psi, -1, self.prime))

    def _times(self, values: Array, factors: Array) -> Array:
        """Products mod q, as small multiples of q at most. Factors are below q.

        Floats estimate the quotient. The remainder is small, so int64 has it exactly even though
        both of its terms wrap around.
        """
        quotients = (values * (factors / self.prime)).astype(np.int64)
        products: Array = values * factors - quotients * self.prime
        return products

    def prepare(self, polynomial: Array) -> Array:
        """The transform of a factor with small coefficients, with the inverse's 1/N folded in."""
        values = self._times(polynomial.astype(np.int64), np.array([pow(DEGREE, -1, self.prime)]))
        for stage in range(DEGREE.bit_length() - 1):
            groups = 1 << stage
            upper, lower = values.reshape(groups, 2, -1).swapaxes(0, 1)
            turned = self._times(lower, self._roots[groups : 2 * groups, None])
            np.subtract(upper, turned, out=lower)
            upper += turned
        return values % self.prime

    def multiply_add(self, uniform: Array, prepared: Array, values: Array) -> None:
        """values = (values + a * factor) mod q, where `uniform` mod q is the transform of a."""
        reduced = (uniform % np.uint64(self.prime)).view(np.int64)
        product = self._times(reduced.reshape(DEGREE, -1), prepared[:, None])
        for stage in reversed(range(DEGREE.bit_length() - 1)):
            groups = 1 << stage
            upper, lower = product.reshape(groups, 2, -1).swapaxes(0, 1)
            difference = upper - lower
            upper += lower
            lower[:] = self._times(difference, self.inverse_roots[groups : 2 * groups, None])
        values += product.reshape(-1)[: len(values)]
        values %= self.prime
