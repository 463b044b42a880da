"""A zero-knowledge proof that |x| <= B, for two verifiers who hold c = x + k and the masks k.

It follows PINE (Rothblum, Omri, Chen, Talwar, USENIX Security 2024). Write x as a matrix X. Under
masks of their own, the prover sends

    G = X X^T and X b,   for blinds b that come from its key;
    the bits t of each sum of squares q, in [0, B^2], and of each projection y + W, in [0, 2W];
    a * t,               for more such blinds a.

A long x is cut into 2 or 4 strands x_k, each a set of the rows; a shorter one is its one strand.
The sums q are those of G's diagonal, over each strand and over all. The projections
y_jk = <z_j - z_0, x_k> rule out a strand whose squares wrap around the field, and strands of at
most B^2 each cannot wrap together. The z_j are vectors of zeros and ones, hashed from c and the
key's commitment. For random r, s and g, the holder of c learns u = r^T X + b and v = s * t + a,
which are uniform, and checks that

    |u|^2 + |v|^2  =  r^T G r + 2 <r, X b> + <s^2, t> + 2 <s, a * t> + |b|^2 + |a|^2
                      + <g, (q, y + W) - (what their bits add up to)>.

The right side is linear in what is shared. A false proof passes with probability 2/p, plus 2^-127
for each ciphertext that the prover tries; a true one fails with probability under 2^-84.
Two answers under the same blinds would give away combinations of x: answer each proof once.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import TypeAlias

import numpy as np

from veilsum import cores, memory
from veilsum.arrays import Array, Elements, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import Stream
from veilsum.errors import Forged
from veilsum.proofs import kernels
from veilsum.proofs.statement import TILE, Statement

Share: TypeAlias = Callable[[int], Elements]
"""One verifier's share of the vector, tile by tile. Each tile is asked for once."""
TILES_PER_THREAD = 8
_BAND, _BLOCK = 16, 256
"""Rows and columns of one product. BLAS is twice as quick at these as at a whole tile's."""
_LIMB_WEIGHTS = np.array([1, 1 << 16, 1 << 32, 1 << 48], np.uint64)


def prove(statement: Statement, words: Words, seed: bytes, key: bytes) -> Elements:
    """The masked proof. Words past the bound give one that fails.

    `seed` must be a hash of the ciphertext and of a commitment to `key`, which serves one proof.
    """
    blinds = _blinds(statement, key)
    gram, cross, projections = _prover_sums(statement, words, seed, blinds)
    squares = kernels.dots(statement.row_sets, gram.diagonal().copy())
    shifted = field.add(projections, np.full_like(projections, statement.reach))
    bits = np.concatenate(
        [statement.square_range.bits(squares), statement.projection_range.bits(shifted)]
    )
    upper = gram[np.triu_indices(statement.rows)]
    proof = np.concatenate([bits, bits * blinds[statement.columns :], upper, cross])
    return field.add(proof, _proof_masks(statement, key))


def answer(statement: Statement, masks: Share, seed: bytes, key: bytes, query: bytes) -> Elements:
    """The key holder's part of the check. The prover must not have known `query`."""
    blinds = _blinds(statement, key)
    opened, right = _measure(statement, masks, seed, _proof_masks(statement, key), query)
    right = (right - kernels.dot(blinds, blinds)) % field.PRIME
    kernels.add_multiple(opened, blinds, -1)
    return np.append(opened, np.uint64(right))


def verify(
    statement: Statement,
    ciphertext: Share,
    seed: bytes,
    proof: Elements,
    query: bytes,
    answered: Elements,
) -> None:
    """Raise `Forged` unless the vector is within the bound."""
    opened, right = _measure(statement, ciphertext, seed, proof, query)
    kernels.add_multiple(opened, answered[:-1], -1)
    right += _query(statement, query).constant - int(answered[-1])
    if kernels.dot(opened, opened) != right % field.PRIME:
        raise Forged("the proof of its update's norm is false")


def _blinds(statement: Statement, key: bytes) -> Elements:
    return field.expand(derive(key, "blinds"), statement.columns + statement.bit_count)


def _proof_masks(statement: Statement, key: bytes) -> Elements:
    return field.expand(derive(key, "proof masks"), statement.proof_length)


class _Projector:
    """Projects a run of tiles. The projections of all the runs add up to the vector's."""

    def __init__(self, statement: Statement, seed: bytes) -> None:
        self._statement = statement
        self._key = derive(seed, "projections", statement.length, statement.bound)
        self._sums = kernels.SubsetSums(statement.strands)

    def add(self, tile: int, values: Elements) -> None:
        if self._statement.is_short:
            self._values = values[: self._statement.length]
        else:
            places = len(values) // self._statement.strands
            picks = Stream(derive(self._key, "tile", tile)).read(kernels.LANES * places)
            self._sums.add(values, picks)

    def projections(self) -> Elements:
        if self._statement.is_short:
            return self._values
        totals = self._sums.totals()
        return field.subtract(totals[1:], totals[:1]).ravel()


def _prover_sums(
    statement: Statement, words: Words, seed: bytes, blinds: Elements
) -> tuple[Elements, Elements, Elements]:
    """X X^T from its diagonal up, X b and the projections.

    Within the bound, and with b in 16-bit limbs, no partial sum reaches 2^53, so BLAS is exact.
    """
    rows = statement.rows
    limbs = blinds.view(np.uint16).reshape(-1, len(_LIMB_WEIGHTS))

    def over(tiles: Sequence[int]) -> tuple[Array, Array, Elements]:
        projector = _Projector(statement, seed)
        gram, cross = np.zeros((rows, rows)), np.zeros((rows, len(_LIMB_WEIGHTS)))
        for tile in tiles:
            columns = statement.columns_of(words[tile * TILE : (tile + 1) * TILE])
            projector.add(tile, kernels.from_words(columns.ravel()))
            stack = _stacked(columns)
            for top in range(0, rows, _BAND):
                band = stack[..., top : top + _BAND]
                gram[top : top + _BAND, top:] += (band.mT @ stack[..., top:]).sum(axis=0)
            tile_limbs = limbs[tile * TILE // rows :][: len(columns)]
            cross += (stack.mT @ _stacked(tile_limbs)).sum(axis=0)
        return gram, cross, projector.projections()

    with cores.blas_on_one_thread():
        runs = cores.spread(over, statement.tiles, least=TILES_PER_THREAD)
    grams, crosses, projections = zip(*runs, strict=True)
    cross = kernels.dots(_sum_of(crosses), _LIMB_WEIGHTS)
    return _sum_of(grams), cross, reduce(field.add, projections)


def _stacked(columns: Array) -> Array:
    """As floats, in blocks of equal size, with zeros to fill the last."""
    count, rows = columns.shape
    floats = memory.empty((count + -count % _BLOCK) * rows).reshape(-1, rows)
    floats[:count], floats[count:] = columns, 0
    return floats.reshape(-1, _BLOCK, rows)


def _sum_of(parts: Sequence[Array]) -> Elements:
    whole: Array = np.clip(np.sum(parts, axis=0), -(2.0**62), 2.0**62).astype(np.int64)
    return (whole % field.PRIME).astype(np.uint64)


class _Query:
    """r, s and g, and the coefficient of each element of the proof on the check's right side."""

    def __init__(self, statement: Statement, seed: bytes) -> None:
        self.r = r = field.expand(derive(seed, "rows"), statement.rows)
        self.s = s = field.expand(derive(seed, "bits"), statement.bit_count)
        sets = statement.row_sets
        g = field.expand(derive(seed, "ranges"), len(sets) + statement.projections)
        g_squares, self.g = np.split(g, [len(sets)])
        self.constant = statement.reach * sum(self.g.tolist())

        place_values = np.concatenate(
            [
                kernels.multiply(g_squares[:, None], statement.square_range.weights).ravel(),
                kernels.multiply(self.g[:, None], statement.projection_range.weights).ravel(),
            ]
        )
        of_bits = field.subtract(kernels.multiply(s, s), place_values)
        i, j = np.triu_indices(statement.rows)
        pairs = kernels.multiply(r[i], r[j])
        of_diagonal = kernels.dots(sets.T.copy(), g_squares)
        of_gram = field.add(pairs, np.where(i == j, of_diagonal[i], pairs))
        self.of_proof = np.concatenate([of_bits, field.add(s, s), of_gram, field.add(r, r)])


_query = lru_cache(maxsize=16)(_Query)


def _measure(
    statement: Statement, share: Share, seed: bytes, proof: Elements, query_seed: bytes
) -> tuple[Elements, int]:
    """One verifier's shares of (u, v) and of the check's right side, all without the blinds."""
    query = _query(statement, query_seed)
    opened = memory.empty(statement.columns + statement.bit_count, np.uint64)

    def over(tiles: Sequence[int]) -> Elements:
        projector = _Projector(statement, seed)
        for tile in tiles:
            columns = statement.columns_of(share(tile))
            projector.add(tile, columns.ravel())
            opened[tile * TILE // statement.rows :][: len(columns)] = kernels.dots(columns, query.r)
        return projector.projections()

    projections = reduce(field.add, cores.spread(over, statement.tiles, least=TILES_PER_THREAD))
    opened[statement.columns :] = kernels.multiply(query.s, proof[: statement.bit_count])
    return opened, kernels.dot(query.of_proof, proof) + kernels.dot(query.g, projections)
