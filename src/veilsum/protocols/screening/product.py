"""Secure multiplication: a member learns `<m, r>`, and the server learns nothing.

It is ElGamal in the exponent, under the server's key `K = x*G`:

    server    A[j] = a[j]*G                   B[j] = (r[j]/8)*G + a[j]*K
    member    A = 8*sum(m[j]*A[j]) + b*G      B = 8*sum(m[j]*B[j]) + b*K      and sends only A
    server    D = x*A, with a proof that log_G(K) = log_A(D)
    member    B - D = <m, r>*G

The proof is Chaum and Pedersen's (CRYPTO 1992). The factor 8 clears any small-order part that the
server hid in a ciphertext, which would carry bits of `m` back in `A`. A member does the same number
of curve operations whatever its values.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, TypeAlias

from msgspec import Meta

from veilsum.ciphers.logarithms import table_for
from veilsum.crypto import curve
from veilsum.errors import Forged
from veilsum.protocols.screening.combination import combine
from veilsum.protocols.screening.sketch import BUCKETS, MAX_EXPONENT, MAX_NORM, Sketch
from veilsum.wire.codec import Digest, Record

Point: TypeAlias = Digest
MAX_PRODUCT = MAX_NORM**2
TABLE_BITS = 15
"""Each bit more would halve the giant steps, and double the wait on a machine's first use."""
_COFACTOR_BITS = 3


class EncryptedSketch(Record, frozen=True):
    key: Point
    exponent: Annotated[int, Meta(ge=-MAX_EXPONENT, le=MAX_EXPONENT)]
    ciphertexts: Annotated[tuple[tuple[Point, Point], ...], Meta(max_length=BUCKETS)]


class Opening(Record, frozen=True):
    """`D`, and the proof's challenge and response."""

    point: Point
    challenge: Digest
    response: Digest


class ReferenceKey:
    """The server's key, for one round and one reference."""

    def __init__(self) -> None:
        self._secret = curve.random_scalar()
        self.public = curve.times_base(self._secret)

    def encrypt(self, reference: Sketch) -> EncryptedSketch:
        eighth = pow(1 << _COFACTOR_BITS, -1, curve.ORDER)
        ciphertexts = []
        halves = _random_halves(len(reference.values))
        for value, (nonce, half) in zip(reference.values, halves, strict=True):
            ciphertexts.append((half, curve.times_base(value * eighth + nonce * self._secret)))
        return EncryptedSketch(self.public, reference.exponent, tuple(ciphertexts))

    def open(self, random_half: bytes) -> Opening:
        """Each opening gives away one linear function of the reference."""
        point, nonce = curve.times(self._secret, random_half), curve.random_scalar()
        commitments = curve.times_base(nonce), curve.times(nonce, random_half)
        challenge = _challenge(self.public, random_half, point, commitments)
        response = nonce + challenge * self._secret
        return Opening(point, curve.scalar_bytes(challenge), curve.scalar_bytes(response))


@lru_cache(maxsize=1)
def _random_halves(count: int) -> list[tuple[int, bytes]]:
    """Each `a[j]` and `A[j]`. They serve every round, since a fresh `K` makes `a[j]*K` fresh."""
    nonces = [curve.random_scalar() for _ in range(count)]
    return [(nonce, curve.times_base(nonce)) for nonce in nonces]


def multiply(values: Sequence[int], reference: EncryptedSketch) -> tuple[bytes, bytes]:
    """A fresh encryption of the inner product: its random half `A`, and the half `B` to keep.

    `values` are a sketch's, so their Euclidean length is at most `MAX_NORM`.
    """
    blind = curve.random_scalar()
    blinds = curve.times_base(blind), curve.times(blind, reference.key)
    sums = (combine(values, [pair[half] for pair in reference.ciphertexts]) for half in (0, 1))
    random_half, kept_half = (
        curve.add(_clear_cofactor(total), mask) for total, mask in zip(sums, blinds, strict=True)
    )
    return random_half, kept_half


def decrypt(key: bytes, random_half: bytes, kept_half: bytes, opening: Opening) -> int | None:
    """The inner product, or None if it is one that no two sketches have."""
    challenge = int.from_bytes(opening.challenge, "little")
    response = int.from_bytes(opening.response, "little")
    commitments = (
        curve.subtract(curve.times_base(response), curve.times(challenge, key)),
        curve.subtract(curve.times(response, random_half), curve.times(challenge, opening.point)),
    )
    if challenge != _challenge(key, random_half, opening.point, commitments):
        raise Forged("the server's proof that it applied its own key is false")
    return table_for(TABLE_BITS).secret_logarithm(
        curve.subtract(kept_half, opening.point), MAX_PRODUCT
    )


def _challenge(key: bytes, half: bytes, point: bytes, commitments: tuple[bytes, bytes]) -> int:
    return curve.hash_to_scalar("equal logarithms", key, half, point, commitments)


def _clear_cofactor(point: bytes) -> bytes:
    for _ in range(_COFACTOR_BITS):
        point = curve.add(point, point)
    return point
